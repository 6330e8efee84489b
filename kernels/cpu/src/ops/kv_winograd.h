// Multiplies attention's int16 operands by Winograd's inner product (see winograd.h), for heads of PAGE
// elements, as Qwen3.5's are. A *word* is two neighbouring terms. Of every three words, the first two make a
// pair.
#pragma once
#include "../quant/winograd.h"
#include "kv.h"

enum { MOST_RUNS = PAGE / VALUE_RUN };
_Static_assert(PAGE / 2 % 3 == 2 && VALUE_RUN / 2 % 3 == 2, "a run must end with a pair");

// Every query must see the whole page: a NaN's integers have no limit, and could spoil a row that masks them.
INLINE bool suits_winograd(const Kv *kv, int queries, int visible) {
    return ZEN5 && kv->type != KV_F16 && kv->size == PAGE && queries >= MANY_ROWS && visible == PAGE;
}

INLINE vi add_each_half(vi a, vi b) { return (vi)((vuh)a + (vuh)b); }

// Finds a0·a1 for each run of `words` in a row of queries or weights. It reads one word past the row.
INLINE void cross_row(uint32_t *cross, const float *x, int words) {
    UNROLLED_FOR (int run = 0; run < PAGE / 2 / words; run++, x += words) {
        vi sum = {0};
        UNROLLED_FOR (int i = 0; i < words; i += LANES) {
            vi leads;
            UNROLLED_FOR (int lane = 0; lane < LANES; lane++) leads[lane] = -((i + lane) % 3 == 0);
            sum = dot_halves(sum, (vi)load_u32(x + i) & leads, (vi)load_u32(x + i + 1));
        }
        vu total = (vu)sum;
        total += SWAP_LANES(total, 8), total += SWAP_LANES(total, 4), total += SWAP_LANES(total, 2);
        cross[run] = (total + SWAP_LANES(total, 1))[0];
    }
}

// Finds w0·w1 for each run of a strip.
INLINE void cross_strip(vi cross[][2], Slab strip, int words) {
    for (int run = 0; run < PAGE / 2 / words; run++) {
        vi sum[2] = {0};
        for (int i = run * words; i < (run + 1) * words; i += 3)
            UNROLLED_FOR (int v = 0; v < 2; v++)
                sum[v] = dot_halves(sum[v], (vi)load_u32(strip.stream[v] + i * sizeof(vi)),
                                    (vi)load_u32(strip.stream[v] + (i + 1) * sizeof(vi)));
        cross[run][0] = sum[0], cross[run][1] = sum[1];
    }
}

// Adds word `i`, and if `paired` the next one too.
INLINE void add_words(vi held[][2], Slab strip, const float *x, size_t i, bool paired) {
    vi w[2][2];
    EACH_OUTPUT (1 + paired) w[t][v] = in_register((vi)load_u32(strip.stream[v] + (i + t) * sizeof(vi)));
    UNROLLED_FOR (int t = 0; t < FLOAT_ROWS; t++) {
        const float *a = x + t * SCORE_STRIDE + i;
        const vi a0 = splat_i((int32_t)read_u32(a)), a1 = splat_i((int32_t)read_u32(a + paired));
        UNROLLED_FOR (int v = 0; v < 2; v++)
            held[t][v] = paired
                             ? dot_halves(held[t][v], add_each_half(w[0][v], a1), add_each_half(w[1][v], a0))
                             : dot_halves(held[t][v], w[0][v], a0);
    }
}

// out[FLOAT_ROWS][TILE] = x[FLOAT_ROWS][PAGE] · the strip, with the bits of `integer_rows`.
INLINE void winograd_rows(Slab strip, int words, vi of_strip[][2], const float *x,
                          uint32_t of_rows[][MOST_RUNS], float *out) {
    ROLLED_FOR (size_t run = 0, i = 0; i < PAGE / 2; run++, i += 2) {
        vi held[FLOAT_ROWS][2];
        EACH_OUTPUT (FLOAT_ROWS) held[t][v] = (vi)(-(vu)of_strip[run][v] - of_rows[t][run]);
        add_words(held, strip, x, i, true);
        ROLLED_FOR (const size_t last = i + words - 2; i < last; i += 3)
            add_words(held, strip, x, i + 2, false), add_words(held, strip, x, i + 3, true);
        EACH_OUTPUT (FLOAT_ROWS) {
            float *y = out + t * SCORE_STRIDE + v * LANES;
            store(y, run ? load(y) + to_float(held[t][v]) : to_float(held[t][v]));
        }
    }
}

#define DEFINE_WINOGRAD_ROWS(name, run) \
    NOINLINE void name(Slab strip, vi of_strip[][2], const float *x, uint32_t of_rows[][MOST_RUNS], \
                       float *out) { \
        winograd_rows(strip, run / 2, of_strip, x, of_rows, out); \
    }
DEFINE_WINOGRAD_ROWS(winograd_keys, PAGE)
DEFINE_WINOGRAD_ROWS(winograd_values, VALUE_RUN)
