// Keys and values, in pages. Both are laid out as the weights of `float_matmul`. For each head, a page has
//
//   keys     [2][PAGE / TILE][padded][LANES]    a lane for each position
//   values   [2][padded / TILE][PAGE][LANES]    a lane for each element
//   scales   [2][padded / 32][PAGE]             only in Q8_0, where the others are int8 instead of float16
//
// where `padded` is the head size rounded up to 32.
#pragma once

INLINE int padded_size(const Kv *kv) { return ROUND_UP(kv->size, 32); }
INLINE int head_row_bytes(const Kv *kv, int size) { return kv->quantised ? size / 32 * 34 : size * 2; }

INLINE uint8_t *head_page(const Kv *kv, int page, int head) {
    return kv->pages[page] + (size_t)head * 2 * PAGE * head_row_bytes(kv, padded_size(kv));
}

INLINE int element_at(int padded, bool value, int position, int i) {
    const unsigned lane = value ? i : position, k = value ? position : i, depth = value ? PAGE : padded;
    return (2 * value + lane / LANES % 2) * (PAGE / 2 * padded) + (lane / TILE * depth + k) * LANES +
           lane % LANES;
}

INLINE int scale_at(int padded, bool value, int position, int i) {
    return 2 * PAGE * padded + 2 * ((value * padded + i) / 32 * PAGE + position);
}

// Moves one head's key or value between its page and the host layout.
INLINE void copy_head(const Kv *kv, int position, int head, bool value, uint8_t *row, bool store) {
    uint8_t *page = head_page(kv, position / PAGE, head);
    const int padded = padded_size(kv), size = kv->size, at = position % PAGE;
    if (!kv->quantised) {
        for (int i = 0; i < size; i++)
            move(page + 2 * element_at(padded, value, at, i), row + 2 * i, 2, store);
        return;
    }
    for (int first = 0; first < size; first += 32, row += 34) {
        move(page + scale_at(padded, value, at, first), row, 2, store);
        for (int i = 0; i < 32; i++)
            move(page + element_at(padded, value, at, first + i), row + 2 + i, 1, store);
    }
}

static void copy_kv(const Kv *kv, int position, uint8_t *row, bool store) {
    const int bytes = head_row_bytes(kv, kv->size);
    for (int head = 0; head < kv->heads; head++) {
        uint8_t *key = row + head * bytes, *value = key + kv->heads * bytes;
        if (store)
            copy_head(kv, position, head, false, key, true), copy_head(kv, position, head, true, value, true);
        else
            copy_head(kv, position, head, false, key, false),
                copy_head(kv, position, head, true, value, false);
    }
}

static void encode_head(const Kv *kv, const float *restrict x, uint16_t *restrict row) {
    const int size = kv->size;
    if (kv->quantised)
        for (int i = 0; i < size; i += 32, row += 17)
            row[0] = to_half(quantise((int8_t *)(row + 1), x + i, 32));
    else
        for (int i = 0; i < size; i++) row[i] = to_half(x[i]);
}

INLINE void widen_halves(Slab strip, int depth, float *out) {
    for (int k = 0; k < depth; k++) {
        UNROLLED_FOR (int v = 0; v < 2; v++) {
            __builtin_prefetch(strip.stream[v] + k * 2 * LANES + AHEAD);
            store(out + (v * depth + k) * LANES, load_weights(F16, strip.stream[v], k));
        }
    }
}

INLINE void widen_bytes(Slab strip, const uint8_t *page, int padded, bool value, int first, int depth,
                        float *out) {
    for (int k = 0; k < depth; k++) {
        const uint8_t *scale =
            page + (value ? scale_at(padded, true, k, first) : scale_at(padded, false, first, k));
        UNROLLED_FOR (int v = 0; v < 2; v++) {
            vf d = value ? splat(from_half(read_u16(scale))) : load_f16(scale + 2 * v * LANES);
            __builtin_prefetch(strip.stream[v] + k * LANES + AHEAD);
            store(out + (v * depth + k) * LANES, to_float(load_i8(strip.stream[v] + k * LANES)) * d);
        }
    }
}

// out[row][TILE] = x[row][depth] · one strip of a page: the keys of the positions from `first`, or the
// elements from `first` of the values. `spare` holds a strip in float32, unless there are too few rows to
// repay converting it first.
static void strip_matmul(const Kv *kv, const uint8_t *page, bool value, int first, const float *x, int stride,
                         int rows, int depth, float *out, int out_stride, float *spare) {
    const int padded = padded_size(kv),
              at = value ? element_at(padded, true, 0, first) : element_at(padded, false, first, 0);
    const int bytes = kv->quantised ? 1 : 2;
    const Slab strip = {{page + bytes * at, page + bytes * (at + PAGE / 2 * padded)}};
    if (!kv->quantised && rows <= 3 * FLOAT_ROWS) {
        float_matmul(F16, strip, x, stride, rows, depth, out, out_stride, FETCH);
        return;
    }
    if (kv->quantised) widen_bytes(strip, page, padded, value, first, depth, spare);
    else widen_halves(strip, depth, spare);
    float_matmul(F32, (Slab){{(uint8_t *)spare, (uint8_t *)(spare + depth * LANES)}}, x, stride, rows, depth,
                 out, out_stride, 0);
}
