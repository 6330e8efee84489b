// Operations that work on each row alone, and have no weights to stream: norms, the Hadamard rotation, and
// those of several residual streams. A row of streams is their vectors side by side.
#pragma once
#include "../isa/rows.h"
#include "../runtime/executor.h"

#define GATE_EPS 1e-6f

static void norm_row(const Op *op, int row) {
    rms_row(row_of(op->out, row), row_of(op->x, row), op->x.width, op->norm);
}

// Replaces each two lanes that are `apart`, a and b, by a + b and a - b.
#define BUTTERFLY(x, apart) (SWAP_LANES(x, apart) + choose((lane_numbers() & (apart)) > 0, -(x), x))

// Multiplies each `block` values by Sylvester's matrix of signs, in rounds of sums and differences.
static void walsh_transform(float *x, int width, int block) {
    EACH_VECTOR(width, {
        vf y = load_first(x + i, n);
        if (block > 1) y = BUTTERFLY(y, 1);
        if (block > 2) y = BUTTERFLY(y, 2);
        if (block > 4 && LANES > 4) y = BUTTERFLY(y, 4);
        if (block > 8 && LANES > 8) y = BUTTERFLY(y, 8);
        store_first(x + i, y, n);
    });
    for (float *first = x; first < x + width; first += block)
        for (int apart = LANES; apart < block; apart *= 2)
            for (int i = 0; i < block; i = (i + apart + LANES) & ~apart) {
                const vf a = load(first + i), b = load(first + i + apart);
                store(first + i, a + b), store(first + i + apart, a - b);
            }
}

static void hadamard_row(const Op *op, int row) {
    const Hadamard *h = op->layer;
    const int width = op->x.width, cell = width / (h->grid_rows * h->grid_columns);
    const float *x = row_of(op->x, row), *weight = op->norm.weight;
    const float factor = rms_factor(x, width, op->norm) / sqrtf(h->block);
    float *out = row_of(op->out, row);
    for (int r = 0, at = 0; r < h->grid_rows; r++)
        for (int c = 0; c < h->grid_columns; c++, at += cell)
            scale_row(out + (c * h->grid_rows + r) * cell, x + at, cell, factor, weight ? weight + at : NULL);
    if (!h->inverse) scale_row(out, out, width, 1, h->signs);
    walsh_transform(out, width, h->block);
    if (h->inverse) scale_row(out, out, width, 1, h->signs);
}

static void silu_row(const Op *op, int row) {
    float *out = row_of(op->out, row);
    scale_row(out, row_of(op->x, row), op->x.width, op->factor, NULL);
    gate_row(out, out, out, op->x.width);
}

static void mix_streams_row(const Op *op, int row) {
    const int width = op->out.width, all = op->x.width;
    const float *x = row_of(op->x, row), *gates = row_of(op->y, row), share = (float)width / all;
    float *out = row_of(op->out, row);
    EACH_VECTOR(width, {
        vf sum = {0};
        for (int at = i; at < all; at += width)
            sum += gated(load_first(x + at, n), load_first(gates + at, n));
        store_first(out + i, sum * share, n);
    });
}

static void add_streams_row(const Op *op, int row) {
    const int width = op->x.width, streams = op->y.width;
    for (int c = 0; c < streams; c++)
        blend_row(row_of(op->out, row) + c * width, 1, row_of(op->x, row),
                  2 * sigmoid(row_of(op->y, row)[c] / streams), width);
}

static void gate_streams_row(const Op *op, int row) {
    const int width = op->x.width;
    for (int at = 0; at < op->out.width; at += width) {
        const float s = dot_rows(row_of(op->y, row) + at, row_of(op->z, row) + at, width) / sqrtf(width);
        const float root = s == 0 ? 0 : __builtin_copysignf(sqrtf(MAX(GATE_EPS, fabsf(s))), s);
        scale_row(row_of(op->out, row) + at, row_of(op->x, row), width, sigmoid(root), NULL);
    }
}

typedef struct {
    const Op *op;
    void (*operation)(const Op *op, int row);
} RowWise;

static void rows_task(const void *job, int begin, int end, int thread) {
    const RowWise *j = job;
    for (int row = begin; row < end; row++) j->operation(j->op, row);
}

static bool each_row(Executor *e, const Op *op, void operation(const Op *, int)) {
    parallel(e->pool, e->step.rows, rows_task, &(RowWise){op, operation});
    return true;
}
