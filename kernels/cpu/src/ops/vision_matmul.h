// The vision encoder's matmuls, in int16.
//
// Each slab of a row is scaled so that its L2 norm is HALF_LENGTH. By Cauchy-Schwarz a dot product of two
// slabs then fits in 32 bits, and the rounding error is about float16's.
//
// A panel holds PANEL rows, one in each 32-bit lane, and a lane holds two columns:
//   int16 [columns / 2][PANEL][2]        with units as float [slabs][PANEL]
#pragma once
#include "../isa/rows.h"
#include "../quant/float_matmul.h"
#include "../runtime/executor.h"

enum {
    WIDE = LANES == 16 ? 4 : 2, // vectors across a panel: as many as leave registers for the operands
    PANEL = WIDE * LANES,
    HALF_LENGTH = 32700,
    TASK_ROWS = 16 * TALL,
};

#define EACH_SUM \
    UNROLLED_FOR (int t = 0; t < TALL; t++) \
        UNROLLED_FOR (int v = 0; v < WIDE; v++)

// sums[TALL][PANEL] = x[TALL][2 * pairs] · a panel. Rows of x are `stride` apart.
INLINE void panel_sums(HalfSums sums[TALL][WIDE], const int16_t *panel, const int16_t *x, size_t stride,
                       int pairs) {
    EACH_SUM sums[t][v] = (HalfSums){0};
    ROLLED_FOR (const int16_t *stop = x + 2 * pairs; x < stop; x += 2, panel += 2 * PANEL) {
        vi w[WIDE];
        UNROLLED_FOR (int v = 0; v < WIDE; v++) w[v] = (vi)load_u32(panel + 2 * v * LANES);
        UNROLLED_FOR (int t = 0; t < TALL; t++) {
            const vi two = splat_i((int32_t)read_u32(x + t * stride));
            UNROLLED_FOR (int v = 0; v < WIDE; v++) sums[t][v] = add_halves(sums[t][v], w[v], two);
        }
    }
}

// Rounds to int16 with an L2 norm of HALF_LENGTH, adds a zero if `count` is odd, and returns the unit.
static float round_slab(int16_t *restrict q, const float *restrict x, int count) {
    const float unit = sqrtf(sum_squares(x, count)) / HALF_LENGTH + 0x1p-60f;
    round_to_halves(q, x, count, 1 / unit);
    if (count % 2) q[count] = 0;
    return unit;
}

// The same for up to SLAB values, into one lane of a panel.
static float round_into_lane(int16_t *lane, const float *x, int count) {
    int16_t q[SLAB];
    const float unit = round_slab(q, x, count);
    for (int k = 0; k < count; k += 2) memcpy(lane + k * PANEL, q + k, 2 * sizeof *q);
    return unit;
}

INLINE int16_t *panel_of(const Linear *w, int panel) {
    return w->halves + (size_t)panel * PANEL * ROUND_UP(w->columns, 2);
}
INLINE float *units_of_panel(const Linear *w, int panel) {
    return w->units + (size_t)panel * PANEL * CEIL_DIV(w->columns, SLAB);
}

static void pack_linear_task(const void *job, int begin, int end, int thread) {
    const VisionOp *op = job;
    const Linear *w = &op->w;
    float slab[SLAB];
    for (int panel = begin; panel < end; panel++) {
        for (int k = 0; k < w->columns; k += SLAB) {
            const int count = MIN(SLAB, w->columns - k);
            for (int lane = 0; lane < MIN(PANEL, w->rows - panel * PANEL); lane++) {
                read_floats(slab, op->source.type,
                            op->source.data + (panel * PANEL + lane) * op->source.row_bytes, k, count);
                units_of_panel(w, panel)[k / SLAB * PANEL + lane] =
                    round_into_lane(panel_of(w, panel) + k * PANEL + 2 * lane, slab, count);
            }
        }
    }
}

static void layer_norm(float *restrict out, const float *restrict x, const LayerNorm *norm) {
    vf sum = {0};
    EACH_VECTOR(norm->width, sum += load_first(x + i, n));
    const float mean = sum_lanes(sum) / norm->width;
    for (int i = 0; i < norm->width; i++) out[i] = x[i] - mean;
    const float factor = 1 / sqrtf(sum_squares(out, norm->width) / norm->width + norm->eps);
    for (int i = 0; i < norm->width; i++) out[i] = out[i] * factor * norm->weight[i] + norm->bias[i];
}

INLINE vf gelu_tanh(vf x) {
    return x / (1.0f + exponential(x * fmadd(x * x, splat(-0.0713548163f), splat(-1.59576912f))));
}

// With erf from Abramowitz and Stegun's formula 7.1.26, good to 1.5e-7.
INLINE vf gelu_erf(vf x) {
    const float terms[] = {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    const vf t = 1.0f / fmadd(larger(x, -x), splat(0.3275911f * 0.707106781f), splat(1));
    vf tail = {0};
    UNROLLED_FOR (int i = 0; i < 5; i++) tail = (tail + terms[i]) * t;
    tail *= 0.5f * exponential(-0.5f * x * x);
    return x * choose(x > 0, 1.0f - tail, tail);
}

// A matmul's input, rounded. Rows past the last are zero, up to a multiple of TALL.
typedef struct {
    const VisionOp *op;
    int16_t *halves; // [rows][stride]
    float *units;    // [rows][slabs]
    float *normed;   // [threads][stride]
    size_t stride;
    int slabs;
} LinearJob;

static void round_rows_task(const void *job, int begin, int end, int thread) {
    const LinearJob *j = job;
    const VisionOp *op = j->op;
    float *spare = j->normed + thread * j->stride;
    for (int row = begin; row < end; row++) {
        const float *x = op->norm.weight || row >= op->rows ? spare : row_of(op->x, row);
        if (row >= op->rows) memset(spare, 0, op->x.width * sizeof(float));
        for (int k = 0; op->norm.weight && row < op->rows && k < op->x.width; k += op->norm.width)
            layer_norm(spare + k, row_of(op->x, row) + k, &op->norm);
        for (int k = 0; k < op->x.width; k += SLAB)
            j->units[row * j->slabs + k / SLAB] =
                round_slab(j->halves + row * j->stride + k, x + k, MIN(SLAB, op->x.width - k));
    }
}

// totals = bias + TALL rows · a panel
NOINLINE void linear_tile(vf totals[TALL][WIDE], const LinearJob *j, int row, int panel) {
    const Linear *w = &j->op->w;
    const float *w_units = units_of_panel(w, panel), *x_units = j->units + row * j->slabs;
    EACH_SUM totals[t][v] = load(w->bias + panel * PANEL + v * LANES);
    for (int k = 0; k < w->columns; k += SLAB, w_units += PANEL, x_units++) {
        HalfSums sums[TALL][WIDE];
        panel_sums(sums, panel_of(w, panel) + k * PANEL, j->halves + row * j->stride + k, j->stride,
                   CEIL_DIV(MIN(SLAB, w->columns - k), 2));
        EACH_SUM totals[t][v] = fmadd(to_float(total_halves(sums[t][v])) * load(w_units + v * LANES),
                                      splat(x_units[t * j->slabs]), totals[t][v]);
    }
}

INLINE void finish_linear(float *out, const float *totals, int count, Epilogue epilogue) {
    EACH_VECTOR(count, vf y = load(totals + i); if (epilogue == ADD_TO_OUT) y += load_first(out + i, n);
                if (epilogue == GELU_TANH) y = gelu_tanh(y); if (epilogue == GELU_ERF) y = gelu_erf(y);
                store_first(out + i, y, n));
}

// Consecutive tasks share a panel, which so stays in the L2 cache while the rows pass by.
static void linear_task(const void *job, int begin, int end, int thread) {
    const LinearJob *j = job;
    const VisionOp *op = j->op;
    const int blocks = CEIL_DIV(op->rows, TASK_ROWS);
    for (int task = begin; task < end; task++) {
        const int panel = task / blocks, first = task % blocks * TASK_ROWS;
        const int count = MIN(PANEL, op->w.rows - panel * PANEL);
        for (int row = first; row < MIN(first + TASK_ROWS, op->rows); row += TALL) {
            const int rows = MIN(TALL, op->rows - row);
            vf totals[TALL][WIDE];
            for (int t = 0; t < rows; t++)
                prefetch((uint8_t *)(row_of(op->out, row + t) + panel * PANEL), PANEL * sizeof(float));
            linear_tile(totals, j, row, panel);
            for (int t = 0; t < rows; t++)
                finish_linear(row_of(op->out, row + t) + panel * PANEL, (float *)totals[t], count,
                              op->epilogue);
        }
    }
}

static bool linear(Executor *e, const VisionOp *op) {
    const int rows = ROUND_UP(op->rows, TALL), slabs = CEIL_DIV(op->w.columns, SLAB);
    const size_t stride = ROUND_UP(op->w.columns, LINE / 2) | LINE / 2; // an odd number of cache lines
    const LinearJob job = {op,
                           scratch(e, INPUT, rows * stride * sizeof(int16_t)),
                           scratch(e, SHARED, (size_t)rows * slabs * sizeof(float)),
                           scratch(e, PER_THREAD, e->threads * stride * sizeof(float)),
                           stride,
                           slabs};
    if (!job.halves || !job.units || !job.normed) return false;
    parallel(e->pool, rows, round_rows_task, &job);
    parallel(e->pool, CEIL_DIV(op->w.rows, PANEL) * CEIL_DIV(op->rows, TASK_ROWS), linear_task, &job);
    return true;
}
