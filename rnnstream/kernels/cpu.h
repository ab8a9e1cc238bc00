/* What the processor offers, and its floating-point mode. */
#include <stdint.h>

#if defined(__x86_64__)
#include <xmmintrin.h>
#define HAS_DOTPROD 0
#define HAS(feature) (__builtin_cpu_init(), __builtin_cpu_supports(feature))
enum { FLUSH_SUBNORMALS = 0x8040 };
static inline uint64_t float_mode(void) { return _mm_getcsr(); }
static inline void set_float_mode(uint64_t mode) { _mm_setcsr((unsigned)mode); }
#elif defined(__aarch64__)
#define HAS(feature) 0
#if defined(__linux__)
#include <sys/auxv.h>
#define HAS_DOTPROD (getauxval(AT_HWCAP) & 1 << 20)
#else
#define HAS_DOTPROD 0 /* Apple's compiler puts it in the baseline */
#endif
enum { FLUSH_SUBNORMALS = 1 << 24 };
static inline uint64_t float_mode(void) { uint64_t mode; __asm__ volatile("mrs %0, fpcr" : "=r"(mode)); return mode; }
static inline void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#else
#error "rnnstream supports x86-64 and aarch64"
#endif

static inline int has_avx2(void) { return HAS("avx2") && HAS("fma"); }
static inline int has_avx512(void) { return HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl"); }
static inline int has_vnni(void) { return has_avx512() && HAS("avx512vnni"); }
static inline int has_dotprod(void) { return HAS_DOTPROD != 0; }
static inline void fetch_line(const void *p) { __builtin_prefetch(p); }
static inline int try_claim(int *flag) { return !__atomic_exchange_n(flag, 1, __ATOMIC_ACQUIRE); }
static inline void release(int *flag) { __atomic_store_n(flag, 0, __ATOMIC_RELEASE); }
static inline int is_set(int *flag) { return __atomic_load_n(flag, __ATOMIC_RELAXED); }
static inline void set_flag(int *flag) { __atomic_store_n(flag, 1, __ATOMIC_RELAXED); }
static inline int published(int *number) { return __atomic_load_n(number, __ATOMIC_ACQUIRE); }
static inline void publish(int *number, int value) { __atomic_store_n(number, value, __ATOMIC_RELEASE); }
static inline long take_ticket(long *counter) { return __atomic_fetch_add(counter, 1, __ATOMIC_ACQ_REL); }
