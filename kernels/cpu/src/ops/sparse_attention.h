// Block-sparse attention, as `Indexer` in ops.py specifies it.
//
// A row's chosen positions are gathered into pages of the usual layout, over which attention.h attends. Rows
// that see too few blocks to choose among take the dense path. Which path a row takes depends only on its
// position.
#pragma once
#include "../quant/pack.h"
#include "attention.h"

enum {
    DENSE_ROWS = 256,                // between two polls, which also bounds the working memory
    SPARSE_ROWS = 16,                // that share a pass over the blocks' keys
    SCORED_QUERIES = 4 * FLOAT_ROWS, // whose products with a tile of keys are held at once
    GATHERED = 4,                    // neighbouring positions that every type of page keeps together
};

typedef struct {
    Attend attend;
    const Indexer *layer;
    View index;      // a row for each position
    View x;          // the indexer's input
    float *queries;  // [rows][heads][size]
    View scores;     // [rows][blocks]
    int32_t *chosen; // see `Attend`
} Choice;

static Choice choice_job(const Executor *e, const Op *op, const Span *span) {
    const Indexer *layer = &((const Attention *)op->layer)->indexer;
    const Kv *index = span->kvs[layer->rows];
    const int width = (layer->heads + 1) * layer->size;
    return (Choice){attend_job(e, op, span),
                    layer,
                    {(float *)index->pages[0], index->size, index->size},
                    {op->x.data + op->x.width - width, op->x.stride, width}};
}

// A task is one block, in which each position's row follows from the one before.
static void index_task(const void *job, int begin, int end, int thread) {
    const Choice *j = job;
    const Attend *a = &j->attend;
    const int size = j->layer->size, block = j->layer->block, first = a->start / block,
              rotated = a->layer->rotated;
    for (int at = MAX(a->start, (first + begin) * block); at < MIN(a->start + a->rows, (first + end) * block);
         at++) {
        const float *key = row_of(j->x, at - a->start) + j->layer->heads * size;
        float *row = row_of(j->index, at), cosine[rotated], sine[rotated];
        if (at % block) {
            memcpy(row, row_of(j->index, at - 1), j->index.width * sizeof(float));
            blend_row(row, 1, key, 1, size);
        } else {
            memcpy(row, key, size * sizeof(float));
            for (int axis = 0; axis < AXES; axis++) row[size + axis] = a->positions[at - a->start][axis];
        }
        if ((at + 1) % block) continue;
        int32_t position[AXES];
        for (int axis = 0; axis < AXES; axis++) position[axis] = (int32_t)row[size + axis];
        find_angles(a->layer, position, cosine, sine);
        scale_row(row, row, size, 1.0f / block, NULL);
        rms_row(row, row, size, j->layer->k_norm);
        rotate(row, rotated, cosine, sine);
    }
}

static bool append_index(Executor *e, const Op *op, const Span *span) {
    if (!((const Attention *)op->layer)->indexer.heads) return true;
    const Choice j = choice_job(e, op, span);
    const int blocks = CEIL_DIV(span->start + span->rows, j.layer->block) - span->start / j.layer->block;
    parallel(e->pool, blocks, index_task, &j);
    return true;
}

static void index_queries_task(const void *job, int begin, int end, int thread) {
    const Choice *j = job;
    const int heads = j->layer->heads, size = j->layer->size, rotated = j->attend.layer->rotated;
    float cosine[rotated], sine[rotated];
    for (int row = begin; row < end; row++) {
        find_angles(j->attend.layer, j->attend.positions[row], cosine, sine);
        for (int head = 0; head < heads; head++) {
            float *q = j->queries + (row * heads + head) * size;
            rms_row(q, row_of(j->x, row) + head * size, size, j->layer->q_norm);
            rotate(q, rotated, cosine, sine);
        }
    }
}

// A task is a tile of blocks, whose keys are packed as a matmul's weights.
static void score_task(const void *job, int begin, int end, int thread) {
    const Choice *j = job;
    const int heads = j->layer->heads, size = j->layer->size, queries = j->attend.rows * heads;
    const uint8_t *first_key = (const uint8_t *)row_of(j->index, j->layer->block - 1);
    const int64_t apart = (int64_t)j->layer->block * j->index.stride * sizeof(float);
    vf keys[2][size];
    Sums products[SCORED_QUERIES];
    for (int first = begin * TILE; first < end * TILE; first += TILE) {
        for (int v = 0; v < 2; v++)
            pack_words(first_key, apart, first + v * LANES, j->scores.width, size, (uint8_t *)keys[v]);
        for (int query = 0; query < queries; query++) {
            const int t = query % SCORED_QUERIES;
            if (!t)
                float_matmul(F32, (Slab){{(uint8_t *)keys[0], (uint8_t *)keys[1]}}, j->queries + query * size,
                             size, MIN(SCORED_QUERIES, queries - query), size, (float *)products, TILE, 0);
            UNROLLED_FOR (int v = 0; v < 2; v++) {
                float *score = row_of(j->scores, query / heads) + first + v * LANES;
                store(score, (query % heads ? load(score) : (vf){0}) + larger((vf){0}, products[t][v]));
            }
        }
    }
}

// Scores are never negative, so their bits are in their order, with a NaN last.
INLINE int32_t rank_of(float score) { return bits_of(score) & INT32_MAX; }

static int count_from(const float *scores, int count, int32_t least) {
    int found = 0;
    for (int i = 0; i < count; i++) found += rank_of(scores[i]) >= least;
    return found;
}

// Finds the lowest score that is chosen, a bit at a time. Of the blocks that have it, the earliest are taken.
static void choose_task(const void *job, int begin, int end, int thread) {
    const Choice *j = job;
    const int top = j->layer->top;
    for (int row = begin; row < end; row++) {
        const float *scores = row_of(j->scores, row);
        const int blocks = (j->attend.start + row + 1) / j->layer->block;
        int32_t least = 0, *chosen = j->chosen + row * (top + 1);
        for (int32_t bit = 1 << 30; bit; bit >>= 1)
            if (count_from(scores, blocks, least | bit) >= top) least |= bit;
        int ties = top - (least < INT32_MAX ? count_from(scores, blocks, least + 1) : 0);
        for (int block = 0; block < blocks; block++)
            if (rank_of(scores[block]) > least || (rank_of(scores[block]) == least && ties-- > 0))
                *chosen++ = block;
        *chosen = blocks;
    }
}

// Copies GATHERED positions, from `at` in one head's page to `to_at` in another's.
INLINE void gather_together(KvType type, int padded, const uint8_t *from, int at, uint8_t *to, int to_at) {
    const int bytes = type == KV_Q8_0 ? 1 : 2, lane = type == KV_F16 ? 2 : 4;
    const uint8_t *key = from + element_at(type, padded, false, at, 0);
    uint8_t *to_key = to + element_at(type, padded, false, to_at, 0);
    for (int o = 0; o < padded * bytes * LANES; o += 32 * bytes * LANES)
        FLAT_FOR (int i = 0; i < 32 * bytes * LANES; i += lane * LANES)
            memcpy(to_key + o + i, key + o + i, GATHERED * lane);
    for (int i = 0; i < padded; i += LANES)
        memcpy(to + element_at(type, padded, true, to_at, i), from + element_at(type, padded, true, at, i),
               GATHERED * LANES * bytes);
    for (int i = 0; type == KV_Q8_0 && i < 2 * padded; i += 32) // the values' scales follow the keys'
        memcpy(to + scale_at(padded, false, to_at, i), from + scale_at(padded, false, at, i), GATHERED * 2);
}

// Makes a page of a row's chosen positions. The last are repeated to the end of their tile, which is read
// too.
static void gather(const Attend *j, int row, int kv_head, int page, uint8_t *to) {
    const Kv *kv = j->kv, gathered = {&to, 1, kv->size, kv->type};
    const int block = j->layer->indexer.block, width = visible(j, row * j->group, page);
    const int step = block % GATHERED ? 1 : GATHERED, bytes = head_row_bytes(kv, kv->size);
    const int32_t *chosen = j->chosen + row * (j->layer->indexer.top + 1);
    uint16_t rows[2][bytes / 2];
    if (step == 1) memset(to, 0, head_page_bytes(kv)); // for the padding of each head
    for (int i = 0; i < ROUND_UP(width, TILE); i += step) {
        const int n = page * PAGE + MIN(i, (width - 1) / step * step),
                  position = chosen[n / block] * block + n % block;
        if (step == 1) {
            copy_heads(kv, position, kv_head, (uint8_t *)rows[0], (uint8_t *)rows[1], false);
            copy_heads(&gathered, i, 0, (uint8_t *)rows[0], (uint8_t *)rows[1], true);
            continue;
        }
        UNROLLED_FOR (KvType type = KV_F16; type <= KV_Q8_0; type++)
            if (type == (KvType)kv->type)
                gather_together(type, j->padded, head_page(kv, position / PAGE, kv_head), position % PAGE, to,
                                i);
    }
}

// A task is one row, with one KV head of one page of the wave. Neighbouring rows choose much the same blocks.
static void gathered_page_task(const void *job, int begin, int end, int thread) {
    const Attend *j = job;
    uint8_t *data = (uint8_t *)own_scratch(j, thread);
    for (int task = begin; task < end; task++) {
        const int row = task % j->rows, head_of_page = task / j->rows, first = row * j->group;
        const int kv_head = head_of_page % j->kv->heads, page = j->first_page + head_of_page / j->kv->heads;
        if (visible(j, first, page) <= 0) continue;
        gather(j, row, kv_head, page, data);
        attend_page(j, data, data, kv_head, page, first, first + j->group,
                    j->paged + query_at(j, head_of_page, first), thread);
    }
}

static bool attend_sparsely(Executor *e, const Op *op, const Span *span) {
    Choice j = choice_job(e, op, span);
    const int blocks = (span->start + span->rows) / j.layer->block, stride = ROUND_UP(blocks, PAGE);
    const size_t queries = j.layer->heads * j.layer->size;
    float *floats = scratch(e, INPUT, span->rows * (stride + queries + j.layer->top + 1) * sizeof(float));
    if (!floats) return false;
    j.scores = (View){floats, stride, blocks}, j.queries = row_of(j.scores, span->rows);
    j.attend.chosen = j.chosen = (int32_t *)(j.queries + span->rows * queries);
    parallel(e->pool, span->rows, index_queries_task, &j);
    parallel(e->pool, CEIL_DIV(blocks, TILE), score_task, &j);
    parallel(e->pool, span->rows, choose_task, &j);
    return attend_by(e, j.attend, gathered_page_task, span->rows);
}

static bool attend(Executor *e, const Op *op, const Span *span) {
    const Indexer *layer = &((const Attention *)op->layer)->indexer;
    const int64_t first_sparse =
        layer->heads ? ((int64_t)layer->top + 1) * layer->block - 1 - span->start : span->rows;
    for (int row = 0, rows; row < span->rows; row += rows) {
        const bool dense = row < first_sparse;
        rows = MIN(span->rows - row, dense ? MIN(first_sparse - row, DENSE_ROWS) : SPARSE_ROWS);
        const Span part = {
            .kvs = span->kvs, .start = span->start + row, .first_row = span->first_row + row, .rows = rows};
        const Op own = op_from(op, row);
        if (row && !may_go_on(e)) return false;
        if (!(dense ? attend_densely : attend_sparsely)(e, &own, &part)) return false;
    }
    return true;
}
