// Runs any operation. Each file of isa/ includes this, and so compiles them all over its own primitives.
#pragma once
#include "attention.h"
#include "delta.h"
#include "embed.h"
#include "experts.h"
#include "vision.h"

static void norm_task(const void *job, int begin, int end, int thread) {
    const Op *op = ((const Job *)job)->op;
    for (int row = begin; row < end; row++)
        rms_row(row_of(op->out, row), row_of(op->x, row), op->x.width, op->norm);
}

// Runs an operation that has state once for each span, with its buffers starting at the span's rows.
static bool each_span(Executor *e, const Op *op, bool operation(Executor *, const Op *, const Span *)) {
    for (const Span *span = e->step.spans; span < e->step.spans + e->step.span_count; span++) {
        Op own = *op;
        own.x = rows_from(op->x, span->first_row), own.out = rows_from(op->out, span->first_row);
        if (!operation(e, &own, span)) return false;
    }
    return true;
}

INLINE int last_row(const Span *span) { return span->first_row + span->rows - 1; }

static void copy_last_rows(const Step *step, View x) {
    for (int i = 0; i < step->span_count; i++)
        memmove(row_of(x, i), row_of(x, last_row(&step->spans[i])), x.width * sizeof(float));
}

// Leaves one row of each span in the step: its last.
static void narrow(Step *step) {
    for (int i = 0; i < step->span_count; i++) {
        Span *span = &step->spans[i];
        step->tokens[i] = step->tokens[last_row(span)];
        memmove(step->positions[i], step->positions[last_row(span)], sizeof *step->positions);
        span->start += span->rows - 1, span->first_row = i, span->rows = 1;
    }
    step->rows = step->span_count;
}

static bool run(Executor *e, const Op *op) {
    const Job job = {&e->step, op};
    switch ((Kind)op->kind) {
    case MATMUL:
    case SWIGLU: return matmul(e, op);
    case EXPERTS: return experts(e, op);
    case DELTA: return each_span(e, op, delta);
    case APPEND_KV: return each_span(e, op, append_kv);
    case ATTEND: return each_span(e, op, attend);
    case SHIFT: return each_span(e, op, shift);
    case EMBED: parallel(e->pool, e->step.rows, embed_task, &job), place_embeddings(&e->step, op->out); break;
    case NORM: parallel(e->pool, e->step.rows, norm_task, &job); break;
    case COPY_LAST: copy_last_rows(&e->step, op->x); break;
    case ONE_ROW: narrow(&e->step); break;
    case KINDS: break;
    }
    return true;
}

const Isa ISA = {TILE, run, packed_bytes, pack, copy_kv, peak_loop, run_vision};
