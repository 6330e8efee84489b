// Packs the types whose fields must be rearranged as well as transposed. Each lane works on a row of its own.
//
//   IQ1, IQ2, IQ3   to the shape that codebooks.h draws
//   TQ1_0, PTQ1_0   to TQ2_0 and PQ2_0
//   MXFP4           the exponent becomes a bfloat16
//   NVFP4           a block of 64 becomes two of 32, and each 8-bit scale a float16
#pragma once
#include "codebooks.h"
#include "pack.h"

enum { BLOCK_WORDS = 28 }; // in the largest of these blocks, IQ3_S's

// Bytes in the file for each packed block.
static const int FILE_BYTES[TYPES] = {
    [IQ1_S] = 50,  [IQ1_M] = 56, [IQ2_XXS] = 66, [IQ2_XS] = 74, [IQ2_S] = 82,  [IQ3_XXS] = 98,
    [IQ3_S] = 110, [TQ1_0] = 54, [MXFP4] = 17,   [NVFP4] = 18,  [PTQ1_0] = 28,
};

// Reads `count` bits of a transposed block, from `bit` bits after `byte`.
INLINE vu take(const vu *block, int byte, int bit, int count) {
    const int at = 8 * byte + bit, shift = at % 32;
    vu x = block[at / 32] >> shift;
    if (shift + count > 32) x |= block[at / 32 + 1] << (32 - shift);
    return count < 32 ? x & ((1u << count) - 1) : x;
}

// Reads index `i`. In IQ1, bit 11 is the sign of the eighth.
INLINE vu file_index(int type, const vu *b, int i) {
    switch (type) {
    case IQ1_S:
        return take(b, 2 + i, 0, 8) | take(b, 34 + i / 4 * 2, i % 4 * 3, 3) << 8 |
               take(b, 34 + i / 4 * 2, 15, 1) << 11;
    case IQ1_M: return take(b, i, 0, 8) | take(b, 32, 4 * i, 4) << 8;
    case IQ2_XXS: return take(b, 2 + i / 4 * 8 + i % 4, 0, 8);
    case IQ2_XS: return take(b, 2 + 2 * i, 0, 9);
    case IQ2_S: return take(b, 2 + i, 0, 8) | take(b, 66, 2 * i, 2) << 8;
    case IQ3_XXS: return take(b, 2 + i, 0, 8);
    default: return take(b, 2 + i, 0, 8) | take(b, 66, i, 1) << 8;
    }
}

// Reads the signs of weights 8i to 8i + 7. Where the file has seven, the eighth makes their count even.
INLINE vu file_signs(int type, const vu *b, int i) {
    if (type == IQ2_S || type == IQ3_S) return take(b, (type == IQ2_S ? 34 : 74) + i, 0, 8);
    const vu seven = type == IQ2_XS ? take(b, 2 + 2 * i, 9, 7)
                                    : take(b, type == IQ2_XXS ? 6 + i / 4 * 8 : 66 + i / 4 * 4, i % 4 * 7, 7);
    vu parity = seven ^ seven << 4;
    parity ^= parity << 2, parity ^= parity << 1;
    return seven | (parity & 0x80);
}

INLINE vu file_scale(int type, const vu *b, int group) {
    switch (type) {
    case IQ1_S: return take(b, 34 + 2 * group, 12, 3);
    case IQ1_M: return take(b, 48 + group / 4 * 2, group % 4 * 3, 3);
    case IQ2_XXS: return take(b, 6 + 8 * group, 28, 4);
    case IQ3_XXS: return take(b, 66 + 4 * group, 28, 4);
    default: return take(b, FILE_BYTES[type] - groups_of(type) / 2, 4 * group, 4);
    }
}

INLINE void recode_codebook(int type, const vu *b, uint8_t *to) {
    const Codebook c = CODEBOOKS[type];
    vu d = take(b, 0, 0, 16), out[BLOCK_WORDS] = {0};
    if (type == IQ1_M) // its nibbles top the four halves of scales
        d = take(b, 48, 12, 4) | take(b, 50, 12, 4) << 4 | take(b, 52, 12, 4) << 8 | take(b, 54, 12, 4) << 12;
#define WORD(offset) out[((offset) - CODED_SCALES) / 4]
    UNROLLED_FOR (int g = 0; g < groups_of(type); g++)
        WORD(CODED_SCALES + g / 8 * 4) |= file_scale(type, b, g) << (g % 4 * 8 + g / 4 % 2 * 4);
    FLAT_FOR (int i = 0; i < c.indices; i++) {
        const int pair = c.indices == 64 ? paired_word(i) : i / 2,
                  half = c.indices == 64 ? paired_half(i) : i % 2;
        const int at = pair * c.high_bits;
        const vu index = file_index(type, b, i);
        WORD(lows_at(type) + pair / 2 * 4) |= (index & 0xff) << (16 * half + pair % 2 * 8);
        if (c.high_bits) WORD(highs_at(type) + at / 16 * 4) |= index >> 8 << (16 * half + at % 16);
    }
    FLAT_FOR (int q = 0; q < c.has_signs * SLAB / 4; q++) {
        const vu by_byte = (file_signs(type, b, q / 2) >> q % 2 * 4 & 15) * 0x00204081 & EACH_BYTE(1);
        WORD(signs_at(type) + paired_word(q) / 4 * 4) |= by_byte << (paired_word(q) % 4 + 4 * paired_half(q));
    }
    put_halves(to, 0, d);
    memcpy(to + CODED_SCALES * LANES, out, (codebook_bytes(type) - CODED_SCALES) * LANES);
}

// Each byte is a base-3 fraction. Gives digit `n` of each.
INLINE vu trits(vu bytes, int n) {
    const uint16_t power = (const uint8_t[]){1, 3, 9, 27, 81}[n];
    const vuh x = (vuh)bytes;
    return (vu)(((x * power & 0xff) * 3 >> 8) | (((x >> 8) * power & 0xff) * 3 & 0x300));
}

// TQ1_0 has runs of 32, 16 and 4 bytes, and PTQ1_0 runs of half that. A run gives its bytes' first digits,
// then their next.
INLINE vu trit_quad(int type, const vu *b, int q) {
    const int words = type == TQ1_0 ? 8 : 4, second = 5 * words, third = second * 3 / 2;
    if (q < second) return trits(b[q % words], q / words);
    if (q < third) return trits(b[words + (q - second) % (words / 2)], (q - second) / (words / 2));
    if (type == TQ1_0) return trits(b[12], q - third);
    return (trits(b[6], 2 * (q - third)) & 0xffff) | trits(b[6], 2 * (q - third) + 1) << 16;
}

INLINE void recode_trits(int type, const vu *b, uint8_t *to) {
    put_halves(to, 0, take(b, FILE_BYTES[type] - 2, 0, 16));
    const int count = type == TQ1_0 ? 16 : 8;
    UNROLLED_FOR (int word = 0; word < count; word++) {
        vu four = {0};
        UNROLLED_FOR (int k = 0; k < 4; k++)
            four |= trit_quad(type, b, type == TQ1_0 ? word / 8 * 32 + 8 * k + word % 8 : 4 * word + k)
                    << 2 * k;
        put_word(to, 2 + 4 * word, four);
    }
}

// FP4_VALUES are doubled, so scales are halved. NVFP4's are unsigned E4M3, where 0x7f stands for zero.
INLINE void recode_fp4(int type, const vu *b, int part, uint8_t *to) {
    if (type == MXFP4) {
        const vu exponent = take(b, 0, 0, 8);
        put_halves(to, 0, (exponent - 1) << 7 & (vu)(exponent > 0));
    }
    for (int g = 0; type == NVFP4 && g < 2; g++) {
        const vu code = take(b, 2 * part + g, 0, 8), low = code & 0x7f;
        const vu tiny = ((vu)to_float((vi)low) >> 13) - ((112 + 10) << 10), normal = (low << 7) + (7 << 10);
        put_halves(to, 2 * g,
                   (vu)choose((vi)low < 8, (vf)tiny, (vf)normal) & (vu)(low != 0) & (vu)(code != 0x7f));
    }
    UNROLLED_FOR (int i = 0; i < 4; i++)
        put_word(to, 2 * BLOCKS[type].halves + 4 * i,
                 take(b, (type == MXFP4 ? 1 : 4 + 16 * part) + 4 * i, 0, 32));
}

// The format that a type's matmuls read, and the bytes of a packed block.
INLINE int read_as(int type) {
    return CODEBOOKS[type].coded ? CODEBOOKS[type].coded
           : type == TQ1_0       ? TQ2_0
           : type == PTQ1_0      ? PQ2_0
                                 : type;
}
INLINE int block_bytes(int type) {
    return read_as(type) >= TYPES ? codebook_bytes(type) : BLOCKS[read_as(type)].bytes;
}

// Packs as `pack_blocks` does.
INLINE void recode_blocks(int type, const Part *file, const uint8_t *from, int first, int rows, int blocks,
                          uint8_t *to) {
    const int64_t row_bytes = file->row_bytes;
    const int parts = type == NVFP4 ? 2 : 1, bytes = parts * FILE_BYTES[type];
    for (int block = 0; block < blocks; block += parts, from += bytes) {
        vu b[BLOCK_WORDS];
        ROLLED_FOR (int lane = 0; lane < LANES; lane += 4) {
            uint8_t padded[4][4 * BLOCK_WORDS];
            UNROLLED_FOR (int r = 0; r < 4; r++) {
                const uint8_t *row = from + MIN(first + lane + r, rows - 1) * row_bytes;
                if (rows > 1) prefetch(row + TILE * row_bytes, bytes);
                memset(padded[r] + bytes / 16 * 16, 0, 16), memcpy(padded[r], row, bytes);
            }
            UNROLLED_FOR (int o = 0; o < bytes; o += 16)
                transpose((const uint8_t *[]){padded[0], padded[1], padded[2], padded[3]}, o,
                          (uint8_t *)b + 4 * lane);
        }
        UNROLLED_FOR (int part = 0; part < parts; part++, to += block_bytes(type) * LANES) {
            _Alignas(LINE) uint8_t compact[4 * BLOCK_WORDS * LANES];
            if (type == IQ3_S)
                recode_codebook(type, b, compact), expand_block(type, compact, file->codebook, to);
            else if (CODEBOOKS[type].coded) recode_codebook(type, b, to);
            else if (type == TQ1_0 || type == PTQ1_0) recode_trits(type, b, to);
            else recode_fp4(type, b, part, to);
        }
    }
}
