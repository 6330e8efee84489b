// Operations whose state is a window of their last input rows: the shift, and the dilated convolution.
#pragma once
#include "../isa/rows.h"
#include "../runtime/executor.h"

// Row `row` of a span's input, where the `count` rows before the first are those of the window.
INLINE const float *row_in_window(const float *window, int count, int width, View x, int row) {
    return row < 0 ? window + (size_t)(row + count) * width : row_of(x, row);
}

// Sums each tap's input times its weights, for the `n` channels from `i`. The taps' weights are `stride`
// apart.
INLINE vf weigh_taps(const float *const *inputs, const float *weights, int taps, int stride, int i, int n) {
    vf sum = {0};
    for (int tap = 0; tap < taps; tap++)
        sum = fmadd(load_first(inputs[tap] + i, n), load_first(weights + tap * stride + i, n), sum);
    return sum;
}

// Slides a span's rows of x through the state `index`, which keeps the last `count` rows seen.
static void slide_window(const Span *span, int index, int count, int width, View x) {
    float *window = span->states[index];
    for (int i = 0; i < count; i++)
        memcpy(window + (size_t)i * width, row_in_window(window, count, width, x, span->rows - count + i),
               width * sizeof(float));
    if (span->checkpoint) memcpy(span->checkpoint[index], window, (size_t)count * width * sizeof(float));
}

static bool shift(Executor *e, const Op *op, const Span *span) {
    const int width = op->x.width;
    for (int row = 0; op->out.data && row < span->rows; row++)
        memcpy(row_of(op->out, row), row_in_window(span->states[op->window], 1, width, op->x, row - 1),
               width * sizeof(float));
    if (op->flag) slide_window(span, op->window, 1, width, op->x);
    return true;
}

typedef struct {
    const Op *op;
    const float *window;
} Convolve;

INLINE int window_rows(const Convolution *c) { return (c->taps - 1) * c->dilation; }

static void convolve_task(const void *job, int begin, int end, int thread) {
    const Convolve *j = job;
    const Op *op = j->op;
    const Convolution *c = op->layer;
    const int width = op->x.width;
    for (int row = begin; row < end; row++) {
        const float *inputs[MAX_TAPS], *skip = row_of(op->y, row);
        float *out = row_of(op->out, row);
        for (int tap = 0; tap < c->taps; tap++)
            inputs[tap] = row_in_window(j->window, window_rows(c), width, op->x,
                                        row - window_rows(c) + tap * c->dilation);
        EACH_VECTOR(width, {
            const vf sum = weigh_taps(inputs, c->weights, c->taps, width, i, n);
            store_first(out + i, load_first(out + i, n) + (load_first(skip + i, n) + gated(sum, sum)), n);
        });
    }
}

static bool dilated_convolution(Executor *e, const Op *op, const Span *span) {
    if (op->out.data) parallel(e->pool, span->rows, convolve_task, &(Convolve){op, span->states[op->window]});
    if (op->flag) slide_window(span, op->window, window_rows(op->layer), op->x.width, op->x);
    return true;
}
