// Multiplies queries by a page's keys, and softmax weights by its values, one strip of TILE lanes at a time.
//
// KV_F16 multiplies in float32. The other types multiply in int16, with exact sums: KV_Q8_0's bytes are first
// brought from their blocks' scales to one unit for the whole key or value.
#pragma once
#include "kv_winograd.h"

// One head's page, opened for integer matmuls.
typedef struct {
    const Kv *kv;
    const uint8_t *data, *next;     // this page, and the one that its thread will read after it
    float *key_units, *value_units; // [PAGE]
    uint32_t *key_factors;        // [padded / 32][PAGE]: from a block of KV_Q8_0 to the unit, in both halves
    int16_t *value_factors;       // the same, once
    float *spare;                 // a strip, widened
    uint32_t (*cross)[MOST_RUNS]; // of each row of queries or weights, if Winograd's product is to be used
} Page;

INLINE size_t page_floats(int padded) { return (2 + 2 * padded / 32) * PAGE + MAX(PAGE, padded) * TILE; }

INLINE void find_hidden_units(const Page *p, int padded, int at) {
    const uint8_t *keys = p->data + element_at(KV_I16, padded, false, at, 0);
    vu codes = {0};
    UNROLLED_FOR (int bit = 0; bit < UNIT_BITS; bit++)
        codes |= (load_u32(keys + bit * sizeof(vu)) & EACH_HALF(1)) << bit;
    store(p->key_units + at, units_of(codes & 0xffff)), store(p->value_units + at, units_of(codes >> 16));
}

// A byte is widened to 256 times itself, so a factor of 128 stands for one unit.
INLINE void find_block_units(const Page *p, int padded, int at) {
    vf squares = {0}, largest = {0};
    for (int i = 0; i < padded; i += 32) {
        const vf key = load_f16(p->data + scale_at(padded, false, at, i));
        const vf value = load_f16(p->data + scale_at(padded, true, at, i));
        squares = fmadd(key, key, squares), largest = larger(largest, value) + value * 0; // which keeps a NaN
    }
    for (int lane = 0; lane < LANES; lane++) squares[lane] = sqrtf(32 * squares[lane]);
    const vf key_unit = squares * (128.0f / LENGTH_LIMIT) + 0x1p-60f,
             value_unit = largest * (127.0f / VALUE_LIMIT) + 0x1p-60f;
    store(p->key_units + at, key_unit), store(p->value_units + at, value_unit);
    const vf to_key = 128 / key_unit, to_value = 128 / value_unit;
    for (int i = 0; i < padded; i += 32) {
        const vu key = (vu)(load_f16(p->data + scale_at(padded, false, at, i)) * to_key + ROUNDER) & 0xffff;
        const vu value = (vu)(load_f16(p->data + scale_at(padded, true, at, i)) * to_value + ROUNDER);
        store((float *)p->key_factors + i / 32 * PAGE + at, (vf)(key | key << 16));
        put_halves((uint8_t *)(p->value_factors + i / 32 * PAGE + at), 0, value);
    }
}

// Opens a head's page, in `page_floats` of scratch.
INLINE Page open_page(const Kv *kv, const uint8_t *data, const uint8_t *next, float *scratch) {
    const int factors = padded_size(kv) / 32 * PAGE;
    float *rest = scratch + 2 * PAGE;
    return (Page){kv,
                  data,
                  next,
                  scratch,
                  scratch + PAGE,
                  (uint32_t *)rest,
                  (int16_t *)(rest + factors),
                  rest + 2 * factors};
}

// Finds the units of a page's first `width` positions.
static void find_units(const Page *p, int width) {
    const int padded = padded_size(p->kv);
    if (p->kv->type == KV_Q8_0) prefetch(p->data + scale_at(padded, false, 0, 0), 2 * padded / 32 * PAGE * 2);
    for (int at = 0; at < ROUND_UP(width, TILE); at += LANES) {
        if (p->kv->type == KV_I16) find_hidden_units(p, padded, at);
        else find_block_units(p, padded, at);
    }
}

// A strip of a page: the keys of the positions from `first`, or the elements from `first` of the values.
typedef struct {
    Slab slab;
    const void *factors; // of KV_Q8_0
    int depth, run;      // the terms in each sum, and how many of them may be added in 32 bits
    Fetch next;          // the strip after it, in steps of a pair of terms
} Strip;

typedef enum { HALVES_IN_CACHE, HALVES_IN_MEMORY, KEY_BYTES, VALUE_BYTES } Reading;

// Reads terms `k` and `k + 1` of a strip, for an even k, as int16.
INLINE vi read_pair(Reading how, Strip s, int v, size_t k, bool odd_pair) {
    if (how < KEY_BYTES) return (vi)load_u32(s.slab.stream[v] + k * 2 * LANES);
    const uint8_t *at = s.slab.stream[v] + (k - 2 * odd_pair) * LANES;
    const vuh bytes = (vuh)load_u32(at);
    const vi factor = how == KEY_BYTES ? (vi)load_u32((const uint32_t *)s.factors + k / 32 * PAGE + v * LANES)
                                       : splat_i((int32_t)read_u32((const int16_t *)s.factors + k));
    return scale_halves((vi)(odd_pair ? bytes & 0xff00 : bytes << 8), factor);
}

INLINE void integer_rows(Reading how, int rows, Strip s, const float *x, size_t stride, float *out,
                         int out_stride) {
    for (int first = 0; first < s.depth; first += s.run) {
        HalfSums held[FLOAT_ROWS][2];
        EACH_OUTPUT (rows) held[t][v] = (HalfSums){0};
        ROLLED_FOR (size_t k = first, stop = MIN(first + s.run, s.depth); k < stop; k += 4, x += 2) {
            UNROLLED_FOR (int pair = 0; pair < 2; pair++) {
                if (how != HALVES_IN_CACHE) fetch_step(&s.next);
                const vi w[2] = {read_pair(how, s, 0, k + 2 * pair, pair),
                                 read_pair(how, s, 1, k + 2 * pair, pair)};
                UNROLLED_FOR (int t = 0; t < rows; t++) {
                    const vi two = splat_i((int32_t)read_u32(x + t * stride + pair));
                    UNROLLED_FOR (int v = 0; v < 2; v++) held[t][v] = add_halves(held[t][v], w[v], two);
                }
            }
        }
        EACH_OUTPUT (rows) {
            float *y = out + t * out_stride + v * LANES;
            const vf sum = to_float(total_halves(held[t][v]));
            store(y, first ? load(y) + sum : sum);
        }
    }
}

// out[row][TILE] = x[row][depth] · the strip. Rows of x hold int16, and are `stride` floats apart.
#define DEFINE_INTEGER_ROWS(how) \
    NOINLINE void rows_by_##how(int rows, const Strip *s, const float *x, int stride, float *out, \
                                int out_stride) { \
        UNROLLED_FOR (int n = 1; n <= FLOAT_ROWS; n++) \
            if (n == rows) integer_rows(how, n, *s, x, stride, out, out_stride); \
    }
DEFINE_INTEGER_ROWS(HALVES_IN_CACHE)
DEFINE_INTEGER_ROWS(HALVES_IN_MEMORY)
DEFINE_INTEGER_ROWS(KEY_BYTES)
DEFINE_INTEGER_ROWS(VALUE_BYTES)

// A constant stride spares the inner loop the pointers for which x86 has no registers.
NOINLINE void usual_rows(const Strip *s, const float *x, float *out, int out_stride) {
    integer_rows(HALVES_IN_CACHE, FLOAT_ROWS, *s, x, SCORE_STRIDE, out, out_stride);
}

// The same for any number of int16 rows. Each pass fetches its share of the next strip, of `length` bytes in
// each stream: as it goes, or if the shares are small, beforehand and to the L2 cache.
INLINE void integer_passes(Reading how, int rows, Strip s, const float *x, int stride, float *out,
                           int out_stride, int length, uint32_t (*cross)[MOST_RUNS]) {
    static __typeof__(rows_by_KEY_BYTES) *const kernels[] = {
        rows_by_HALVES_IN_CACHE, rows_by_HALVES_IN_MEMORY, rows_by_KEY_BYTES, rows_by_VALUE_BYTES};
    vi of_strip[MOST_RUNS][2];
    if (ZEN5 && cross) cross_slab(of_strip, s.slab, s.run / 2);
    const int passes = CEIL_DIV(rows, FLOAT_ROWS), share = ROUND_UP(length / passes, LINE);
    s.next.pace = how == HALVES_IN_CACHE ? 0 : CEIL_DIV(2 * share, s.depth);
    for (int t = 0; t < rows;
         t += FLOAT_ROWS, x += FLOAT_ROWS * stride, out += FLOAT_ROWS * out_stride, s.next.at += share) {
        const bool whole = t + FLOAT_ROWS <= rows;
        ROLLED_FOR (int at = 0; at < (how == HALVES_IN_CACHE) * share; at += LINE)
            UNROLLED_FOR (int v = 0; v < 2; v++) __builtin_prefetch(s.next.at + v * s.next.apart + at, 0, 2);
        if (ZEN5 && cross && whole)
            (s.run == PAGE ? winograd_keys : winograd_values)(s.slab, of_strip, x, cross + t, out,
                                                              s.next.pace ? &s.next : NULL);
        else if (how == HALVES_IN_CACHE && whole && stride == SCORE_STRIDE)
            usual_rows(&s, x, out, out_stride);
        else kernels[how](MIN(rows - t, FLOAT_ROWS), &s, x, stride, out, out_stride);
    }
}

INLINE Slab widen_bytes(Reading how, Strip s, float *out) {
    for (int k = 0; k < s.depth; k += 4)
        EACH_OUTPUT (2)
            store(out + (v * s.depth + k + 2 * t) / 2 * LANES, (vf)read_pair(how, s, v, k + 2 * t, t));
    return (Slab){{(uint8_t *)out, (uint8_t *)(out + s.depth / 2 * LANES)}};
}

INLINE Slab widen_halves(Slab strip, int depth, float *out) {
    for (int k = 0; k < depth; k++) {
        UNROLLED_FOR (int v = 0; v < 2; v++) {
            fetch_ahead(strip.stream[v] + k * 2 * LANES);
            store(out + (v * depth + k) * LANES, load_weights(F16, strip.stream[v], k));
        }
    }
    return (Slab){{(uint8_t *)out, (uint8_t *)(out + depth * LANES)}};
}

// out[row][TILE] = x[row][depth] · a strip. With enough rows to repay it, the strip is widened first.
static void strip_matmul(const Page *p, bool value, int first, const float *x, int stride, int rows,
                         int depth, float *out, int out_stride) {
    const KvType type = p->kv->type;
    const int padded = padded_size(p->kv), bytes = type == KV_Q8_0 ? 1 : 2, apart = bytes * PAGE / 2 * padded;
    const uint8_t *at = p->data + (value ? element_at(type, padded, true, 0, first)
                                         : element_at(type, padded, false, first, 0));
    const bool many = rows >= MANY_ROWS;
    if (type == KV_F16) {
        const Slab slab = {{at, at + apart}};
        if (many)
            float_matmul(F32, widen_halves(slab, depth, p->spare), x, stride, rows, depth, out, out_stride,
                         0);
        else float_matmul(F16, slab, x, stride, rows, depth, out, out_stride, FETCH);
        return;
    }
    const int length = bytes * (value ? PAGE : padded) * LANES; // of each stream
    const bool last = first + TILE >= (value ? padded : PAGE);
    const uint8_t *next = !last ? at + length : value ? p->next : at + length + apart;
    Strip s = {{{at, at + apart}}, p->key_factors + first, ROUND_UP(depth, 4), padded, {next, apart}};
    if (value) s.factors = p->value_factors + first / 32 * PAGE, s.run = VALUE_RUN;
    Reading how = type == KV_I16 ? HALVES_IN_MEMORY : value ? VALUE_BYTES : KEY_BYTES;
    if (many && type == KV_Q8_0)
        s.slab = value ? widen_bytes(VALUE_BYTES, s, p->spare) : widen_bytes(KEY_BYTES, s, p->spare);
    if (many) how = p->cross && rows <= STREAMING_ROWS ? HALVES_IN_MEMORY : HALVES_IN_CACHE;
    integer_passes(how, rows, s, x, stride, out, out_stride, length, p->cross);
}
