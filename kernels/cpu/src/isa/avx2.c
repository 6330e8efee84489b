// AVX2 has no four-way dot product. Partial sums are pairs of 16-bit halves, which take several `dot`s of
// narrow weights before they could overflow; the fold widens them and applies the scale in one instruction.
#if defined(__x86_64__)
#include "../runtime/base.h"

#include <immintrin.h>
BEGIN_TARGET("avx2,fma,f16c")

#define ISA isa_avx2
#define LANES 8
#define REGISTERS 16
#define TOKENS 4
#define FEW 4
#define PARTIAL_BITS 16
#define SIGNED_BIAS 0
#define LOOKUP_BATCH 16
#include "avx2.h"

// GCC takes a sum from where it lies. Given the same choice, clang would always put it in memory first.
#ifdef __clang__
#define SUM_IN "x"
#else
#define SUM_IN "xm"
#endif

// Written out because compilers regroup chains of integer additions, and then run out of registers.
#define MULTIPLY_ADD(multiply, add, sum, a, b) \
    vi term, result; \
    __asm__ volatile(multiply " %2, %1, %0" : "=x"(term) : "x"(a), "x"(b)); \
    if (__builtin_constant_p(sum[0]) && !sum[0]) return term; \
    __asm__ volatile(add " %2, %1, %0" : "=x"(result) : "x"(term), SUM_IN(sum)); \
    return result

INLINE vi dot(vi partial, vi w, vi a) { MULTIPLY_ADD("vpmaddubsw", "vpaddw", partial, w, a); }

INLINE vi dot_signed(vi partial, vi w, vi a) {
    return dot(partial, (vi)_mm256_abs_epi8((__m256i)w), (vi)_mm256_sign_epi8((__m256i)a, (__m256i)w));
}

INLINE vi dot_halves(vi total, vi a, vi b) { MULTIPLY_ADD("vpmaddwd", "vpaddd", total, a, b); }
INLINE vi fold(vi total, vi partial, vi scale) { return dot_halves(total, partial, scale); }
INLINE vi fold_unscaled(vi total, vi partial) { return dot_halves(total, partial, splat_i(0x10001)); }

INLINE vi fold_scale(vi scale) {
    const vu low_half_twice = 0x01000100 + 0x04040404 * (vu){0, 1, 2, 3, 0, 1, 2, 3};
    return (vi)_mm256_shuffle_epi8((__m256i)scale, (__m256i)low_half_twice);
}

#include "../ops/run.h"
END_TARGET
#endif
