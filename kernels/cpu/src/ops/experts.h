// Routed experts. An *assignment* is one row with one of its experts. They are sorted by expert, so that an
// expert's weights are read once for all its rows, and experts that nobody chose are not read at all.
#pragma once
#include "matmul.h"

typedef struct {
    const Op *op;
    int32_t *expert, *sorted; // [rows][top_k]: each assignment's expert, and its index once sorted
    float *weight;            // [rows][top_k]
    View results;             // [assignments][width]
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

static void combine_task(const void *job, int begin, int end, int thread) {
    const Routing *j = job;
    const Experts *layer = j->op->layer;
    for (int row = begin; row < end; row++) {
        float *out = row_of(j->op->out, row), gate = row_of(layer->route, row)[layer->gate.parts->experts];
        if (!j->op->flag) memset(out, 0, j->results.width * sizeof(float));
        blend_row(out, 1, row_of(layer->shared, row), sigmoid(gate), j->results.width);
        for (int i = row * layer->top_k; i < (row + 1) * layer->top_k; i++)
            blend_row(out, 1, row_of(j->results, j->sorted[i]), j->weight[i], j->results.width);
    }
}

// Sorts the assignments. Returns the number of experts in use, with a matmul for each at the front of
// `matmuls`.
static int sort_by_expert(const Routing *j, int assignments, Matmul *matmuls, int32_t *gather) {
    const Experts *layer = j->op->layer;
    const int count = layer->gate.parts->experts;
    for (int i = 0; i < count; i++) matmuls[i] = (Matmul){layer->gate.parts, layer->up.parts, .expert = i};
    for (int i = 0; i < assignments; i++) j->sorted[i] = matmuls[j->expert[i]].rows++;
    for (int i = 1; i < count; i++) matmuls[i].first_row = matmuls[i - 1].first_row + matmuls[i - 1].rows;
    for (int i = 0; i < assignments; i++)
        gather[j->sorted[i] += matmuls[j->expert[i]].first_row] = i / layer->top_k;
    int used = 0;
    for (int i = 0; i < count; i++)
        if (matmuls[i].rows) matmuls[used++] = matmuls[i];
    return used;
}

static bool experts(Executor *e, const Op *op) {
    const Experts *layer = op->layer;
    const int count = layer->gate.parts->experts, inner = layer->gate.parts->rows, width = op->out.width;
    const size_t assignments = (size_t)e->step.rows * layer->top_k;
    Matmul *matmuls =
        scratch(e, SHARED, count * sizeof(Matmul) + assignments * (4 + inner + width) * sizeof(float));
    if (!matmuls) return false;
    int32_t *gather = (int32_t *)(matmuls + count);
    float *floats = (float *)(gather + 3 * assignments);
    const View hidden = {floats + assignments, inner, inner};
    const Routing j = {op,
                       gather + assignments,
                       gather + 2 * assignments,
                       floats,
                       {hidden.data + assignments * inner, width, width}};

    parallel(e->pool, e->step.rows, route_task, &j);
    const int used = sort_by_expert(&j, assignments, matmuls, gather);

    Input in = {.x = op->x, .gather = gather, .rows = assignments};
    if (!encode(e, &in, layer->gate, layer->up)) return false;
    for (int i = 0; i < used; i++) matmuls[i].out = hidden;
    run_matmuls(e, &in, matmuls, used, false);

    in = (Input){.x = hidden, .rows = assignments};
    if (!encode(e, &in, layer->down, (Matrix){0})) return false;
    for (int i = 0; i < used; i++)
        matmuls[i].w = layer->down.parts, matmuls[i].up = NULL, matmuls[i].out = j.results;
    run_matmuls(e, &in, matmuls, used, false);

    parallel(e->pool, e->step.rows, combine_task, &j);
    return true;
}
