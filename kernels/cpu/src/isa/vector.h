// Vector types, and the primitives that each instruction set defines for them. Everything else is written
// once.
#pragma once
#include "../runtime/abi.h"

// An instruction set defines these before it includes this file. The values here are portable.c's.
#ifndef LANES
#define LANES 4         // 32-bit lanes in a vector
#define REGISTERS 16    // vector registers
#define TOKENS 2        // rows of int8 activations that pass by an unpacked tile together
#define FEW 2           // the most rows that pass by a packed tile together
#define PARTIAL_BITS 16 // 32 where `dot` adds a lane's four products together, 16 where it keeps two halves
#define SIGNED_BIAS 0   // what `dot_signed` wants added to each signed weight
#endif
#ifndef RUNNING_SUMS // see `runs_on` in int_matmul.h
#define RUNNING_SUMS false
#endif
#ifndef ZEN5
#define ZEN5 false
#endif

typedef float vf __attribute__((vector_size(4 * LANES)));
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef uint32_t vu __attribute__((vector_size(4 * LANES)));

#if PARTIAL_BITS == 16
typedef uint16_t Partial;
#else
typedef uint32_t Partial;
#endif
typedef uint16_t vuh __attribute__((vector_size(4 * LANES)));
typedef Partial vp __attribute__((vector_size(4 * LANES)));

enum { TILE = 2 * LANES }; // the weight rows that a matmul takes at a time

// Unrolling turns small arrays into registers. Outer loops stay rolled, to keep the code in the CPU's caches.
#define UNROLLED_FOR _Pragma("GCC unroll 16") for
#define FLAT_FOR _Pragma("GCC unroll 64") for
#define ROLLED_FOR _Pragma("GCC unroll 1") for
#define PAIRED_FOR _Pragma("GCC unroll 2") for

// Each of `rows` rows of activations, with each of a tile's two vectors.
#define EACH_OUTPUT(rows) \
    UNROLLED_FOR (int t = 0; t < (rows); t++) \
        UNROLLED_FOR (int v = 0; v < 2; v++)

INLINE vf fmadd(vf a, vf b, vf c);
INLINE vf larger(vf a, vf b); // b, if either is a NaN
INLINE vf load_f16(const void *p);
INLINE vu load_u16(const void *p);
// On x86 the integer products are volatile assembly, after which clang loads any operand again. So load one
// that several of them share into a variable first.
// partial + each lane's four products of unsigned weights and signed activations.
INLINE vi dot(vi partial, vi weights, vi activations);
INLINE vi dot_signed(vi partial, vi weights, vi activations);
// total + partial * scale, for a 16-bit scale that has been through `fold_scale`.
INLINE vi fold(vi total, vi partial, vi scale);
INLINE vi fold_scale(vi scale);
INLINE vi fold_unscaled(vi total, vi partial);
// total + each lane's two products of 16-bit halves.
INLINE vi dot_halves(vi total, vi a, vi b);
// Each 16-bit half of a * b / 32768, rounded.
INLINE vi scale_halves(vi a, vi b);
// table[byte] for each byte, all below 16.
INLINE vu lookup(const uint8_t table[16], vu bytes);

// `fetch_ahead` asks for the line of a stream that is AHEAD bytes on. The CPUs that have VNNI can have more
// misses under way in their L2 cache than in L1, so there it asks early, and only for L2. Zen 5 is
// faster when it asks as early for L1.
#ifdef VNNI_ENCODING
enum { AHEAD = 4096, LOCALITY = ZEN5 ? 3 : 2 };
#else
enum { AHEAD = 1536, LOCALITY = 3 };
#endif
INLINE void fetch_ahead(const uint8_t *p) { __builtin_prefetch(p + AHEAD, 0, LOCALITY); }

// Two streams that a loop fetches as it goes. Prefetches in a burst would fill the miss queue, and stall the
// core.
typedef struct {
    const uint8_t *at;
    size_t apart, pace; // bytes between the streams, and in a step
} Fetch;

INLINE void fetch_step(Fetch *f) {
    __builtin_prefetch(f->at, 0, LOCALITY), __builtin_prefetch(f->at + f->apart, 0, LOCALITY);
    f->at += f->pace;
}

INLINE void prefetch(const uint8_t *p, int bytes) {
    UNROLLED_FOR (int i = 0; i < bytes; i += LINE) __builtin_prefetch(p + i);
}

// Left to itself, the compiler gives registers to what lives longest, and spills the busy partial sums.
INLINE void keep_in_memory(const void *values) { __asm__ volatile("" : : "r"(values) : "memory"); }

INLINE vf splat(float x) { return x - (vf){0}; }
INLINE vi splat_i(int32_t x) { return x + (vi){0}; }
INLINE vf to_float(vi x) { return __builtin_convertvector(x, vf); }
INLINE vf load(const void *p) { return READ_AS(vf, p); }
INLINE vu load_u32(const void *p) { return READ_AS(vu, p); }
INLINE void store(float *p, vf x) { memcpy(p, &x, sizeof x); }
INLINE vf choose(vi mask, vf yes, vf no) { return (vf)((mask & (vi)yes) | (~mask & (vi)no)); }

INLINE vi lane_numbers(void) {
    static const int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (vi)load_u32(numbers);
}

// A running sum of `dot_halves`. An instruction set may keep a lane's two products apart until the end.
#ifndef OWN_HALF_SUMS
typedef vi HalfSums;
INLINE HalfSums add_halves(HalfSums sums, vi a, vi b) { return dot_halves(sums, a, b); }
INLINE vi total_halves(HalfSums sums) { return sums; }
#endif

// out = table[x], for each 16-bit half of LOOKUP_BATCH vectors.
#ifndef LOOKUP_BATCH
#define LOOKUP_BATCH 16 // so many that the first stores have landed when a vector loads them
INLINE void lookup_halves(const uint16_t *table, int entries, const vu *x, vu *out) {
    // Volatile, or compilers would take vectors apart and build them again, half by half.
    const volatile uint16_t *halves = (const uint16_t *)x;
    UNROLLED_FOR (int i = 0; i < 2 * LANES * LOOKUP_BATCH; i++)
        ((volatile uint16_t *)out)[i] = table[halves[i]];
}
#endif

// The first `n` lanes, or all of them; the rest read as zero.
INLINE vf load_first(const float *p, int n) {
    if (n >= LANES) return load(p);
    float lanes[LANES] = {0};
    memcpy(lanes, p, n * sizeof(float));
    return load(lanes);
}

INLINE void store_first(float *p, vf x, int n) {
    if (n >= LANES) store(p, x);
    else memcpy(p, (vf[]){x}, n * sizeof(float));
}

// Runs the statements for each vector of `count` floats, with `i` as its start and `n` as its length. They
// are compiled twice, so that whole vectors pay nothing for the last one's sake.
#define EACH_VECTOR(count, ...) \
    do { \
        int i = 0; \
        for (const int n = LANES, whole = (count) - LANES; i <= whole; i += n) { \
            __VA_ARGS__; \
        } \
        const int n = (count) - i; \
        if (__builtin_expect(n > 0, 0)) { \
            __VA_ARGS__; \
        } \
    } while (0)

#ifdef __clang__
#define SHUFFLE(Mask, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(Mask, a, b, ...) __builtin_shuffle(a, b, (Mask){__VA_ARGS__})
#endif

// Lane i of the result is lane i ^ n of x.
#define XOR_4(n, i) (i) ^ (n), (i + 1) ^ (n), (i + 2) ^ (n), (i + 3) ^ (n)
#if LANES == 16
#define SWAP_LANES(x, n) SHUFFLE(vi, x, x, XOR_4(n, 0), XOR_4(n, 4), XOR_4(n, 8), XOR_4(n, 12))
#elif LANES == 8
#define SWAP_LANES(x, n) SHUFFLE(vi, x, x, XOR_4(n % 8, 0), XOR_4(n % 8, 4))
#else
#define SWAP_LANES(x, n) SHUFFLE(vi, x, x, XOR_4(n % 4, 0))
#endif

INLINE float sum_lanes(vf x) {
    if (LANES > 8) x += SWAP_LANES(x, 8);
    if (LANES > 4) x += SWAP_LANES(x, 4);
    x += SWAP_LANES(x, 2);
    return x[0] + x[1];
}

INLINE float max_lanes(vf x) {
    if (LANES > 8) x = larger(x, SWAP_LANES(x, 8));
    if (LANES > 4) x = larger(x, SWAP_LANES(x, 4));
    x = larger(x, SWAP_LANES(x, 2));
    return MAX(x[0], x[1]);
}

#define LOG2_E 1.44269504f

// x - n ln 2, in two steps, of which the first is exact.
INLINE vf less_ln2(vf x, vf n) { return fmadd(n, splat(2.12194440e-4f), fmadd(n, splat(-0.693359375f), x)); }

// Relative error under 3e-7. Exactly 1 at 0, exactly 0 below -87, finite above 88, and a NaN for a NaN.
INLINE vf exponential(vf x) {
    const vf magic = splat(0x1.8p23f); // adding it leaves the nearest integer in the low bits
    x = choose(x > 88.0f, splat(88.0f), x);
    vf shifted = fmadd(x, splat(LOG2_E), magic), r = less_ln2(x, shifted - magic);
    vf p = splat(1.0f / 720);
    const float taylor[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    UNROLLED_FOR (int i = 0; i < 6; i++) p = fmadd(p, r, splat(taylor[i]));
    return choose(x < -87.0f, splat(0), p * (vf)(((vu)shifted + 127) << 23));
}
