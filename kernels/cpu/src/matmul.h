// Whole matrices: encoding the input, sharing tiles among threads, and looking rows up.
#pragma once

// Rows that share an unpacking. Wider vectors go through activations faster, and need them in a nearer cache.
enum { ROW_BLOCK = LANES > 8 ? 132 : 264 };

static bool packs(int type) { return KERNELS[type].pack; }

INLINE int tiles_of(const Part *part) { return CEIL_DIV(part->rows, TILE); }

// In a packed tensor, where the tile starts in the first stream.
INLINE const uint8_t *tile_of(const Part *part, int expert, int tile) {
    return part->data + expert * part->expert_bytes + tile * (part->packed ? LANES : TILE) * part->row_bytes;
}

INLINE void pack_tile(const Part *part, const uint8_t *from, int rows, int columns, uint8_t *to,
                      int64_t apart) {
    for (int v = 0; v < 2; v++)
        KERNELS[part->type].pack(from, part->row_bytes, v * LANES, rows, columns / BLOCKS[part->type].block,
                                 to + v * apart);
}

static void pack_task(const void *job, int begin, int end, int thread) {
    const Part *from = job, *to = from + 1;
    for (int i = begin; i < end; i++) {
        const int expert = i / tiles_of(from), tile = i % tiles_of(from);
        pack_tile(from, tile_of(from, expert, tile), from->rows - tile * TILE, from->columns,
                  (uint8_t *)tile_of(to, expert, tile), to->expert_bytes / 2);
    }
}

static void pack(Executor *e, const Part *from, const Part *to) {
    parallel(e->pool, from->experts * tiles_of(from), pack_task, (Part[]){*from, *to});
}

typedef struct {
    _Alignas(LINE) uint8_t bytes[2][SLAB * sizeof(vf)];
} Spare;

// Weights that stayed in the file's layout are packed into `spare` as they are needed.
INLINE Slab slab_of(const Part *part, const uint8_t *tile, int rows, int first, int columns, Spare *spare) {
    const Format *f = &BLOCKS[part->type];
    const int64_t offset = f->bytes * (f->block == 1 ? first : f->block == 32 ? first / 32 : first / SLAB);
    if (part->packed) return (Slab){{tile + offset * LANES, tile + offset * LANES + part->expert_bytes / 2}};
    pack_tile(part, tile + offset, rows, columns, (uint8_t *)spare, sizeof spare->bytes[0]);
    return (Slab){{spare->bytes[0], spare->bytes[1]}};
}

static void decode_panel(const Part *part, const uint8_t *tile, int rows, int first, int columns, Panel *p) {
    if (rows < TILE) memset(p, 0, sizeof *p);
    for (int r = 0; r < rows; r++) {
        int8_t q[SLAB];
        float scale[SLAB / 16];
        decode_blocks(part, tile + r * part->row_bytes, first, columns, q, scale);
        for (int i = 0; i < columns / 4; i++) {
            uint32_t four = read_u32(q + 4 * i) ^ EACH_BYTE(SIGNED_BIAS);
            memcpy((uint8_t *)p->q[i] + 4 * r, &four, 4);
        }
        for (int g = 0; g < columns / 16; g++) memcpy((uint8_t *)p->d[g] + 4 * r, &scale[g], 4);
    }
}

// The input of a matmul, as [slab][row], in each form that some tensor of it takes.
typedef struct {
    View x;
    Norm norm;
    const int32_t *gather; // if given, row i is row gather[i] of x
    int rows;
    uint8_t *encoded[INPUT_BY_256 + 1];
} Input;

INLINE Slot input_form(int type) {
    return BLOCKS[type].block == 1 ? INPUT_FLOAT : BLOCKS[type].block == SLAB ? INPUT_BY_256 : INPUT_BY_32;
}

INLINE size_t form_size(Slot form) { return form == INPUT_FLOAT ? sizeof(Floats) : sizeof(Bytes); }

INLINE void *encoded_at(const Input *in, Slot form, int first_column, int row) {
    return in->encoded[form] + ((size_t)first_column / SLAB * in->rows + row) * form_size(form);
}

static void encode_task(const void *job, int begin, int end, int thread) {
    const Input *in = job;
    for (int row = begin; row < end; row++) {
        const float *x = row_of(in->x, in->gather ? in->gather[row] : row);
        const float factor = rms_factor(x, in->x.width, in->norm);
        for (int first = 0; first < in->x.width; first += SLAB) {
            const int n = MIN(SLAB, in->x.width - first);
            float spare[SLAB],
                *u = in->encoded[INPUT_FLOAT] ? encoded_at(in, INPUT_FLOAT, first, row) : spare;
            scale_row(u, x + first, n, factor, in->norm.weight ? in->norm.weight + first : NULL);
            if (in->encoded[INPUT_BY_32]) encode_bytes(encoded_at(in, INPUT_BY_32, first, row), u, n, 32);
            if (in->encoded[INPUT_BY_256])
                encode_bytes(encoded_at(in, INPUT_BY_256, first, row), u, SLAB, SLAB);
        }
    }
}

static bool encode(Executor *e, Input *in, Matrix w, Matrix up) {
    for (int i = 0; i < w.count + up.count; i++) {
        Slot form = input_form(i < w.count ? w.parts[i].type : up.parts[i - w.count].type);
        size_t slabs = (size_t)CEIL_DIV(in->x.width, SLAB) * in->rows;
        if (!(in->encoded[form] = scratch(e, form, (slabs + 1) * form_size(form)))) return false;
        memset(in->encoded[form] + slabs * form_size(form), 0,
               form_size(form)); // the row that `sweep` reads too many
    }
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
    const int height = MIN(TILE, part->rows - tile * TILE);
    memset(sums, 0, (rows + 1) * sizeof *sums);
    const int share = out.data ? CEIL_DIV(rows * SLAB, part->columns) : 0;
    for (int first = 0, t = 0; first < part->columns; first += SLAB) {
        for (int stop = MIN(t + share, rows); t < stop; t++)
            prefetch((const uint8_t *)row_of(out, t), TILE * sizeof(float));
        const int columns = MIN(SLAB, part->columns - first);
        const void *x = encoded_at(in, input_form(part->type), first, first_row);
        union {
            Spare spare;
            Panel panel;
        } room;
        if (packs(part->type)) {
            KERNELS[part->type].matmul(slab_of(part, data, height, first, columns, &room.spare), x, rows,
                                       columns, sums);
        } else {
            decode_panel(part, data, height, first, columns, &room.panel);
            sweep(DECODED, (Slab){0}, &room.panel, x, rows, columns, sums);
        }
    }
}

INLINE void store_sums(View out, int count, Sums *sums, int rows, bool add) {
    for (int t = 0; t < rows; t++) {
        UNROLLED_FOR (int v = 0; v < 2; v++) {
            float *y = row_of(out, t) + v * LANES;
            const int n = count - v * LANES;
            if (n > 0) store_first(y, add ? sums[t][v] + load_first(y, n) : sums[t][v], n);
        }
    }
}

static void finish_tile(const Matmuls *j, const Matmul *p, int tile, int first_row, int rows) {
    Sums sums[ROW_BLOCK + 1], up[ROW_BLOCK + 1];
    const int count = MIN(TILE, p->w->rows - tile * TILE);
    const View out = {row_of(p->out, first_row) + tile * TILE, p->out.stride, count};
    tile_matmul(j->in, p->w, p->expert, tile, first_row, rows, sums, out);
    if (p->up) {
        tile_matmul(j->in, p->up, p->expert, tile, first_row, rows, up, (View){0});
        gate_row((float *)sums, (float *)sums, (float *)sums, rows * TILE); // SiLU
        for (int t = 0; t < rows; t++) sums[t][0] *= up[t][0], sums[t][1] *= up[t][1];
    }
    if (count == TILE) store_sums(out, TILE, sums, rows, j->add);
    else store_sums(out, count, sums, rows, j->add);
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
    if (!encode(e, &in, op->w, op->up)) return false;
    Matmul matmuls[op->w.count];
    View out = op->out;
    for (int i = 0; i < op->w.count; out.data += op->w.parts[i++].rows)
        matmuls[i] = (Matmul){&op->w.parts[i], op->up.count ? &op->up.parts[i] : NULL, .rows = e->step.rows,
                              .out = out};
    run_matmuls(e, &in, matmuls, op->w.count, op->flag);
    return true;
}

// Row `r` of an unpacked slab, as floats.
static void panel_row(const Format *f, const Panel *p, int r, int columns, float *out) {
    const int v = r / LANES, lane = r % LANES;
    for (int g = 0; g < columns / f->group; g++) {
        float d, min;
        if (f->block == SLAB) {
            d = p->d[0][v][lane] * (int16_t)p->scale[g][v][lane];
            min = f->has_min
                      ? -p->min[0][v][lane] * (int16_t)(p->mins[g / 4 * 2 + g % 2][v][lane] >> 8 * (g & 2))
                      : 0;
        } else {
            d = p->d[g][v][lane];
            min = f->has_min ? p->min[g][v][lane] : 0;
        }
        for (int i = g * f->group; i < (g + 1) * f->group; i++) {
            uint8_t q = (uint8_t)(p->q[i / 4][v][lane] >> i % 4 * 8);
            out[i] = d * ((SIGNED_BIAS ? q : (int8_t)q) - f->offset) + min;
        }
    }
}

typedef struct {
    const Step *step;
    const Op *op;
} Job;

// Copies in the rows that come as embeddings.
static void place_embeddings(const Step *step, View out) {
    const float *next = step->embeddings;
    for (int row = 0; next && row < step->rows; row++)
        if (step->tokens[row] == EMBEDDED)
            memcpy(row_of(out, row), next, out.width * sizeof(float)), next += out.width;
}

static void embed_task(const void *job, int begin, int end, int thread) {
    const Job *s = job;
    const Part *part = s->op->w.parts;
    for (int row = begin; row < end; row++) {
        if (s->step->tokens[row] == EMBEDDED) continue;
        // A table in the file's layout is read as a tile of one row, to leave its other pages alone.
        const int token = s->step->tokens[row], r = part->packed ? token % TILE : 0;
        const uint8_t *tile =
            part->packed ? tile_of(part, 0, token / TILE) : part->data + token * part->row_bytes;
        for (int first = 0; first < part->columns; first += SLAB) {
            const int columns = MIN(SLAB, part->columns - first);
            float *out = row_of(s->op->out, row) + first;
            Spare spare;
            Panel panel;
            if (!packs(part->type)) {
                decode_panel(part, tile, 1, first, columns, &panel);
                panel_row(&BLOCKS[DECODED], &panel, 0, columns, out);
                continue;
            }
            const Slab slab = slab_of(part, tile, 1, first, columns, &spare);
            if (KERNELS[part->type].unpack) {
                KERNELS[part->type].unpack(slab, columns, &panel);
                panel_row(&BLOCKS[part->type], &panel, r, columns, out);
            } else {
                for (int i = 0; i < columns; i++)
                    out[i] = load_weights(part->type, slab.stream[r / LANES], i)[r % LANES];
            }
        }
    }
}
