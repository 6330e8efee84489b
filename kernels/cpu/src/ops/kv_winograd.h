// Multiplies attention's int16 operands by Winograd's inner product, for heads of PAGE elements, as Qwen3.5's
// are.
#pragma once
#include "kv.h"

enum { MOST_RUNS = PAGE / VALUE_RUN };
_Static_assert((int)PAGE == SLAB && PAGE / 2 % 3 == 2 && VALUE_RUN / 2 % 3 == 2,
               "a run must end with a pair");

// Every query must see the whole page: a NaN's integers have no limit, and could spoil a row that masks them.
INLINE bool suits_winograd(const Kv *kv, int queries, int visible) {
    const int fewest = kv->type == KV_I16 ? 2 * FLOAT_ROWS : MANY_ROWS; // KV_Q8_0 must be widened first
    return ZEN5 && kv->type != KV_F16 && kv->size == PAGE && queries >= fewest && visible == PAGE;
}

// out[FLOAT_ROWS][TILE] = x[FLOAT_ROWS][PAGE] · the strip, with the bits of `integer_rows`.
INLINE void winograd_rows(Slab strip, int words, vi of_strip[][2], const float *x,
                          uint32_t of_rows[][MOST_RUNS], float *out, Fetch *next) {
    ROLLED_FOR (size_t run = 0; run < PAGE / 2 / (size_t)words; run++) {
        vi held[FLOAT_ROWS][2];
        winograd_run(held, strip, x, SCORE_STRIDE, run * words, words, of_strip[run],
                     (const uint32_t *)of_rows + run, MOST_RUNS, next);
        EACH_OUTPUT (FLOAT_ROWS) {
            float *y = out + t * SCORE_STRIDE + v * LANES;
            store(y, run ? load(y) + to_float(held[t][v]) : to_float(held[t][v]));
        }
    }
}

#define DEFINE_WINOGRAD_ROWS(name, run) \
    NOINLINE void name(Slab strip, vi of_strip[][2], const float *x, uint32_t of_rows[][MOST_RUNS], \
                       float *out, const Fetch *next) { \
        if (next) winograd_rows(strip, run / 2, of_strip, x, of_rows, out, (Fetch[]){*next}); \
        else winograd_rows(strip, run / 2, of_strip, x, of_rows, out, NULL); \
    }
DEFINE_WINOGRAD_ROWS(winograd_keys, PAGE)
DEFINE_WINOGRAD_ROWS(winograd_values, VALUE_RUN)
