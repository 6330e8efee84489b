// Stores keys and values in pages, both laid out as the weights of a matmul. For each head, a page has
//
//   keys     [2][PAGE / TILE][padded / n][LANES][n]    a lane for each position
//   values   [2][padded / TILE][PAGE / n][LANES][n]    a lane for each element
//   scales   [2][padded / 32][PAGE]                    only in KV_Q8_0
//
// where `padded` is the head size rounded up to 32. A lane has n = 1 float16, 2 int16s or 4 int8s, the last
// in the order 0, 2, 1, 3.
//
// In KV_I16 a key or a value is integers times its *unit*. A key's length is at most LENGTH_LIMIT, as a
// query's is, so their dot product fits 32 bits. A unit is an 8-bit float, and takes no room of its own: the
// key's is in the lowest bits of the key's first eight even elements, and the value's in those of its first
// eight odd ones.
#pragma once
#include "../quant/half_winograd.h"

enum {
    VALUE_LIMIT = 16383, // the largest element of a value
    UNIT_BITS = 8,
    UNIT_SHIFT = 21,            // a unit is this far up in a float32, and so keeps two bits of the mantissa
    UNIT_BIAS = (127 - 48) * 4, // the least is 2^-48
    NOT_FINITE = 255,           // the unit that stands for NaN
};

enum {
    MANY_ROWS = 19,      // the fewest queries that repay preparing a strip of a page
    STREAMING_ROWS = 48, // up to which Winograd's product is quick enough to wait for memory
    VALUE_RUN = 64,      // positions whose weighted values are summed in 32 bits
    RUN_LIMIT = 130000,  // so their weights sum to at most this: a little under 2^31 / VALUE_LIMIT
    SCORE_STRIDE = PAGE + LINE / sizeof(float), // which Qwen3.5's queries have too
};

INLINE int padded_size(const Kv *kv) { return ROUND_UP(kv->size, 32); }
INLINE int head_row_bytes(const Kv *kv, int size) { return kv->type == KV_Q8_0 ? size / 32 * 34 : size * 2; }

INLINE size_t head_page_bytes(const Kv *kv) { return 2 * PAGE * head_row_bytes(kv, padded_size(kv)); }

INLINE uint8_t *head_page(const Kv *kv, int page, int head) {
    return kv->pages[page] + head * head_page_bytes(kv);
}

// Finds an element in a head's page, in bytes.
INLINE int element_at(KvType type, int padded, bool value, int position, int i) {
    const unsigned lane = value ? i : position, k = value ? position : i, depth = value ? PAGE : padded;
    const unsigned n = type == KV_F16   ? 1
                       : type == KV_I16 ? 2
                                        : 4,
                   within = n == 4 ? pair_order(k % 4) : k % n;
    const unsigned strip = (2 * value + lane / LANES % 2) * (PAGE / 2 * padded) + lane / TILE * depth * LANES;
    return (strip + (k / n * LANES + lane % LANES) * n + within) * (type == KV_Q8_0 ? 1 : 2);
}

INLINE int scale_at(int padded, bool value, int position, int i) {
    return 2 * PAGE * padded + 2 * ((value * padded + i) / 32 * PAGE + position);
}

// Moves one head's key or value between its page and the host layout.
INLINE void copy_head(const Kv *kv, KvType type, int position, int head, bool value, uint8_t *row,
                      bool store) {
    uint8_t *page = head_page(kv, position / PAGE, head);
    const int padded = padded_size(kv), size = kv->size, at = position % PAGE;
    if (type != KV_Q8_0) {
        for (int i = 0; i < size; i++)
            move(page + element_at(type, padded, value, at, i), row + 2 * i, 2, store);
        return;
    }
    for (int first = 0; first < size; first += 32, row += 34) {
        move(page + scale_at(padded, value, at, first), row, 2, store);
        for (int i = 0; i < 32; i++)
            move(page + element_at(type, padded, value, at, first + i), row + 2 + i, 1, store);
    }
}

INLINE void copy_heads(const Kv *kv, int position, int head, uint8_t *key, uint8_t *value, bool store) {
    UNROLLED_FOR (KvType type = KV_F16; type <= KV_Q8_0; type++)
        if (type == (KvType)kv->type)
            copy_head(kv, type, position, head, false, key, store),
                copy_head(kv, type, position, head, true, value, store);
}

static void copy_kv(const Kv *kv, int position, uint8_t *row, bool store) {
    const int bytes = head_row_bytes(kv, kv->size);
    for (int head = 0; head < kv->heads; head++) {
        uint8_t *key = row + head * bytes, *value = key + kv->heads * bytes;
        if (store) copy_heads(kv, position, head, key, value, true);
        else copy_heads(kv, position, head, key, value, false);
    }
}

// Finds the least unit in which a key or a query is short enough, and its elements are within their limit.
INLINE float key_unit(const float *x, int size) { return least_unit(x, size, ELEMENT_LIMIT); }

// Rounds a unit up to its 8-bit code.
INLINE int unit_code(float unit) {
    const int code = (int)CEIL_DIV(bits_of(unit) & 0x7fffffff, 1u << UNIT_SHIFT) - UNIT_BIAS;
    return MIN(MAX(code, 0), NOT_FINITE);
}

INLINE vf units_of(vu code) {
    return choose((vi)code == NOT_FINITE, splat(NAN), (vf)((code + UNIT_BIAS) << UNIT_SHIFT));
}

static void encode_integers(const float *key, const float *value, int size, int16_t *key_row,
                            int16_t *value_row) {
    const int codes[2] = {unit_code(key_unit(key, size)),
                          unit_code(largest_magnitude(value, size) / VALUE_LIMIT)};
    const vf inverses = 1 / units_of((vu){codes[0], codes[1]});
    round_to_halves(key_row, key, size, inverses[0]), round_to_halves(value_row, value, size, inverses[1]);
    for (int i = 0; i < 2 * UNIT_BITS; i++) { // the nearest integer with the right lowest bit
        const int bit = codes[i % 2] >> i / 2 & 1;
        const float exact = key[i] * inverses[0];
        key_row[i] = (int16_t)(2 * bits_of((exact - bit) / 2 + ROUNDER) + bit);
    }
}

static void encode_head(const Kv *kv, const float *restrict x, uint16_t *restrict row) {
    const int size = kv->size;
    if (kv->type == KV_Q8_0)
        for (int i = 0; i < size; i += 32, row += 17)
            row[0] = to_half(quantise((int8_t *)(row + 1), x + i, 32));
    else
        for (int i = 0; i < size; i++) row[i] = to_half(x[i]);
}

// Stores one head's key and value.
static void store_heads(const Kv *kv, int position, int head, const float *key, const float *value) {
    uint16_t rows[2][head_row_bytes(kv, kv->size) / 2];
    if (kv->type == KV_I16) encode_integers(key, value, kv->size, (int16_t *)rows[0], (int16_t *)rows[1]);
    else encode_head(kv, key, rows[0]), encode_head(kv, value, rows[1]);
    copy_heads(kv, position, head, (uint8_t *)rows[0], (uint8_t *)rows[1], true);
}
