/* An audio thread that runs an amp model in blocks of 64 samples. amp.py builds and calls it. */
#include <pthread.h>
#include <rnnstream.h>

enum { BLOCK = 64 };

typedef struct {
    const rnnstream_entry *amp;
    float *samples;
    size_t count;
    int status;
} Track;

/* What an audio driver would call. It is safe there: no GIL, allocation or lock. */
static int on_block(const rnnstream_entry *amp, float *block, size_t count) {
    return amp->process(amp->context, block, block, count);
}

static void *audio_thread(void *argument) {
    Track *track = argument;
    for (size_t done = 0; done < track->count && track->status == RNNSTREAM_OK; done += BLOCK) {
        size_t left = track->count - done;
        track->status = on_block(track->amp, track->samples + done, left < BLOCK ? left : BLOCK);
    }
    return NULL;
}

/* Replaces the samples by the amp's output. */
int play(const rnnstream_entry *amp, float *samples, size_t count) {
    Track track = {amp, samples, count, RNNSTREAM_OK};
    pthread_t thread;
    if (amp->input_size != 1 || amp->output_size != 1) return RNNSTREAM_BAD_ARGUMENT;
    if (pthread_create(&thread, NULL, audio_thread, &track)) return -1;
    pthread_join(thread, NULL);
    return track.status;
}
