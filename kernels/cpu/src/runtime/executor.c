// The library's entry points. abi.py declares them for ctypes.
#include "../isa/detect.h"
#include "system.h"

void *scratch(Executor *e, Area area, size_t size) {
    if (size > e->scratch[area].size) {
        release(e->scratch[area].data);
        e->scratch[area].data = allocate(size);
        e->scratch[area].size = e->scratch[area].data ? size : 0;
    }
    return e->scratch[area].data;
}

// The size of a structure or the value of a constant, by name. abi.py compares them with its own.
EXPORT int hybrid_size(const char *name) {
#define STRUCTURE(T) \
    if (!strcmp(name, #T)) return sizeof(T);
#define CONSTANT(C) \
    if (!strcmp(name, #C)) return C;
    SHARED_STRUCTURES(STRUCTURE) SHARED_CONSTANTS(CONSTANT);
    return -1;
}

// The rows in one of this instruction set's tiles, or 0 if it cannot run here.
EXPORT int hybrid_tile(const char *isa) { return find_isa(isa) ? find_isa(isa)->tile : 0; }

EXPORT Executor *hybrid_open(const char *isa, int threads) {
    Executor *e = calloc(1, sizeof *e);
    if (e && (e->isa = find_isa(isa)) && (e->pool = pool_open(e->threads = threads))) return e;
    free(e);
    return NULL;
}

EXPORT void hybrid_close(Executor *e) {
    pool_close(e->pool);
    for (int area = 0; area < AREAS; area++) release(e->scratch[area].data);
    free(e);
}

// The bytes in a packed row, or 0 for a type that has no kernel.
EXPORT int hybrid_packed_bytes(const char *isa, unsigned type, int columns) {
    return type < TYPES ? find_isa(isa)->packed_bytes(type, columns) : 0;
}

enum {
    PIECE_BYTES = 8 << 20,     // of the file, between two looks at whether to pause
    MAPPED_TOGETHER = 2 << 20, // the most that a system maps around a page that is read
};

// Finds a tile in the file's layout. Tiles are counted through the experts.
static const uint8_t *tile_in_file(const Part *part, int height, int tile) {
    const int tiles = CEIL_DIV(part->rows, height);
    return part->data + tile / tiles * part->expert_bytes + tile % tiles * height * part->row_bytes;
}

// Packs the next piece of a tensor, and drops the file's pages around it. Returns whether it was the last.
static bool pack_piece(Executor *e, Packing *p) {
    const Part *from = p->part;
    const int height = e->isa->tile, all = from->experts * CEIL_DIV(from->rows, height),
              first = p->tiles_done;
    const int tiles = MIN(all - first, PIECE_BYTES / (height * from->row_bytes) + e->threads);
    e->isa->pack(e, from, &p->target, first, tiles);
    if (p->file_bytes) {
        const int64_t begin = tile_in_file(from, height, first) - p->file,
                      end =
                          tile_in_file(from, height, first + tiles - 1) + height * from->row_bytes - p->file;
        const int64_t low = MAX(begin / MAPPED_TOGETHER - 1, 0) * MAPPED_TOGETHER,
                      high = MIN(end + MAPPED_TOGETHER, p->file_bytes);
        if (0 <= begin && begin < p->file_bytes) drop_pages(p->file + low, high - low); // or it is a copy
    }
    return (p->tiles_done += tiles) == all;
}

// Packs the tensors that are not yet packed, in order, until another thread sets `pause`.
EXPORT void hybrid_pack(Executor *e, Packing *each, int count, const volatile bool *pause) {
    const uint64_t saved = flush_denormals();
    for (Packing *p = each; p < each + count; p++)
        while (!p->part->packed && !*pause)
            if (pack_piece(e, p)) *p->part = p->target;
    restore_denormals(saved);
}

// Adds each operation's time to `seconds`, if given. False when memory has run out, or a callback has said to
// stop.
EXPORT bool hybrid_run(Executor *e, const Op *ops, int count, const Step *step, double *seconds) {
    uint64_t saved = flush_denormals();
    e->step = *step;
    bool ok = true;
    for (int i = 0; ok && i < count; i++) {
        double start = seconds ? now() : 0;
        ok = may_go_on(e) && e->isa->run(e, &ops[i]);
        if (seconds) seconds[i] += now() - start;
    }
    restore_denormals(saved);
    return ok;
}

// False when memory has run out.
EXPORT bool hybrid_vision(Executor *e, const VisionOp *op) {
    uint64_t saved = flush_denormals();
    bool ok = e->isa->run_vision(e, op);
    restore_denormals(saved);
    return ok;
}

typedef struct {
    const Isa *isa;
    const Kv *kv;
    uint8_t *rows;
    int64_t row_bytes;
    int start;
    bool store;
} Copy;

static void copy_task(const void *job, int begin, int end, int thread) {
    const Copy *c = job;
    for (int i = begin; i < end; i++)
        c->isa->copy_kv(c->kv, c->start + i, c->rows + i * c->row_bytes, c->store);
}

// Moves positions between the pages and rows in the host layout.
EXPORT void hybrid_copy_kv(Executor *e, const Kv *kv, int start, int count, uint8_t *rows, int64_t row_bytes,
                           bool store) {
    parallel(e->pool, count, copy_task, &(Copy){e->isa, kv, rows, row_bytes, start, store});
}

static void state_task(const void *job, int begin, int end, int thread) {
    for (const StateCopy *c = (const StateCopy *)job + begin; begin < end; begin++, c++) {
        float *strip = c->strips, *host = c->host;
        for (int head = 0; head < c->heads; head++, host += (size_t)c->rows * c->columns) {
            for (int first = 0; first < c->columns; first += STRIP) {
                const size_t bytes = MIN(STRIP, c->columns - first) * sizeof(float);
                for (int row = 0; row < c->rows; row++, strip += STRIP)
                    move(strip, host + (size_t)row * c->columns + first, bytes, c->store);
            }
        }
    }
}

// Threads take whole states, so that they fault in different pages of a fresh copy.
EXPORT void hybrid_copy_states(Executor *e, const StateCopy *each, int count) {
    parallel(e->pool, count, state_task, each);
}

// The machine's limits, for `hybrid bench`.

enum { LIMIT_TASKS = 256, PEAK_ROUNDS = 200000, STREAMS = 4 };

typedef struct {
    const Isa *isa;
    const uint8_t *data;
    int64_t share;
    int64_t *results;
    bool far; // prefetch early, and only into the L2 cache
} Limit;

static void peak_task(const void *job, int begin, int end, int thread) {
    const Limit *l = job;
    for (int i = begin; i < end; i++) l->results[i] = l->isa->peak_loop(PEAK_ROUNDS);
}

static void read_task(const void *job, int begin, int end, int thread) {
    const Limit *l = job;
    int64_t sum = 0;
    const int64_t length = (end - begin) * l->share / STREAMS;
    for (const uint8_t *p = l->data + begin * l->share, *stop = p + length; p < stop; p += LINE)
        for (int s = 0; s < STREAMS; s++) {
            if (l->far) __builtin_prefetch(p + s * length + 4096, 0, 2);
            else __builtin_prefetch(p + s * length + 1024);
            sum += p[s * length];
        }
    l->results[begin] = sum;
}

// Int8 multiply-adds a second, with every operand in a register.
EXPORT double hybrid_peak(Executor *e) {
    int64_t done[LIMIT_TASKS];
    double start = now();
    parallel(e->pool, LIMIT_TASKS, peak_task, &(Limit){.isa = e->isa, .results = done});
    return (double)done[0] * LIMIT_TASKS / (now() - start);
}

// Bytes a second, touching each cache line of `data` once: the better of two ways to prefetch.
EXPORT double hybrid_bandwidth(Executor *e, const uint8_t *data, int64_t size) {
    int64_t sums[LIMIT_TASKS], share = size / LIMIT_TASKS / LINE * LINE;
    double best = 0;
    for (int far = 0; far < 2; far++) {
        const double start = now();
        parallel(e->pool, LIMIT_TASKS, read_task,
                 &(Limit){.data = data, .share = share, .results = sums, .far = far});
        best = fmax(best, (double)share * LIMIT_TASKS / (now() - start));
    }
    return best;
}
