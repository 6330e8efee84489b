// The structures and constants that abi.py declares too, field for field.
#pragma once
#include "base.h"

enum {
    LINE = 64,  // bytes in a cache line
    SLAB = 256, // the columns that a matmul takes at a time: one block of a K type
    STRIP = 32, // the columns of a DeltaNet state that stay in the L1 cache together
    MAX_TAPS = 16,
    AXES = 3,         // of a rotary position
    EMBEDDED = -1,    // in place of a token: the row is given as an embedding
    PAGE = 256,       // the positions in one allocation of keys and values
    TALL = 6,         // the rows that pass by one of the vision encoder's panels together
    PATCH_BLOCK = 96, // the patches whose keys and values the encoder's attention takes at a time
};

// GGUF's own numbers.
// clang-format off
typedef enum {
    F32 = 0, F16 = 1, Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8, Q2_K = 10, Q3_K = 11, Q4_K = 12,
    Q5_K = 13, Q6_K = 14, IQ2_XXS = 16, IQ2_XS = 17, IQ3_XXS = 18, IQ1_S = 19, IQ4_NL = 20, IQ3_S = 21,
    IQ2_S = 22, IQ4_XS = 23, IQ1_M = 29, BF16 = 30, TQ1_0 = 34, TQ2_0 = 35, MXFP4 = 39, NVFP4 = 40,
    Q1_0 = 41, Q2_0 = 42, PQ2_0 = 142, PTQ1_0 = 143,
    ROUNDED_F16, ROUNDED_BF16, // ours: F16 and BF16 that are multiplied in int16 (see half_matmul.h)
    TYPES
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
    const float *scales;      // if any, one for each expert, which multiplies its weights
    int64_t expert_bytes, row_bytes;
    int32_t type, packed, experts, rows, columns;
} Part;

typedef struct {
    const Part *parts;
    int32_t count;
} Matrix;

// The work of packing one tensor. `part` describes the file's layout until all is done, and then `target`.
typedef struct {
    Part *part, target;
    const uint8_t *file; // the mapping that the tensor lies in, if any
    int64_t file_bytes;
    int32_t tiles_done;
} Packing;

typedef struct {
    int32_t key_heads, value_heads, key_size, value_size, taps, grouped, sigmoid_gate;
    const float *conv, *a, *dt_bias;
    Norm norm;
    int32_t conv_state; // in a span's states: [taps - 1][channels]
    int32_t state;      // in a span's states: [value_heads][strips][key_size][STRIP]
    float *log; // if given, lets a commit repeat the updates of a pass that left the state alone: see delta.h
} Delta;

// A state, kept as [heads][strips][rows][STRIP], and its twin in the host layout, [heads][rows][columns].
typedef struct {
    float *strips, *host;
    int32_t heads, rows, columns, store;
} StateCopy;

typedef enum { KV_F16, KV_I16, KV_Q8_0 } KvType;

// Keys and values. An indexer's rows are one page, of any length: float32 [positions][size].
typedef struct {
    uint8_t **pages;
    int32_t heads, size, type;
} Kv;

typedef struct {
    int32_t heads, size, block, top; // no heads: attention is dense
    int32_t rows;                    // in a span's kvs
    Norm q_norm, k_norm;
} Indexer;

typedef struct {
    int32_t heads, gated, rotated;
    int32_t kv; // in a span's kvs
    Norm q_norm, k_norm;
    const float *frequencies; // [AXES][rotated]
    Indexer indexer;
} Attention;

// Experts that are read from the disk as a step needs them.
typedef struct {
    const Part *parts; // [experts][3]: each one's gate, up and down, which are valid until the next `fetch`
    int32_t *rows,
        *ready; // [experts]: the rows that chose each, for `fetch`; and the experts that it has read
    int32_t (*fetch)(void); // returns how many are in `ready`: 0 when all have been, or less if it failed
} Streamed;

typedef struct {
    int32_t top_k;
    Matrix gate, up, down;
    View route, shared;
    const Streamed *streamed; // if given, the matrices give only types and sizes
} Experts;

typedef struct {
    const float *signs;
    int32_t block, inverse;
    int32_t grid_rows, grid_columns; // of the input, which is transposed first
} Hadamard;

typedef struct {
    const float *weights; // [taps][channels]
    int32_t taps, dilation;
} Convolution;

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
    HADAMARD,
    SILU,
    MIX_STREAMS,
    ADD_STREAMS,
    GATE_STREAMS,
    CONVOLVE,
    COPY_LAST,
    ONE_ROW,
    KINDS
} Kind;

typedef struct {
    int32_t kind;
    int32_t flag;   // `add` or `update`
    int32_t window; // of a shift or a convolution, in a span's states
    float factor;   // of a SiLU
    View out, x;
    View y, z; // any further inputs, in the order that ops.py gives them
    Norm norm;
    Matrix w, up;
    void *layer; // a Delta, an Attention, an Experts, a Hadamard or a Convolution
} Op;

// The rows of a step that continue one sequence, which holds `start` tokens.
typedef struct {
    float *const *states;
    float *const *checkpoint; // if given, gets a copy of each state that is updated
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
    bool (*poll)(void); // if given, it is called now and then, and false ends the run
} Step;

// The vision encoder. vision_matmul.h and vision.h draw the layouts.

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

// clang-format off
#define SHARED_CONSTANTS(X) X(LINE) X(SLAB) X(STRIP) X(PAGE) X(MAX_TAPS) X(TALL) X(PATCH_BLOCK) X(KINDS)
#define SHARED_STRUCTURES(X) X(View) X(Norm) X(Part) X(Matrix) X(Packing) X(Delta) X(StateCopy) X(Kv) \
    X(Attention) X(Experts) X(Op) X(Span) X(Step) X(Linear) X(LayerNorm) X(PatchKv) X(VisionOp) \
    X(Indexer) X(Hadamard) X(Convolution) X(Streamed)
// clang-format on
