// Transposes weights from the file's layout to the one that formats.h draws.
#pragma once
#include "formats.h"

// Q1_0 keeps value 4j + k at bit 4j + k, and so do Q5_0 and Q5_1 its fifth bit. `quad` wants it in byte k, at
// bit j.
INLINE void spread_bits(uint8_t *plane) {
    vu bits = load_u32(plane), spread = {0};
    for (int k = 0; k < 4; k++) {
        vu x = bits >> k & 0x11111111;
        x = (x | x >> 3) & 0x03030303;
        x = (x | x >> 6) & 0x000f000f;
        spread |= ((x | x >> 12) & 0xff) << 8 * k;
    }
    memcpy(plane, &spread, sizeof spread);
}

// The same for Q2_0's pairs of bits: pair k of byte j changes places with pair j of byte k.
INLINE void spread_pairs(uint8_t *plane) {
    vu x = load_u32(plane), differ = (x ^ x >> 6) & 0x00cc00cc;
    x ^= differ ^ differ << 6, differ = (x ^ x >> 12) & 0x0000f0f0;
    put_word(plane, 0, x ^ differ ^ differ << 12);
}

// Q6_K keeps low nibbles and high pairs apart. Whole values take fewer instructions to read: three quads
// go in the low six bits of three words, and a fourth in their top two.
static void regroup_six_bits(const uint8_t *b, uint8_t *to) {
    UNROLLED_FOR (int first = 0; first < SLAB / 4; first += 4) {
        vu q[4];
        UNROLLED_FOR (int k = 0, step = first / 16, half = first / 8 % 2, j = first % 8; k < 4; k++, j++)
            q[k] =
                field(words(b, step / 2 * 64 + half * 32 + 4 * j) >> step % 2 * 4, 0, 4, 0) | K_PAIRS(128, 4);
        UNROLLED_FOR (int k = 0; k < 3; k++)
            store((float *)to + (first / 4 * 3 + k) * LANES, (vf)(q[k] | field(q[3], 2 * k, 2, 6)));
    }
}

typedef uint32_t Four __attribute__((vector_size(16)));

// Four words of four rows go to four planes.
INLINE void transpose(const uint8_t *const rows[4], int offset, uint8_t *to) {
    Four in[4];
    UNROLLED_FOR (int r = 0; r < 4; r++) memcpy(&in[r], rows[r] + offset, sizeof(Four));
    const Four a = SHUFFLE(Four, in[0], in[1], 0, 4, 1, 5), b = SHUFFLE(Four, in[2], in[3], 0, 4, 1, 5);
    const Four c = SHUFFLE(Four, in[0], in[1], 2, 6, 3, 7), d = SHUFFLE(Four, in[2], in[3], 2, 6, 3, 7);
    const Four out[4] = {SHUFFLE(Four, a, b, 0, 1, 4, 5), SHUFFLE(Four, a, b, 2, 3, 6, 7),
                         SHUFFLE(Four, c, d, 0, 1, 4, 5), SHUFFLE(Four, c, d, 2, 3, 6, 7)};
    UNROLLED_FOR (int i = 0; i < 4; i++) memcpy(to + (offset + 4 * i) * LANES, &out[i], sizeof(Four));
}

// Packs `count` 32-bit words of LANES rows from row `first`. Lanes past the last of `rows` repeat it.
static void pack_words(const uint8_t *from, int64_t row_bytes, int first, int rows, int count, uint8_t *to) {
    ROLLED_FOR (int lane = 0; lane < LANES; lane += 4) {
        const uint8_t *four[4];
        UNROLLED_FOR (int r = 0; r < 4; r++) four[r] = from + MIN(first + lane + r, rows - 1) * row_bytes;
        int o = 0;
        for (; o + 16 <= 4 * count; o += 16) transpose(four, o, to + 4 * lane);
        for (; o < 4 * count; o += 4)
            UNROLLED_FOR (int r = 0; r < 4; r++) memcpy(to + o * LANES + 4 * (lane + r), four[r] + o, 4);
    }
}

// The same for 16-bit floats.
static void pack_halves(const uint8_t *from, int64_t row_bytes, int first, int rows, int count, uint8_t *to) {
    for (int lane = 0; lane < LANES; lane++) {
        const uint8_t *row = from + MIN(first + lane, rows - 1) * row_bytes;
        for (int i = 0; i < count; i++) memcpy(to + 2 * (i * LANES + lane), row + 2 * i, 2);
    }
}

// Packs `blocks` blocks of a quantised type in the same way.
INLINE void pack_blocks(int type, const uint8_t *from, int64_t row_bytes, int first, int rows, int blocks,
                        uint8_t *to) {
    const Format f = BLOCKS[type];
    const int words_at = f.halves_at ? 0 : 2 * f.halves, words_end = words_at + f.bytes - 2 * f.halves;
    for (int block = 0; block < blocks; block++, from += f.bytes, to += f.bytes * LANES) {
        _Alignas(LINE) uint8_t unmoved[SLAB * LANES];
        uint8_t *b = f.tail_at ? unmoved : to;
        ROLLED_FOR (int lane = 0; lane < LANES; lane += 4) {
            const uint8_t *four[4];
            UNROLLED_FOR (int r = 0; r < 4; r++) {
                four[r] = from + MIN(first + lane + r, rows - 1) * row_bytes;
                if (rows > 1) prefetch(four[r] + TILE * row_bytes, f.bytes);
                UNROLLED_FOR (int o = f.halves_at; o < f.halves_at + 2 * f.halves; o += 2)
                    memcpy(b + o * LANES + 2 * (lane + r), four[r] + o, 2);
            }
            UNROLLED_FOR (int o = words_at; o < words_end; o += 16)
                transpose(four, MIN(o, words_end - 16), b + 4 * lane);
        }
        if (type == Q5_0 || type == Q5_1) spread_bits(b + words_at * LANES);
        for (int o = words_at; f.block < SLAB && f.bits == 2 && o < words_end; o += 4)
            if (type == Q1_0) spread_bits(b + o * LANES);
            else spread_pairs(b + o * LANES);
        if (type == Q6_K) regroup_six_bits(b, to + moved(type, 0) * LANES);
        else if (f.tail_at) memcpy(to + moved(type, 0) * LANES, b, f.tail_at * LANES);
        if (f.tail_at) memcpy(to, b + f.tail_at * LANES, (f.bytes - f.tail_at) * LANES);
    }
}
