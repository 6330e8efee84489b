// Winograd's inner product (see winograd.h) for int16 operands, on FLOAT_ROWS rows of SLAB activations at a
// time. A *word* is two neighbouring terms. Of every three words in a run, the first two make a pair.
#pragma once
#include "winograd.h"

// The largest element of either operand. Winograd's product adds two of them in 16 bits.
enum { ELEMENT_LIMIT = ZEN5 ? INT16_MAX / 2 : INT16_MAX - 1 };

INLINE vi add_each_half(vi a, vi b) { return (vi)((vuh)a + (vuh)b); }

// Finds a0·a1 for each run of `words` in a row of SLAB activations. It reads one word past the row.
INLINE void cross_row(uint32_t *cross, const float *x, int words) {
    UNROLLED_FOR (int run = 0; run < SLAB / 2 / words; run++, x += words) {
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

// Finds w0·w1 for each run of a slab of weights.
INLINE void cross_slab(vi cross[][2], Slab w, int words) {
    for (int run = 0; run < SLAB / 2 / words; run++) {
        vi sum[2] = {0};
        for (int i = run * words; i < (run + 1) * words; i += 3)
            UNROLLED_FOR (int v = 0; v < 2; v++)
                sum[v] = dot_halves(sum[v], (vi)load_u32(w.stream[v] + i * sizeof(vi)),
                                    (vi)load_u32(w.stream[v] + (i + 1) * sizeof(vi)));
        cross[run][0] = sum[0], cross[run][1] = sum[1];
    }
}

// Adds word `i`, and if `paired` the next one too.
INLINE void add_words(vi held[][2], Slab w, const float *x, size_t stride, size_t i, bool paired,
                      Fetch *next) {
    UNROLLED_FOR (int n = 0; n <= paired; n++)
        if (next) fetch_step(next);
    vi words[2][2];
    EACH_OUTPUT (1 + paired) words[t][v] = in_register((vi)load_u32(w.stream[v] + (i + t) * sizeof(vi)));
    UNROLLED_FOR (int t = 0; t < FLOAT_ROWS; t++) {
        const float *a = x + t * stride + i;
        const vi a0 = splat_i((int32_t)read_u32(a)), a1 = splat_i((int32_t)read_u32(a + paired));
        UNROLLED_FOR (int v = 0; v < 2; v++)
            held[t][v] = paired ? dot_halves(held[t][v], add_each_half(words[0][v], a1),
                                             add_each_half(words[1][v], a0))
                                : dot_halves(held[t][v], words[0][v], a0);
    }
}

// Sums the run of `words` from word `i`, which must end with a pair. The rows' cross terms are `apart`.
// If there is a `next`, it takes a step for each word.
INLINE void winograd_run(vi held[][2], Slab w, const float *x, size_t stride, size_t i, int words,
                         const vi of_slab[2], const uint32_t *of_rows, size_t apart, Fetch *next) {
    EACH_OUTPUT (FLOAT_ROWS) held[t][v] = (vi)(-(vu)of_slab[v] - of_rows[t * apart]);
    add_words(held, w, x, stride, i, true, next);
    ROLLED_FOR (const size_t last = i + words - 2; i < last; i += 3)
        add_words(held, w, x, stride, i + 2, false, next), add_words(held, w, x, stride, i + 3, true, next);
}
