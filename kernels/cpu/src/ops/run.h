// Runs any operation. Each file of isa/ includes this, and so compiles them all over its own primitives.
#pragma once
#include "delta.h"
#include "embed.h"
#include "experts.h"
#include "row_wise.h"
#include "sparse_attention.h"
#include "vision.h"

// Runs an operation that has state once for each span, with its buffers starting at the span's rows.
static bool each_span(Executor *e, const Op *op, bool operation(Executor *, const Op *, const Span *)) {
    for (const Span *span = e->step.spans; span < e->step.spans + e->step.span_count; span++) {
        const Op own = op_from(op, span->first_row);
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
    case APPEND_KV: return each_span(e, op, append_kv) && each_span(e, op, append_index);
    case ATTEND: return each_span(e, op, attend);
    case SHIFT: return each_span(e, op, shift);
    case CONVOLVE: return each_span(e, op, dilated_convolution);
    case NORM: return each_row(e, op, norm_row);
    case HADAMARD: return each_row(e, op, hadamard_row);
    case SILU: return each_row(e, op, silu_row);
    case MIX_STREAMS: return each_row(e, op, mix_streams_row);
    case ADD_STREAMS: return each_row(e, op, add_streams_row);
    case GATE_STREAMS: return each_row(e, op, gate_streams_row);
    case EMBED: parallel(e->pool, e->step.rows, embed_task, &job), place_embeddings(&e->step, op->out); break;
    case COPY_LAST: copy_last_rows(&e->step, op->x); break;
    case ONE_ROW: narrow(&e->step); break;
    case KINDS: break;
    }
    return true;
}

const Isa ISA = {TILE, run, packed_bytes, pack, copy_kv, peak_loop, run_vision};
