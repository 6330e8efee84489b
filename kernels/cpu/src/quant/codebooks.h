// The codebook types: IQ1, IQ2 and IQ3. An index names an entry of a grid, which gives the magnitudes of
// eight weights (four in IQ3), and a bit for each weight gives its sign. recode.h packs them all into one
// shape:
//
//   d | scales: a nibble for each group | the indices' low bytes | their high bits | signs
//
// That is at most 8% more than the file's size. A slab is expanded, in the L1 cache, to a coded format of
// formats.h. IQ3_S has the most to look up, and expanded it is only 22% larger, so it is expanded once, as it
// is packed. The indices go through the grid as 16-bit halves, two to a lane: a *pair*.
//
// A grid entry is four nibbles, for elements 0, 2, 1 and 3 of a quad. A nibble holds the element's level in
// IQ3. Otherwise it holds two levels of two bits, for that element of the entry's first quad and of its
// second.
#pragma once
#include "formats.h"

typedef struct {
    int coded;            // the format that it expands to
    int entries, indices; // in the grid, and in a block
    int high_bits;        // kept for each index, above its low byte
    bool has_signs;       // IQ1 has none. The top high bit says whether an eighth is added or taken away
    float unit;           // a weight is d * unit * (2 * scale + 1) * (values[nibble] - offset)
    uint8_t values[16];   // by nibble: the level, with the sign in bit 3
} Codebook;

// clang-format off
#define CODEBOOK_TYPES(X) X(IQ1_S) X(IQ1_M) X(IQ2_XXS) X(IQ2_XS) X(IQ2_S) X(IQ3_XXS)
#define SIGNED(o, a, b, c, d, e, f, g, h) \
    {o + a, o + b, o + c, o + d, o + e, o + f, o + g, o + h, o - a, o - b, o - c, o - d, o - e, o - f, o - g, o - h}
// With levels of two bits, bit 2 of a nibble is another weight's, and must make no difference.
#define IQ2_VALUES SIGNED(CODED_OFFSET, 8, 25, 43, 0, 8, 25, 43, 0)
// The offset + 8 * (-1, 0 or 1) ± 1.
#define IQ1_VALUES(o) {o - 7, o + 1, o + 9, o, o - 7, o + 1, o + 9, o, o - 9, o - 1, o + 7, o, o - 9, o - 1, o + 7, o}
// clang-format on

static const Codebook CODEBOOKS[TYPES] = {
    [IQ1_S] = {CODED_32, 2048, 32, 4, false, 0.125f, IQ1_VALUES(CODED_OFFSET)},
    [IQ1_M] = {CODED_16, 2048, 32, 4, false, 0.125f, IQ1_VALUES(CODED_OFFSET)},
    [IQ2_XXS] = {CODED_32, 256, 32, 0, true, 0.125f, IQ2_VALUES},
    [IQ2_XS] = {CODED_16, 512, 32, 1, true, 0.125f, IQ2_VALUES},
    [IQ2_S] = {CODED_16, 1024, 32, 2, true, 0.125f, IQ2_VALUES},
    [IQ3_XXS] = {CODED_32, 256, 64, 0, true, 0.5f, SIGNED(CODED_OFFSET, 2, 6, 10, 14, 18, 22, 26, 31)},
    [IQ3_S] = {IQ3_S, 512, 64, 1, true, 1, SIGNED(16, 1, 3, 5, 7, 9, 11, 13, 15)},
};

// Where the fields of a packed block begin, and its size.
INLINE int groups_of(int type) { return SLAB / BLOCKS[CODEBOOKS[type].coded].group; }
INLINE int lows_at(int type) { return CODED_SCALES + groups_of(type) / 2; }
INLINE int highs_at(int type) { return lows_at(type) + CODEBOOKS[type].indices; }
INLINE int signs_at(int type) {
    return highs_at(type) + CODEBOOKS[type].indices * CODEBOOKS[type].high_bits / 8;
}
INLINE int codebook_bytes(int type) { return signs_at(type) + CODEBOOKS[type].has_signs * SLAB / 8; }

// Reads a pair's high bits, into bit 8 onwards of each half. The other bits are left to be masked.
INLINE vu high_bits_of(int type, const uint8_t *b, int pair) {
    const int at = pair * CODEBOOKS[type].high_bits;
    const vu word = words(b, highs_at(type) + at / 16 * 4);
    return at % 16 > 8 ? word >> (at % 16 - 8) : word << (8 - at % 16);
}

INLINE vu indices_of(int type, const uint8_t *b, int pair) {
    const vu lows = words(b, lows_at(type) + pair / 2 * 4) >> pair % 2 * 8 & EACH_HALF(0xff);
    if (!CODEBOOKS[type].high_bits) return lows;
    return lows | (high_bits_of(type, b, pair) & EACH_HALF(CODEBOOKS[type].entries - 256));
}

// Reads the signs of an expanded word, into bit 3 of each nibble.
INLINE vu signs_of(int type, const uint8_t *b, int word) {
    if (CODEBOOKS[type].has_signs) return words(b, signs_at(type) + word / 4 * 4) << (3 - word % 4);
    const vu high = high_bits_of(type, b, word / 2);
    return ((vu)((vi)(high << 20) >> 31) & EACH_BYTE(0x0f)) | ((vu)((vi)(high << 4) >> 31) & EACH_BYTE(0xf0));
}

// Expands one stream's block.
INLINE void expand_block(int type, const uint8_t *b, const uint16_t *restrict grid, uint8_t *restrict out) {
    const int pairs = CODEBOOKS[type].indices / 2, words_each = SLAB / 8 / pairs;
    const int lines = CEIL_DIV(codebook_bytes(type) * LANES, LINE);
    const uint32_t levels = words_each == 1 ? EACH_BYTE(0x77) : EACH_BYTE(0x33);
    memcpy(out, b, lows_at(type) * LANES);
    UNROLLED_FOR (int first = 0; first < pairs; first += LOOKUP_BATCH) {
        vu indices[LOOKUP_BATCH], found[LOOKUP_BATCH];
        UNROLLED_FOR (int i = 0; i < LOOKUP_BATCH; i++) indices[i] = indices_of(type, b, first + i);
        lookup_halves(grid, CODEBOOKS[type].entries, indices, found);
        UNROLLED_FOR (int i = 0, pair = first; i < LOOKUP_BATCH; i++, pair++) {
            UNROLLED_FOR (int line = pair * lines / pairs; line < (pair + 1) * lines / pairs; line++)
                fetch_ahead(b + line * LINE);
            // Afterwards byte k has element k: of the first entry in its low nibble, of the second in its
            // high.
            const vu swapped = (found[i] ^ found[i] >> 12) & 0xf0f0,
                     both = found[i] ^ swapped ^ swapped << 12;
            UNROLLED_FOR (int k = 0, word = pair * words_each; k < words_each; k++, word++)
                put_word(out, lows_at(type) + 4 * word,
                         (both >> 2 * k & levels) | (signs_of(type, b, word) & ~levels));
        }
    }
}
