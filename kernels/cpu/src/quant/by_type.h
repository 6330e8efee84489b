// Each weight type's functions, which the compiler specialises from the general ones.
#pragma once
#include "half_matmul.h"
#include "recode.h"
#include "winograd.h"

// From a file's type to a format that matmuls read.
typedef struct {
    void (*pack)(const Part *file, const uint8_t *from, int first, int rows, int columns, uint8_t *to);
    void (*expand)(const uint8_t *block, const uint16_t *grid, uint8_t *out); // of a codebook type
} Packer;

// What reads a format. A slab goes by address: copying one that has just been written would stall the core.
typedef struct {
    void (*unpack)(const Slab *slab, int columns, Panel *p);
    void (*matmul)(const Slab *slab, const void *activations, int rows, int columns, Sums *sums);
} Kernels;

INLINE void panel_matmul(int type, int rows, Slab slab, Panel *p, const Bytes *a, int columns, Sums *sums) {
    if (uses_winograd(type)) winograd_matmul(rows, slab, p, a, sums);
    else int_matmul(type, rows, false, slab, p, a, columns, sums);
}

// Passes every row of activations by an unpacked slab. Rows go in pairs: an odd count reads and writes one
// more.
INLINE void sweep(int type, Slab slab, Panel *p, const Bytes *a, int rows, int columns, Sums *sums) {
    if (flips(type)) split_signs(type, p, columns);
    if (runs_on(type, false)) take_differences(type, p);
    if (uses_winograd(type)) pair_weights(p);
    int t = 0;
    for (; t + TOKENS - 1 <= rows; t += TOKENS, slab = (Slab){0})
        panel_matmul(type, TOKENS, slab, p, a + t, columns, sums + t);
    for (; TOKENS > 2 && t < rows; t += 2, slab = (Slab){0})
        panel_matmul(type, 2, slab, p, a + t, columns, sums + t);
}

INLINE void pack_type(int type, const Part *file, const uint8_t *from, int first, int rows, int columns,
                      uint8_t *to) {
    const int blocks = columns / BLOCKS[read_as(type)].block;
    if (type == F32) pack_words(from, file->row_bytes, first, rows, columns, to);
    else if (is_rounded(type)) pack_rounded(file_type(type), from, file->row_bytes, first, rows, columns, to);
    else if (BLOCKS[type].block == 1) pack_halves(from, file->row_bytes, first, rows, columns, to);
    else if (FILE_BYTES[type]) recode_blocks(type, file, from, first, rows, blocks, to);
    else pack_blocks(type, from, file->row_bytes, first, rows, blocks, to);
}

#define DEFINE_PACK(T) \
    static void pack_##T(const Part *file, const uint8_t *from, int first, int rows, int columns, \
                         uint8_t *to) { \
        pack_type(T, file, from, first, rows, columns, to); \
    }

#define DEFINE_EXPAND(T) \
    static void expand_##T(const uint8_t *block, const uint16_t *grid, uint8_t *out) { \
        expand_block(T, block, grid, out); \
    }

#define DEFINE_FLOAT(T) \
    static void matmul_##T(const Slab *slab, const void *x, int rows, int columns, Sums *sums) { \
        float_matmul(T, *slab, x, sizeof(Floats) / sizeof(float), rows, columns, (float *)sums, TILE, \
                     ADD | FETCH); \
    }

#define DEFINE_DIRECT(T, n) \
    NOINLINE void direct_##n##_##T(const Slab *slab, const Bytes *a, int columns, Sums *sums) { \
        Panel p; \
        if (n <= FEW) int_matmul(T, n, true, *slab, &p, a, columns, sums); \
    }

// Up to two passes of FEW rows read the packed weights directly. More rows unpack the slab once and share the
// panel. Unpacking costs more where it also splits signs (see `flips`), so there the limit is eight passes.
#define DEFINE_INTEGER(T) \
    DEFINE_DIRECT(T, 1) \
    DEFINE_DIRECT(T, 2) \
    DEFINE_DIRECT(T, 4) \
    DEFINE_DIRECT(T, 6) \
    DEFINE_DIRECT(T, 8) \
    NOINLINE void unpack_##T(const Slab *slab, int columns, Panel *p) { unpack(T, *slab, columns, p); } \
    static void matmul_##T(const Slab *slab, const void *a, int rows, int columns, Sums *sums) { \
        static void (*const direct[])(const Slab *, const Bytes *, int, Sums *) = { \
            direct_1_##T, direct_2_##T, direct_4_##T, direct_6_##T, direct_8_##T}; \
        Panel p; \
        if (rows > (flips(T) ? 8 : 2) * FEW) { \
            unpack_##T(slab, columns, &p); \
            sweep(T, *slab, &p, a, rows, columns, sums); \
            return; \
        } \
        for (const Bytes *row = a; rows > 0; rows -= FEW, row += FEW, sums += FEW) \
            direct[rows == 1 ? 0 : CEIL_DIV(MIN(rows, FEW), 2)](slab, row, columns, sums); \
    }

// clang-format off
#define FLOAT_TYPES(X) X(F32) X(F16) X(BF16)
#define PLAIN_TYPES(X) FLOAT_TYPES(X) X(ROUNDED_F16) X(ROUNDED_BF16) \
    TRANSPOSED_TYPES(X) X(MXFP4) X(NVFP4) X(TQ1_0) X(PTQ1_0) X(IQ3_S)
#define INTEGER_FORMATS(X) TRANSPOSED_TYPES(X) X(MXFP4) X(NVFP4) X(CODED_16) X(CODED_32) X(IQ3_S)
PLAIN_TYPES(DEFINE_PACK)
CODEBOOK_TYPES(DEFINE_PACK)
CODEBOOK_TYPES(DEFINE_EXPAND)
FLOAT_TYPES(DEFINE_FLOAT)
INTEGER_FORMATS(DEFINE_INTEGER)
// clang-format on

#define PLAIN_ENTRY(T) [T] = {pack_##T, NULL},
#define CODEBOOK_ENTRY(T) [T] = {pack_##T, expand_##T},
static const Packer PACKERS[TYPES] = {PLAIN_TYPES(PLAIN_ENTRY) CODEBOOK_TYPES(CODEBOOK_ENTRY)};

#define FLOAT_ENTRY(T) [T] = {NULL, matmul_##T},
#define INTEGER_ENTRY(T) [T] = {unpack_##T, matmul_##T},
static const Kernels KERNELS[FORMATS] = {[ROUNDED_F16] = {NULL, FAST_HALVES ? half_matmul : matmul_F16},
                                         [ROUNDED_BF16] = {NULL, FAST_HALVES ? half_matmul : matmul_BF16},
                                         FLOAT_TYPES(FLOAT_ENTRY) INTEGER_FORMATS(INTEGER_ENTRY)};
