// Every operation, over the primitives of the isa_*.c file that includes this.
#include "rows.h"
#include "formats.h"
#include "pack.h"
#include "activations.h"
#include "float_matmul.h"
#include "int_matmul.h"
#include "by_type.h"
#include "matmul.h"
#include "experts.h"
#include "delta.h"
#include "kv.h"
#include "attention.h"

static void norm_task(const void *job, int begin, int end, int thread) {
    const Op *op = ((const Step *)job)->op;
    for (int row = begin; row < end; row++)
        rms_row(row_of(op->out, row), row_of(op->x, row), op->x.width, op->norm);
}

static void shift(const Executor *e, const Op *op) {
    for (int row = 0; op->out.data && row < e->rows; row++)
        memcpy(row_of(op->out, row), row ? row_of(op->x, row - 1) : op->layer, op->x.width * sizeof(float));
    if (op->flag) keep_last_rows(op->layer, 1, op->x.width, op->x, e->rows);
}

static bool run(Executor *e, const Op *op) {
    const Step step = {e, op};
    switch ((Kind)op->kind) {
    case MATMUL:
    case SWIGLU: return matmul(e, op);
    case DELTA: return delta(e, op);
    case ATTEND: return attend(e, op);
    case EXPERTS: return experts(e, op);
    case EMBED: parallel(e->pool, e->rows, embed_task, &step); break;
    case NORM: parallel(e->pool, e->rows, norm_task, &step); break;
    case APPEND_KV: parallel(e->pool, e->rows, append_task, &step); break;
    case SHIFT: shift(e, op); break;
    case COPY_LAST: memmove(op->x.data, row_of(op->x, e->rows - 1), op->x.width * sizeof(float)); break;
    case ONE_ROW: e->position += e->rows - 1, e->tokens += e->rows - 1, e->rows = 1; break;
    }
    return true;
}

const Isa ISA = {TILE, run, packs, pack, copy_kv, burn};
