// Operations whose state is a window of their last input rows: the shift, and the dilated convolution.
#pragma once
#include "../isa/rows.h"
#include "../runtime/executor.h"

// Row `row` of a span's input, where the `count` rows before the first are those of the window.
INLINE const float *row_in_window(const float *window, int count, int width, View x, int row) {
    return row < 0 ? window + (size_t)(row + count) * width : row_of(x, row);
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
        memcpy(row_of(op->out, row), row_in_window(span->states[op->carry], 1, width, op->x, row - 1),
               width * sizeof(float));
    if (op->flag) slide_window(span, op->carry, 1, width, op->x);
    return true;
}
