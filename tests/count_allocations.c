/* Preloaded into Python, this counts the allocations of a C thread that steps a stream. */
#include <pthread.h>
#include <rnnstream.h>
#include <stdlib.h>

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t);

static __thread __attribute__((tls_model("initial-exec"))) long allocations;

void *malloc(size_t size) { allocations++; return __libc_malloc(size); }
void *calloc(size_t count, size_t size) { allocations++; return __libc_calloc(count, size); }
void *realloc(void *old, size_t size) { allocations++; return __libc_realloc(old, size); }
void *aligned_alloc(size_t alignment, size_t size) { allocations++; return __libc_memalign(alignment, size); }

typedef struct { const rnnstream_entry *entry; const float *x; float *y; size_t steps; long result; } Job;

static void *work(void *argument) {
    Job *job = argument;
    const rnnstream_entry *entry = job->entry;
    long before = allocations;
    void *volatile proof = malloc(1); /* shows that counting works */
    free(proof);
    int status = entry->reset(entry->context);
    for (size_t t = 0; t < job->steps; t++)
        status |= entry->process(entry->context, job->x + t * entry->input_size, job->y + t * entry->output_size, 1);
    job->result = status ? -1 : allocations - before;
    return NULL;
}

long allocations_while_stepping(const rnnstream_entry *entry, const float *x, float *y, size_t steps) {
    Job job = {entry, x, y, steps, -1};
    pthread_t thread;
    if (!pthread_create(&thread, NULL, work, &job)) pthread_join(thread, NULL);
    return job.result;
}
