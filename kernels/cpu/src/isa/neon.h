// The primitives of NEON with the dot product.
#pragma once

#define LANES 4
#define REGISTERS 32
#define TOKENS 6 // 12 partial sums and 12 totals leave 8 registers for operands
#define FEW 4
#define OWN_HALF_SUMS
#define PARTIAL_BITS 32
#define SIGNED_BIAS 0
#include "vector.h"

INLINE vf fmadd(vf a, vf b, vf c) { return vfmaq_f32(c, a, b); }
INLINE vf larger(vf a, vf b) { return choose(a > b, a, b); }
INLINE uint16x4_t load_halves(const void *p) { return vreinterpret_u16_u8(vld1_u8(p)); }
INLINE vf load_f16(const void *p) { return vcvt_f32_f16(vreinterpret_f16_u16(load_halves(p))); }
INLINE vu load_u16(const void *p) { return vmovl_u16(load_halves(p)); }

// Where the baseline lacks an instruction, gcc's assembler must be told of it. The instructions are written
// out, because compilers disagree on how one file may enable their intrinsics.
#ifdef __clang__
#define ARCHITECTURE
#else
#define ARCHITECTURE ".arch armv8.2-a+dotprod" MORE_FEATURES "\n\t"
#endif

// Unsigned weights are all below 128, so the signed instruction serves both.
INLINE vi dot(vi partial, vi w, vi a) {
    __asm__(ARCHITECTURE "sdot %0.4s, %1.16b, %2.16b" : "+w"(partial) : "w"(w), "w"(a));
    return partial;
}

// The same, with one lane of `a` in place of all four. This and `fold` are volatile, or compilers would
// reorder them and run out of registers.
#define DOT_BY_LANE(n) \
    if (lane == n) \
    __asm__ volatile(ARCHITECTURE "sdot %0.4s, %1.16b, %2.4b[" #n "]" : "+w"(partial) : "w"(w), "w"(a))
INLINE vi dot_by_lane(vi partial, vi w, vi a, int lane) {
    DOT_BY_LANE(0);
    DOT_BY_LANE(1);
    DOT_BY_LANE(2);
    DOT_BY_LANE(3);
    return partial;
}

INLINE vi dot_signed(vi partial, vi w, vi a) { return dot(partial, w, a); }

INLINE vi dot_halves(vi total, vi a, vi b) {
    int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
    return total + vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}

typedef struct {
    vi low, high; // the products of the first four halves, and of the last four
} HalfSums;

INLINE HalfSums add_halves(HalfSums sums, vi a, vi b) {
    int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
    return (HalfSums){vmlal_s16(sums.low, vget_low_s16(x), vget_low_s16(y)), vmlal_high_s16(sums.high, x, y)};
}

INLINE vi total_halves(HalfSums sums) { return vpaddq_s32(sums.low, sums.high); }
INLINE vi scale_halves(vi a, vi b) { return (vi)vqrdmulhq_s16((int16x8_t)a, (int16x8_t)b); }

INLINE vi fold(vi total, vi partial, vi scale) {
    __asm__ volatile("mla %0.4s, %1.4s, %2.4s" : "+w"(total) : "w"(partial), "w"(scale));
    return total;
}
INLINE vi fold_unscaled(vi total, vi partial) { return total + partial; }
INLINE vi fold_scale(vi scale) { return scale; }
INLINE vu lookup(const uint8_t table[16], vu bytes) {
    return (vu)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)bytes);
}
