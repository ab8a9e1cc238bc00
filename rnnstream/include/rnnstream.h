/* Runs an rnnstream model from C. Link librnnstream, which needs only libc and libm; docs/embedding.md has more. */
#ifndef RNNSTREAM_H
#define RNNSTREAM_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Every function that returns an int returns one of these. A call that fails changes nothing. */
enum {
    RNNSTREAM_OK = 0,
    RNNSTREAM_BUSY = 1,          /* another thread is using the stream */
    RNNSTREAM_BAD_INDEX = 2,     /* a token is out of range */
    RNNSTREAM_BAD_ARGUMENT = 3,  /* a null pointer, a wrong size, or buffers that overlap in part */
    RNNSTREAM_NO_FILE = 4,
    RNNSTREAM_NO_MEMORY = 5,
    RNNSTREAM_DAMAGED = 6,
    RNNSTREAM_NEEDS_CONVERT = 7, /* it is from another release, or in another format */
    RNNSTREAM_CANNOT_STREAM = 8,
    RNNSTREAM_FLOAT64 = 9,
    RNNSTREAM_NEEDS_GIVEN = 10   /* rnnstream_give has not been called */
};

/* What a status means, and what to do about it. */
const char *rnnstream_message(int status);

/* A model never changes, so any number of threads and streams may share it. It must outlive its streams. */
typedef struct rnnstream_model rnnstream_model;
typedef struct rnnstream_stream rnnstream_stream;

/* From the file that model.save wrote. Nothing refers to `data` afterwards. */
int rnnstream_load(const char *path, rnnstream_model **model);
int rnnstream_load_memory(const void *data, size_t size, rnnstream_model **model);
void rnnstream_free(rnnstream_model *model);

typedef struct {
    /* Floats for one row. A step of input holds `hop` frames of each input in turn, and one of output likewise. */
    size_t input_size, output_size, given_size, state_size;
    size_t hop;
    size_t latency;     /* frames by which the first output looks ahead; as many zeros come first */
    size_t delay;       /* samples by which a model from samples to samples is late, or SIZE_MAX if unknown */
    size_t sample_rate; /* 0 if the model states none */
} rnnstream_info;

int rnnstream_describe(const rnnstream_model *model, rnnstream_info *info);

/* The name of a port in UTF-8, and its floats in one step, or NULL past the last. `size` may be NULL. */
enum { RNNSTREAM_INPUT, RNNSTREAM_OUTPUT, RNNSTREAM_GIVEN };
const char *rnnstream_port(const rnnstream_model *model, int side, size_t index, size_t *size);

int rnnstream_open(const rnnstream_model *model, rnnstream_stream **stream);
int rnnstream_open_batch(const rnnstream_model *model, size_t rows, rnnstream_stream **stream);
void rnnstream_close(rnnstream_stream *stream);

/* None of the following allocates, locks or makes a system call. */

/* Reads steps * rows * input_size floats and writes steps * rows * output_size, time first.
   `in` and `out` may be the same buffer if the two sizes are equal and the model takes no tokens. */
int rnnstream_process(rnnstream_stream *stream, const float *in, float *out, size_t steps);

/* Returns every row to the model's initial state. What was given stays. */
int rnnstream_reset(rnnstream_stream *stream);

/* Sets the inputs that hold for a whole sequence, such as knobs: rows * given_size floats. */
int rnnstream_give(rnnstream_stream *stream, const float *values, size_t count);

/* One row's state_size floats, which include what was given. They fit any stream of the same file. */
int rnnstream_get_state(rnnstream_stream *stream, size_t row, float *state, size_t count);
int rnnstream_set_state(rnnstream_stream *stream, size_t row, const float *state, size_t count);

/* A stream that Python holds, with nothing to link: `entry = stream.c_entry()` makes one at `entry.address`.
   Keep `entry` alive for as long as C code may call it. The sizes are those of all rows together. */
typedef struct {
    int (*process)(void *context, const float *in, float *out, size_t steps);
    int (*reset)(void *context);
    void *context;
    size_t input_size, output_size;
} rnnstream_entry;

#ifdef __cplusplus
}
#endif
#endif
