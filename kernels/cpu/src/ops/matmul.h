// Multiplies by whole matrices: encodes the input, and shares the tiles among threads.
#pragma once
#include "../quant/by_type.h"
#include "../runtime/executor.h"

// Rows that share an unpacking: a whole chunk of a prefill.
enum { ROW_BLOCK = 264 };
enum { STORES_AHEAD = 8 }; // rows of output that are brought into the L1 cache before they are written

// Counts the blocks in some columns, without a division: a block is a power of two.
INLINE int blocks_in(int type, int columns) { return columns >> __builtin_ctz(BLOCKS[read_as(type)].block); }

static int packed_bytes(int type, int columns) {
    if (is_rounded(type)) return half_row_bytes(columns);
    return PACKERS[type].pack ? blocks_in(type, columns) * block_bytes(type) : 0;
}

INLINE int tiles_of(const Part *part) { return CEIL_DIV(part->rows, TILE); }

// In a packed tensor, where the tile starts in the first stream.
INLINE const uint8_t *tile_of(const Part *part, int expert, int tile) {
    return part->data + expert * part->expert_bytes + tile * (part->packed ? LANES : TILE) * part->row_bytes;
}

INLINE void pack_tile(const Part *part, const uint8_t *from, int rows, int columns, uint8_t *to,
                      int64_t apart) {
    for (int v = 0; v < 2; v++)
        PACKERS[part->type].pack(part, from, v * LANES, rows, columns, to + v * apart);
}

typedef struct {
    const Part *from, *to;
    int first_tile; // counted through the experts
} Piece;

static void pack_task(const void *job, int begin, int end, int thread) {
    const Piece *j = job;
    const Part *from = j->from, *to = j->to;
    for (int i = j->first_tile + begin; i < j->first_tile + end; i++) {
        const int expert = i / tiles_of(from), tile = i % tiles_of(from);
        pack_tile(from, tile_of(from, expert, tile), from->rows - tile * TILE, from->columns,
                  (uint8_t *)tile_of(to, expert, tile), to->expert_bytes / 2);
    }
}

static void pack(Executor *e, const Part *from, const Part *to, int first_tile, int tiles) {
    parallel(e->pool, tiles, pack_task, &(Piece){from, to, first_tile});
}

// Working memory for a slab on its way to a matmul.
typedef struct {
    _Alignas(LINE) uint8_t packed[2][SLAB * sizeof(vf)];
    _Alignas(LINE) uint8_t expanded[2][SLAB * LANES];
} Staging;

INLINE Slab slab_for(int type) {
    return (Slab){.values = CODEBOOKS[type].values, .unit = CODEBOOKS[type].unit};
}

// Points a slab at some columns of a tile, in place: copying it would stall the core. Weights that stayed in
// the file's layout are packed now, and codebook types expanded.
INLINE void find_slab(Slab *slab, const Part *part, const uint8_t *tile, int rows, int first, int columns,
                      Staging *staging) {
    const int type = part->type;
    int64_t apart = part->expert_bytes / 2;
    if (part->packed) {
        tile += (int64_t)packed_bytes(type, first) * LANES;
    } else {
        tile += (int64_t)blocks_in(type, first) * (FILE_BYTES[type] ? FILE_BYTES[type] : BLOCKS[type].bytes);
        pack_tile(part, tile, rows, columns, staging->packed[0], apart = sizeof staging->packed[0]);
        tile = staging->packed[0];
    }
    if (PACKERS[type].expand) {
        for (int v = 0; v < 2; v++)
            PACKERS[type].expand(tile + v * apart, part->codebook, staging->expanded[v]);
        tile = staging->expanded[0], apart = sizeof staging->expanded[0];
    }
    slab->stream[0] = tile, slab->stream[1] = tile + apart;
}

enum { MOST_FORMS = 32 }; // more than there are formats

// The input of a matmul, as [slab][row], in each form that some tensor of it takes.
typedef struct {
    View x;
    Norm norm;
    int rows, count;
    Form forms[MOST_FORMS];
    uint8_t *encoded[MOST_FORMS];
} Input;

// Finds a form that serves the type, or else returns `count`. A type with no offset needs only the block.
INLINE int find_form(const Input *in, int type) {
    const Form wanted = form_of(read_as(type)), *f = in->forms;
    for (; f < in->forms + in->count; f++)
        if (f->bits == wanted.bits && f->block == wanted.block && f->narrow == wanted.narrow &&
            (!wanted.offset || (f->offset == wanted.offset && f->run == wanted.run)))
            break;
    return f - in->forms;
}

INLINE size_t form_size(Form form) {
    return form.bits == 32 ? sizeof(Floats) : form.bits == 16 ? sizeof(Halves) : sizeof(Bytes);
}

INLINE void *encoded_at(const Input *in, int form, int first_column, int row) {
    return in->encoded[form] + ((size_t)first_column / SLAB * in->rows + row) * form_size(in->forms[form]);
}

static void encode_task(const void *job, int begin, int end, int thread) {
    const Input *in = job;
    for (int row = begin; row < end; row++) {
        const float *x = row_of(in->x, row);
        const float factor = rms_factor(x, in->x.width, in->norm);
        for (int first = 0; first < in->x.width; first += SLAB) {
            const int n = MIN(SLAB, in->x.width - first);
            float normed[SLAB];
            const float *u = in->norm.weight ? normed : x + first;
            if (in->norm.weight) scale_row(normed, x + first, n, factor, in->norm.weight + first);
            for (int i = 0; i < in->count; i++) {
                void *out = encoded_at(in, i, first, row);
                if (in->forms[i].bits == 32) memcpy(out, u, n * sizeof(float));
                else if (in->forms[i].bits == 16) encode_halves(out, u, n);
                else if (in->forms[i].block == 32) encode_bytes(out, u, n, 32, in->forms[i]);
                else if (in->forms[i].block == 64) encode_bytes(out, u, n, 64, in->forms[i]);
                else if (in->forms[i].block == 128) encode_bytes(out, u, n, 128, in->forms[i]);
                else encode_bytes(out, u, SLAB, SLAB, in->forms[i]);
            }
        }
    }
}

// Finds memory for the input's rows in each of its forms.
static bool reserve_input(Executor *e, Area area, Input *in) {
    const size_t slabs = (size_t)CEIL_DIV(in->x.width, SLAB) * in->rows;
    size_t starts[MOST_FORMS + 1] = {0};
    for (int i = 0; i < in->count; i++)
        starts[i + 1] = starts[i] + ROUND_UP((slabs + 1) * form_size(in->forms[i]), LINE);
    uint8_t *memory = scratch(e, area, starts[in->count]);
    if (!memory) return false;
    for (int i = 0; i < in->count; i++) {
        const size_t size = form_size(in->forms[i]);
        in->encoded[i] = memory + starts[i];
        memset(in->encoded[i] + slabs * size, 0, size); // the row that an odd count reads too many
    }
    return true;
}

static bool encode(Executor *e, Area area, Input *in, Matrix w, Matrix up) {
    for (int offsets = 1; offsets >= 0; offsets--) { // first the types that are particular
        for (int i = 0; i < w.count + up.count; i++) {
            const int type = i < w.count ? w.parts[i].type : up.parts[i - w.count].type;
            const Form form = form_of(read_as(type));
            if ((form.offset != 0) == offsets && find_form(in, type) == in->count)
                in->forms[in->count++] = form;
        }
    }
    if (!reserve_input(e, area, in)) return false;
    parallel(e->pool, in->rows, encode_task, in);
    return true;
}

// One tensor (or with `up`, one SwiGLU pair) against some rows of the input. `out` is indexed by input row.
typedef struct {
    const Part *w, *up;
    int expert, first_row, rows;
    View out;
} Matmul;

typedef struct {
    const Input *in;
    const Matmul *matmuls;
    bool add;
} Matmuls;

// `out`, where the sums will go, is fetched a few rows with each slab.
static void tile_matmul(const Input *in, const Part *part, int expert, int tile, int first_row, int rows,
                        Sums *sums, View out) {
    const uint8_t *data = tile_of(part, expert, tile);
    const int height = MIN(TILE, part->rows - tile * TILE), form = find_form(in, part->type);
    const Kernels *kernels = &KERNELS[read_as(part->type)];
    memset(sums, 0, (rows + 1) * sizeof *sums);
    Slab slab = slab_for(part->type);
    const int share = out.data ? CEIL_DIV(rows * SLAB, part->columns) : 0;
    for (int first = 0, t = 0; first < part->columns; first += SLAB) {
        for (int stop = MIN(t + share, rows); t < stop; t++)
            UNROLLED_FOR (size_t i = 0; i < TILE * sizeof(float); i += LINE)
                __builtin_prefetch((const uint8_t *)row_of(out, t) + i, 0, LOCALITY);
        const int columns = MIN(SLAB, part->columns - first);
        Staging staging;
        find_slab(&slab, part, data, height, first, columns, &staging);
        kernels->matmul(&slab, encoded_at(in, form, first, first_row), rows, columns, sums);
    }
    if (part->scales) scale_row((float *)sums, (float *)sums, rows * TILE, part->scales[expert], NULL);
}

// With `up`, SwiGLU is computed here, while the stores wait for their cache lines.
INLINE void store_sums(View out, int count, Sums *sums, Sums *up, int rows, bool add) {
    for (int t = 0; t < rows; t++) {
        prefetch((const uint8_t *)row_of(out, MIN(t + STORES_AHEAD, rows - 1)), TILE * sizeof(float));
        UNROLLED_FOR (int v = 0; v < 2; v++) {
            float *y = row_of(out, t) + v * LANES;
            const int n = count - v * LANES;
            const vf sum = up ? gated(sums[t][v], sums[t][v]) * up[t][v] : sums[t][v];
            if (n > 0) store_first(y, add ? sum + load_first(y, n) : sum, n);
        }
    }
}

static void finish_tile(const Matmuls *j, const Matmul *p, int tile, int first_row, int rows) {
    Sums sums[ROW_BLOCK + 1], up[ROW_BLOCK + 1];
    const int count = MIN(TILE, p->w->rows - tile * TILE);
    const View out = {row_of(p->out, first_row) + tile * TILE, p->out.stride, count};
    tile_matmul(j->in, p->w, p->expert, tile, first_row, rows, sums, out);
    if (p->up) tile_matmul(j->in, p->up, p->expert, tile, first_row, rows, up, (View){0});
    if (count == TILE) store_sums(out, TILE, sums, p->up ? up : NULL, rows, j->add);
    else store_sums(out, count, sums, p->up ? up : NULL, rows, j->add);
}

// Tasks are the matmuls' tiles, end to end.
static void matmuls_task(const void *job, int begin, int end, int thread) {
    const Matmuls *j = job;
    for (const Matmul *p = j->matmuls; end > 0; begin -= tiles_of(p->w), end -= tiles_of(p->w), p++) {
        const int block = ROUND_UP(CEIL_DIV(p->rows, CEIL_DIV(p->rows, ROW_BLOCK)), TOKENS);
        for (int row = 0; row < p->rows; row += block)
            for (int tile = MAX(begin, 0); tile < MIN(end, tiles_of(p->w)); tile++)
                finish_tile(j, p, tile, p->first_row + row, MIN(block, p->rows - row));
    }
}

static void run_matmuls(Executor *e, const Input *in, const Matmul *matmuls, int count, bool add) {
    int tiles = 0;
    for (int i = 0; i < count; i++) tiles += tiles_of(matmuls[i].w);
    parallel(e->pool, tiles, matmuls_task, &(Matmuls){in, matmuls, add});
}

// Also SwiGLU, where the op has an `up`.
static bool matmul(Executor *e, const Op *op) {
    Input in = {.x = op->x, .norm = op->norm, .rows = e->step.rows};
    if (!encode(e, INPUT, &in, op->w, op->up)) return false;
    Matmul matmuls[op->w.count];
    View out = op->out;
    for (int i = 0; i < op->w.count; out.data += op->w.parts[i++].rows)
        matmuls[i] = (Matmul){&op->w.parts[i], op->up.count ? &op->up.parts[i] : NULL, .rows = e->step.rows,
                              .out = out};
    run_matmuls(e, &in, matmuls, op->w.count, op->flag);
    return true;
}
