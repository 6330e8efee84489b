// Turns one query's scores over one page into the weights of the page's values.
#pragma once
#include "kv_matmul.h"

// What follows a query's weighted sum of values. The true sum is that times `unit` times exp(maximum).
typedef struct {
    float maximum, sum, unit;
} Softmax;

INLINE vi lanes_before(int count) { return lane_numbers() < count; }

// Scales the first `count` scores, if there are units, hides the rest of their vectors, and finds the
// maximum.
INLINE float finish_scores(float *scores, int count, const float *key_units, float query_unit) {
    vf top = splat(-INFINITY);
    for (int i = 0; i < count; i += LANES) {
        vf score = key_units ? load(scores + i) * (load(key_units + i) * query_unit) : load(scores + i);
        if (i + LANES > count) score = choose(lanes_before(count - i), score, splat(-INFINITY));
        store(scores + i, score), top = larger(score, top);
    }
    return max_lanes(top);
}

// Turns the first `count` scores into float weights and the rest, up to `width`, into zeros.
static Softmax softmax_to_floats(float *scores, int count, int width) {
    const float most = finish_scores(scores, count, NULL, 1);
    vf total = {0};
    for (int i = 0; i < width; i += LANES) {
        const vf weight = i < count ? exponential(load(scores + i) - most) : splat(0);
        store(scores + i, weight), total += weight;
    }
    return (Softmax){most, sum_lanes(total), 1};
}

// factor * 2^x for -64 <= x <= 0, good to 4e-6, which is finer than int16. A lower x counts as -64.
INLINE vf rough_power(vf x, float factor) {
    const float terms[] = {0.00957007f, 0.05591786f, 0.24024745f, 0.69312181f, 0.99999926f};
    const float biased = ROUNDER + 127; // adding it leaves a float's exponent in the low bits
    x = larger(splat(-64), x);
    const vf shifted = x + biased, rest = x - (shifted - biased);
    vf power = splat(factor * terms[0]);
    UNROLLED_FOR (int i = 1; i < 5; i++) power = fmadd(power, rest, splat(factor * terms[i]));
    return power * (vf)((vu)shifted << 23);
}

// Turns `count` scores into weights times their values' units, and returns the sum of those. `total` gathers
// the plain weights, and `top` the largest product.
INLINE float weigh_run(float *scores, const float *units, int count, float most, vf *total, vf *top) {
    vf sum = {0};
    for (int i = 0; i < count; i += LANES) {
        const vf weight = rough_power(load(scores + i) - most, 1);
        vf scaled = weight * load(units + i);
        if (i + LANES > count) scaled = choose(lanes_before(count - i), scaled, splat(0));
        store(scores + i, scaled), *total += weight, sum += scaled, *top = larger(scaled, *top);
    }
    return sum_lanes(sum);
}

// Does what `softmax_to_floats` does, for integer matmuls. The weights take in the values' units, and become
// int16, as large as they can be.
static Softmax softmax_to_halves(const Page *p, float *scores, int count, int width, float query_unit) {
    const float most = finish_scores(scores, count, p->key_units, query_unit * LOG2_E);
    vf total = {0}, top = {0};
    float heaviest = 0;
    for (int i = 0; i < count; i += VALUE_RUN) { // whole runs are compiled apart, with no masking
        const float sum = i + VALUE_RUN <= count
                              ? weigh_run(scores + i, p->value_units + i, VALUE_RUN, most, &total, &top)
                              : weigh_run(scores + i, p->value_units + i, count - i, most, &total, &top);
        heaviest = __builtin_isnan(heaviest) ? heaviest : MAX(heaviest, sum);
    }
    const float unit = MAX(max_lanes(top) / ELEMENT_LIMIT, heaviest / RUN_LIMIT) + 0x1p-100f;
    const vf inverse = splat(1 / unit);
    int i = 0;
    for (; i < count; i += LANES)
        put_halves((uint8_t *)scores + 2 * i, 0, (vu)fmadd(load(scores + i), inverse, splat(ROUNDER)));
    for (; i < width; i += LANES) put_halves((uint8_t *)scores + 2 * i, 0, (vu){0});
    return (Softmax){most / LOG2_E, sum_lanes(total), unit};
}
