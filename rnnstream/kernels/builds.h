/* Each build of the kernels has one public function, which fills a table. A build that is absent stands for another. */
#if !defined(__x86_64__)
#define rnnstream_avx2_float32 rnnstream_baseline_float32
#define rnnstream_avx512_float32 rnnstream_baseline_float32
#define rnnstream_avx512vnni_float32 rnnstream_baseline_float32
#define rnnstream_avx2_float64 rnnstream_baseline_float64
#define rnnstream_avx512_float64 rnnstream_baseline_float64
#endif
#if !(defined(__aarch64__) && defined(__linux__))
#define rnnstream_dotprod_float32 rnnstream_baseline_float32
#endif
#ifndef RS_PORTABLE16
#define RS_PORTABLE16 0
#define rnnstream_portable16_float32 rnnstream_baseline_float32
#define rnnstream_portable16_float64 rnnstream_baseline_float64
#endif
typedef void rnnstream_build(void *table);
rnnstream_build rnnstream_baseline_float32, rnnstream_avx2_float32, rnnstream_avx512_float32;
rnnstream_build rnnstream_avx512vnni_float32, rnnstream_dotprod_float32, rnnstream_portable16_float32;
rnnstream_build rnnstream_baseline_float64, rnnstream_avx2_float64, rnnstream_avx512_float64;
rnnstream_build rnnstream_portable16_float64;
