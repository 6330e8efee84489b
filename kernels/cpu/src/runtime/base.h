// Macros and scalar functions that every file uses.
#pragma once
#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifndef INLINE
#define INLINE static inline __attribute__((always_inline))
#endif
#define NOINLINE static __attribute__((noinline, unused))
// Older toolchains cannot assemble AVX-VNNI or i8mm, and their builds leave the two out.
#define HAS_RECENT_ASSEMBLER (__clang_major__ >= 13 || __GNUC__ >= 11)
// The functions between these two may use more instructions than the compiler's baseline.
#define PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define BEGIN_TARGET(features) \
    PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) PRAGMA(GCC target(features))
#define END_TARGET
#endif
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (CEIL_DIV(a, b) * (b))

// Copies between the kernels' own layout and the host's, into the first if `store`.
INLINE void move(void *own, void *host, size_t bytes, bool store) {
    memcpy(store ? own : host, store ? host : own, bytes);
}

// Reads a value from an address of any alignment.
#define READ_AS(T, p) (((const struct __attribute__((packed, may_alias)) { T value; } *)(p))->value)
INLINE uint32_t read_u32(const void *p) { return READ_AS(uint32_t, p); }
INLINE uint16_t read_u16(const void *p) { return READ_AS(uint16_t, p); }
INLINE uint32_t bits_of(float x) { return read_u32(&x); }
INLINE float float_of(uint32_t bits) { return READ_AS(float, &bits); }

// Rounds to nearest even. What is too large becomes the largest half; a NaN stays one.
INLINE uint16_t to_half(float x) {
    uint32_t sign = bits_of(x) >> 16 & 0x8000, rest = bits_of(x) & 0x7fffffff;
    uint32_t tiny = bits_of(float_of(rest) + 0.5f) - bits_of(0.5f);
    uint32_t normal = MIN((rest - (112u << 23) + 0xfff + (rest >> 13 & 1)) >> 13, 0x7bffu);
    return (uint16_t)(sign | (rest > 0x7f800000 ? 0x7e00 : rest < 113u << 23 ? tiny : normal));
}
