// What operations run on: the thread pool of pool.c, and the working memory of executor.c.
#pragma once
#include "abi.h"

typedef struct Pool Pool;
typedef void Task(const void *job, int begin, int end, int thread);

Pool *pool_open(int threads);
void pool_close(Pool *pool);
// Runs tasks 0 to count - 1 in ranges, on the caller (thread 0) and on whichever workers turn up.
void parallel(Pool *pool, int count, Task *task, const void *job);
// Denormals flush to zero in every thread: a decayed state is full of them, and they are very slow.
uint64_t flush_denormals(void);
void restore_denormals(uint64_t saved);

// Working memory that grows on demand. Operations that run together use different areas.
typedef enum { INPUT, ROUTED_INPUT, SHARED, PER_THREAD, AREAS } Area;

typedef struct {
    Pool *pool;
    int threads;
    const struct Isa *isa;
    struct {
        void *data;
        size_t size;
    } scratch[AREAS];
    Step step;
} Executor;

void *scratch(Executor *e, Area area, size_t size); // NULL when memory has run out

// The operations, compiled once for each instruction set (see ops/run.h).
typedef struct Isa {
    int tile;
    bool (*run)(Executor *e, const Op *op);     // false when memory has run out
    int (*packed_bytes)(int type, int columns); // of a row; 0 for a type that has no kernel
    void (*pack)(Executor *e, const Part *from, const Part *to, int first_tile, int tiles);
    void (*copy_kv)(const Kv *kv, int position, uint8_t *row, bool store);
    int64_t (*peak_loop)(int rounds);
    bool (*run_vision)(Executor *e, const VisionOp *op); // false when memory has run out
} Isa;

extern const Isa isa_zen5, isa_avx512, isa_avxvnni, isa_avx2, isa_i8mm, isa_neon, isa_portable;

INLINE bool may_go_on(const Executor *e) { return !e->step.poll || e->step.poll(); }

INLINE float *row_of(View view, int row) { return view.data + (size_t)row * view.stride; }

INLINE View rows_from(View view, int row) {
    return (View){view.data ? row_of(view, row) : NULL, view.stride, view.width};
}

// The operation, with its buffers starting at a row.
INLINE Op op_from(const Op *op, int row) {
    Op own = *op;
    own.out = rows_from(op->out, row), own.x = rows_from(op->x, row), own.y = rows_from(op->y, row);
    return own;
}
