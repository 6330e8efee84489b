// Gated DeltaNet. One task is one value head: conv, norms, scan and gate, a chunk of rows at a time.
//
// A state's columns never mix, so a strip of them stays in the L1 cache for a whole chunk. The scan is the
// plain recurrence, with no algebra across rows: that is what makes any chunking bit-identical.
#pragma once
#include "../isa/rows.h"
#include "../runtime/executor.h"

enum { CHUNK = 32, USUAL_TAPS = 4, STRIP_VECTORS = STRIP / LANES };
#define L2_EPS 1e-6f

typedef struct {
    const Op *op;
    int rows;
    float *conv_state, *state;
    float *scratch;
    size_t per_thread;
} Scan;

INLINE int channels_of(const Delta *d) {
    return 2 * d->key_heads * d->key_size + d->value_heads * d->value_size;
}

// out = conv(x) at one row, for `count` channels from `first`.
INLINE void convolve_taps(const Scan *j, int taps, int row, int first, int count, float *out) {
    const Delta *d = j->op->layer;
    const View x = j->op->x;
    const int channels = channels_of(d);
    const float *inputs[MAX_TAPS], *weights = d->conv + first;
    for (int tap = 0, from = row - taps + 1; tap < taps; tap++, from++)
        inputs[tap] = (from < 0 ? j->conv_state + (from + taps - 1) * channels : row_of(x, from)) + first;
    EACH_VECTOR(count, {
        vf sum = {0};
        for (int tap = 0; tap < taps; tap++)
            sum = fmadd(load_first(inputs[tap] + i, n), load_first(weights + tap * channels + i, n), sum);
        store_first(out + i, sum, n);
    });
}

static void convolve(const Scan *j, int row, int first, int count, float *out) {
    const Delta *d = j->op->layer;
    if (d->taps == USUAL_TAPS) convolve_taps(j, USUAL_TAPS, row, first, count, out);
    else convolve_taps(j, d->taps, row, first, count, out);
}

INLINE void l2norm(float *x, int n, float factor) {
    scale_row(x, x, n, factor / sqrtf(sum_squares(x, n) + L2_EPS), NULL);
}

#define EACH_COLUMN(c) UNROLLED_FOR (int c = 0; c < STRIP_VECTORS; c++)

// to = decay * from + k ⊗ change, and o = toᵀq. On the way it finds toᵀnext_k, which the next row starts
// from; the last row of a chunk fetches the `later` strip instead.
INLINE void update_strip(const vf *from, vf *to, int size, const float *q, const float *k,
                         const float *next_k, const vf *later, float decay, const vf *change, vf *recalled,
                         float *o) {
    vf read[STRIP_VECTORS], recall[STRIP_VECTORS];
    EACH_COLUMN (c) read[c] = recall[c] = (vf){0};
    for (int i = 0; i < size; i++, from += STRIP_VECTORS, to += STRIP_VECTORS) {
        UNROLLED_FOR (size_t line = 0; line < STRIP * sizeof(float); line += LINE)
            if (!next_k) __builtin_prefetch((const uint8_t *)(later + i * STRIP_VECTORS) + line, 0, LOCALITY);
        const vf k_i = splat(k[i]), q_i = splat(q[i]), next_i = splat(next_k ? next_k[i] : 0);
        EACH_COLUMN (c) {
            vf s = to[c] = fmadd(k_i, change[c], from[c] * decay);
            read[c] = fmadd(s, q_i, read[c]);
            if (next_k) recall[c] = fmadd(s, next_i, recall[c]);
        }
    }
    EACH_COLUMN (c) store(o + c * LANES, read[c]), recalled[c] = recall[c];
}

// q and k are [rows][size]. `v` is [rows][stride], and is replaced by the output.
NOINLINE void scan_strip(const vf *from, vf *to, int size, int rows, const float *q, const float *k, float *v,
                         int stride, const float *decay, const float *beta) {
    const vf *later = from + size * STRIP_VECTORS;
    vf recalled[STRIP_VECTORS], change[STRIP_VECTORS];
    EACH_COLUMN (c) recalled[c] = (vf){0};
    for (int i = 0; i < size; i++)
        EACH_COLUMN (c) recalled[c] = fmadd(from[i * STRIP_VECTORS + c], splat(k[i]), recalled[c]);
    for (int t = 0; t < rows; t++, from = to, q += size, k += size, v += stride) {
        EACH_COLUMN (c) change[c] = (load(v + c * LANES) - recalled[c] * decay[t]) * beta[t];
        if (t + 1 < rows) update_strip(from, to, size, q, k, k + size, NULL, decay[t], change, recalled, v);
        else update_strip(from, to, size, q, k, NULL, later, decay[t], change, recalled, v);
    }
}

static void scan_head(const Scan *j, int head, float *scratch) {
    const Op *op = j->op;
    const Delta *d = op->layer;
    const int ks = d->key_size, vs = d->value_size, padded = ROUND_UP(vs, STRIP), keys = d->key_heads * ks;
    const int key_head = d->grouped ? head / (d->value_heads / d->key_heads) : head % d->key_heads;
    const int q_at = key_head * ks, k_at = keys + q_at, v_at = 2 * keys + head * vs;
    const int gate_at = channels_of(d) + head * vs, beta_at = channels_of(d) + d->value_heads * vs + head;
    float *from = j->state + (size_t)head * ks * padded, *to = op->flag ? from : scratch;
    float *v = scratch + ks * padded, *q = v + CHUNK * padded, *k = q + CHUNK * ks, decay[CHUNK], beta[CHUNK];

    for (int first = 0; first < j->rows; first += CHUNK, from = to) {
        const int rows = MIN(CHUNK, j->rows - first);
        memset(v, 0, rows * padded * sizeof(float));
        for (int t = 0; t < rows; t++) {
            const float *x = row_of(op->x, first + t),
                        *later = row_of(op->x, MIN(first + t + 2, j->rows - 1));
            for (int i = 0; i < ks; i += LINE / sizeof(float))
                __builtin_prefetch(later + q_at + i), __builtin_prefetch(later + k_at + i);
            for (int i = 0; i < vs; i += LINE / sizeof(float))
                __builtin_prefetch(later + v_at + i), __builtin_prefetch(x + gate_at + i);
            convolve(j, first + t, q_at, ks, q + t * ks);
            convolve(j, first + t, k_at, ks, k + t * ks);
            convolve(j, first + t, v_at, vs, v + t * padded);
            const float alpha = x[beta_at + d->value_heads] + d->dt_bias[head];
            decay[t] = expf(d->a[head] * (alpha > 20 ? alpha : log1pf(expf(alpha))));
            beta[t] = 1 / (1 + expf(-x[beta_at]));
        }
        gate_row(q, q, q, rows * ks), gate_row(k, k, k, rows * ks), gate_row(v, v, v, rows * padded); // SiLU
        for (int t = 0; t < rows; t++) l2norm(q + t * ks, ks, 1 / sqrtf(ks)), l2norm(k + t * ks, ks, 1);
        for (int c = 0; c < padded; c += STRIP)
            scan_strip((vf *)(from + c * ks), (vf *)(to + c * ks), ks, rows, q, k, v + c, padded, decay,
                       beta);
        for (int t = 0; op->out.data && t < rows; t++) {
            float *o = v + t * padded, *out = row_of(op->out, first + t) + head * vs;
            const float *gate = row_of(op->x, first + t) + gate_at;
            rms_row(o, o, vs, d->norm);
            scale_row(o, o, vs, 1, gate);
            gate_row(out, o, gate, vs);
        }
    }
}

static void scan_task(const void *job, int begin, int end, int thread) {
    const Scan *j = job;
    for (int head = begin; head < end; head++) scan_head(j, head, j->scratch + thread * j->per_thread);
}

// Slides the rows of x through `held`, which keeps the last `count` rows seen.
static void keep_last_rows(float *held, int count, int width, View x, int rows) {
    for (int i = 0; i < count; i++)
        memcpy(held + i * width, i + rows < count ? held + (i + rows) * width : row_of(x, i + rows - count),
               width * sizeof(float));
}

static bool delta(Executor *e, const Op *op, const Span *span) {
    const Delta *d = op->layer;
    const size_t padded = ROUND_UP(d->value_size, STRIP),
                 per_thread = (d->key_size + CHUNK) * padded + 2 * CHUNK * d->key_size;
    const Scan j = {op,
                    span->rows,
                    span->states[d->conv_state],
                    span->states[d->state],
                    scratch(e, PER_THREAD, e->threads * per_thread * sizeof(float)),
                    per_thread};
    if (!j.scratch) return false;
    parallel(e->pool, d->value_heads, scan_task, &j);
    if (op->flag) keep_last_rows(j.conv_state, d->taps - 1, channels_of(d), op->x, span->rows);
    return true;
}
