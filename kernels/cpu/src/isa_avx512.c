// AVX-512 with VNNI. The tests define EMULATE_AVX512 and supply the intrinsics, to check it on any x86 CPU.
#if defined(__x86_64__)
#include "abi.h"

#ifndef EMULATE_AVX512
#include <immintrin.h>
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512bw,avx512dq,avx512vl,avx512vnni,fma,f16c"))), \
                             apply_to = function)
#else
#pragma GCC target("avx512bw,avx512dq,avx512vl,avx512vnni,fma,f16c")
#endif
#endif

#define ISA isa_avx512
#define LANES 16
#define TOKENS 6 // 12 partial sums and 12 totals leave 8 registers for operands
#define PARTIAL_BITS 32
#define SIGNED_BIAS 128
#include "vector.h"

INLINE vf fmadd(vf a, vf b, vf c) { return (vf)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)c); }
INLINE vf load_f16(const void *p) { return (vf)_mm512_cvtph_ps(_mm256_loadu_si256(p)); }
INLINE vu load_u16(const void *p) { return (vu)_mm512_cvtepu16_epi32(_mm256_loadu_si256(p)); }
INLINE vi load_i8(const void *p) { return (vi)_mm512_cvtepi8_epi32(_mm_loadu_si128(p)); }
INLINE vi dot(vi partial, vi w, vi a) {
    return (vi)_mm512_dpbusd_epi32((__m512i)partial, (__m512i)w, (__m512i)a);
}
INLINE vi dot_signed(vi partial, vi w, vi a) { return dot(partial, w, a); }
INLINE vi dot_halves(vi total, vi a, vi b) {
    return (vi)_mm512_dpwssd_epi32((__m512i)total, (__m512i)a, (__m512i)b);
}
INLINE vi fold(vi total, vi partial, vi scale) { return total + partial * scale; }
INLINE vi fold_unscaled(vi total, vi partial) { return total + partial; }
INLINE vi fold_scale(vi scale) { return scale; }

INLINE vu lookup(const uint8_t table[16], vu bytes) {
    return (vu)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)),
                                   (__m512i)bytes);
}

#include "isa.h"

#if defined(__clang__) && !defined(EMULATE_AVX512)
#pragma clang attribute pop
#endif
#endif
