// The vision encoder's unmasked attention, in int16, and the entry to all its operations.
//
// Each lane is one query, so the softmax needs no sums across lanes. A panel of queries meets the keys and
// values a block of PATCH_BLOCK patches at a time. For each head and block:
//   keys    int16 [PATCH_BLOCK][size]                  with a unit for each patch
//   values  int16 [size, padded to TALL][PATCH_BLOCK]  with a unit for each element
#pragma once
#include "softmax.h"
#include "vision_matmul.h"

enum {
    TOP_WEIGHT = 16384,   // the softmax weight of a block's highest score
    VALUE_LENGTH = 13000, // the L2 norm of a row of values: times TOP_WEIGHT * sqrt(PATCH_BLOCK), under 2^31
};

typedef struct {
    int16_t *keys, *values;
    float *key_units, *value_units;
} PatchBlock;

INLINE PatchBlock patch_block(const PatchKv *kv, int head, int block) {
    const size_t at = (size_t)head * CEIL_DIV(kv->patches, PATCH_BLOCK) + block;
    const int padded = ROUND_UP(kv->size, TALL);
    return (PatchBlock){kv->keys + at * PATCH_BLOCK * kv->size, kv->values + at * padded * PATCH_BLOCK,
                        kv->key_units + at * PATCH_BLOCK, kv->value_units + at * padded};
}

// `rope` holds size / 2 cosines, then as many sines.
static void rotate_patch(float *restrict out, const float *restrict x, const float *restrict rope, int size) {
    memcpy(out, x, size * sizeof(float));
    rotate(out, size / 2, rope, rope + size / 2);
}

static void store_values(PatchBlock b, View values, int count, int size) {
    float inverse[SLAB] = {0};
    for (int patch = 0; patch < count; patch++)
        for (int i = 0; i < size; i++) inverse[i] += row_of(values, patch)[i] * row_of(values, patch)[i];
    for (int i = 0; i < size; i++) {
        b.value_units[i] = sqrtf(inverse[i]) / VALUE_LENGTH + 0x1p-60f;
        inverse[i] = 1 / b.value_units[i];
    }
    for (int patch = 0; patch < count; patch++)
        for (int i = 0; i < size; i++)
            b.values[i * PATCH_BLOCK + patch] =
                (int16_t)bits_of(row_of(values, patch)[i] * inverse[i] + ROUNDER);
}

static void store_patches_task(const void *job, int begin, int end, int thread) {
    const VisionOp *op = job;
    const int heads = op->kv.heads, size = op->kv.size;
    float key[SLAB];
    for (int task = begin; task < end; task++) {
        const int head = task % heads, first = task / heads * PATCH_BLOCK;
        const int count = MIN(PATCH_BLOCK, op->rows - first);
        const PatchBlock b = patch_block(&op->kv, head, (op->start + first) / PATCH_BLOCK);
        for (int i = 0; i < count; i++) {
            rotate_patch(key, row_of(op->x, first + i) + head * size, row_of(op->rope, first + i), size);
            b.key_units[i] = round_slab(b.keys + i * size, key, size);
        }
        store_values(b, (View){row_of(op->x, first) + (heads + head) * size, op->x.stride, size}, count,
                     size);
    }
}

// One thread's work on a panel of queries. Scores lack their query's unit, which is positive.
typedef struct {
    vf scores[PATCH_BLOCK][WIDE]; // then the weights, in place, as a panel
    vf unit[WIDE];                // of each query, with 1 / sqrt(size)
    vf top[WIDE], total[WIDE];    // the highest score so far, and the sum of the weights
    vf keep[WIDE], take[WIDE];    // what scales the earlier sums, and the block's
    int16_t queries[SLAB * PANEL];
    vf sums[ROUND_UP(SLAB, TALL)][WIDE];
} QueryPanel;

NOINLINE void score_block(QueryPanel *p, PatchBlock b, int size) {
    for (int first = 0; first < PATCH_BLOCK; first += TALL) {
        HalfSums sums[TALL][WIDE];
        panel_sums(sums, p->queries, b.keys + first * size, size, size / 2);
        EACH_SUM p->scores[first + t][v] = to_float(total_halves(sums[t][v])) * b.key_units[first + t];
    }
}

// TOP_WEIGHT * 2^x, rounded into the low 16 bits.
INLINE vu weight_of(vf x) { return (vu)(rough_power(x, TOP_WEIGHT) + ROUNDER); }

NOINLINE void weigh_block(QueryPanel *p, int count) {
    vf top[WIDE], scale[WIDE];
    vi total[WIDE] = {0};
    UNROLLED_FOR (int v = 0; v < WIDE; v++) top[v] = splat(-INFINITY), scale[v] = p->unit[v] * LOG2_E;
    for (int i = count; i < PATCH_BLOCK; i++) memcpy(p->scores[i], top, sizeof top);
    for (int i = 0; i < count; i++)
        UNROLLED_FOR (int v = 0; v < WIDE; v++) top[v] = larger(top[v], p->scores[i][v]);
    for (int i = 0; i < PATCH_BLOCK; i += 2) {
        UNROLLED_FOR (int v = 0; v < WIDE; v++) {
            const vu pair = (weight_of((p->scores[i][v] - top[v]) * scale[v]) & 0xffff) |
                            weight_of((p->scores[i + 1][v] - top[v]) * scale[v]) << 16;
            p->scores[i / 2][v] = (vf)pair;
            total[v] = dot_halves(total[v], (vi)pair, splat_i(0x10001));
        }
    }
    for (int v = 0; v < WIDE; v++) {
        const vf highest = larger(top[v], p->top[v]);
        p->keep[v] = exponential((p->top[v] - highest) * p->unit[v]);
        p->take[v] = exponential((top[v] - highest) * p->unit[v]);
        p->total[v] = fmadd(to_float(total[v]), p->take[v], p->total[v] * p->keep[v]);
        p->top[v] = highest;
    }
}

NOINLINE void sum_block(QueryPanel *p, PatchBlock b, int size) {
    for (int first = 0; first < size; first += TALL) {
        HalfSums sums[TALL][WIDE];
        panel_sums(sums, (int16_t *)p->scores, b.values + first * PATCH_BLOCK, PATCH_BLOCK, PATCH_BLOCK / 2);
        EACH_SUM p->sums[first + t][v] = fmadd(to_float(total_halves(sums[t][v])) * b.value_units[first + t],
                                               p->take[v], p->sums[first + t][v] * p->keep[v]);
    }
}

static void attend_panel(QueryPanel *p, const VisionOp *op, int head, int first) {
    const int size = op->kv.size, rows = MIN(PANEL, op->rows - first);
    float query[SLAB];
    for (int lane = 0; lane < PANEL; lane++) {
        const int row = first + MIN(lane, rows - 1);
        rotate_patch(query, row_of(op->x, row) + head * size, row_of(op->rope, row), size);
        ((float *)p->unit)[lane] = round_into_lane(p->queries + 2 * lane, query, size) / sqrtf(size);
    }
    for (int v = 0; v < WIDE; v++) p->top[v] = splat(-INFINITY), p->total[v] = splat(0);
    memset(p->sums, 0, ROUND_UP(size, TALL) * sizeof *p->sums);
    for (int at = 0; at < op->kv.patches; at += PATCH_BLOCK) {
        const PatchBlock b = patch_block(&op->kv, head, at / PATCH_BLOCK);
        score_block(p, b, size);
        weigh_block(p, MIN(PATCH_BLOCK, op->kv.patches - at));
        sum_block(p, b, size);
    }
    for (int i = 0; i < size; i++)
        for (int v = 0; v < WIDE; v++) p->sums[i][v] /= p->total[v];
    for (int lane = 0; lane < rows; lane++)
        for (int i = 0; i < size; i++)
            row_of(op->out, first + lane)[head * size + i] = ((float *)p->sums[i])[lane];
}

typedef struct {
    const VisionOp *op;
    QueryPanel *panels; // one for each thread
} PatchJob;

static void attend_patches_task(const void *job, int begin, int end, int thread) {
    const PatchJob *j = job;
    const int panels = CEIL_DIV(j->op->rows, PANEL);
    for (int task = begin; task < end; task++)
        attend_panel(j->panels + thread, j->op, task / panels, task % panels * PANEL);
}

static bool run_vision(Executor *e, const VisionOp *op) {
    switch ((VisionKind)op->kind) {
    case PACK_LINEAR: parallel(e->pool, CEIL_DIV(op->w.rows, PANEL), pack_linear_task, op); break;
    case LINEAR: return linear(e, op);
    case STORE_PATCHES:
        parallel(e->pool, op->kv.heads * CEIL_DIV(op->rows, PATCH_BLOCK), store_patches_task, op);
        break;
    case ATTEND_PATCHES: {
        const PatchJob job = {op, scratch(e, PER_THREAD, e->threads * sizeof(QueryPanel))};
        if (!job.panels) return false;
        parallel(e->pool, op->kv.heads * CEIL_DIV(op->rows, PANEL), attend_patches_task, &job);
    }
    }
    return true;
}
