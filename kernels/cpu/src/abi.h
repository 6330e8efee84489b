// What the C files share with each other, and (down to `VisionOp`) with abi.py, field for field.
#pragma once
#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifndef INLINE
#define INLINE static inline __attribute__((always_inline))
#endif
#define NOINLINE static __attribute__((noinline, unused))
// Older toolchains cannot assemble AVX-VNNI or i8mm, and their builds leave the two out.
#define HAS_RECENT_ASSEMBLER (__clang_major__ >= 13 || __GNUC__ >= 11)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (CEIL_DIV(a, b) * (b))

enum {
    LINE = 64,  // bytes in a cache line
    SLAB = 256, // the columns that a matmul takes at a time: one block of a K type
    STRIP = 32, // the columns of a DeltaNet state that stay in the L1 cache together
    MAX_TAPS = 16,
    AXES = 3,         // of a rotary position
    EMBEDDED = -1,    // in place of a token: the row is given as an embedding
    PAGE = 256,       // the positions in one allocation of keys and values
    TALL = 6,         // the rows that pass by one of the vision tower's panels together
    PATCH_BLOCK = 96, // the patches whose keys and values the tower's attention takes at a time
};

// GGUF's own numbers.
// clang-format off
typedef enum {
    F32 = 0, F16 = 1, Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8, Q2_K = 10, Q3_K = 11, Q4_K = 12,
    Q5_K = 13, Q6_K = 14, IQ2_XXS = 16, IQ2_XS = 17, IQ3_XXS = 18, IQ1_S = 19, IQ4_NL = 20, IQ3_S = 21,
    IQ2_S = 22, IQ4_XS = 23, IQ1_M = 29, BF16 = 30, TQ1_0 = 34, TQ2_0 = 35, MXFP4 = 39, NVFP4 = 40, TYPES
} Type;
// clang-format on

typedef struct {
    float *data;
    int32_t stride, width;
} View;
typedef struct {
    const float *weight;
    float eps;
} Norm; // no weight: no norm

// One tensor of a matrix, in the file's layout or packed into tiles (see formats.h).
typedef struct {
    const uint8_t *data;
    const uint16_t *codebook; // of an IQ1, IQ2 or IQ3 type (see codebooks.h)
    int64_t expert_bytes, row_bytes;
    int32_t type, packed, experts, rows, columns;
} Part;

typedef struct {
    const Part *parts;
    int32_t count;
} Matrix;

// `file` is the mapping that the source lies in, if any. Its pages are dropped once they are copied.
typedef struct {
    Part source, target;
    void *file;
    int64_t file_bytes;
} Packing;

typedef struct {
    int32_t key_heads, value_heads, key_size, value_size, taps, grouped;
    const float *conv, *a, *dt_bias;
    Norm norm;
    int32_t conv_state; // in a span's states: [taps - 1][channels]
    int32_t state;      // in a span's states: [value_heads][strips][key_size][STRIP]
} Delta;

// A state, kept as [heads][strips][rows][STRIP], and its twin in the host layout, [heads][rows][columns].
typedef struct {
    float *strips, *host;
    int32_t heads, rows, columns, store;
} StateCopy;

typedef enum { KV_F16, KV_I16, KV_Q8_0 } KvType;

typedef struct {
    uint8_t **pages;
    int32_t heads, size, type;
} Kv;

typedef struct {
    int32_t heads, gated, rotated;
    int32_t kv; // in a span's kvs
    Norm q_norm, k_norm;
    const float *frequencies; // [AXES][rotated]
} Attention;

typedef struct {
    int32_t top_k;
    Matrix gate, up, down;
    View route, shared;
} Experts;

typedef enum {
    EMBED,
    NORM,
    MATMUL,
    SWIGLU,
    DELTA,
    APPEND_KV,
    ATTEND,
    EXPERTS,
    SHIFT,
    COPY_LAST,
    ONE_ROW,
    KINDS
} Kind;

typedef struct {
    int32_t kind;
    int32_t flag;  // `add` or `update`
    int32_t carry; // of a shift, in a span's states
    View out, x;
    Norm norm;
    Matrix w, up;
    void *layer; // a Delta, an Attention or an Experts
} Op;

// The rows of a step that continue one sequence, which holds `start` tokens.
typedef struct {
    float *const *states;
    const Kv *const *kvs;
    int32_t start, first_row, rows;
} Span;

// The input of a run. ONE_ROW narrows it in place.
typedef struct {
    int32_t *tokens;
    int32_t (*positions)[AXES];
    const float *embeddings; // a row for each token that is EMBEDDED
    Span *spans;
    int32_t rows, span_count;
} Step;

// The vision tower. vision_matmul.h and vision.h draw the layouts.

typedef struct {
    int16_t *halves;
    float *units;
    const float *bias; // padded to whole panels, as the others are
    int32_t rows, columns;
} Linear;

typedef struct {
    const float *weight, *bias; // no weight: no norm
    float eps;
    int32_t width; // of each run of columns
} LayerNorm;

typedef struct {
    int16_t *keys, *values;
    float *key_units, *value_units;
    int32_t patches, heads, size;
} PatchKv;

typedef enum { PACK_LINEAR, LINEAR, STORE_PATCHES, ATTEND_PATCHES } VisionKind;
typedef enum { STORE_IN_OUT, ADD_TO_OUT, GELU_TANH, GELU_ERF } Epilogue;

typedef struct {
    int32_t kind, rows, start, epilogue;
    View out, x, rope;
    LayerNorm norm;
    Linear w;
    Part source; // what PACK_LINEAR packs into `w`: F32, F16 or BF16
    PatchKv kv;
} VisionOp;

// pool.c

typedef struct Pool Pool;
typedef void Task(const void *job, int begin, int end, int thread);

Pool *pool_open(int threads);
void pool_close(Pool *pool);
// Runs tasks 0 to count - 1 in ranges, on the caller (thread 0) and on whichever workers turn up.
void parallel(Pool *pool, int count, Task *task, const void *job);
// Denormals flush to zero in every thread: a decayed state is full of them, and they are very slow.
uint64_t flush_denormals(void);
void restore_denormals(uint64_t saved);

// executor.c

// Working memory that grows on demand. Operations that run together use different slots.
typedef enum { INPUT, SHARED, PER_THREAD, SLOTS } Slot;

typedef struct {
    Pool *pool;
    int threads;
    const struct Isa *isa;
    struct {
        void *data;
        size_t size;
    } scratch[SLOTS];
    Step step;
} Executor;

void *scratch(Executor *e, Slot slot, size_t size); // NULL when memory has run out

// The operations, compiled once for each instruction set (see isa.h).
typedef struct Isa {
    int tile;
    bool (*run)(Executor *e, const Op *op);     // false when memory has run out
    int (*packed_bytes)(int type, int columns); // of a row; 0 for a type that has no kernel
    void (*pack)(Executor *e, const Part *from, const Part *to);
    void (*copy_kv)(const Kv *kv, int position, uint8_t *row, bool store);
    int64_t (*burn)(int rounds);
    bool (*run_vision)(Executor *e, const VisionOp *op); // false when memory has run out
} Isa;

extern const Isa isa_zen5, isa_avx512, isa_avxvnni, isa_avx2, isa_i8mm, isa_neon, isa_portable;

INLINE float *row_of(View view, int row) { return view.data + (size_t)row * view.stride; }

INLINE View rows_from(View view, int row) {
    return (View){view.data ? row_of(view, row) : NULL, view.stride, view.width};
}

// Copies between the kernels' own layout and the host's, into the first if `store`.
INLINE void move(void *own, void *host, size_t bytes, bool store) {
    memcpy(store ? own : host, store ? host : own, bytes);
}

INLINE uint32_t read_u32(const void *p) {
    uint32_t x;
    memcpy(&x, p, 4);
    return x;
}
INLINE uint16_t read_u16(const void *p) {
    uint16_t x;
    memcpy(&x, p, 2);
    return x;
}
INLINE uint32_t bits_of(float x) { return read_u32(&x); }
INLINE float float_of(uint32_t bits) {
    float x;
    memcpy(&x, &bits, 4);
    return x;
}

INLINE float from_half(uint16_t h) {
    uint32_t sign = (uint32_t)(h & 0x8000) << 16, rest = h & 0x7fff;
    if (rest < 0x400) return float_of(sign | bits_of((float)rest * 0x1p-24f));
    return float_of(sign | ((rest << 13) + ((rest >= 0x7c00 ? 224u : 112u) << 23)));
}

// Rounds to nearest even. What is too large becomes the largest half; a NaN stays one.
INLINE uint16_t to_half(float x) {
    uint32_t sign = bits_of(x) >> 16 & 0x8000, rest = bits_of(x) & 0x7fffffff;
    uint32_t tiny = bits_of(float_of(rest) + 0.5f) - bits_of(0.5f);
    uint32_t normal = MIN((rest - (112u << 23) + 0xfff + (rest >> 13 & 1)) >> 13, 0x7bffu);
    return (uint16_t)(sign | (rest > 0x7f800000 ? 0x7e00 : rest < 113u << 23 ? tiny : normal));
}
