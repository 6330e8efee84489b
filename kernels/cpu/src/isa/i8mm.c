// NEON with Armv8.6's int8 matrix multiply: Apple's M2 and later, and Graviton from its third generation.
#include "../runtime/base.h"
#if defined(__aarch64__) && HAS_RECENT_ASSEMBLER

#include <arm_neon.h>
#ifdef __clang__
BEGIN_TARGET("dotprod,i8mm")
#endif

#define ISA isa_i8mm
#define MORE_FEATURES "+i8mm"
#include "neon.h"

// `smmla` multiplies two rows of eight weights by two rows of eight activations. So while two rows of
// activations run together, their partial sums are interleaved: a vector has two weight rows of both.
#define PAIRED_ROWS

INLINE void interleave(vi *a, vi *b) {
    const vi low = vzip1q_s32(*a, *b);
    *b = vzip2q_s32(*a, *b), *a = low;
}

INLINE void deinterleave(vi *a, vi *b) {
    const vi even = vuzp1q_s32(*a, *b);
    *b = vuzp2q_s32(*a, *b), *a = even;
}

INLINE vi dot_paired(vi partial, vi w, const int8_t *first, const int8_t *second) {
    const int8x16_t a = vcombine_s8(vld1_s8(first), vld1_s8(second));
    __asm__(ARCHITECTURE "smmla %0.4s, %1.16b, %2.16b" : "+w"(partial) : "w"(w), "w"(a));
    return partial;
}

#include "../ops/run.h"
END_TARGET
#endif
