// Causal attention. A query takes a softmax over each page on its own, and merges the pages in order.
// Pages are fixed by position, so the result is bit-identical whether one thread walks through them (many
// rows) or each goes to a different thread (few rows). A page is read once for all the queries of its KV
// head.
#pragma once
#include "../runtime/executor.h"
#include "softmax.h"

enum {
    QUERY_BLOCK = ZEN5 ? 192 : 96, // the most queries that share a pass over a page
    FEW_QUERIES = 96,              // up to which the threads share out pages instead
    LEAST_BLOCK = 24,              // the fewest that repay converting it
    WAVE = 64,                     // pages whose results are held at once, when they are shared out
};

// A result is a row of `stride` floats: the weighted sum of values, then its Softmax.
// A query is such a row too: floats, or int16 and after them its unit.
typedef struct {
    const Op *op;
    const Attention *layer;
    const Kv *kv;
    int32_t (*positions)[AXES]; // rotary, for each row
    int start, rows;
    int group, queries; // query heads, and query heads times rows, for each KV head
    int blocks;         // that those queries are split into
    int padded, stride;
    float *q, *merged;     // [kv_heads][queries][stride], a row's heads side by side
    float *paged;          // [WAVE][kv_heads][queries][stride]
    int first_page, pages; // the current wave
    float *scratch;
    size_t per_thread;
    const int32_t
        *chosen; // if attention is sparse, each row's blocks: [rows][top + 1], the last being unfinished
} Attend;

static void find_angles(const Attention *layer, const int32_t position[AXES], float *cosine, float *sine) {
    for (int i = 0; i < layer->rotated; i++) {
        float angle = 0;
        for (int axis = 0; axis < AXES; axis++)
            angle += position[axis] * layer->frequencies[axis * layer->rotated + i];
        cosine[i] = cosf(angle), sine[i] = sinf(angle);
    }
}

static void append_task(const void *job, int begin, int end, int thread) {
    const Attend *j = job;
    const Attention *layer = j->layer;
    const Kv *kv = j->kv;
    const int size = kv->size;
    float key[size], cosine[layer->rotated], sine[layer->rotated];
    for (int row = begin; row < end; row++) {
        const float *x = row_of(j->op->x, row) + layer->heads * size * (1 + layer->gated);
        const int position = j->start + row;
        find_angles(layer, j->positions[row], cosine, sine);
        for (int head = 0; head < kv->heads; head++) {
            rms_row(key, x + head * size, size, layer->k_norm);
            rotate(key, layer->rotated, cosine, sine);
            store_heads(kv, position, head, key, x + (kv->heads + head) * size);
        }
    }
}

static Attend attend_job(const Executor *e, const Op *op, const Span *span) {
    const Attention *layer = op->layer;
    const Kv *kv = span->kvs[layer->kv];
    return (Attend){op,
                    layer,
                    kv,
                    e->step.positions + span->first_row,
                    span->start,
                    span->rows,
                    .group = layer->heads / kv->heads,
                    .padded = padded_size(kv)};
}

static bool append_kv(Executor *e, const Op *op, const Span *span) {
    const Attend j = attend_job(e, op, span);
    parallel(e->pool, span->rows, append_task, &j);
    return true;
}

INLINE size_t query_at(const Attend *j, int kv_head, int query) {
    return ((size_t)kv_head * j->queries + query) * j->stride;
}
INLINE size_t head_at(const Attend *j, int row, int head) {
    return query_at(j, head / j->group, row * j->group + head % j->group);
}

// How many positions of the page a query may see; not positive for a page in its future. In sparse attention,
// pages are made of the chosen positions.
INLINE int visible(const Attend *j, int query, int page) {
    const Indexer *indexer = &j->layer->indexer;
    const int seen = j->start + query / j->group + 1;
    return MIN(PAGE,
               (j->chosen ? indexer->top * indexer->block + seen % indexer->block : seen) - page * PAGE);
}

INLINE Softmax *softmax_of(const Attend *j, float *result) { return (Softmax *)(result + j->padded); }

static void encode_query(float *q, int size, int padded) {
    int16_t halves[padded];
    const float unit = key_unit(q, size) + 0x1p-100f;
    memset(halves, 0, sizeof halves), round_to_halves(halves, q, size, 1 / unit);
    memcpy(q, halves, sizeof halves), q[padded] = unit;
}

static void prepare_task(const void *job, int begin, int end, int thread) {
    const Attend *j = job;
    const Attention *layer = j->layer;
    const int size = j->kv->size;
    float cosine[layer->rotated], sine[layer->rotated];
    for (int row = begin; row < end; row++) {
        find_angles(layer, j->positions[row], cosine, sine);
        for (int head = 0; head < layer->heads; head++) {
            const float *x = row_of(j->op->x, row) + head * size * (1 + layer->gated);
            float *q = j->q + head_at(j, row, head), *merged = j->merged + head_at(j, row, head);
            scale_row(q, x, size, rms_factor(x, size, layer->q_norm) / sqrtf(size), layer->q_norm.weight);
            rotate(q, layer->rotated, cosine, sine);
            if (j->kv->type != KV_F16) encode_query(q, size, j->padded);
            memset(merged, 0, j->stride * sizeof(float));
            softmax_of(j, merged)->maximum = -INFINITY;
        }
    }
}

// One page's results for queries `first` to `end` of a KV head. Those that cannot see it get none.
static void attend_page(const Attend *j, const uint8_t *data, const uint8_t *next, int kv_head, int page,
                        int first, int end, float *results, int thread) {
    const Kv *kv = j->kv;
    for (; first < end && visible(j, first, page) <= 0; first++) results += j->stride;
    if (first == end) return;
    float *scores = j->scratch + thread * j->per_thread;
    const float *q = j->q + query_at(j, kv_head, first);
    const int width = visible(j, end - 1, page), count = end - first;
    Page p = open_page(kv, data, next, scores + QUERY_BLOCK * SCORE_STRIDE);
    uint32_t cross[QUERY_BLOCK][MOST_RUNS];
    if (suits_winograd(kv, count, visible(j, first, page))) p.cross = cross;
    for (int i = 0; p.cross && i < count; i++) cross_row(cross[i], q + i * j->stride, PAGE / 2);
    if (kv->type == KV_Q8_0) find_units(&p, width);
    for (int at = 0; at < width; at += TILE)
        strip_matmul(&p, false, at, q, j->stride, count, kv->size, scores + at, SCORE_STRIDE);
    if (kv->type == KV_I16) find_units(&p, width); // now that the keys which hide them are in the cache
    for (int i = 0; i < count; i++) {
        float *row = scores + i * SCORE_STRIDE;
        const int seen = visible(j, first + i, page);
        *softmax_of(j, results + i * j->stride) =
            kv->type == KV_F16 ? softmax_to_floats(row, seen, width)
                               : softmax_to_halves(&p, row, seen, width, q[i * j->stride + j->padded]);
    }
    for (int i = 0; p.cross && i < count; i++) cross_row(cross[i], scores + i * SCORE_STRIDE, VALUE_RUN / 2);
    for (int at = 0; at < kv->size; at += TILE)
        strip_matmul(&p, true, at, scores, SCORE_STRIDE, count, width, results + at, j->stride);
}

static void merge(const Attend *j, int kv_head, int query, int page, float *result) {
    if (visible(j, query, page) <= 0) return;
    float *merged = j->merged + query_at(j, kv_head, query);
    Softmax *all = softmax_of(j, merged), own = *softmax_of(j, result);
    const bool higher = own.maximum > all->maximum;
    const float fade = expf(-fabsf(own.maximum - all->maximum)), keep = higher ? fade : 1,
                add = higher ? 1 : fade;
    blend_row(merged, keep, result, add * own.unit, j->kv->size);
    all->maximum = higher ? own.maximum : all->maximum, all->sum = all->sum * keep + own.sum * add;
}

// As few blocks as give each thread the same number: a task is long, so an odd one out leaves threads idle.
static int count_blocks(int queries, int kv_heads, int threads) {
    int blocks = CEIL_DIV(queries, QUERY_BLOCK);
    while (blocks * kv_heads % threads && (blocks + 1) * LEAST_BLOCK <= queries) blocks++;
    return blocks;
}

INLINE int block_start(const Attend *j, int block) {
    return MIN(CEIL_DIV(j->queries, FLOAT_ROWS) * block / j->blocks * FLOAT_ROWS, j->queries);
}

// The end of a thread's scratch: for a block's results, or for a page of chosen positions.
INLINE size_t own_floats(const Attend *j) {
    return MAX((size_t)QUERY_BLOCK * j->stride, head_page_bytes(j->kv) / sizeof(float));
}
INLINE float *own_scratch(const Attend *j, int thread) {
    return j->scratch + (thread + 1) * j->per_thread - own_floats(j);
}

// A task is a block of queries. Later blocks see more pages, so they go first.
static void walk_task(const void *job, int begin, int end, int thread) {
    const Attend *j = job;
    const int kv_heads = j->kv->heads;
    float *results = own_scratch(j, thread);
    for (int task = begin; task < end; task++) {
        const int kv_head = task % kv_heads, block = j->blocks - 1 - task / kv_heads;
        const int first = block_start(j, block), last = block_start(j, block + 1);
        for (int page = 0; visible(j, last - 1, page) > 0; page++) {
            const int next = page + (visible(j, last - 1, page + 1) > 0);
            attend_page(j, head_page(j->kv, page, kv_head), head_page(j->kv, next, kv_head), kv_head, page,
                        first, last, results, thread);
            for (int query = first; query < last; query++)
                merge(j, kv_head, query, page, results + (query - first) * j->stride);
        }
    }
}

// A task is one KV head of one page of the wave.
INLINE const uint8_t *page_of_task(const Attend *j, int task) {
    task = MIN(task, j->pages * j->kv->heads - 1);
    return head_page(j->kv, j->first_page + task / j->kv->heads, task % j->kv->heads);
}

static void page_task(const void *job, int begin, int end, int thread) {
    const Attend *j = job;
    const int kv_heads = j->kv->heads;
    for (int task = begin; task < end; task++)
        attend_page(j, page_of_task(j, task), page_of_task(j, task + 1), task % kv_heads,
                    j->first_page + task / kv_heads, 0, j->queries, j->paged + query_at(j, task, 0), thread);
}

static void merge_task(const void *job, int begin, int end, int thread) {
    const Attend *j = job;
    for (int task = begin; task < end; task++) {
        const int kv_head = task / j->queries, query = task % j->queries;
        for (int i = 0; i < j->pages; i++)
            merge(j, kv_head, query, j->first_page + i,
                  j->paged + query_at(j, i * j->kv->heads + kv_head, query));
    }
}

static void gate_task(const void *job, int begin, int end, int thread) {
    const Attend *j = job;
    const int size = j->kv->size;
    for (int row = begin; row < end; row++) {
        for (int head = 0; head < j->layer->heads; head++) {
            float *merged = j->merged + head_at(j, row, head);
            float *out = row_of(j->op->out, row) + head * size;
            scale_row(out, merged, size, 1 / softmax_of(j, merged)->sum, NULL);
            if (j->layer->gated) gate_row(out, out, row_of(j->op->x, row) + (2 * head + 1) * size, size);
        }
    }
}

// Runs `task` over each wave of pages, with `tasks` of them for each KV head of a page. Without one, threads
// walk through the pages with blocks of queries.
static bool attend_by(Executor *e, Attend j, Task *task, int tasks) {
    const int kv_heads = j.kv->heads;
    j.queries = j.group * j.rows, j.stride = j.padded + LINE / sizeof(float);
    j.per_thread = QUERY_BLOCK * SCORE_STRIDE + page_floats(j.padded) + own_floats(&j);
    j.blocks = count_blocks(j.queries, kv_heads, e->threads);
    const size_t all = query_at(&j, kv_heads, 0);
    j.scratch = scratch(e, PER_THREAD, e->threads * j.per_thread * sizeof(float));
    j.q = scratch(e, SHARED, (task ? 2 + WAVE : 2) * all * sizeof(float));
    if (!j.scratch || !j.q) return false;
    j.merged = j.q + all, j.paged = j.merged + all;

    parallel(e->pool, j.rows, prepare_task, &j);
    if (!task) parallel(e->pool, j.blocks * kv_heads, walk_task, &j);
    const Indexer *indexer = &j.layer->indexer;
    const int most = j.chosen ? (indexer->top + 1) * indexer->block - 1 : j.start + j.rows,
              pages = CEIL_DIV(most, PAGE);
    for (; task && j.first_page < pages; j.first_page += WAVE) {
        j.pages = MIN(WAVE, pages - j.first_page);
        parallel(e->pool, j.pages * kv_heads * tasks, task, &j);
        parallel(e->pool, j.queries * kv_heads, merge_task, &j);
    }
    parallel(e->pool, j.rows, gate_task, &j);
    return true;
}

static bool attend_densely(Executor *e, const Op *op, const Span *span) {
    const Attend j = attend_job(e, op, span);
    return attend_by(e, j, j.group * j.rows <= FEW_QUERIES ? page_task : NULL, 1);
}
