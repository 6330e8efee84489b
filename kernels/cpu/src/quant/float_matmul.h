// The inner loop for float weights: one slab of one tile, against rows of float activations.
#pragma once
#include "formats.h"

enum { FLOAT_ROWS = 6 }; // 12 sums, 2 weights and a broadcast fit in 16 registers

enum { ADD = 1, FETCH = 2 }; // modes: add to the output; the weights come from memory, not from a cache

typedef vf Sums[2]; // one row of activations' results for the tile

INLINE vf load_weights(int type, const uint8_t *w, size_t index) {
    if (type == F32) return load(w + index * sizeof(vf));
    return type == F16 ? load_f16(w + index * 2 * LANES) : (vf)(load_u16(w + index * 2 * LANES) << 16);
}

// Converts `count` weights of a row in the file, from column `first`. The rest of a SLAB of `out` becomes
// zero.
INLINE void read_floats(float *out, int type, const uint8_t *row, int first, int count) {
    const int bytes = BLOCKS[type].bytes;
    uint8_t padded[SLAB * sizeof(float)];
    row += first * bytes;
    if (count < SLAB) row = memcpy(memset(padded, 0, SLAB * bytes), row, count * bytes);
    for (int i = 0; i < SLAB / LANES; i++) store(out + i * LANES, load_weights(type, row, i));
}

INLINE void float_rows(int type, int rows, Slab w, const float *x, int stride, int depth, float *out,
                       int out_stride, int mode) {
    Sums held[FLOAT_ROWS];
    EACH_OUTPUT (rows) held[t][v] = mode & ADD ? load(out + t * out_stride + v * LANES) : (vf){0};
    PAIRED_FOR (size_t k = 0; k < (size_t)depth; k++) {
        UNROLLED_FOR (int v = 0; v < 2; v++)
            if (mode & FETCH) fetch_ahead(w.stream[v] + k * BLOCKS[type].bytes * LANES);
        const vf weights[2] = {load_weights(type, w.stream[0], k), load_weights(type, w.stream[1], k)};
        EACH_OUTPUT (rows) held[t][v] = fmadd(weights[v], splat(x[t * stride + k]), held[t][v]);
    }
    EACH_OUTPUT (rows) store(out + t * out_stride + v * LANES, held[t][v]);
}

// out[row][TILE] (+)= x[row][depth] · w[depth][TILE]. Attention is made of this too.
INLINE void float_matmul(int type, Slab w, const float *x, int stride, int rows, int depth, float *out,
                         int out_stride, int mode) {
    for (; rows > 0; rows -= FLOAT_ROWS, x += FLOAT_ROWS * stride, out += FLOAT_ROWS * out_stride)
        UNROLLED_FOR (int n = 1; n <= FLOAT_ROWS; n++)
            if (n == MIN(rows, FLOAT_ROWS)) float_rows(type, n, w, x, stride, depth, out, out_stride, mode);
}
