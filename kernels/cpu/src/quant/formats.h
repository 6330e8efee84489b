// Weight types: how a tile of them is packed, and how the packed form is read.
//
// Packing transposes. It takes the same block of LANES rows and interleaves their 32-bit words (and their
// 16-bit scales), so the field at offset `o` of the file's block becomes a plane at `o * LANES`:
//
//   file     row 0: | d | w0 | w1 | ...      packed   | d of each row | w0 of each row | w1 of each row | ...
//            row 1: | d | w0 | w1 | ...                                 one vector
//
// A lane then holds a *quad*, four neighbouring weights of one row. One `dot` against a broadcast of four
// activations serves LANES rows, and no sum ever crosses lanes. Nothing is lost, and the size is the file's,
// except for the types that recode.h rearranges.
//
// Where a type keeps scales at the end of its block, they move to the front, so that a block is read in
// order.
//
// A tile is two such groups of rows. All the first groups fill one half of a packed tensor and the second
// groups the other, because a core reads two streams from memory faster than one.
#pragma once
#include "../isa/vector.h"

// A weight is  d * scale[group] * (q - offset) - dmin * min[group]   in a block of 256, with integer scales,
//          or  d * (q - offset) + min                                in a smaller block.
typedef struct {
    int block, bytes;      // values and packed bytes in a block
    int halves_at, halves; // where the block's 16-bit fields lie
    int group, bits;       // values that share a scale; the width of q, signed if it is 8
    int offset;
    bool has_min;
    int tail_at; // where the scales at a block's end begin, or 0
} Format;

// clang-format off
#define TRANSPOSED_TYPES(X) \
    X(Q4_0) X(Q4_1) X(Q5_0) X(Q5_1) X(Q8_0) X(IQ4_NL) X(Q2_K) X(Q3_K) X(Q4_K) X(Q5_K) X(Q6_K) X(IQ4_XS) \
    X(TQ2_0) X(Q1_0) X(Q2_0) X(PQ2_0)
// clang-format on

// The codebook types expand to a *coded* format (see codebooks.h): `d`, a nibble for each group's scale, and
// a nibble for each weight, which a table turns into q. IQ3_S is packed in that form.
enum { CODED_16 = TYPES, CODED_32, FORMATS };
enum { CODED_SCALES = 2, CODED_OFFSET = 64, CODED_LARGEST = 43 }; // the last bounds |q - offset|

static const Format BLOCKS[FORMATS] = {
    [F32] = {1, 4},
    [F16] = {1, 2},
    [BF16] = {1, 2},
    [ROUNDED_F16] = {1, 2},
    [ROUNDED_BF16] = {1, 2},
    [Q4_0] = {32, 18, 0, 1, 32, 4, 8},
    [Q4_1] = {32, 20, 0, 2, 32, 4, 0, true},
    [Q5_0] = {32, 22, 0, 1, 32, 5, 16},
    [Q5_1] = {32, 24, 0, 2, 32, 5, 0, true},
    [Q8_0] = {32, 34, 0, 1, 32, 8, SIGNED_BIAS},
    [IQ4_NL] = {32, 18, 0, 1, 32, 8, SIGNED_BIAS},
    [Q2_K] = {256, 84, 80, 2, 16, 2, 0, true, 80},
    [Q3_K] = {256, 110, 108, 1, 16, 3, 4, false, 96},
    [Q4_K] = {256, 144, 0, 2, 32, 4, 0, true},
    [Q5_K] = {256, 176, 0, 2, 32, 5, 0, true},
    [Q6_K] = {256, 210, 208, 1, 16, 6, 32, false, 192},
    [IQ4_XS] = {256, 136, 0, 2, 32, 8, SIGNED_BIAS},
    [TQ2_0] = {256, 66, 64, 1, 32, 2, 1, false, 64},
    [Q1_0] = {128, 18, 0, 1, 128, 2, 1},
    [Q2_0] = {64, 18, 0, 1, 64, 2, 1},
    [PQ2_0] = {128, 34, 0, 1, 128, 2, 1},
    [MXFP4] = {32, 18, 0, 1, 32, 5, 16},
    [NVFP4] = {32, 20, 0, 2, 16, 5, 16},
    [IQ3_S] = {256, 134, 0, 1, 32, 5, 16},
    [CODED_16] = {256, 138, 0, 1, 16, 7, CODED_OFFSET},
    [CODED_32] = {256, 134, 0, 1, 32, 7, CODED_OFFSET},
};

#define BIASED(x) (uint8_t)((x) + SIGNED_BIAS)
static const uint8_t IQ4_VALUES[16] = {
    BIASED(-127), BIASED(-104), BIASED(-83), BIASED(-65), BIASED(-49), BIASED(-35), BIASED(-22), BIASED(-10),
    BIASED(1),    BIASED(13),   BIASED(25),  BIASED(38),  BIASED(53),  BIASED(69),  BIASED(89),  BIASED(113),
};

// Four-bit floats, doubled to make them integers, plus their offset.
static const uint8_t FP4_VALUES[16] = {16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4};

#define EACH_BYTE(x) (0x01010101u * (x))
#define EACH_HALF(x) (0x00010001u * (x))

// Where a slab of a tile lies, in each of the two streams.
typedef struct {
    const uint8_t *stream[2];
    const uint8_t *values; // of a coded format's nibbles
    float unit;            // by which its `d` is multiplied
} Slab;

// Only x86 multiplies int16 faster than float32. Elsewhere these two types are run as F16 and BF16 are.
enum { FAST_HALVES = LANES > 4 };
INLINE bool is_rounded(int type) { return FAST_HALVES && (type == ROUNDED_F16 || type == ROUNDED_BF16); }
INLINE int file_type(int type) { return type == ROUNDED_F16 ? F16 : type == ROUNDED_BF16 ? BF16 : type; }
INLINE bool is_coded(int type) { return type >= TYPES || type == IQ3_S; }
INLINE int nibbles_at(int type) { return BLOCKS[type].bytes - SLAB / 2; }

INLINE vu words(const uint8_t *block, size_t offset) { return load_u32(block + offset * LANES); }
INLINE const uint8_t *halves(const uint8_t *block, size_t offset) { return block + offset * LANES; }

INLINE void put_halves(uint8_t *to, int offset, vu x) {
    typedef uint16_t narrow __attribute__((vector_size(2 * LANES)));
    memcpy(to + offset * LANES, (narrow[]){__builtin_convertvector(x, narrow)}, sizeof(narrow));
}

INLINE void put_word(uint8_t *to, int offset, vu x) { memcpy(to + offset * LANES, &x, sizeof x); }

// A packed block's field that the file has at `offset`.
INLINE size_t moved(int type, int offset) {
    return (offset + BLOCKS[type].bytes - BLOCKS[type].tail_at) % BLOCKS[type].bytes;
}

// In each byte, `count` bits from bit `from`, moved to bit `to`.
INLINE vu field(vu x, int from, int count, int to) {
    return (from >= to ? x >> (from - to) : x << (to - from)) & EACH_BYTE(((1 << count) - 1) << to);
}

// Loops take a *step* at a time: a quarter of a block of 256, or the whole of a smaller block.
INLINE int step_size(int type) { return BLOCKS[type].block == SLAB ? 64 : BLOCKS[type].block; }

// Where nibbles pair up by eights, as in NVFP4 and the coded formats: a quad's word, and its half of each
// byte.
INLINE int paired_word(int quad) { return quad / 4 * 2 + quad % 2; }
INLINE int paired_half(int quad) { return quad / 2 % 2; }

// Reads quad `i` of a step of a slab, from stream `v`.
INLINE vi quad(int type, Slab slab, int v, unsigned step, int i) {
    const uint8_t *b = slab.stream[v];
    const int j = i % 8, half = i / 8;
    b += (BLOCKS[type].block < SLAB ? step * BLOCKS[type].bytes : moved(type, 0)) * LANES;
#define NIBBLES(offset) field(words(b, (offset) + 4 * (j % 4)), j / 4 * 4, 4, 0)
#define K_NIBBLES(offset) field(words(b, (offset) + step * 32 + 4 * j), half * 4, 4, 0)
#define K_PAIRS(offset, to) \
    field(words(b, (offset) + step / 2 * 32 + 4 * j) >> (step % 2 * 4 + half * 2), 0, 2, to)
#define K_BITS(offset, to) field(words(b, (offset) + 4 * j) >> (2 * step + half), 0, 1, to)
#define PAIRED(offset) field(words(b, (offset) + 4 * paired_word(i)), 4 * paired_half(i), 4, 0)
    if (is_coded(type)) return (vi)lookup(slab.values, PAIRED(nibbles_at(type) + 32 * step));
    switch (type) {
    case MXFP4: return (vi)lookup(FP4_VALUES, NIBBLES(2));
    case NVFP4: return (vi)lookup(FP4_VALUES, PAIRED(4));
    case TQ2_0: return (vi)K_PAIRS(0, 0);
    case Q1_0: return (vi)field(words(b, 2 + i / 8 * 4), i % 8, 1, 1);
    case Q2_0:
    case PQ2_0: return (vi)field(words(b, 2 + i / 4 * 4), i % 4 * 2, 2, 0);
    case Q4_0: return (vi)NIBBLES(2);
    case Q4_1: return (vi)NIBBLES(4);
    case Q5_0: return (vi)(NIBBLES(6) | field(words(b, 2), j, 1, 4));
    case Q5_1: return (vi)(NIBBLES(8) | field(words(b, 4), j, 1, 4));
    case Q8_0: return (vi)(words(b, 2 + 4 * j) ^ EACH_BYTE(SIGNED_BIAS));
    case IQ4_NL: return (vi)lookup(IQ4_VALUES, NIBBLES(2));
    case IQ4_XS: return (vi)lookup(IQ4_VALUES, NIBBLES(8 + 32 * step + 16 * half));
    case Q2_K: return (vi)K_PAIRS(16, 0);
    case Q3_K: return (vi)(K_PAIRS(32, 0) | K_BITS(0, 2));
    case Q4_K: return (vi)K_NIBBLES(16);
    case Q5_K: return (vi)(K_NIBBLES(48) | K_BITS(16, 4));
    }
    b += (step * 48 + i / 4 * 12) * LANES; // Q6_K, after `regroup_six_bits`
    if (i % 4 < 3) return (vi)field(words(b, i % 4 * 4), 0, 6, 0);
    return (vi)(field(words(b, 0), 6, 2, 0) | field(words(b, 4), 6, 2, 2) | field(words(b, 8), 6, 2, 4));
}

// The scales of groups 4n to 4n + 3 in a block of 256, a signed byte each.
INLINE vu four_scales(int type, const uint8_t *b, int n) {
    if (is_coded(type)) return field(words(b, CODED_SCALES + n / 2 * 4), n % 2 * 4, 4, 1) | EACH_BYTE(1);
    vu less_32;
    switch (type) {
    case TQ2_0: return (vu)splat_i(EACH_BYTE(1));
    case Q2_K: return field(words(b, moved(type, 4 * n)), 0, 4, 0);
    case Q6_K: return words(b, moved(type, 192 + 4 * n));
    case Q3_K:
        less_32 = field(words(b, moved(type, 96 + n % 2 * 4)), n / 2 * 4, 4, 0) |
                  field(words(b, moved(type, 104)), 2 * n, 2, 4);
        break;
    case IQ4_XS: {
        vu low = words(b, 4) >> 16 * n, high = load_u16(halves(b, 2)) >> 8 * n;
        less_32 = (vu){0};
        UNROLLED_FOR (int i = 0; i < 4; i++)
            less_32 |= ((low >> 4 * i & 15) | (high >> 2 * i & 3) << 4) << 8 * i;
        break;
    }
    default:
        return n ? field(words(b, 12), 0, 4, 0) | field(words(b, 4), 6, 2, 4) : field(words(b, 4), 0, 6, 0);
    }
    return (less_32 + EACH_BYTE(128 - 32)) ^ EACH_BYTE(128); // subtracts with no borrow between bytes
}

INLINE vu four_mins(int type, const uint8_t *b, int n) {
    if (type == Q2_K) return field(words(b, moved(type, 4 * n)), 4, 4, 0);
    return n ? field(words(b, 12), 4, 4, 0) | field(words(b, 8), 6, 2, 4) : field(words(b, 8), 0, 6, 0);
}

// One slab of one tile, unpacked. It is small enough to stay in the L1 cache while rows of activations pass.
typedef struct {
    vi q[SLAB / 4][2];
    vi scale[16][2];                        // blocks of 256: each group's scale, ready for `fold`
    vi mins[8][2];                          // and two groups' mins in each lane
    vf d[16][2], min[8][2];                 // for a block of 256, or for each group of smaller blocks
    vi negative[SLAB / 4][2], start[16][2]; // see `flips`
} Panel;

INLINE void unpack_scales(int type, Slab slab, int index, Panel *p) {
    const Format f = BLOCKS[type];
    UNROLLED_FOR (int v = 0; v < 2; v++) {
        const uint8_t *b = slab.stream[v] + index * f.bytes * LANES;
        if (is_coded(type)) p->d[0][v] = load_f16(b) * slab.unit;
        else if (type == MXFP4) p->d[index][v] = (vf)(load_u16(b) << 16);
        else if (type == NVFP4)
            p->d[2 * index][v] = load_f16(b), p->d[2 * index + 1][v] = load_f16(halves(b, 2));
        else p->d[index][v] = load_f16(halves(b, moved(type, f.halves_at)));
        if (f.has_min) p->min[index][v] = load_f16(halves(b, moved(type, f.halves_at + 2)));
        if (f.block < SLAB) continue;
        UNROLLED_FOR (int n = 0; n < SLAB / f.group / 4; n++) {
            const vu scales = four_scales(type, b, n);
            UNROLLED_FOR (int i = 0; i < 4; i++)
                p->scale[4 * n + i][v] = fold_scale((vi)(scales << (24 - 8 * i)) >> 24);
            UNROLLED_FOR (int i = 0; i < 2 * f.has_min; i++) // groups 0 and 2 of the four, then 1 and 3
                p->mins[2 * n + i][v] = (vi)(four_mins(type, b, n) >> 8 * i & 0x00ff00ff);
        }
    }
}

INLINE void unpack(int type, Slab slab, int columns, Panel *p) {
    const int quads = step_size(type) / 4;
    ROLLED_FOR (int index = 0; index < columns / BLOCKS[type].block; index++)
        unpack_scales(type, slab, index, p);
    ROLLED_FOR (int step = 0; step < columns / step_size(type); step++)
        FLAT_FOR (int i = 0; i < quads; i++)
            UNROLLED_FOR (int v = 0; v < 2; v++) p->q[step * quads + i][v] = quad(type, slab, v, step, i);
}
