// The primitives that AVX2 and AVX-VNNI share.
#pragma once

INLINE vf fmadd(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vf load_f16(const void *p) { return _mm256_cvtph_ps(_mm_loadu_si128(p)); }
INLINE vu load_u16(const void *p) { return (vu)_mm256_cvtepu16_epi32(_mm_loadu_si128(p)); }
INLINE vi scale_halves(vi a, vi b) { return (vi)_mm256_mulhrs_epi16((__m256i)a, (__m256i)b); }

INLINE vu lookup(const uint8_t table[16], vu bytes) {
    return (vu)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)),
                                   (__m256i)bytes);
}

// Inserting entries from memory is faster than gathering them, and than storing them one by one.
// The indices are volatile, or compilers would extract them from a vector.
INLINE __m128i lookup_eight(const uint16_t *table, const volatile uint32_t *pairs) {
    __m128i found = _mm_setzero_si128();
    uint32_t pair;
#define INSERT_PAIR(i) \
    pair = pairs[i]; \
    found = _mm_insert_epi16(found, (int16_t)table[pair & 0xffff], 2 * i); \
    found = _mm_insert_epi16(found, (int16_t)table[pair >> 16], 2 * i + 1)
    INSERT_PAIR(0);
    INSERT_PAIR(1);
    INSERT_PAIR(2);
    INSERT_PAIR(3);
#undef INSERT_PAIR
    return found;
}

INLINE void lookup_halves(const uint16_t *table, int entries, const vu *x, vu *out) {
    UNROLLED_FOR (int i = 0; i < LOOKUP_BATCH; i++) {
        const uint32_t *pairs = (const uint32_t *)(x + i);
        out[i] = (vu)_mm256_set_m128i(lookup_eight(table, pairs + 4), lookup_eight(table, pairs));
    }
}
