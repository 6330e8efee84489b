// The inner loops for quantised weights: one slab of one tile, against rows of int8 activations.
//
// Integer sums are exact, and each output takes its float steps in the order of its columns. So a row's
// result is bit-identical whichever of these loops computes it, and whatever rows run beside it.
#pragma once
#include "activations.h"
#include "float_matmul.h"

enum { MOST_ROWS = MAX(TOKENS, FEW) };

// Whether totals and partial sums are too many for 16 registers. With 32, the compiler spills better than
// this.
INLINE bool totals_in_memory(int type, int rows) {
    return REGISTERS == 16 && rows > 3 && BLOCKS[type].block == SLAB &&
           (BLOCKS[type].bits < 8 || PARTIAL_BITS == 32);
}

// Where `dot_signed` costs a multiplier's turn, a panel holds magnitudes, and activations have their bits
// flipped beside negative weights. That gives -a - 1 for -a, so each total starts from what it will lack.
INLINE bool flips(int type) { return PARTIAL_BITS == 16 && BLOCKS[type].bits == 8; }

INLINE void split_signs(int type, Panel *p, int columns) {
    typedef int8_t bytes __attribute__((vector_size(4 * LANES)));
    const Format f = BLOCKS[type];
    for (int v = 0; v < 2; v++) {
        vi lack = {0};
        ROLLED_FOR (int g = 0; g < columns / f.group; g++) {
            vi partial = {0};
            UNROLLED_FOR (int i = g * f.group / 4; i < (g + 1) * f.group / 4; i++) {
                const vi negative = p->negative[i][v] = (vi)((bytes)p->q[i][v] < 0),
                         ones = negative & EACH_BYTE(1);
                p->q[i][v] = (vi)((vu)(p->q[i][v] ^ negative) + (vu)ones);
                partial = dot(partial, p->q[i][v], ones);
            }
            if (f.block == SLAB) p->start[0][v] = lack = fold(lack, partial, p->scale[g][v]);
            else p->start[g][v] = fold_unscaled(lack, partial);
        }
    }
}

// Starting each group's partial sums costs NEON as many instructions as folding them. So in a panel of one
// block they run on through its groups, and each fold takes its group's scale less the next one's, which
// gives the same total.
INLINE bool runs_on(int type, bool direct) { return RUNNING_SUMS && !direct && BLOCKS[type].block == SLAB; }

// Prepares a panel for that. The weights become signed, since no start makes up for their offset.
INLINE void take_differences(int type, Panel *p) {
    typedef int8_t bytes __attribute__((vector_size(4 * LANES)));
    const Format f = BLOCKS[type];
    for (int i = 0; f.offset && i < SLAB / 4; i++)
        UNROLLED_FOR (int v = 0; v < 2; v++) p->q[i][v] = (vi)((bytes)p->q[i][v] - (int8_t)f.offset);
    for (int g = 0; g + 1 < SLAB / f.group; g++)
        UNROLLED_FOR (int v = 0; v < 2; v++) p->scale[g][v] -= p->scale[g + 1][v];
}

INLINE vi fold_group(int type, vi total, vi partial, const Panel *p, int g, int v) {
    return BLOCKS[type].block == SLAB ? fold(total, partial, p->scale[g][v]) : fold_unscaled(total, partial);
}

// One vector at a time, for want of registers.
INLINE void flipped_matmul(int type, int rows, const Panel *p, const Bytes *a, int g, vi total[][2]) {
    const int quads = BLOCKS[type].group / 4;
    UNROLLED_FOR (int v = 0; v < 2; v++) {
        UNROLLED_FOR (int j = 0, i = g * quads; j < quads; j++, i++) {
            UNROLLED_FOR (int t = 0; t < rows; t++) {
                const vi x = four_activations(a + t, 4 * i) ^ p->negative[i][v];
                total[t][v] = fold_group(type, total[t][v], dot((vi){0}, p->q[i][v], x), p, g, v);
            }
        }
        __asm__ volatile("" : : : "memory"); // or the broadcasts would be kept for the second vector
    }
}

INLINE int step_bytes(int type) { return BLOCKS[type].bytes * LANES * step_size(type) / BLOCKS[type].block; }

// Prefetches go out one by one, between the quads: a burst fills the miss queue, and then nothing multiplies.
INLINE void prefetch_quad(int type, Slab slab, int step, int i) {
    const int lines = 2 * CEIL_DIV(step_bytes(type), LINE), quads = step_size(type) / 4;
    UNROLLED_FOR (int line = i * lines / quads; line < (i + 1) * lines / quads; line++)
        fetch_ahead(slab.stream[line % 2] + step * step_bytes(type) + line / 2 * LINE);
}

// A sweep fetches the next rows of activations, and the next slab, which an unpacking reads all at once.
INLINE void prefetch_step(int type, int rows, Slab slab, const Bytes *a, int step, int columns_each) {
    const int steps = SLAB / columns_each, share = rows * sizeof *a / steps;
    const int bytes = step_bytes(type) * columns_each / step_size(type),
              ahead = AHEAD + (steps + step) * bytes;
    prefetch((const uint8_t *)(a + rows) + step * share, share);
    if (slab.stream[0] && type < TYPES)
        UNROLLED_FOR (int v = 0; v < 2; v++) prefetch(slab.stream[v] + ahead, bytes);
}

// Where a matmul's weights come from: the packed slab if `direct`, else the panel.
typedef struct {
    bool direct;
    Slab slab;
    const Panel *panel;
} Source;

// Reads quad `i` of a step, from both streams.
INLINE void read_quads(int type, Source s, int step, int i, vi w[2]) {
    if (s.direct && type < TYPES) prefetch_quad(type, s.slab, step, i);
    UNROLLED_FOR (int v = 0; v < 2; v++)
        w[v] = s.direct ? quad(type, s.slab, v, step, i) : (s.panel->q + step * (step_size(type) / 4))[i][v];
}

// Adds `count` quads of a step, from quad `first`, to the partial sums.
INLINE void add_run(int type, int rows, Source s, const Bytes *a, int step, int first, int count,
                    vi partial[][2]) {
    const int column = step * step_size(type);
#ifdef PAIRED_ROWS
    if (rows > 1) {
        EACH_OUTPUT (rows / 2) interleave(&partial[2 * t][v], &partial[2 * t + 1][v]);
        UNROLLED_FOR (int i = first; i < first + count; i += 2) {
            vi w[2][2];
            read_quads(type, s, step, i, w[0]), read_quads(type, s, step, i + 1, w[1]);
            EACH_OUTPUT (1) interleave(&w[0][v], &w[1][v]);
            EACH_OUTPUT (rows)
                partial[t][v] = dot_paired(partial[t][v], w[t % 2][v], a[t & ~1].q + column + 4 * i,
                                           a[t | 1].q + column + 4 * i);
        }
        EACH_OUTPUT (rows / 2) deinterleave(&partial[2 * t][v], &partial[2 * t + 1][v]);
        return;
    }
#endif
#ifdef DOT_BY_LANE
    UNROLLED_FOR (int i = first; i < first + count; i += 4) {
        vi x[MOST_ROWS], w[2];
        UNROLLED_FOR (int t = 0; t < rows; t++) x[t] = (vi)load_u32(a[t].q + column + 4 * i);
        UNROLLED_FOR (int lane = 0; lane < 4; lane++) {
            read_quads(type, s, step, i + lane, w);
            EACH_OUTPUT (rows) partial[t][v] = dot_by_lane(partial[t][v], w[v], x[t], lane);
        }
    }
    return;
#endif
    // A long run of one or two rows would wait for each `dot` in turn, so it is summed in several chains.
    const int chains = PARTIAL_BITS == 32 && count >= 16 ? MAX(4 / rows, 1) : 1;
    EACH_OUTPUT (rows *(chains - 1)) partial[rows + t][v] = (vi){0};
    FLAT_FOR (int i = first; i < first + count; i++) {
        vi w[2], (*own)[2] = partial + i % chains * rows;
        read_quads(type, s, step, i, w);
        UNROLLED_FOR (int t = 0; t < rows; t++) {
            const vi x = four_activations(a + t, column + 4 * i);
            UNROLLED_FOR (int v = 0; v < 2; v++) own[t][v] = dot(own[t][v], w[v], x);
        }
    }
    EACH_OUTPUT (rows *(chains - 1)) partial[t % rows][v] += partial[rows + t][v];
}

// Adds group `n` of a step to `total`.
INLINE void group_matmul(int type, int rows, bool direct, Slab slab, const Panel *p, const Bytes *a, int step,
                         int n, vi partial[][2], vi total[][2]) {
    const Format f = BLOCKS[type];
    const int quads = f.group / 4, run = run_size(type) / 4, g = step * (step_size(type) / f.group) + n;
    if (!direct && flips(type)) {
        flipped_matmul(type, rows, p, a, g, total);
        return;
    }
    const Source s = {direct, slab, p};
    UNROLLED_FOR (int first = 0; first < quads; first += run) {
        vi w[2];
        if (run == 1) { // folded at once, rather than keeping a register for each product
            read_quads(type, s, step, n * quads + first, w);
            UNROLLED_FOR (int t = 0; t < rows; t++) {
                const vi x = four_activations(a + t, g * f.group + 4 * first);
                UNROLLED_FOR (int v = 0; v < 2; v++)
                    total[t][v] = fold_group(type, total[t][v], dot_signed((vi){0}, w[v], x), p, g, v);
            }
            continue;
        }
        if (!runs_on(type, direct))
            EACH_OUTPUT (rows)
                partial[t][v] = f.offset
                                    ? splat_i((int32_t)read_u32(a[t].start[g * (quads / run) + first / run]))
                                    : (vi){0};
        add_run(type, rows, s, a, step, n * quads + first, run, partial);
        EACH_OUTPUT (rows) total[t][v] = fold_group(type, total[t][v], partial[t][v], p, g, v);
    }
    if (totals_in_memory(type, rows)) keep_in_memory(total);
}

// Sums a heavy slab (see `may_overflow`), folding after every quad.
NOINLINE vi heavy_total(int group, Source s, const Bytes *a, int v) {
    typedef int8_t bytes __attribute__((vector_size(4 * LANES)));
    const int type = group == 16 ? CODED_16 : CODED_32, quads = step_size(CODED_16) / 4;
    vi total = {0};
    ROLLED_FOR (int i = 0; i < SLAB / 4; i++) {
        const vi q = s.direct ? quad(type, s.slab, v, i / quads, i % quads) : s.panel->q[i][v];
        const vi partial = dot_signed((vi){0}, (vi)((bytes)q - CODED_OFFSET), four_activations(a, 4 * i));
        total = fold(total, partial, s.panel->scale[4 * i / group][v]);
    }
    return total;
}

// Takes the mins from a block of 256's total, and adds it to a row's sum as a float.
INLINE vf add_block(int type, vf sum, vi total, const Panel *p, const Bytes *a, int v) {
    const Format f = BLOCKS[type];
    vf value = to_float(total) * p->d[0][v];
    vi mins = {0};
    UNROLLED_FOR (int i = 0; i < f.has_min * SLAB / f.group / 2; i++)
        mins = dot_halves(mins, p->mins[i][v],
                          splat_i((int32_t)read_u32(a->pairs + first_group(f.group) + 2 * i)));
    if (f.has_min) value = fmadd(-to_float(mins), p->min[0][v], value);
    return fmadd(value, splat(a->slab_scale), sum);
}

// A block of 256: everything stays in integers until the end.
INLINE void block_matmul(int type, int rows, bool direct, Slab slab, Panel *p, const Bytes *a, Sums *sums) {
    const Format f = BLOCKS[type];
    if (direct) unpack_scales(type, slab, 0, p), keep_in_memory(p);
    else if (RUNNING_SUMS)
        prefetch_step(type, 0, slab, a, 0, SLAB),
            keep_in_memory(p); // rows of activations are left to the hardware
    vi partial[MOST_ROWS][2], total[MOST_ROWS][2];
    EACH_OUTPUT (rows) partial[t][v] = (vi){0};
    EACH_OUTPUT (rows) total[t][v] = !direct && flips(type) ? p->start[0][v] : (vi){0};
    if (totals_in_memory(type, rows)) keep_in_memory(total);
    ROLLED_FOR (int step = 0; step < SLAB / step_size(type); step++) {
        if (!direct && !RUNNING_SUMS) prefetch_step(type, rows, slab, a, step, step_size(type));
        UNROLLED_FOR (int n = 0; n < step_size(type) / f.group; n++)
            group_matmul(type, rows, direct, slab, p, a, step, n, partial, total);
    }
    EACH_OUTPUT (rows) {
        if (may_overflow(f.offset) && __builtin_expect(a[t].heavy, false))
            total[t][v] = heavy_total(f.group, (Source){direct, slab, p}, a + t, v);
        sums[t][v] = add_block(type, sums[t][v], total[t][v], p, a + t, v);
    }
}

// Smaller blocks: each group has a float scale on both sides.
INLINE void groups_matmul(int type, int rows, bool direct, Slab slab, Panel *p, const Bytes *a, int columns,
                          Sums *sums) {
    const Format f = BLOCKS[type];
    const int groups = step_size(type) / f.group;
    ROLLED_FOR (int step = 0; step < columns / step_size(type); step++) {
        if (!direct) prefetch_step(type, rows, slab, a, step, step_size(type));
        if (direct) unpack_scales(type, slab, step, p);
        UNROLLED_FOR (int n = 0; n < groups; n++) {
            vi partial[MOST_ROWS][2], total[MOST_ROWS][2];
            EACH_OUTPUT (rows)
                total[t][v] = !direct && flips(type) ? p->start[step * groups + n][v] : (vi){0};
            group_matmul(type, rows, direct, slab, p, a, step, n, partial, total);
            EACH_OUTPUT (rows) {
                const vf scale = splat(a[t].scale[step]);
                sums[t][v] = fmadd(to_float(total[t][v]), p->d[step * groups + n][v] * scale, sums[t][v]);
                if (!f.has_min) continue;
                sums[t][v] = fmadd(splat(a[t].pairs[pair_order(step)]) * scale, p->min[step][v], sums[t][v]);
            }
        }
    }
}

INLINE void int_matmul(int type, int rows, bool direct, Slab slab, Panel *p, const Bytes *a, int columns,
                       Sums *sums) {
    if (BLOCKS[type].block == SLAB) block_matmul(type, rows, direct, slab, p, a, sums);
    else groups_matmul(type, rows, direct, slab, p, a, columns, sums);
}

// Multiplies bytes as fast as the CPU can, and returns how many multiply-adds that was.
static int64_t peak_loop(int rounds) {
    volatile int32_t unknown = 1;
    vi sums[FLOAT_ROWS][2], a = splat_i(unknown);
    EACH_OUTPUT (FLOAT_ROWS) sums[t][v] = splat_i(unknown);
    for (int i = 0; i < rounds; i++)
        EACH_OUTPUT (FLOAT_ROWS) sums[t][v] = dot(sums[t][v], sums[t][v], a);
    EACH_OUTPUT (FLOAT_ROWS) unknown = sums[t][v][0];
    return (int64_t)rounds * FLOAT_ROWS * TILE * 4;
}
