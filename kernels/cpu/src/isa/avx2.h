// The primitives that AVX2 and AVX-VNNI share.
#pragma once
#include "lookup_x86.h"

INLINE vf fmadd(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vf larger(vf a, vf b) { return _mm256_max_ps(a, b); }
INLINE vf load_f16(const void *p) { return _mm256_cvtph_ps(_mm_loadu_si128(p)); }
INLINE vu load_u16(const void *p) { return (vu)_mm256_cvtepu16_epi32(_mm_loadu_si128(p)); }
INLINE vi scale_halves(vi a, vi b) { return (vi)_mm256_mulhrs_epi16((__m256i)a, (__m256i)b); }

INLINE vu lookup(const uint8_t table[16], vu bytes) {
    return (vu)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)),
                                   (__m256i)bytes);
}

INLINE void lookup_halves(const uint16_t *table, int entries, const vu *x, vu *out) {
    insert_halves(table, x, out);
}
