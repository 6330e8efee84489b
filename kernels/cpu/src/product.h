// The inner loops: one slab of one tile of weights, against rows of activations.
//
// Integer sums are exact, and each output takes its float steps in the order of its columns. So a row's
// result has the same bits whichever of these loops computes it, and whatever rows run beside it.
#pragma once

enum {
    FLOAT_ROWS = 6, // 12 sums, 2 weights and a broadcast fit in 16 registers
    AHEAD = 3072,   // bytes between a weight being asked for and being used
};

// One slab of one row of activations, in the form that the weights' type takes.
typedef struct { float x[SLAB + LINE / sizeof(float)]; } Floats; // padded so that rows use different cache sets

typedef struct {
    int8_t q[SLAB];
    float scale[8];          // one for each 32 values; only the first for blocks of 256
    union {
        int32_t sum[24];     // blocks of 32: the sums of q over each 32 values, then over each 16
        int16_t pairs[24];   // blocks of 256: the same sums, in the order of `Panel.correction`
    };
} Bytes;

INLINE int first_sum(int group) { return group == 32 ? 0 : 8; }

INLINE void encode_bytes(Bytes *out, const float *x, int columns, int block) {
    for (int i = 0; i < columns / block; i++) out->scale[i] = quantise(out->q + i * block, x + i * block, block);
    for (int g = 0; g < columns / 32; g++) {
        int sums[2] = {0, 0};
        for (int half = 0; half < 2; half++)
            for (int i = 0; i < 16; i++) sums[half] += out->q[32 * g + 16 * half + i];
        const int index[3] = {g, 8 + 2 * g, 9 + 2 * g}, value[3] = {sums[0] + sums[1], sums[0], sums[1]};
        for (int i = 0; i < 3; i++) {
            if (block == 32) out->sum[index[i]] = value[i];
            else out->pairs[(index[i] & ~3) | (index[i] & 1) << 1 | (index[i] & 2) >> 1] = (int16_t)value[i];
        }
    }
}

typedef vf Sums[2]; // one row of activations' results for the tile

#define EACH_OUTPUT(rows) UNROLL for (int t = 0; t < (rows); t++) UNROLL for (int v = 0; v < 2; v++)

INLINE void prefetch(const uint8_t *p, int bytes) {
    UNROLL for (int i = 0; i < bytes; i += LINE) __builtin_prefetch(p + i);
}

// Adds group `g` of the slab to `total`. Weights come from the packed slab if `direct`, else from the panel.
INLINE void group_product(int type, int rows, bool direct, const uint8_t *slab, const Panel *p, const Bytes *a,
                          int g, vi total[][2]) {
    const Format f = FORMATS[type];
    const int quads = f.group / 4, run = MIN(quads, DOT_RUN(f.bits));
    UNROLL for (int first = 0; first < quads; first += run) {
        vi partial[TOKENS][2];
        EACH_OUTPUT(rows) partial[t][v] = (vi){0};
        UNROLL for (int j = first; j < first + run; j++) {
            const int i = g * quads + j;
            vi w[2];
            UNROLL for (int v = 0; v < 2; v++)
                w[v] = !direct ? p->q[i][v] : f.block == SLAB ? quad(type, slab, i, v) : quad(type, slab + g * f.bytes * TILE, j, v);
            EACH_OUTPUT(rows) {
                vi x = splat_i((int32_t)read_u32(a[t].q + 4 * i));
                partial[t][v] = f.bits == 8 ? dot_signed(partial[t][v], w[v], x) : dot(partial[t][v], w[v], x);
            }
        }
        EACH_OUTPUT(rows)
            total[t][v] = f.block == SLAB ? fold(total[t][v], partial[t][v], p->scale[g][v]) : fold_unscaled(total[t][v], partial[t][v]);
    }
}

// A block of 256: everything stays in integers until the end. `slab`, if given, paces the prefetching.
INLINE void block_product(int type, int rows, bool direct, const uint8_t *slab, const Panel *p, const Bytes *a, Sums *sums) {
    const Format f = FORMATS[type];
    const int groups = SLAB / f.group, share = CEIL_DIV(f.bytes * TILE, groups);
    vi total[TOKENS][2];
    EACH_OUTPUT(rows) total[t][v] = (vi){0};
    if (direct) {
        UNROLL for (int g = 0; g < groups; g++) {
            prefetch(slab + AHEAD + g * share, share);
            group_product(type, rows, true, slab, p, a, g, total);
        }
    } else {
        _Pragma("GCC unroll 1") for (int g = 0; g < groups; g++) {
            if (slab) prefetch(slab + f.bytes * TILE + AHEAD + g * share, share);
            group_product(type, rows, false, NULL, p, a, g, total);
        }
    }
    EACH_OUTPUT(rows) {
        vi correction = {0};
        if (f.has_min || f.offset)
            UNROLL for (int i = 0; i < groups / 2; i++)
                correction = dot_halves(correction, p->correction[i][v], splat_i((int32_t)read_u32(a[t].pairs + first_sum(f.group) + 2 * i)));
        vf value = to_float(total[t][v] - correction * f.offset) * p->d[0][v];
        if (f.has_min) value = fmadd(-to_float(correction), p->min[0][v], value);
        sums[t][v] = fmadd(value, splat(a[t].scale[0]), sums[t][v]);
    }
}

// Smaller blocks: each group has a float scale on both sides.
INLINE void groups_product(int type, int rows, bool direct, const uint8_t *slab, Panel *p, const Bytes *a, int columns, Sums *sums) {
    const Format f = FORMATS[type];
    Sums held[TOKENS];
    EACH_OUTPUT(rows) held[t][v] = sums[t][v];
    _Pragma("GCC unroll 1") for (int g = 0; g < columns / f.group; g++) {
        if (slab) prefetch(slab + AHEAD + (direct ? g : g + SLAB / 32) * f.bytes * TILE, f.bytes * TILE);
        if (direct) unpack_scales(type, slab + g * f.bytes * TILE, g, p);
        vi total[TOKENS][2];
        EACH_OUTPUT(rows) total[t][v] = (vi){0};
        group_product(type, rows, direct, slab, p, a, g, total);
        EACH_OUTPUT(rows) {
            vi sum = splat_i(a[t].sum[first_sum(f.group) + g]);
            vf scale = splat(a[t].scale[g * f.group / 32]);
            held[t][v] = fmadd(to_float(total[t][v] - sum * f.offset), p->d[g][v] * scale, held[t][v]);
            if (f.has_min) held[t][v] = fmadd(to_float(sum) * scale, p->min[g][v], held[t][v]);
        }
    }
    EACH_OUTPUT(rows) sums[t][v] = held[t][v];
}

INLINE void int_product(int type, int rows, bool direct, const uint8_t *slab, Panel *p, const Bytes *a, int columns, Sums *sums) {
    if (FORMATS[type].block < SLAB) {
        groups_product(type, rows, direct, slab, p, a, columns, sums);
        return;
    }
    if (direct) unpack_scales(type, slab, 0, p);
    block_product(type, rows, direct, slab, p, a, sums);
}

// Passes every row of activations by an unpacked slab. Rows go in pairs: an odd count reads and writes one more.
INLINE void sweep(int type, const uint8_t *slab, Panel *p, const Bytes *a, int rows, int columns, Sums *sums) {
    int t = 0;
    for (; t + TOKENS - 1 <= rows; t += TOKENS, slab = NULL) int_product(type, TOKENS, false, slab, p, a + t, columns, sums + t);
    for (; TOKENS > 2 && t < rows; t += 2, slab = NULL) int_product(type, 2, false, slab, p, a + t, columns, sums + t);
}

INLINE vf load_weights(int type, const uint8_t *w, int index) {
    if (type == F32) return load(w + index * sizeof(vf));
    return type == F16 ? load_f16(w + index * 2 * LANES) : (vf)(load_u16(w + index * 2 * LANES) << 16);
}

INLINE void float_rows(int type, int rows, const uint8_t *w, const float *x, int stride, int depth, float *out, int out_stride, bool add) {
    Sums held[FLOAT_ROWS];
    EACH_OUTPUT(rows) held[t][v] = add ? load(out + t * out_stride + v * LANES) : (vf){0};
    _Pragma("GCC unroll 2") for (int k = 0; k < depth; k++, w += FORMATS[type].bytes * TILE) {
        prefetch(w + AHEAD, FORMATS[type].bytes * TILE);
        vf weights[2] = {load_weights(type, w, 0), load_weights(type, w, 1)};
        EACH_OUTPUT(rows) held[t][v] = fmadd(weights[v], splat(x[t * stride + k]), held[t][v]);
    }
    EACH_OUTPUT(rows) store(out + t * out_stride + v * LANES, held[t][v]);
}

// out[row][TILE] (+)= x[row][depth] · w[depth][TILE]. Attention is made of this too.
INLINE void float_product(int type, const uint8_t *w, const float *x, int stride, int rows, int depth, float *out, int out_stride, bool add) {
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
    void (*pack)(const uint8_t *from, int64_t row_bytes, int rows, int blocks, uint8_t *to);
    void (*unpack)(const uint8_t *slab, int columns, Panel *p);
    void (*product)(const uint8_t *slab, const void *activations, int rows, int columns, Sums *sums);
} Kernels;

#define DEFINE_PACK(T) \
    static void pack_##T(const uint8_t *from, int64_t row_bytes, int rows, int blocks, uint8_t *to) { \
        pack_blocks(T, from, row_bytes, rows, blocks, to); \
    }

#define DEFINE_FLOAT(T) \
    DEFINE_PACK(T) \
    static void product_##T(const uint8_t *slab, const void *x, int rows, int columns, Sums *sums) { \
        float_product(T, slab, x, sizeof(Floats) / sizeof(float), rows, columns, (float *)sums, TILE, true); \
    }

// One row reads the packed weights as they stream past. More rows share one unpacking.
#define DEFINE_TUNED(T) \
    DEFINE_PACK(T) \
    __attribute__((noinline)) static void unpack_##T(const uint8_t *slab, int columns, Panel *p) { unpack(T, slab, columns, p); } \
    __attribute__((noinline)) static void single_##T(const uint8_t *slab, const Bytes *a, int columns, Sums *sums) { \
        Panel p; \
        int_product(T, 1, true, slab, &p, a, columns, sums); \
    } \
    static void product_##T(const uint8_t *slab, const void *a, int rows, int columns, Sums *sums) { \
        Panel p; \
        if (rows == 1) single_##T(slab, a, columns, sums); \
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
