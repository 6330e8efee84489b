// Arithmetic on one row of floats, of any length.
#pragma once
#include "vector.h"

#define ROUNDER 0x1.8p23f // adding it to a float leaves the nearest integer in the low bits

INLINE float dot_rows(const float *a, const float *b, int count) {
    vf sum = {0};
    EACH_VECTOR(count, sum = fmadd(load_first(a + i, n), load_first(b + i, n), sum));
    return sum_lanes(sum);
}

INLINE float sum_squares(const float *x, int count) { return dot_rows(x, x, count); }

INLINE float rms_factor(const float *x, int count, Norm norm) {
    return norm.weight ? 1 / sqrtf(sum_squares(x, count) / count + norm.eps) : 1;
}

// out = x * factor * weight, where there is a weight.
static void scale_row(float *out, const float *x, int count, float factor, const float *weight) {
    if (weight)
        EACH_VECTOR(count,
                    store_first(out + i, load_first(x + i, n) * factor * load_first(weight + i, n), n));
    else EACH_VECTOR(count, store_first(out + i, load_first(x + i, n) * factor, n));
}

static void rms_row(float *out, const float *x, int count, Norm norm) {
    scale_row(out, x, count, rms_factor(x, count, norm), norm.weight);
}

// out = out * keep + x * factor
static void blend_row(float *out, float keep, const float *x, float factor, int count) {
    EACH_VECTOR(
        count,
        store_first(out + i, fmadd(load_first(x + i, n), splat(factor), load_first(out + i, n) * keep), n));
}

INLINE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

// value * sigmoid(x), with a relative error under 4e-7. Below -87, x counts as -87.
INLINE vf gated(vf value, vf x) {
    const float terms[] = {0.00829767259f, 0.0419153762f, 0.166675739f,
                           0.499988954f,   0.999999696f,  1.00000007f}; // e^r, minimax
    const float biased = ROUNDER + 127; // adding it leaves a float's exponent in the low bits
    x = larger(splat(-87), -larger(splat(-87), x));
    const vf shifted = fmadd(x, splat(LOG2_E), splat(biased)), r = less_ln2(x, shifted - biased);
    vf power = splat(terms[0]);
    UNROLLED_FOR (int i = 1; i < 6; i++) power = fmadd(power, r, splat(terms[i]));
    return value / fmadd(power, (vf)((vu)shifted << 23), splat(1));
}

static void gate_row(float *out, const float *x, const float *gate, int count) {
    EACH_VECTOR(count, store_first(out + i, gated(load_first(x + i, n), load_first(gate + i, n)), n));
}

// The result is not finite if any value is not.
INLINE float largest_magnitude(const float *x, int n) {
    int32_t largest = 0;
    for (int i = 0; i < n; i++) largest = MAX(largest, (int32_t)(bits_of(x[i]) & 0x7fffffff));
    return float_of(largest);
}

// Rounds to -127..127 and returns the scale, which is not finite if any value is not.
INLINE float quantise(int8_t *restrict q, const float *restrict x, int n) {
    float scale = largest_magnitude(x, n) / 127, inverse = scale > 0 ? 1 / scale : 0;
    for (int i = 0; i < n; i++) q[i] = (int8_t)bits_of(x[i] * inverse + ROUNDER);
    return scale;
}

// Rotates element i with element n + i.
static void rotate(float *restrict x, int n, const float *cosine, const float *sine) {
    for (int i = 0; i < n; i++) {
        float a = x[i], b = x[n + i];
        x[i] = a * cosine[i] - b * sine[i], x[n + i] = b * cosine[i] + a * sine[i];
    }
}

enum { LENGTH_LIMIT = 46000 }; // the dot product of two int16 vectors of this L2 norm fits in 32 bits

// Finds the least unit in which x is no longer than LENGTH_LIMIT, and its elements are below `limit`.
INLINE float least_unit(const float *x, int size, int limit) {
    const float by_element = largest_magnitude(x, size) / (limit - 1),
                by_length = sqrtf(sum_squares(x, size)) / LENGTH_LIMIT;
    return MAX(by_element, by_length);
}

INLINE void round_to_halves(int16_t *restrict out, const float *restrict x, int size, float factor) {
    for (int i = 0; i < size; i++) out[i] = (int16_t)bits_of(x[i] * factor + ROUNDER);
}
