// One slab of one row of activations, in the forms that matmuls take.
#pragma once
#include "../isa/rows.h"
#include "formats.h"

// Padded, so that rows use different cache sets.
typedef struct {
    float x[SLAB + LINE / sizeof(float)];
} Floats;

enum { HALVES = 32 / PARTIAL_BITS, GROUPS = SLAB / 32 + SLAB / 16, SHORTEST_RUN = 16 };

typedef struct {
    int8_t q[SLAB];
    union {
        float scale[8]; // one for each block, where blocks are smaller than a slab
        struct {
            float slab_scale; // for a block of 256
            bool heavy;       // see `may_overflow`
        };
    };
    int16_t pairs[GROUPS];                      // the sum of q over each group, in the order of `Panel.mins`
    Partial start[SLAB / SHORTEST_RUN][HALVES]; // where each run's partial sum starts: -offset * the sum of q
} Bytes;

// How a type wants its activations. A *run* is the values that go into one partial sum.
typedef struct {
    int bits;  // 32 for Floats, 16 for Halves, or 8 for Bytes
    int block; // of Bytes: the values that share a scale
    int run, offset;
    bool narrow; // with room in each byte to add a 4-bit weight, for winograd.h
} Form;

INLINE void add_bytes(Partial (*out)[HALVES], const int8_t *q) {
    for (int i = 0; i < SLAB / 4; i += LANES)
        store((float *)out[i], (vf)dot((vi){0}, splat_i(EACH_BYTE(1)), (vi)load_u32(q + 4 * i)));
}

INLINE void add_neighbours(Partial (*restrict out)[HALVES], Partial (*restrict in)[HALVES], int count) {
    for (int i = 0; i < count; i++)
        for (int h = 0; h < HALVES; h++) out[i][h] = in[2 * i][h] + in[2 * i + 1][h];
}

// IQ2's weights reach 43, so a 16-bit partial sum could overflow in a run of 16. That takes eight activations
// that average three quarters of their block's largest, which is rare. Their slab is marked *heavy*, and is
// summed again in shorter runs.
INLINE bool may_overflow(int offset) { return PARTIAL_BITS == 16 && offset == CODED_OFFSET; }

INLINE bool is_heavy(const int8_t *q) {
    int8_t magnitudes[SLAB];
    Partial by_4[SLAB / 4][HALVES], by_8[SLAB / 8][HALVES], by_16[SLAB / 16][HALVES], most = 0;
    for (int i = 0; i < SLAB; i++) magnitudes[i] = q[i] < 0 ? -q[i] : q[i];
    add_bytes(by_4, magnitudes), add_neighbours(by_8, by_4, SLAB / 8), add_neighbours(by_16, by_8, SLAB / 16);
    for (int i = 0; i < SLAB / 16; i++)
        for (int h = 0; h < HALVES; h++) most = MAX(most, by_16[i][h]);
    return most > INT16_MAX / CODED_LARGEST;
}

// A 16-bit partial sum holds products of up to largest * 127. Starting from the offset's share centres it: it
// may wrap on the way, but ends in range.
INLINE int run_size(int type) {
    const Format f = BLOCKS[type];
    const int largest = f.bits == 8 ? 128 : f.offset ? f.offset : 1 << f.bits;
    if (may_overflow(f.offset)) return SHORTEST_RUN;
    return PARTIAL_BITS == 32 ? f.group : MIN(f.group, 4 * (128 / largest));
}

INLINE bool uses_winograd(int type) { return ZEN5 && type == Q4_K; }

INLINE Form form_of(int type) {
    if (BLOCKS[type].block == 1) return (Form){is_rounded(type) ? 16 : 32};
    return (Form){8, BLOCKS[type].block, run_size(type), BLOCKS[type].offset, uses_winograd(type)};
}

// In `pairs`, the groups of 32 values come first, then those of 16.
INLINE int first_group(int size) { return size >= 32 ? 0 : SLAB / 32; }
// Within each four groups, 0 and 2 make a pair, then 1 and 3.
INLINE int pair_order(int group) { return group / 4 * 4 + group / 2 % 2 + group % 2 * 2; }

enum { NARROW_LARGEST = INT8_MAX - 15 };

// Rounds a slab to -128..NARROW_LARGEST. The scale's sign puts the largest magnitude on the longer side, so a
// slab with an outlier loses nothing against `quantise`. The scale is not finite if any value is not.
INLINE float quantise_narrow(int8_t *restrict q, const float *restrict x) {
    int32_t highest = 0;
    uint32_t lowest = bits_of(-0.0f);
    for (int i = 0; i < SLAB; i++)
        highest = MAX(highest, (int32_t)bits_of(x[i])), lowest = MAX(lowest, bits_of(x[i]));
    const int32_t depth = lowest & INT32_MAX;
    const float size =
        MAX(float_of(MIN(highest, depth)) / NARROW_LARGEST, float_of(MAX(highest, depth)) / 128);
    const float scale = highest > depth ? -size : size, inverse = size > 0 ? 1 / scale : 0;
    for (int i = 0; i < SLAB; i++) q[i] = (int8_t)bits_of(x[i] * inverse + ROUNDER);
    return scale;
}

enum { Q4_K_GROUPS = SLAB / 32, Q4_K_QUADS = 32 / 4 };

// For winograd.h, quads 0, 3 and 6 of a group pair with the next. The other two stay single, which balances
// the two kinds of work.
INLINE bool leads_pair(int quad) { return quad % Q4_K_QUADS % 3 == 0; }

// Starts each group's partial sum from -a0·(a1 + 128).
INLINE void start_winograd(Bytes *a) {
    Partial by_4[SLAB / 4][HALVES], by_8[SLAB / 8][HALVES], by_16[SLAB / 16][HALVES];
    vi leads;
    UNROLLED_FOR (int lane = 0; lane < LANES; lane++) leads[lane] = -leads_pair(lane);
    for (int i = 0; i < SLAB / 4; i += LANES) {
        const uint8_t *at = (const uint8_t *)a + 4 * i; // the last a1 is the scale, and is not used
        const vu a0 = load_u32(at), a1 = load_u32(at + 4);
        store((float *)by_4[i], (vf)-dot((vi){0}, (vi)(a1 ^ EACH_BYTE(128)), (vi)a0 & leads));
    }
    add_neighbours(by_8, by_4, SLAB / 8), add_neighbours(by_16, by_8, SLAB / 16);
    add_neighbours(a->start, by_16, Q4_K_GROUPS);
}

INLINE void encode_bytes(Bytes *restrict out, const float *x, int columns, int block, Form form) {
    if (columns < SLAB) memset(out, 0, sizeof *out);
    if (ZEN5 && form.narrow) out->slab_scale = quantise_narrow(out->q, x), start_winograd(out);
    else
        for (int i = 0; i < columns / block; i++)
            out->scale[i] = quantise(out->q + i * block, x + i * block, block);
    Partial by_4[SLAB / 4][HALVES], by_8[SLAB / 8][HALVES], groups[GROUPS + 16][HALVES] = {0};
    add_bytes(by_4, out->q);
    add_neighbours(by_8, by_4, SLAB / 8);
    add_neighbours(groups + first_group(16), by_8, SLAB / 16);
    add_neighbours(groups, groups + first_group(16), SLAB / 32);
    FLAT_FOR (int g = 0; g < GROUPS; g++)
        out->pairs[pair_order(g)] = (int16_t)(groups[g][0] + (HALVES - 1) * groups[g][HALVES - 1]);
    if (!form.offset) return;
    if (may_overflow(form.offset)) out->heavy = is_heavy(out->q);
    for (int run = 64; run <= form.run; run *= 2) // in place of the sums of 32
        for (int i = 0; i < SLAB / run; i++)
            for (int h = 0; h < HALVES; h++) groups[i][h] = groups[2 * i][h] + groups[2 * i + 1][h];
    // The longer runs use only the first starts; `groups` has room for the rest to be read.
    const Partial *sums = groups[first_group(form.run)];
    for (int i = 0; i < SLAB / SHORTEST_RUN * HALVES; i++)
        ((Partial *)out->start)[i] = sums[i] * (Partial)-form.offset;
}

INLINE vi four_activations(const Bytes *a, size_t column) {
    return splat_i((int32_t)read_u32(a->q + column));
}
