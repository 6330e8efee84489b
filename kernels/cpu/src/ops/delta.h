// Gated DeltaNet. One task is one value head: conv, norms, scan and gate, a chunk of rows at a time.
//
// A state's columns never mix, so a strip of them stays in the L1 cache for a whole chunk. The scan is the
// plain recurrence, with no algebra across rows: that is what makes any chunking bit-identical.
//
// A pass that verifies a draft leaves the state alone, and logs what each row would do to each head:
//   [rows][value_heads] of | change (the value size, padded to whole strips) | k | decay |
// The commit then applies the accepted rows' updates in one sweep over the state, with the same bits.
#pragma once
#include "window.h"

enum { CHUNK = 32, USUAL_TAPS = 4, STRIP_VECTORS = STRIP / LANES };
#define L2_EPS 1e-6f

typedef struct {
    const Op *op;
    int rows;
    float *conv_state, *state;
    float *checkpoint, *log; // of the state, and of the span's rows; either may be NULL
    float *scratch;
    size_t per_thread;
} Scan;

INLINE int channels_of(const Delta *d) {
    return 2 * d->key_heads * d->key_size + d->value_heads * d->value_size;
}

INLINE int entry_floats(const Delta *d) { return ROUND_UP(d->value_size, STRIP) + d->key_size + 1; }
INLINE float *log_entry(const Scan *j, int row, int head) {
    const Delta *d = j->op->layer;
    return j->log + ((size_t)row * d->value_heads + head) * entry_floats(d);
}

// out = conv(x) at one row, for `count` channels from `first`.
INLINE void convolve_taps(const Scan *j, int taps, int row, int first, int count, float *out) {
    const Delta *d = j->op->layer;
    const View x = j->op->x;
    const int channels = channels_of(d);
    const float *inputs[MAX_TAPS], *weights = d->conv + first;
    for (int tap = 0, from = row - taps + 1; tap < taps; tap++, from++)
        inputs[tap] = row_in_window(j->conv_state, taps - 1, channels, x, from) + first;
    EACH_VECTOR(count, store_first(out + i, weigh_taps(inputs, weights, taps, channels, i, n), n));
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
// from. It fetches `fetched` bytes of the `later` strip for each row of this one.
INLINE void update_strip(const vf *from, vf *to, int size, const float *q, const float *k,
                         const float *next_k, const uint8_t *later, size_t fetched, float decay,
                         const vf *change, vf *recalled, float *o) {
    vf read[STRIP_VECTORS], recall[STRIP_VECTORS];
    EACH_COLUMN (c) read[c] = recall[c] = (vf){0};
    for (int i = 0; i < size; i++, from += STRIP_VECTORS, to += STRIP_VECTORS, later += fetched) {
        UNROLLED_FOR (size_t line = 0; line < fetched; line += LINE)
            __builtin_prefetch(later + line, 0, LOCALITY);
        if (REGISTERS == 16) keep_in_memory(change); // or a sum would be spilled, and wait for its own store
        const vf k_i = splat(k[i]), q_i = splat(q[i]), next_i = splat(next_k ? next_k[i] : 0);
        EACH_COLUMN (c) {
            vf s = to[c] = fmadd(k_i, change[c], from[c] * decay);
            read[c] = fmadd(s, q_i, read[c]);
            if (next_k) recall[c] = fmadd(s, next_i, recall[c]);
        }
    }
    EACH_COLUMN (c) store(o + c * LANES, read[c]), recalled[c] = recall[c];
}

// q and k are [rows][size]. `v` is [rows][stride], and is replaced by the output. Each row's change goes to
// `log`, if there is one. The last rows share out the fetching of the next strip, so that memory works while
// they do.
NOINLINE void scan_strip(const vf *from, vf *to, int size, int rows, const float *q, const float *k, float *v,
                         int stride, const float *decay, const float *beta, View log) {
    enum { ROW_BYTES = STRIP * sizeof(float) };
    const uint8_t *later = (const uint8_t *)(from + size * STRIP_VECTORS);
    const int fetching = rows >= 4 ? 4 : rows >= 2 ? 2 : 1;
    vf recalled[STRIP_VECTORS], change[STRIP_VECTORS];
    EACH_COLUMN (c) recalled[c] = (vf){0};
    for (int i = 0; i < size; i++)
        EACH_COLUMN (c) recalled[c] = fmadd(from[i * STRIP_VECTORS + c], splat(k[i]), recalled[c]);
    for (int t = 0; t < rows; t++, from = to, q += size, k += size, v += stride) {
        EACH_COLUMN (c) change[c] = (load(v + c * LANES) - recalled[c] * decay[t]) * beta[t];
        if (log.data) memcpy(row_of(log, t), change, sizeof change);
#define UPDATE(next_k, fetched) \
    update_strip(from, to, size, q, k, next_k, later, fetched, decay[t], change, recalled, v), \
        later += size * (fetched)
        if (t + fetching < rows) UPDATE(k + size, 0);
        else if (fetching == 1) UPDATE(NULL, ROW_BYTES);
        else if (fetching == 2) t + 1 < rows ? UPDATE(k + size, ROW_BYTES / 2) : UPDATE(NULL, ROW_BYTES / 2);
        else t + 1 < rows ? UPDATE(k + size, ROW_BYTES / 4) : UPDATE(NULL, ROW_BYTES / 4);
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
            beta[t] = sigmoid(x[beta_at]);
        }
        gate_row(q, q, q, rows * ks), gate_row(k, k, k, rows * ks), gate_row(v, v, v, rows * padded); // SiLU
        for (int t = 0; t < rows; t++) l2norm(q + t * ks, ks, 1 / sqrtf(ks)), l2norm(k + t * ks, ks, 1);
        for (int t = 0; j->log && t < rows; t++) {
            float *entry = log_entry(j, first + t, head) + padded;
            memcpy(entry, k + t * ks, ks * sizeof(float)), entry[ks] = decay[t];
        }
        const bool kept =
            op->flag || first + rows < j->rows; // otherwise one strip of scratch serves them all
        for (int c = 0; c < padded; c += STRIP) {
            const View log = {j->log ? log_entry(j, first, head) + c : NULL,
                              d->value_heads * entry_floats(d)};
            scan_strip((vf *)(from + c * ks), (vf *)(to + kept * c * ks), ks, rows, q, k, v + c, padded,
                       decay, beta, log);
        }
        for (int t = 0; op->out.data && t < rows; t++) {
            float *o = v + t * padded, *out = row_of(op->out, first + t) + head * vs;
            const float *gate = row_of(op->x, first + t) + gate_at;
            rms_row(o, o, vs, d->norm);
            if (!d->sigmoid_gate) scale_row(o, o, vs, 1, gate);
            gate_row(out, o, gate, vs);
        }
    }
}

// Applies the logged updates to one head.
static void replay_head(const Scan *j, int head) {
    const Delta *d = j->op->layer;
    const int ks = d->key_size, padded = ROUND_UP(d->value_size, STRIP),
              stride = d->value_heads * entry_floats(d);
    const float *entries = log_entry(j, 0, head), *end = entries + (size_t)j->rows * stride;
    vf *state = (vf *)(j->state + (size_t)head * ks * padded);
    for (int first = 0; first < padded; first += STRIP) {
        for (int i = 0; i < ks; i++, state += STRIP_VECTORS) {
            vf s[STRIP_VECTORS];
            EACH_COLUMN (c) s[c] = state[c];
            UNROLLED_FOR (size_t line = 0; line < sizeof s; line += LINE)
                fetch_ahead((const uint8_t *)state + line);
            ROLLED_FOR (const float *entry = entries; entry < end; entry += stride)
                EACH_COLUMN (c)
                    s[c] = fmadd(splat(entry[padded + i]), load(entry + first + c * LANES),
                                 s[c] * entry[padded + ks]);
            EACH_COLUMN (c) state[c] = s[c];
        }
    }
}

static void scan_task(const void *job, int begin, int end, int thread) {
    const Scan *j = job;
    const Delta *d = j->op->layer;
    const size_t size = (size_t)d->key_size * ROUND_UP(d->value_size, STRIP);
    for (int head = begin; head < end; head++) {
        if (j->log && j->op->flag) replay_head(j, head);
        else scan_head(j, head, j->scratch + thread * j->per_thread);
        if (j->checkpoint) memcpy(j->checkpoint + head * size, j->state + head * size, size * sizeof(float));
    }
}

static bool delta(Executor *e, const Op *op, const Span *span) {
    const Delta *d = op->layer;
    const size_t padded = ROUND_UP(d->value_size, STRIP),
                 per_thread = (d->key_size + CHUNK) * padded + 2 * CHUNK * d->key_size;
    const Scan j = {op,
                    span->rows,
                    span->states[d->conv_state],
                    span->states[d->state],
                    op->flag && span->checkpoint ? span->checkpoint[d->state] : NULL,
                    d->log ? d->log + (size_t)span->first_row * d->value_heads * entry_floats(d) : NULL,
                    scratch(e, PER_THREAD, e->threads * per_thread * sizeof(float)),
                    per_thread};
    if (!j.scratch) return false;
    parallel(e->pool, d->value_heads, scan_task, &j);
    if (op->flag) slide_window(span, d->conv_state, d->taps - 1, channels_of(d), op->x);
    return true;
}
