// Looks up a codebook's entries one at a time, where x86 has no permutation that is wide enough.
#pragma once
#include "vector.h"

#include <immintrin.h>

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

INLINE void insert_halves(const uint16_t *table, const vu *x, vu *out) {
    UNROLLED_FOR (int i = 0; i < LOOKUP_BATCH; i++) {
        union {
            __m256i parts[LANES / 8];
            vu whole;
        } found;
        UNROLLED_FOR (int j = 0; j < LANES / 8; j++) {
            const uint32_t *pairs = (const uint32_t *)(x + i) + 8 * j;
            found.parts[j] = _mm256_set_m128i(lookup_eight(table, pairs + 4), lookup_eight(table, pairs));
        }
        out[i] = found.whole;
    }
}
