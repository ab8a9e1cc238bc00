/* What `rnnstream run denoiser.safetensors noisy.wav -o clean.wav` does, with no Python:

       cc denoise.c -o denoise $(pkg-config --cflags --libs rnnstream sndfile soxr)
       ./denoise denoiser.safetensors noisy.wav clean.wav [knob ...]
*/
#include <rnnstream.h>
#include <sndfile.h>
#include <soxr.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void fail_if(const char *problem) {
    if (problem) fprintf(stderr, "denoise: %s\n", problem), exit(1);
}

static void check(int status) { fail_if(status ? rnnstream_message(status) : NULL); }

static float *zeros(size_t count) {
    float *memory = calloc(count + 1, sizeof(float));
    fail_if(memory ? NULL : "There is not enough memory.");
    return memory;
}

/* Interleaved samples, cut or filled with zeros to `wanted` for each channel. */
static float *resampled(const float *in, size_t count, double from, size_t wanted, double to, size_t channels) {
    float *out = zeros(wanted * channels);
    if (from == to) return memcpy(out, in, (count < wanted ? count : wanted) * channels * sizeof(float));
    soxr_quality_spec_t quality = soxr_quality_spec(SOXR_HQ, 0);
    fail_if(soxr_oneshot(from, to, channels, in, count, NULL, out, wanted, NULL, NULL, &quality, NULL));
    return out;
}

int main(int argc, char **argv) {
    rnnstream_model *model;
    rnnstream_stream *stream;
    rnnstream_info info;
    SF_INFO format = {0};
    fail_if(argc < 4 ? "Usage: denoise MODEL NOISY CLEAN [KNOB ...]" : NULL);
    check(rnnstream_load(argv[1], &model));
    check(rnnstream_describe(model, &info));
    fail_if(info.delay == SIZE_MAX || info.input_size != info.output_size ? "It is not from samples to samples." : NULL);
    fail_if((size_t)argc != 4 + info.given_size ? "Give one number for each of the model's knobs." : NULL);

    SNDFILE *file = sf_open(argv[2], SFM_READ, &format);
    fail_if(file ? NULL : sf_strerror(NULL));
    size_t channels = format.channels, block = info.input_size;
    float *audio = zeros(format.frames * channels), *frame = zeros(block * channels);
    size_t count = sf_readf_float(file, audio, format.frames);
    sf_close(file);
    double rate = info.sample_rate ? (double)info.sample_rate : format.samplerate;
    size_t inner = (size_t)(count * rate / format.samplerate) + 1, steps = (inner + info.delay) / block + 1;
    float *samples = resampled(audio, count, format.samplerate, steps * block, rate, channels);

    /* Each channel is a row of one batch. In a plugin, this loop's body is the audio callback. */
    float *knobs = zeros(channels * info.given_size);
    for (size_t i = 0; i < channels * info.given_size; i++) knobs[i] = strtof(argv[4 + i % info.given_size], NULL);
    check(rnnstream_open_batch(model, channels, &stream));
    check(rnnstream_give(stream, knobs, channels * info.given_size));
    for (float *at = samples; at < samples + steps * block * channels; at += block * channels) {
        for (size_t i = 0; i < block * channels; i++) frame[i % channels * block + i / channels] = at[i];
        check(rnnstream_process(stream, frame, frame, 1));
        for (size_t i = 0; i < block * channels; i++) at[i] = frame[i % channels * block + i / channels];
    }

    float *clean = resampled(samples + info.delay * channels, inner, rate, count, format.samplerate, channels);
    format.format = SF_FORMAT_RF64 | SF_FORMAT_FLOAT;
    file = sf_open(argv[3], SFM_WRITE, &format);
    fail_if(file ? NULL : sf_strerror(NULL));
    sf_command(file, SFC_RF64_AUTO_DOWNGRADE, NULL, SF_TRUE);
    fail_if((size_t)sf_writef_float(file, clean, count) != count || sf_close(file) ? "Cannot write the result." : NULL);
    free(audio), free(frame), free(samples), free(knobs), free(clean);
    rnnstream_close(stream);
    rnnstream_free(model);
    return 0;
}
