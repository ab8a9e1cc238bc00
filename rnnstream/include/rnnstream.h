/* Advances an rnnstream stream from C, with no GIL, allocation, lock or system call.

   In Python, `entry = stream.c_entry()` makes an rnnstream_entry at `entry.address`. Keep `entry` alive for as
   long as C code may call it; it keeps the stream and the model alive. There is nothing to link. */
#ifndef RNNSTREAM_H
#define RNNSTREAM_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A call that fails leaves the state as it was. */
enum {
    RNNSTREAM_OK = 0,
    RNNSTREAM_BUSY = 1,         /* another thread is using the stream */
    RNNSTREAM_BAD_INDEX = 2,    /* a token is out of range */
    RNNSTREAM_BAD_ARGUMENT = 3  /* a null pointer, or buffers that overlap in part */
};

/* Reads steps * input_size floats and writes steps * output_size, time first.
   x and y may be the same buffer if the two sizes are equal. */
typedef int (*rnnstream_process)(void *context, const float *x, float *y, size_t steps);

/* Returns every row to the model's initial state. */
typedef int (*rnnstream_reset)(void *context);

typedef struct {
    rnnstream_process process;
    rnnstream_reset reset;
    void *context;
    /* Floats in one step: for each row of the batch, the frames of all ports in order. */
    size_t input_size, output_size;
} rnnstream_entry;

#ifdef __cplusplus
}
#endif
#endif
