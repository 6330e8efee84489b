// Turns one query's scores over one page into the weights of the page's values.
#pragma once

// What follows a query's weighted sum of values. The true sum is that times `unit` times exp(maximum).
typedef struct {
    float maximum, sum, unit;
} Softmax;

INLINE vi lanes_before(int count) {
    static const int32_t index[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (vi)load_u32(index) < count;
}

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
static Softmax soften(float *scores, int count, int width) {
    const float most = finish_scores(scores, count, NULL, 1);
    vf total = {0};
    for (int i = 0; i < width; i += LANES) {
        const vf weight = i < count ? exponential(load(scores + i) - most) : splat(0);
        store(scores + i, weight), total += weight;
    }
    return (Softmax){most, sum_lanes(total), 1};
}

// The same for integer matmuls. The weights take in the values' units, and become int16, as large as they can
// be.
static Softmax soften_to_halves(const Page *p, float *scores, int count, int width, float query_unit) {
    const float most = finish_scores(scores, count, p->key_units, query_unit);
    vf total = {0}, top = {0};
    float unit = 0x1p-100f;
    for (int first = 0; first < count; first += VALUE_RUN) {
        vf run = {0};
        for (int i = first; i < MIN(first + VALUE_RUN, count); i += LANES) {
            const vf weight = exponential(load(scores + i) - most);
            vf scaled = weight * load(p->value_units + i);
            if (i + LANES > count) scaled = choose(lanes_before(count - i), scaled, splat(0));
            store(scores + i, scaled), total += weight, run += scaled, top = larger(scaled, top);
        }
        const float needed = sum_lanes(run) / RUN_LIMIT;
        unit = needed > unit || __builtin_isnan(needed) ? needed : unit;
    }
    unit = MAX(max_lanes(top) / (INT16_MAX - 1), unit);
    const float inverse = 1 / unit;
    for (int i = 0; i < width; i += LANES)
        put_halves((uint8_t *)scores + 2 * i, 0,
                   i < count ? (vu)(load(scores + i) * inverse + ROUNDER) : (vu){0});
    return (Softmax){most, sum_lanes(total), unit};
}
