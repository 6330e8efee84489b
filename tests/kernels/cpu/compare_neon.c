// Runs the operations on the instruction set $ISA and on the portable path, which test_operations.py checks
// against NumPy. Prints each one's name and largest relative difference. Arguments: TYPE:BLOCK:BYTES for each
// weight type.
#include "runtime/executor.h"

#include <stdio.h>
#include <stdlib.h>

Executor *hybrid_open(const char *isa, int threads);
bool hybrid_run(Executor *e, const Op *ops, int count, const Step *step, double *seconds);

enum { ROWS = 15, WIDTH = 512, OUTPUTS = 37, ROOM = 1 << 19 };

static void *zeros(void) { return memset(aligned_alloc(LINE, ROOM), 0, ROOM); }

static float *randoms(int count) {
    float *x = zeros();
    for (int i = 0; i < count; i++) x[i] = rand() % 255 - 127;
    for (int i = 0; i < count; i++) x[i] = i % 32 ? x[i] / 128 : 127.0f / 128; // exact in int8
    return x;
}

static View input(void) { return (View){randoms(ROWS * WIDTH), WIDTH, WIDTH}; }

static void run(Executor *e, const Op *ops, int count, Span span) {
    int32_t positions[ROWS][AXES];
    for (int i = 0; i < ROWS * AXES; i++) positions[i / AXES][i % AXES] = i;
    hybrid_run(e, ops, count, &(Step){NULL, positions, NULL, &span, span.rows, 1}, NULL);
}

// Random bytes, less the bits that would let a scale be huge.
static float *matmul(Executor *e, int type, int block, int bytes, int rows) {
    uint8_t *data = zeros(), *packed = zeros();
    uint16_t *grid = zeros();
    for (int i = 0; i < OUTPUTS * WIDTH / block * bytes; i++)
        data[i] = rand() & (bytes % 2 ? 0x7f : i % 2 ? 0xbf : 0xff);
    for (int i = 0; i < 2048; i++) grid[i] = rand() & (rand() % 2 ? 0x5555 : 0x2222);
    Part part = {data, grid, NULL, 0, WIDTH / block * bytes, type, false, 1, OUTPUTS, WIDTH};
    Part target = {packed, grid, NULL, ROOM,    e->isa->packed_bytes(type, WIDTH),
                   type,   true, 1,    OUTPUTS, WIDTH};
    e->isa->pack(e, &part, &target, 0, CEIL_DIV(OUTPUTS, e->isa->tile)), part = target;
    Op op = {MATMUL, .out = {zeros(), WIDTH, OUTPUTS}, .x = input(), .w = {&part, 1}};
    run(e, &op, 1, (Span){.rows = rows});
    return op.out.data;
}

static float *delta(Executor *e, int type, int block, int bytes, int rows) {
    float a[] = {-0.01f, -3};
    Delta layer = {1, 2, 32, 40, 4, false, false, randoms(4 * 144), a, randoms(2), {randoms(40), 1e-6f},
                   0, 1};
    Op op = {DELTA, true, .out = {zeros(), WIDTH, 80}, .x = input(), .layer = &layer};
    float *states[2];
    states[0] = randoms(3 * 144), states[1] = randoms(4096);
    run(e, &op, 1, (Span){states, .rows = rows});
    return op.out.data;
}

static float *attention(Executor *e, int type, int block, int bytes, int rows) {
    Kv kv = {(uint8_t *[]){zeros(), zeros()}, 1, 64, type};
    Attention layer = {3, true, 8, .frequencies = randoms(AXES * 8)};
    View x = input();
    Op ops[] = {{APPEND_KV, .x = x, .layer = &layer},
                {ATTEND, .out = {zeros(), WIDTH, 192}, .x = x, .layer = &layer}};
    run(e, ops, 2, (Span){.kvs = (const Kv *[]){&kv}, .start = PAGE - 3, .rows = rows});
    return ops[1].out.data;
}

static void compare(const char *name, float *compute(Executor *, int, int, int, int), int type, int block,
                    int bytes) {
    static Executor *executors[2];
    if (!executors[0])
        executors[0] = hybrid_open(getenv("ISA"), 2), executors[1] = hybrid_open("portable", 1);
    double worst = 0;
    for (int rows = 1; rows <= ROWS; rows += rows < 5 ? 1 : 10) {
        float *out[2];
        for (int i = 0; i < 2; i++) srand(rows), out[i] = compute(executors[i], type, block, bytes, rows);
        double difference = 0, size = 0;
        for (int i = 0; i < rows * WIDTH; i++)
            difference += fabs(out[0][i] - out[1][i]), size += fabs(out[1][i]);
        if (!isnan(worst) && !(difference / size <= worst)) worst = difference / size;
    }
    printf("%s %g\n", name, worst);
}

int main(int count, char **arguments) {
    for (int i = 1, type, block, bytes;
         i < count && sscanf(arguments[i], "%d:%d:%d", &type, &block, &bytes) == 3; i++)
        compare(arguments[i], matmul, type, block, bytes);
    compare("delta", delta, 0, 0, 0);
    compare("attention", attention, KV_F16, 0, 0);
    compare("int16-attention", attention, KV_I16, 0, 0);
    compare("q8_0-attention", attention, KV_Q8_0, 0, 0);
}
