/* One vector type and its one-line primitives. The compiler flags choose the instruction set,
   RS_DOUBLE the precision, and RS_PORTABLE_BYTES a width for the portable primitives. */
#include <stdint.h>
#include <string.h>

#if defined(RS_PORTABLE_BYTES)
#define VECTOR_BYTES RS_PORTABLE_BYTES
#elif defined(__AVX512F__)
#define VECTOR_BYTES 64
#define X86(name) _mm512_##name
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#define X86(name) _mm256_##name
#elif defined(__SSE2__)
#define VECTOR_BYTES 16
#define X86(name) _mm_##name
#elif defined(__aarch64__)
#define VECTOR_BYTES 16
#define NEON
#else
#define VECTOR_BYTES 16
#endif

#ifdef RS_DOUBLE
typedef double real;
typedef int64_t whole;
#define X86_REAL(name) X86(name##_pd)
#define NEON_REAL(name) name##q_f64
#else
typedef float real;
typedef int32_t whole;
#define X86_REAL(name) X86(name##_ps)
#define NEON_REAL(name) name##q_f32
#endif

enum { DOUBLE = sizeof(real) == 8, LANES = VECTOR_BYTES / sizeof(real) };
#if VECTOR_BYTES == 64 || defined(NEON)
enum { REGISTERS = 32 };
#else
enum { REGISTERS = 16 };
#endif

typedef real vec __attribute__((vector_size(VECTOR_BYTES)));
typedef real unaligned_vec __attribute__((vector_size(VECTOR_BYTES), aligned(2), may_alias));
typedef whole bits __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t ints __attribute__((vector_size(VECTOR_BYTES)));
typedef int16_t shorts __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef int32_t aliased_int __attribute__((may_alias));
#define PRIMITIVE static inline __attribute__((always_inline))

PRIMITIVE vec load(const real *p) { return *(const unaligned_vec *)p; }
PRIMITIVE void store(real *p, vec v) { *(unaligned_vec *)p = v; }
PRIMITIVE void prefetch(const void *p) { __builtin_prefetch(p, 0, 3); }
PRIMITIVE vec splat(real s) { return s - (vec){0}; }
PRIMITIVE real lane(vec v, int i) { return v[i]; }
PRIMITIVE bits as_bits(vec v) { return (bits)v; }
PRIMITIVE vec as_vec(bits b) { return (vec)b; }
PRIMITIVE vec to_real(bits b) { return __builtin_convertvector(b, vec); }
PRIMITIVE bits less(vec a, vec b) { return (bits)(a < b); }
PRIMITIVE bits equal(vec a, vec b) { return (bits)(a == b); }
PRIMITIVE vec pick(bits m, vec a, vec b) { return (vec)((m & (bits)a) | (~m & (bits)b)); }
PRIMITIVE vec magnitude(vec v) { return (vec)((bits)v & ~(bits)splat(-0.0)); }
static const whole LANE_NUMBERS[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
PRIMITIVE bits lane_numbers(void) { return (bits)load((const real *)LANE_NUMBERS); }
PRIMITIVE bits lanes_with(int bit) { return (bits)((lane_numbers() & bit) != 0); }
#if defined(__clang__)
PRIMITIVE vec swap_lanes(vec v, int distance) { vec w; for (int i = 0; i < LANES; i++) w[i] = v[i ^ distance]; return w; }
#else
PRIMITIVE vec swap_lanes(vec v, int distance) { return __builtin_shuffle(v, lane_numbers() ^ distance); }
#endif
/* int16 products: each 32-bit lane holds two int16 factors, or one sum. */
PRIMITIVE ints splat_pair(const real *p) { return *(const aliased_int *)p - (ints){0}; }
PRIMITIVE ints as_ints(vec v) { return (ints)v; }
PRIMITIVE vec sums_to_real(ints sums) { return to_real((bits)sums); }
PRIMITIVE void store_low_halves(int16_t *p, vec v) { *(shorts *)p = __builtin_convertvector((bits)v, shorts); }

/* at_least and at_most keep a NaN in `v`. */
#if defined(X86)
#include <immintrin.h>
typedef long long longs __attribute__((vector_size(VECTOR_BYTES)));
PRIMITIVE vec at_least(vec v, vec low) { return X86_REAL(max)(low, v); }
PRIMITIVE vec at_most(vec v, vec high) { return X86_REAL(min)(high, v); }
PRIMITIVE vec root(vec v) { return X86_REAL(sqrt)(v); }
#if defined(__AVX512VNNI__)
PRIMITIVE ints dot_pairs(ints a, ints b, ints sum) { __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "vm"(b)); return sum; }
#else
PRIMITIVE ints dot_pairs(ints a, ints b, ints sum) { return sum + (ints)X86(madd_epi16)((longs)a, (longs)b); }
#endif
#elif defined(NEON)
#include <arm_neon.h>
PRIMITIVE vec at_least(vec v, vec low) { return NEON_REAL(vmax)(v, low); }
PRIMITIVE vec at_most(vec v, vec high) { return NEON_REAL(vmin)(v, high); }
PRIMITIVE vec root(vec v) { return NEON_REAL(vsqrt)(v); }
PRIMITIVE ints dot_pairs(ints a, ints b, ints sum) { return sum + vpaddq_s32(vmull_s16(vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b)), vmull_high_s16((int16x8_t)a, (int16x8_t)b)); }
#else
PRIMITIVE vec at_least(vec v, vec low) { return pick(less(v, low), low, v); }
PRIMITIVE vec at_most(vec v, vec high) { return pick(less(high, v), high, v); }
PRIMITIVE vec root(vec v) { for (int i = 0; i < LANES; i++) v[i] = __builtin_sqrt(v[i]); return v; }
PRIMITIVE ints dot_pairs(ints a, ints b, ints sum) { return sum + (a >> 16) * (b >> 16) + (a << 16 >> 16) * (b << 16 >> 16); }
#endif

/* int8 products: each lane holds four factors. BYTE_OFFSET is added to the weights, since x86 wants one side unsigned. */
typedef int8_t bytes __attribute__((vector_size(LANES), aligned(1), may_alias));
typedef int16_t halves __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t unsigned_halves __attribute__((vector_size(VECTOR_BYTES)));
PRIMITIVE void store_low_bytes(int8_t *p, vec v) { *(bytes *)p = __builtin_convertvector((bits)v, bytes); }
PRIMITIVE ints splat_int(int32_t n) { return n - (ints){0}; }
#if defined(X86) && defined(__AVX512VNNI__)
enum { BYTE_OFFSET = 128 };
PRIMITIVE ints dot_quads(ints a, ints w, ints sum) { __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(a)); return sum; }
#elif defined(X86) && VECTOR_BYTES == 32
/* No factor is -128, so with the sign moved over to `w` a pair's sum cannot saturate. */
enum { BYTE_OFFSET = 0 };
PRIMITIVE ints byte_pairs(ints a, ints w) { return (ints)X86(maddubs_epi16)(X86(abs_epi8)((longs)a), X86(sign_epi8)((longs)w, (longs)a)); }
PRIMITIVE ints dot_quads(ints a, ints w, ints sum) { return dot_pairs(byte_pairs(a, w), splat_int(0x10001), sum); }
#elif defined(NEON) && defined(__ARM_FEATURE_DOTPROD)
enum { BYTE_OFFSET = 0 };
PRIMITIVE ints dot_quads(ints a, ints w, ints sum) { return vdotq_s32(sum, (int8x16_t)a, (int8x16_t)w); }
#else
enum { BYTE_OFFSET = 0 };
PRIMITIVE ints odd_bytes(ints v) { return (ints)((halves)v >> 8); }
PRIMITIVE ints even_bytes(ints v) { return odd_bytes((ints)((unsigned_halves)v << 8)); }
PRIMITIVE ints dot_quads(ints a, ints w, ints sum) { return dot_pairs(odd_bytes(a), odd_bytes(w), dot_pairs(even_bytes(a), even_bytes(w), sum)); }
#endif

/* Contraction is off in the build, so this is the only fused operation and every inlined copy rounds alike. */
#if defined(X86) && defined(__FMA__)
PRIMITIVE vec muladd(vec a, vec b, vec c) { return X86_REAL(fmadd)(a, b, c); }
#elif defined(NEON)
PRIMITIVE vec muladd(vec a, vec b, vec c) { return NEON_REAL(vfma)(c, a, b); }
#else
PRIMITIVE vec muladd(vec a, vec b, vec c) { return a * b + c; }
#endif

/* The first n lanes, touching no memory beyond them; the other lanes load as zero. */
static const whole HALF_SET[32] = {-1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1};
PRIMITIVE bits first_lanes(int n) { return (bits)load((const real *)(HALF_SET + 16 - n)); }
#if defined(X86) && VECTOR_BYTES == 64
PRIMITIVE vec load_part(const real *p, int n) { return X86_REAL(maskz_loadu)((1u << n) - 1, p); }
PRIMITIVE void store_part(real *p, vec v, int n) { X86_REAL(mask_storeu)(p, (1u << n) - 1, v); }
#else
#if defined(X86) && VECTOR_BYTES == 32
PRIMITIVE vec load_part(const real *p, int n) { return X86_REAL(maskload)(p, (longs)first_lanes(n)); }
#else
PRIMITIVE vec load_part(const real *p, int n) { vec v = {0}; for (int i = 0; i < LANES; i++) if (i < n) v[i] = p[i]; return v; }
#endif
PRIMITIVE void store_part(real *p, vec v, int n) { for (int i = 0; i < LANES; i++) if (i < n) p[i] = v[i]; }
#endif
