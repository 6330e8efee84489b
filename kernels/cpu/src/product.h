// The inner loops: one slab of one tile of weights, against rows of activations.
//
// Integer sums are exact, and each output takes its float steps in the order of its columns. So a row's
// result has the same bits whichever of these loops computes it, and whatever rows run beside it.
#pragma once

enum {
    FLOAT_ROWS = 6, // 12 sums, 2 weights and a broadcast fit in 16 registers
    AHEAD = 1536,   // bytes of a stream between a weight being asked for and being used
};

// One slab of one row of activations, in the form that the weights' type takes.
typedef struct { float x[SLAB + LINE / sizeof(float)]; } Floats; // padded so that rows use different cache sets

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
    for (int i = 0; i < columns / block; i++) out->scale[i] = quantise(out->q + i * block, x + i * block, block);
    Partial quads[SLAB / 4][HALVES], (*by_16)[HALVES] = out->negated + first_group(16);
    for (int i = 0; i < SLAB / 4; i += LANES) {
        const vp negated = -(vp)dot((vi){0}, splat_i(EACH_BYTE(1)), (vi)load_u32(out->q + 4 * i));
        memcpy(quads[i], &negated, sizeof negated);
    }
    for (int h = 0; h < HALVES; h++) {
        for (int g = 0; g < 16; g++) by_16[g][h] = quads[4 * g][h] + quads[4 * g + 1][h] + quads[4 * g + 2][h] + quads[4 * g + 3][h];
        for (int g = 0; g < 8; g++) out->negated[g][h] = by_16[2 * g][h] + by_16[2 * g + 1][h];
    }
    for (int g = 0; g < GROUPS; g++)
        out->pairs[(g & ~3) | (g & 1) << 1 | (g & 2) >> 1] = (int16_t)-(out->negated[g][0] + (HALVES - 1) * out->negated[g][HALVES - 1]);
}

typedef vf Sums[2]; // one row of activations' results for the tile

#define EACH_OUTPUT(rows) UNROLL for (int t = 0; t < (rows); t++) UNROLL for (int v = 0; v < 2; v++)

INLINE vp negated_sum(const Bytes *a, int size, int g) { return (vp)splat_i((int32_t)read_u32(a->negated[first_group(size) + g])); }

// Where `dot_signed` costs a multiplier's turn, a panel holds magnitudes, and activations have their bits flipped
// beside negative weights. That gives -a - 1 for -a, so each total starts from what it will lack.
INLINE bool flips(int type) { return PARTIAL_BITS == 16 && FORMATS[type].bits == 8; }

INLINE void split_signs(int type, Panel *p, int columns) {
    typedef int8_t bytes __attribute__((vector_size(4 * LANES)));
    const Format f = FORMATS[type];
    for (int v = 0; v < 2; v++) {
        vi lack = {0};
        ROLLED for (int g = 0; g < columns / f.group; g++) {
            vi partial = {0};
            UNROLL for (int i = g * f.group / 4; i < (g + 1) * f.group / 4; i++) {
                const vi negative = p->negative[i][v] = (vi)((bytes)p->q[i][v] < 0), ones = negative & EACH_BYTE(1);
                p->q[i][v] = (p->q[i][v] ^ negative) + ones;
                partial = dot(partial, p->q[i][v], ones);
            }
            if (f.block == SLAB) p->start[0][v] = lack = fold(lack, partial, p->scale[g][v]);
            else p->start[g][v] = fold_unscaled(lack, partial);
        }
    }
}

// Adds group `n` of a step to `total`. Weights come from the packed slab if `direct`, else from the panel.
INLINE void group_product(int type, int rows, bool direct, Slab slab, const Panel *p, const Bytes *a,
                          int step, int n, vi total[][2]) {
    const Format f = FORMATS[type];
    const int quads = f.group / 4, g = step * (step_size(type) / f.group) + n;
    if (!direct && flips(type)) { // one vector at a time, for want of registers
        UNROLL for (int v = 0; v < 2; v++) {
            UNROLL for (int j = 0; j < quads; j++) {
                UNROLL for (int t = 0; t < rows; t++) {
                    const vi x = splat_i((int32_t)read_u32(a[t].q + g * f.group + 4 * j)) ^ (p->negative + g * quads)[j][v];
                    const vi partial = dot((vi){0}, (p->q + g * quads)[j][v], x);
                    total[t][v] = f.block == SLAB ? fold(total[t][v], partial, p->scale[g][v]) : fold_unscaled(total[t][v], partial);
                }
            }
            __asm__ volatile("" : : : "memory");
        }
        return;
    }
    // A 16-bit partial sum holds 2 * run products of up to largest * 127. Starting from the offset's share
    // centres it: it may wrap on the way, but ends in range.
    const int largest = f.bits == 8 ? 128 : f.offset ? f.offset : 1 << f.bits;
    const int run = PARTIAL_BITS == 32 ? quads : MIN(quads, 128 / largest);
    UNROLL for (int first = 0; first < quads; first += run) {
        vi partial[TOKENS][2];
        EACH_OUTPUT(rows) partial[t][v] = f.offset ? (vi)(negated_sum(&a[t], f.group, g) * (Partial)f.offset) : (vi){0};
        UNROLL for (int j = first; j < first + run; j++) {
            vi w[2];
            UNROLL for (int v = 0; v < 2; v++) w[v] = direct ? quad(type, slab.stream[v], step, n * quads + j) : (p->q + g * quads)[j][v];
            EACH_OUTPUT(rows) {
                const vi x = splat_i((int32_t)read_u32(a[t].q + g * f.group + 4 * j));
                partial[t][v] = f.bits == 8 ? dot_signed(partial[t][v], w[v], x) : dot(partial[t][v], w[v], x);
                if (run == 1 || j == first + run - 1)
                    total[t][v] = f.block == SLAB ? fold(total[t][v], partial[t][v], p->scale[g][v]) : fold_unscaled(total[t][v], partial[t][v]);
            }
        }
    }
    // With 16 registers, long-lived totals would push the busier partial sums out. This keeps them in memory.
    if (PARTIAL_BITS == 16 && rows > 2 && f.block == SLAB && run > 1) __asm__ volatile("" : : "r"(total) : "memory");
}

// Prefetches are spread over the steps: in a burst they would queue for the memory while nothing multiplies.
INLINE void prefetch_step(int type, bool direct, Slab slab, int step) {
    const int share = FORMATS[type].bytes * LANES * step_size(type) / MAX(FORMATS[type].block, 1);
    const int ahead = AHEAD + (direct ? step : step + SLAB / step_size(type)) * share;
    if (direct || slab.stream[0]) prefetch(slab.stream[0] + ahead, share), prefetch(slab.stream[1] + ahead, share);
}

// A block of 256: everything stays in integers until the end.
INLINE void block_product(int type, int rows, bool direct, Slab slab, Panel *p, const Bytes *a, Sums *sums) {
    const Format f = FORMATS[type];
    if (direct) unpack_scales(type, slab, 0, p);
    vi total[TOKENS][2];
    EACH_OUTPUT(rows) total[t][v] = !direct && flips(type) ? p->start[0][v] : (vi){0};
    ROLLED for (int step = 0; step < SLAB / step_size(type); step++) {
        prefetch_step(type, direct, slab, step);
        UNROLL for (int n = 0; n < step_size(type) / f.group; n++) group_product(type, rows, direct, slab, p, a, step, n, total);
    }
    EACH_OUTPUT(rows) {
        vf value = to_float(total[t][v]) * p->d[0][v];
        vi mins = {0};
        UNROLL for (int i = 0; i < f.has_min * SLAB / f.group / 2; i++)
            mins = dot_halves(mins, p->mins[i][v], splat_i((int32_t)read_u32(a[t].pairs + first_group(f.group) + 2 * i)));
        if (f.has_min) value = fmadd(-to_float(mins), p->min[0][v], value);
        sums[t][v] = fmadd(value, splat(a[t].scale[0]), sums[t][v]);
    }
}

// Smaller blocks: each group has a float scale on both sides.
INLINE void groups_product(int type, int rows, bool direct, Slab slab, Panel *p, const Bytes *a, int columns, Sums *sums) {
    const Format f = FORMATS[type];
    const int groups = step_size(type) / f.group;
    ROLLED for (int step = 0; step < columns / step_size(type); step++) {
        prefetch_step(type, direct, slab, step);
        if (direct) unpack_scales(type, slab, step, p);
        UNROLL for (int n = 0; n < groups; n++) {
            vi total[TOKENS][2];
            EACH_OUTPUT(rows) total[t][v] = !direct && flips(type) ? p->start[step * groups + n][v] : (vi){0};
            group_product(type, rows, direct, slab, p, a, step, n, total);
            EACH_OUTPUT(rows) {
                const vf scale = splat(a[t].scale[step]);
                vf sum = fmadd(to_float(total[t][v]), p->d[step * groups + n][v] * scale, sums[t][v]);
                if (f.has_min) sum = fmadd(-to_float(fold_unscaled((vi){0}, (vi)negated_sum(&a[t], 32, step))) * scale, p->min[step][v], sum);
                sums[t][v] = sum;
            }
        }
    }
}

INLINE void int_product(int type, int rows, bool direct, Slab slab, Panel *p, const Bytes *a, int columns, Sums *sums) {
    if (FORMATS[type].block == SLAB) block_product(type, rows, direct, slab, p, a, sums);
    else groups_product(type, rows, direct, slab, p, a, columns, sums);
}

// Passes every row of activations by an unpacked slab. Rows go in pairs: an odd count reads and writes one more.
INLINE void sweep(int type, Slab slab, Panel *p, const Bytes *a, int rows, int columns, Sums *sums) {
    if (flips(type)) split_signs(type, p, columns);
    int t = 0;
    for (; t + TOKENS - 1 <= rows; t += TOKENS, slab = (Slab){0}) int_product(type, TOKENS, false, slab, p, a + t, columns, sums + t);
    for (; TOKENS > 2 && t < rows; t += 2, slab = (Slab){0}) int_product(type, 2, false, slab, p, a + t, columns, sums + t);
}

INLINE vf load_weights(int type, const uint8_t *w, size_t index) {
    if (type == F32) return load(w + index * sizeof(vf));
    return type == F16 ? load_f16(w + index * 2 * LANES) : (vf)(load_u16(w + index * 2 * LANES) << 16);
}

INLINE void float_rows(int type, int rows, Slab w, const float *x, int stride, int depth, float *out, int out_stride, bool add) {
    Sums held[FLOAT_ROWS];
    EACH_OUTPUT(rows) held[t][v] = add ? load(out + t * out_stride + v * LANES) : (vf){0};
    _Pragma("GCC unroll 2") for (size_t k = 0; k < (size_t)depth; k++) {
        UNROLL for (int v = 0; v < 2; v++) __builtin_prefetch(w.stream[v] + k * FORMATS[type].bytes * LANES + AHEAD);
        const vf weights[2] = {load_weights(type, w.stream[0], k), load_weights(type, w.stream[1], k)};
        EACH_OUTPUT(rows) held[t][v] = fmadd(weights[v], splat(x[t * stride + k]), held[t][v]);
    }
    EACH_OUTPUT(rows) store(out + t * out_stride + v * LANES, held[t][v]);
}

// out[row][TILE] (+)= x[row][depth] · w[depth][TILE]. Attention is made of this too.
INLINE void float_product(int type, Slab w, const float *x, int stride, int rows, int depth, float *out, int out_stride, bool add) {
    for (; rows > 0; rows -= FLOAT_ROWS, x += FLOAT_ROWS * stride, out += FLOAT_ROWS * out_stride) {
        switch (MIN(rows, FLOAT_ROWS)) {
#define CASE(n) case n: float_rows(type, n, w, x, stride, depth, out, out_stride, add); break;
            CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6)
#undef CASE
        }
    }
}

// Each type's functions, specialised by the compiler.
typedef struct {
    void (*pack)(const uint8_t *from, int64_t row_bytes, int first, int rows, int blocks, uint8_t *to);
    void (*unpack)(Slab slab, int columns, Panel *p);
    void (*product)(Slab slab, const void *activations, int rows, int columns, Sums *sums);
} Kernels;

#define DEFINE_PACK(T) \
    static void pack_##T(const uint8_t *from, int64_t row_bytes, int first, int rows, int blocks, uint8_t *to) { \
        pack_blocks(T, from, row_bytes, first, rows, blocks, to); \
    }

#define DEFINE_FLOAT(T) \
    DEFINE_PACK(T) \
    static void product_##T(Slab slab, const void *x, int rows, int columns, Sums *sums) { \
        float_product(T, slab, x, sizeof(Floats) / sizeof(float), rows, columns, (float *)sums, TILE, true); \
    }

#define DEFINE_DIRECT(T, n) \
    NOINLINE void direct_##n##_##T(Slab slab, const Bytes *a, int columns, Sums *sums) { \
        Panel p; \
        int_product(T, n, true, slab, &p, a, columns, sums); \
    }

// A few rows read the packed weights as they stream past. More rows share one unpacking.
#define DEFINE_TUNED(T) \
    DEFINE_PACK(T) DEFINE_DIRECT(T, 1) DEFINE_DIRECT(T, 2) DEFINE_DIRECT(T, 4) \
    NOINLINE void unpack_##T(Slab slab, int columns, Panel *p) { unpack(T, slab, columns, p); } \
    static void product_##T(Slab slab, const void *a, int rows, int columns, Sums *sums) { \
        Panel p; \
        if (rows == 1) direct_1_##T(slab, a, columns, sums); \
        else if (TOKENS >= 4 && rows == 2) direct_2_##T(slab, a, columns, sums); \
        else if (TOKENS >= 4 && rows <= 4) direct_4_##T(slab, a, columns, sums); \
        else unpack_##T(slab, columns, &p), sweep(T, slab, &p, a, rows, columns, sums); \
    }

#define FLOAT_TYPES(X) X(F32) X(F16) X(BF16)
FLOAT_TYPES(DEFINE_FLOAT)
TUNED_TYPES(DEFINE_TUNED)

#define FLOAT_ENTRY(T) [T] = {pack_##T, NULL, product_##T},
#define TUNED_ENTRY(T) [T] = {pack_##T, unpack_##T, product_##T},
static const Kernels KERNELS[TYPES] = {FLOAT_TYPES(FLOAT_ENTRY) TUNED_TYPES(TUNED_ENTRY)};

// Multiplies bytes as fast as the CPU can, and returns how many multiply-adds that was.
static int64_t burn(int rounds) {
    volatile int32_t unknown = 1;
    vi sums[FLOAT_ROWS][2], a = splat_i(unknown);
    EACH_OUTPUT(FLOAT_ROWS) sums[t][v] = splat_i(unknown);
    for (int i = 0; i < rounds; i++) EACH_OUTPUT(FLOAT_ROWS) sums[t][v] = dot(sums[t][v], sums[t][v], a);
    EACH_OUTPUT(FLOAT_ROWS) unknown = sums[t][v][0];
    return (int64_t)rounds * FLOAT_ROWS * TILE * 4;
}
