// Sweeps a panel of Q4_K by Winograd's inner product, which trades two multiplications for one and two
// additions:
//
//   w0·a0 + w1·a1 = (w0 + a1)·(w1 + a0) - w0·w1 - a0·a1
//
// The last two terms are found once for a panel, and once for a row of activations. That pays on a CPU whose
// adders would stand idle. Sums stay exact, and so equal those of int_matmul.h.
//
// Each letter is a quad. Activations are narrow, so that the additions fit in bytes, and w0 carries the 128
// that makes `dot`'s first operand unsigned.
#pragma once
#include "int_matmul.h"

INLINE vi add_each_byte(vi a, vi b) {
    typedef uint8_t bytes __attribute__((vector_size(4 * LANES)));
    return (vi)((bytes)a + (bytes)b);
}

// Without this, the compiler loads a shared operand again for each use.
INLINE vi in_register(vi x) {
#if ZEN5 && !defined(EMULATE_VNNI)
    __asm__ volatile("" : "+v"(x));
#endif
    return x;
}

// Adds 128 to each w0 of a panel, and starts its totals from -w0·w1.
INLINE void pair_weights(Panel *p) {
    vi total[2] = {0};
    ROLLED_FOR (int g = 0; g < Q4_K_GROUPS; g++) {
        UNROLLED_FOR (int v = 0; v < 2; v++) {
            vi partial = {0}, (*q)[2] = p->q + g * Q4_K_QUADS;
            UNROLLED_FOR (int i = 0; i < Q4_K_QUADS; i++)
                if (leads_pair(i)) partial = dot(partial, q[i][v] |= (int32_t)EACH_BYTE(128), q[i + 1][v]);
            total[v] = fold(total[v], partial, p->scale[g][v]);
        }
    }
    UNROLLED_FOR (int v = 0; v < 2; v++) p->start[0][v] = -total[v];
}

INLINE void winograd_group(int rows, const Panel *p, const Bytes *a, size_t g, vi total[][2]) {
    vi partial[TOKENS][2];
    EACH_OUTPUT (rows) partial[t][v] = splat_i((int32_t)read_u32(a[t].start[g]));
    EACH_OUTPUT (rows) partial[t][v] = in_register(partial[t][v]);
    UNROLLED_FOR (int quad = 0; quad < Q4_K_QUADS; quad++) {
        if (quad && leads_pair(quad - 1)) continue;
        const bool paired = leads_pair(quad);
        const size_t i = g * Q4_K_QUADS + quad;
        vi w[2][2];
        EACH_OUTPUT (1 + paired) w[t][v] = in_register(p->q[i + t][v]);
        UNROLLED_FOR (int t = 0; t < rows; t++) {
            const vi a0 = four_activations(a + t, 4 * i), a1 = four_activations(a + t, 4 * (i + paired));
            UNROLLED_FOR (int v = 0; v < 2; v++)
                partial[t][v] =
                    paired ? dot(partial[t][v], add_each_byte(w[0][v], a1), add_each_byte(w[1][v], a0))
                           : dot(partial[t][v], w[0][v], a0);
        }
    }
    EACH_OUTPUT (rows) total[t][v] = fold(total[t][v], partial[t][v], p->scale[g][v]);
}

INLINE void winograd_matmul(int rows, Slab slab, Panel *p, const Bytes *a, Sums *sums) {
    vi total[TOKENS][2];
    EACH_OUTPUT (rows) total[t][v] = p->start[0][v];
    keep_in_memory(p); // or its scales would take the totals' registers
    ROLLED_FOR (size_t g = 0; g < Q4_K_GROUPS; g++)
        prefetch_step(Q4_K, rows, slab, a, g, 32), winograd_group(rows, p, a, g, total);
    EACH_OUTPUT (rows) sums[t][v] = add_block(Q4_K, sums[t][v], total[t][v], p, a + t, v);
}
