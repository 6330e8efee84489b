// Every operation on AVX-512 with VNNI. The tests define EMULATE_VNNI and supply the intrinsics, to check it
// on any x86 CPU.
#if defined(__x86_64__)
#include "../runtime/base.h"

#ifndef EMULATE_VNNI
#include <immintrin.h>
BEGIN_TARGET("avx512bw,avx512dq,avx512vl,avx512vnni,fma,f16c")
#endif

#define LANES 16
#define REGISTERS 32
#define TOKENS 4 // with 6, compilers spill the totals
#define FEW 8
#define PARTIAL_BITS 32
#define SIGNED_BIAS 128
#define LOOKUP_BATCH 4
#define VNNI_ENCODING ""
#include "lookup_x86.h"
#include "vnni.h"

INLINE vf fmadd(vf a, vf b, vf c) { return (vf)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)c); }
INLINE vf larger(vf a, vf b) { return (vf)_mm512_max_ps((__m512)a, (__m512)b); }
INLINE vf load_f16(const void *p) { return (vf)_mm512_cvtph_ps(_mm256_loadu_si256(p)); }
INLINE vu load_u16(const void *p) { return (vu)_mm512_cvtepu16_epi32(_mm256_loadu_si256(p)); }
INLINE vi scale_halves(vi a, vi b) { return (vi)_mm512_mulhrs_epi16((__m512i)a, (__m512i)b); }

INLINE vu lookup(const uint8_t table[16], vu bytes) {
    return (vu)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)),
                                   (__m512i)bytes);
}

// Written out because compilers prefer the form that overwrites the table, and then load it again.
INLINE __m512i permute_halves(__m512i low, __m512i indices, __m512i high) {
#ifdef EMULATE_VNNI
    return _mm512_permutex2var_epi16(low, indices, high);
#else
    __asm__ volatile("vpermi2w %2, %1, %0" : "+v"(indices) : "v"(low), "v"(high));
    return indices;
#endif
}

enum { LARGEST_TREE = 1024 }; // entries; a tree's cost grows with them

// One permutation reads 64 entries. A tree of blends, steered by an index's upper bits, picks among them.
INLINE void lookup_halves(const uint16_t *table, int entries, const vu *x, vu *out) {
    if (entries > LARGEST_TREE) {
        insert_halves(table, x, out);
        return;
    }
    __m512i found[LOOKUP_BATCH][6]; // the subtrees that wait for their siblings
    FLAT_FOR (int leaf = 0; leaf < entries / 64; leaf++) {
        if (entries > 256) __asm__ volatile("" : "+r"(table)); // or every batch would share one spilled copy
        const __m512i low = (__m512i)load_u32(table + 64 * leaf),
                      high = (__m512i)load_u32(table + 64 * leaf + 32);
        UNROLLED_FOR (int i = 0; i < LOOKUP_BATCH; i++) {
            __m512i y = permute_halves(low, (__m512i)x[i], high);
            const int height = __builtin_ctz(~leaf);
            UNROLLED_FOR (int level = 0; level < 5; level++) {
                if (level >= height) continue;
                const __mmask32 upper = _mm512_test_epi16_mask((__m512i)x[i], _mm512_set1_epi16(64 << level));
                y = _mm512_mask_blend_epi16(upper, found[i][level], y);
            }
            found[i][height] = y;
        }
    }
    UNROLLED_FOR (int i = 0; i < LOOKUP_BATCH; i++) out[i] = (vu)found[i][__builtin_ctz(entries / 64)];
}

#include "../ops/run.h"
#ifndef EMULATE_VNNI
END_TARGET
#endif
#endif
