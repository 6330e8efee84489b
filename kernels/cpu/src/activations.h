// One slab of one row of activations, in the forms that matmuls take.
#pragma once

// Padded, so that rows use different cache sets.
typedef struct {
    float x[SLAB + LINE / sizeof(float)];
} Floats;

enum { HALVES = 32 / PARTIAL_BITS, GROUPS = SLAB / 32 + SLAB / 16 };

typedef struct {
    int8_t q[SLAB];
    float scale[8];                  // one for each 32 values; only the first for blocks of 256
    int16_t pairs[GROUPS];           // the sum of q over each group, in the order of `Panel.mins`
    Partial negated[GROUPS][HALVES]; // minus those sums, as partial sums
} Bytes;

// The groups of 32 values come first, then those of 16.
INLINE int first_group(int size) { return size == 32 ? 0 : SLAB / 32; }

INLINE void encode_bytes(Bytes *restrict out, const float *x, int columns, int block) {
    if (columns < SLAB) memset(out, 0, sizeof *out);
    for (int i = 0; i < columns / block; i++)
        out->scale[i] = quantise(out->q + i * block, x + i * block, block);
    Partial quads[SLAB / 4][HALVES], (*by_16)[HALVES] = out->negated + first_group(16);
    for (int i = 0; i < SLAB / 4; i += LANES) {
        const vp negated = -(vp)dot((vi){0}, splat_i(EACH_BYTE(1)), (vi)load_u32(out->q + 4 * i));
        memcpy(quads[i], &negated, sizeof negated);
    }
    for (int h = 0; h < HALVES; h++) {
        for (int g = 0; g < 16; g++)
            by_16[g][h] = quads[4 * g][h] + quads[4 * g + 1][h] + quads[4 * g + 2][h] + quads[4 * g + 3][h];
        for (int g = 0; g < 8; g++) out->negated[g][h] = by_16[2 * g][h] + by_16[2 * g + 1][h];
    }
    for (int first = 0; first < GROUPS; first += 4)
        UNROLLED_FOR (int i = 0; i < 4; i++) { // groups 0 and 2 of the four, then 1 and 3
            const Partial *negated = out->negated[first + i / 2 + i % 2 * 2];
            out->pairs[first + i] = (int16_t)-(negated[0] + (HALVES - 1) * negated[HALVES - 1]);
        }
}

INLINE vp negated_sum(const Bytes *a, int size, int g) {
    return (vp)splat_i((int32_t)read_u32(a->negated[first_group(size) + g]));
}

INLINE vi four_activations(const Bytes *a, int column) { return splat_i((int32_t)read_u32(a->q + column)); }
