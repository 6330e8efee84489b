// Routed experts. An *assignment* is one row with one of its experts. They are sorted by expert, so that an
// expert's weights are read once for all its rows, and experts that nobody chose are not read at all.
#pragma once
#include "matmul.h"

typedef struct {
    const Op *op;
    int32_t *expert, *sorted; // [rows][top_k]: each assignment's expert, and its index once sorted
    int32_t *gather;          // [assignments]: the row of each, once sorted
    float *weight;            // [rows][top_k]
    View hidden, results;     // [assignments][the experts' width, or the model's]
    const Input *rows;        // the step's, encoded once for all their experts
} Routing;

static void route_task(const void *job, int begin, int end, int thread) {
    const Routing *j = job;
    const Experts *layer = j->op->layer;
    const int k = layer->top_k;
    for (int row = begin; row < end; row++) {
        const float *logits = row_of(layer->route, row);
        int32_t *best = j->expert + row * k;
        for (int expert = 0; expert < layer->gate.parts->experts; expert++) {
            int rank = MIN(expert, k);
            for (; rank > 0 && logits[expert] > logits[best[rank - 1]]; rank--)
                if (rank < k) best[rank] = best[rank - 1];
            if (rank < k) best[rank] = expert;
        }
        float *weight = j->weight + row * k, sum = 0;
        for (int i = 0; i < k; i++) sum += weight[i] = expf(logits[best[i]] - logits[best[0]]);
        for (int i = 0; i < k; i++) weight[i] /= sum;
    }
}

// Adds a row's experts to `n` columns of its output. They are read side by side, which memory serves faster.
INLINE void combine_columns(const Routing *j, int row, float shared_weight, int column, int n) {
    const Experts *layer = j->op->layer;
    float *out = row_of(j->op->out, row) + column;
    vf sum = j->op->flag ? load_first(out, n) : (vf){0};
    sum = fmadd(load_first(row_of(layer->shared, row) + column, n), splat(shared_weight), sum);
    for (int i = row * layer->top_k; i < (row + 1) * layer->top_k; i++)
        sum = fmadd(load_first(row_of(j->results, j->sorted[i]) + column, n), splat(j->weight[i]), sum);
    store_first(out, sum, n);
}

static void combine_task(const void *job, int begin, int end, int thread) {
    const Routing *j = job;
    const Experts *layer = j->op->layer;
    for (int row = begin; row < end; row++) {
        const float shared_weight = sigmoid(row_of(layer->route, row)[layer->gate.parts->experts]);
        EACH_VECTOR(j->results.width, combine_columns(j, row, shared_weight, i, n));
    }
}

// Sorts the assignments, and gives each expert a matmul over its own.
static void sort_by_expert(const Routing *j, int assignments, Matmul *matmuls) {
    const Experts *layer = j->op->layer;
    const int count = layer->gate.parts->experts;
    for (int i = 0; i < count; i++) matmuls[i] = (Matmul){.expert = i};
    for (int i = 0; i < assignments; i++) j->sorted[i] = matmuls[j->expert[i]].rows++;
    for (int i = 1; i < count; i++) matmuls[i].first_row = matmuls[i - 1].first_row + matmuls[i - 1].rows;
    for (int i = 0; i < assignments; i++)
        j->gather[j->sorted[i] += matmuls[j->expert[i]].first_row] = i / layer->top_k;
}

typedef struct {
    const Input *to, *from;
    const int32_t *rows;
} Gather;

// Each task is one slab of every row.
static void gather_task(const void *job, int begin, int end, int thread) {
    const Gather *j = job;
    for (int form = 0; form < j->to->count; form++) {
        const size_t size = form_size(j->to->forms[form]);
        for (int column = begin * SLAB; column < end * SLAB; column += SLAB)
            for (int i = 0; i < j->to->rows; i++) {
                prefetch(encoded_at(j->from, form, column, j->rows[MIN(i + 4, j->to->rows - 1)]),
                         sizeof(Bytes));
                memcpy(encoded_at(j->to, form, column, i), encoded_at(j->from, form, column, j->rows[i]),
                       size);
            }
    }
}

// Runs the experts of some matmuls, whose rows are the sorted assignments from `first`.
static bool run_experts(Executor *e, const Routing *j, const Part *gate, const Part *up, const Part *down,
                        Matmul *matmuls, int count, int first) {
    const int rows = matmuls[count - 1].first_row + matmuls[count - 1].rows;
    Input in = *j->rows;
    in.rows = rows;
    if (!reserve_input(e, INPUT, &in)) return false;
    parallel(e->pool, CEIL_DIV(in.x.width, SLAB), gather_task, &(Gather){&in, j->rows, j->gather + first});
    for (int i = 0; i < count; i++) matmuls[i].w = gate, matmuls[i].up = up, matmuls[i].out = j->hidden;
    run_matmuls(e, &in, matmuls, count, false);

    in = (Input){.x = j->hidden, .rows = rows};
    if (!encode(e, INPUT, &in, (Matrix){down, 1}, (Matrix){0})) return false;
    for (int i = 0; i < count; i++)
        matmuls[i].w = down, matmuls[i].up = NULL, matmuls[i].out = rows_from(j->results, first);
    run_matmuls(e, &in, matmuls, count, false);
    return true;
}

static bool run_resident(Executor *e, const Routing *j, Matmul *matmuls) {
    const Experts *layer = j->op->layer;
    int used = 0;
    for (int i = 0; i < layer->gate.parts->experts; i++)
        if (matmuls[i].rows) matmuls[used++] = matmuls[i];
    return run_experts(e, j, layer->gate.parts, layer->up.parts, layer->down.parts, matmuls, used, 0);
}

// Runs each expert as soon as it has been read.
static bool run_streamed(Executor *e, const Routing *j, const Matmul *matmuls) {
    const Experts *layer = j->op->layer;
    const Streamed *s = layer->streamed;
    for (int i = 0; i < layer->gate.parts->experts; i++) s->rows[i] = matmuls[i].rows;
    int count;
    while ((count = s->fetch()) > 0) {
        for (int i = 0; i < count; i++) {
            const Matmul *own = &matmuls[s->ready[i]];
            const Part *parts = s->parts + 3 * s->ready[i];
            if (!run_experts(e, j, parts, parts + 1, parts + 2, &(Matmul){.rows = own->rows}, 1,
                             own->first_row))
                return false;
        }
    }
    return count == 0;
}

static bool experts(Executor *e, const Op *op) {
    const Experts *layer = op->layer;
    const int count = layer->gate.parts->experts, inner = layer->gate.parts->rows, width = op->out.width;
    const size_t assignments = (size_t)e->step.rows * layer->top_k;
    // Rows start on cache lines, so that two threads never write to one.
    const size_t lists = ROUND_UP(count * sizeof(Matmul) + 4 * assignments * sizeof(float), LINE);
    Matmul *matmuls = scratch(e, SHARED, lists + assignments * (inner + width) * sizeof(float));
    Input rows = {.x = op->x, .rows = e->step.rows};
    if (!matmuls || !encode(e, ROUTED_INPUT, &rows, layer->gate, layer->up)) return false;
    int32_t *numbers = (int32_t *)(matmuls + count);
    const View hidden = {(float *)((uint8_t *)matmuls + lists), inner, inner};
    const Routing j = {op,
                       numbers,
                       numbers + assignments,
                       numbers + 2 * assignments,
                       (float *)(numbers + 3 * assignments),
                       hidden,
                       {row_of(hidden, assignments), width, width},
                       &rows};

    parallel(e->pool, e->step.rows, route_task, &j);
    sort_by_expert(&j, assignments, matmuls);
    if (!(layer->streamed ? run_streamed(e, &j, matmuls) : run_resident(e, &j, matmuls))) return false;
    parallel(e->pool, e->step.rows, combine_task, &j);
    return true;
}
