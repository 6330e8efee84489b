// Each weight type's functions, which the compiler specialises from the general ones.
#pragma once

typedef struct {
    void (*pack)(const uint8_t *from, int64_t row_bytes, int first, int rows, int blocks, uint8_t *to);
    void (*unpack)(Slab slab, int columns, Panel *p);
    void (*matmul)(Slab slab, const void *activations, int rows, int columns, Sums *sums);
} Kernels;

#define DEFINE_PACK(T) \
    static void pack_##T(const uint8_t *from, int64_t row_bytes, int first, int rows, int blocks, \
                         uint8_t *to) { \
        pack_blocks(T, from, row_bytes, first, rows, blocks, to); \
    }

#define DEFINE_FLOAT(T) \
    DEFINE_PACK(T) \
    static void matmul_##T(Slab slab, const void *x, int rows, int columns, Sums *sums) { \
        float_matmul(T, slab, x, sizeof(Floats) / sizeof(float), rows, columns, (float *)sums, TILE, \
                     ADD | FETCH); \
    }

enum { FEW = MIN(TOKENS, 4) }; // rows that one pass over packed weights serves

#define DEFINE_DIRECT(T, n) \
    NOINLINE void direct_##n##_##T(Slab slab, const Bytes *a, int columns, Sums *sums) { \
        Panel p; \
        int_matmul(T, n, true, slab, &p, a, columns, sums); \
    }

// Up to two passes of FEW rows read the packed weights directly. More rows unpack the slab once and share the
// panel. Unpacking costs more where it also splits signs (see `flips`), so there the limit is eight passes.
#define DEFINE_TUNED(T) \
    DEFINE_PACK(T) \
    DEFINE_DIRECT(T, 1) \
    DEFINE_DIRECT(T, 2) \
    DEFINE_DIRECT(T, FEW) \
    NOINLINE void unpack_##T(Slab slab, int columns, Panel *p) { unpack(T, slab, columns, p); } \
    static void matmul_##T(Slab slab, const void *a, int rows, int columns, Sums *sums) { \
        Panel p; \
        if (rows > (flips(T) ? 8 : 2) * FEW) { \
            unpack_##T(slab, columns, &p), sweep(T, slab, &p, a, rows, columns, sums); \
            return; \
        } \
        for (const Bytes *row = a; rows > 0; rows -= FEW, row += FEW, sums += FEW) \
            (rows == 1   ? direct_1_##T \
             : rows == 2 ? direct_2_##T \
                         : direct_FEW_##T)(slab, row, columns, sums); \
    }

#define FLOAT_TYPES(X) X(F32) X(F16) X(BF16)
FLOAT_TYPES(DEFINE_FLOAT)
TUNED_TYPES(DEFINE_TUNED)

#define FLOAT_ENTRY(T) [T] = {pack_##T, NULL, matmul_##T},
#define TUNED_ENTRY(T) [T] = {pack_##T, unpack_##T, matmul_##T},
static const Kernels KERNELS[TYPES] = {FLOAT_TYPES(FLOAT_ENTRY) TUNED_TYPES(TUNED_ENTRY)};
