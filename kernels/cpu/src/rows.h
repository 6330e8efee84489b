// Arithmetic on one row of floats, of any length.
#pragma once

INLINE float sum_squares(const float *x, int n) {
    vf sum = {0};
    for (int i = 0; i < n; i += LANES) {
        vf v = load_first(x + i, n - i);
        sum = fmadd(v, v, sum);
    }
    return sum_lanes(sum);
}

INLINE float rms_factor(const float *x, int n, Norm norm) {
    return norm.weight ? 1 / sqrtf(sum_squares(x, n) / n + norm.eps) : 1;
}

// out = x * factor * weight, where there is a weight.
INLINE void scale_row(float *out, const float *x, int n, float factor, const float *weight) {
    for (int i = 0; i < n; i += LANES) {
        vf v = load_first(x + i, n - i) * factor;
        store_first(out + i, weight ? v * load_first(weight + i, n - i) : v, n - i);
    }
}

static void rms_row(float *out, const float *x, int n, Norm norm) {
    scale_row(out, x, n, rms_factor(x, n, norm), norm.weight);
}

// out = out * keep + x * factor
static void blend_row(float *out, float keep, const float *x, float factor, int n) {
    for (int i = 0; i < n; i += LANES)
        store_first(out + i, fmadd(load_first(x + i, n - i), splat(factor), load_first(out + i, n - i) * keep), n - i);
}

// Rounds to -127..127 and returns the scale, which is not finite if any value is not.
INLINE float quantise(int8_t *restrict q, const float *restrict x, int n) {
    int32_t largest = 0;
    for (int i = 0; i < n; i++) largest = MAX(largest, (int32_t)(bits_of(x[i]) & 0x7fffffff));
    float scale = float_of(largest) / 127, inverse = scale > 0 ? 1 / scale : 0;
    for (int i = 0; i < n; i++) q[i] = (int8_t)bits_of(x[i] * inverse + 0x1.8p23f);
    return scale;
}
