// Large F16 and BF16 matrices, multiplied in int16, which x86 does twice as fast as float32.
//
// Both sides are rounded so that each *run* of HALF_RUN columns has a dot product that fits in 32 bits (see
// `least_unit`). Activations have a unit for each run, and err less than float16 would. Weights
// have one for each slab of a row. It is a power of two, so most F16 weights stay exact, and nearly all BF16
// ones.
//
//   a packed slab   | each row's unit | columns 0 and 1 of each row | columns 2 and 3 of each row | ...
//                      one vector         one vector
#pragma once
#include "half_winograd.h"
#include "pack.h"

enum { HALF_RUN = 64, HALF_RUNS = SLAB / HALF_RUN, HALF_COLUMNS = 8 }; // rows are padded to the last
#define LEAST_UNIT 0x1p-60f // below which a run's squares would be flushed to zero

// One slab of one row of activations.
typedef struct {
    int16_t q[SLAB];
    _Alignas(LINE) float unit[HALF_RUNS];
    uint32_t cross[HALF_RUNS]; // for Winograd's product
} Halves;

INLINE int half_row_bytes(int columns) {
    return CEIL_DIV(columns, SLAB) * sizeof(float) + ROUND_UP(columns, HALF_COLUMNS) * sizeof(int16_t);
}

static void encode_halves(Halves *out, const float *x, int columns) {
    float padded[SLAB];
    if (columns < SLAB) x = memcpy(memset(padded, 0, sizeof padded), x, columns * sizeof(float));
    UNROLLED_FOR (int run = 0, at = 0; run < HALF_RUNS; run++, at += HALF_RUN) {
        out->unit[run] = least_unit(x + at, HALF_RUN, ELEMENT_LIMIT) + LEAST_UNIT;
        round_to_halves(out->q + at, x + at, HALF_RUN, 1 / out->unit[run]);
    }
    if (ZEN5) cross_row(out->cross, (const float *)out, HALF_RUN / 2);
}

// Rounds a slab of one row of weights, and returns its unit, which is not finite if any weight is not.
INLINE float round_weights(int16_t *q, const float *w) {
    uint32_t squares = 0; // as bits, among which a NaN is the largest
    UNROLLED_FOR (int at = 0; at < SLAB; at += HALF_RUN)
        squares = MAX(squares, bits_of(sum_squares(w + at, HALF_RUN)));
    const float by_length = sqrtf(float_of(squares)) / LENGTH_LIMIT,
                by_element = largest_magnitude(w, SLAB) / ELEMENT_LIMIT;
    const float least = MAX(by_element, by_length) + LEAST_UNIT;
    const uint32_t mantissa = (1 << 23) - 1;
    const float unit = __builtin_isfinite(least) ? float_of((bits_of(least) + mantissa) & ~mantissa) : NAN;
    round_to_halves(q, w, SLAB, 1 / unit);
    return unit;
}

// Packs as `pack_blocks` does.
INLINE void pack_rounded(int type, const uint8_t *from, int64_t row_bytes, int first, int rows, int columns,
                         uint8_t *to) {
    for (int at = 0; at < columns; at += SLAB, to += half_row_bytes(SLAB) * LANES) {
        const int count = MIN(SLAB, columns - at);
        int16_t q[LANES][SLAB];
        ROLLED_FOR (int lane = 0; lane < LANES; lane++) {
            const uint8_t *row = from + MIN(first + lane, rows - 1) * row_bytes;
            float w[SLAB];
            prefetch(row + TILE * row_bytes + at * sizeof **q, sizeof *q);
            read_floats(w, type, row, at, count);
            ((float *)to)[lane] = round_weights(q[lane], w);
        }
        pack_words((const uint8_t *)q, sizeof *q, 0, LANES, ROUND_UP(count, HALF_COLUMNS) / 2,
                   to + sizeof(vf));
    }
}

INLINE Slab words_of(const Slab *slab) {
    return (Slab){{slab->stream[0] + sizeof(vf), slab->stream[1] + sizeof(vf)}};
}

INLINE void half_rows(int rows, const Slab *slab, const Halves *a, int columns, Sums *sums) {
    const int pairs = ROUND_UP(columns, HALF_COLUMNS) / 2, share = rows * sizeof *a / HALF_RUNS;
    const int16_t *x = (const int16_t *)a;
    Slab w = words_of(slab);
    Sums total[FLOAT_ROWS];
    EACH_OUTPUT (rows) total[t][v] = (vf){0};
    ROLLED_FOR (int run = 0, pair = 0; pair < pairs; run++) {
        vi held[FLOAT_ROWS][2];
        EACH_OUTPUT (rows) held[t][v] = (vi){0};
        if (rows == FLOAT_ROWS) prefetch((const uint8_t *)(a + rows) + run * share, share);
        keep_in_memory(total);
        ROLLED_FOR (const int stop = MIN(pair + HALF_RUN / 2, pairs); pair < stop; pair += 2, x += 4) {
            UNROLLED_FOR (int i = 0; i < 2; i++) {
                vi weights[2];
                UNROLLED_FOR (int v = 0; v < 2; v++) {
                    if (i * sizeof(vi) % LINE == 0) fetch_ahead(w.stream[v]);
                    weights[v] = (vi)load_u32(w.stream[v]), w.stream[v] += sizeof(vi);
                }
                UNROLLED_FOR (int t = 0; t < rows; t++) {
                    const vi two = splat_i((int32_t)read_u32(x + t * sizeof *a / sizeof *x + 2 * i));
                    UNROLLED_FOR (int v = 0; v < 2; v++) held[t][v] = dot_halves(held[t][v], weights[v], two);
                }
            }
        }
        EACH_OUTPUT (rows) total[t][v] = fmadd(to_float(held[t][v]), splat(a[t].unit[run]), total[t][v]);
    }
    EACH_OUTPUT (rows) sums[t][v] = fmadd(total[t][v], load(slab->stream[v]), sums[t][v]);
}

// Does what `half_rows` does, for FLOAT_ROWS rows and a whole slab.
NOINLINE void winograd_half_rows(const Slab *slab, vi cross[][2], const Halves *a, Sums *sums) {
    enum { STRIDE = sizeof *a / sizeof(float), SHARE = FLOAT_ROWS * sizeof *a / HALF_RUNS };
    Sums total[FLOAT_ROWS];
    EACH_OUTPUT (FLOAT_ROWS) total[t][v] = (vf){0};
    ROLLED_FOR (size_t run = 0; run < HALF_RUNS; run++) {
        vi held[FLOAT_ROWS][2];
        prefetch((const uint8_t *)(a + FLOAT_ROWS) + run * SHARE, SHARE), keep_in_memory(total);
        winograd_run(held, words_of(slab), (const float *)a, STRIDE, run * HALF_RUN / 2, HALF_RUN / 2,
                     cross[run], a->cross + run, STRIDE, NULL);
        EACH_OUTPUT (FLOAT_ROWS)
            total[t][v] = fmadd(to_float(held[t][v]), splat(a[t].unit[run]), total[t][v]);
    }
    EACH_OUTPUT (FLOAT_ROWS) sums[t][v] = fmadd(total[t][v], load(slab->stream[v]), sums[t][v]);
}

// Many rows take long over a slab, so they fetch the next one to the L2 cache between their passes.
NOINLINE void half_matmul(const Slab *slab, const void *activations, int rows, int columns, Sums *sums) {
    const int length = half_row_bytes(SLAB) * LANES;
    const int share = rows > 2 * FLOAT_ROWS ? ROUND_UP(length / (rows / FLOAT_ROWS), LINE) : 0;
    const bool winograd = ZEN5 && columns == SLAB && rows >= 4 * FLOAT_ROWS;
    const Halves *a = activations;
    vi cross[HALF_RUNS][2];
    if (winograd) cross_slab(cross, words_of(slab), HALF_RUN / 2);
    for (int at = length; rows > 0; rows -= FLOAT_ROWS, a += FLOAT_ROWS, sums += FLOAT_ROWS) {
        ROLLED_FOR (const int stop = MIN(at + share, 2 * length); at < stop; at += LINE)
            UNROLLED_FOR (int v = 0; v < 2; v++) __builtin_prefetch(slab->stream[v] + at, 0, 2);
        if (winograd && rows >= FLOAT_ROWS) winograd_half_rows(slab, cross, a, sums);
        else
            UNROLLED_FOR (int n = 1; n <= FLOAT_ROWS; n++)
                if (n == MIN(rows, FLOAT_ROWS)) half_rows(n, slab, a, columns, sums);
    }
}
