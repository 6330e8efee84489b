// Looks up the rows of an embedding table.
#pragma once
#include "matmul.h"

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
    const int format = read_as(part->type);
    for (int row = begin; row < end; row++) {
        if (s->step->tokens[row] == EMBEDDED) continue;
        // A table in the file's layout is read as a tile of one row, to leave its other pages alone.
        const int token = s->step->tokens[row], r = part->packed ? token % TILE : 0;
        const uint8_t *tile =
            part->packed ? tile_of(part, 0, token / TILE) : part->data + token * part->row_bytes;
        for (int first = 0; first < part->columns; first += SLAB) {
            const int columns = MIN(SLAB, part->columns - first);
            float values[SLAB];
            if (KERNELS[format].unpack) {
                Staging staging;
                Panel panel;
                Slab slab = slab_for(part->type);
                find_slab(&slab, part, tile, 1, first, columns, &staging);
                KERNELS[format].unpack(&slab, columns, &panel);
                panel_row(&BLOCKS[format], &panel, r, columns, values);
            } else {
                read_floats(values, file_type(part->type), tile, first,
                            columns); // a table of floats is never packed
            }
            scale_row(row_of(s->op->out, row) + first, values, columns, part->scales ? *part->scales : 1,
                      NULL);
        }
    }
}
