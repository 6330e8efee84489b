// The intrinsics that isa_avx512.c uses, from SIMDe. It lacks the three conversions, so they are done by
// halves.
#define EMULATE_AVX512
#include <simde/x86/avx512/broadcast.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/dpwssd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/shuffle.h>

#define __m512 simde__m512
#define __m512i simde__m512i
#define _mm512_fmadd_ps simde_mm512_fmadd_ps
#define _mm512_dpbusd_epi32 simde_mm512_dpbusd_epi32
#define _mm512_dpwssd_epi32 simde_mm512_dpwssd_epi32
#define _mm512_shuffle_epi8 simde_mm512_shuffle_epi8
#define _mm512_broadcast_i32x4 simde_mm512_broadcast_i32x4

static inline __m512i joined(__m256i low, __m256i high) {
    return (union {
               __m256i halves[2];
               __m512i whole;
           }){{low, high}}
        .whole;
}

#define BY_HALVES(convert, x) \
    joined((__m256i)convert(_mm256_castsi256_si128(x)), (__m256i)convert(_mm256_extracti128_si256(x, 1)))
#define _mm512_cvtph_ps(x) BY_HALVES(_mm256_cvtph_ps, x)
#define _mm512_cvtepu16_epi32(x) BY_HALVES(_mm256_cvtepu16_epi32, x)
#define _mm512_cvtepi8_epi32(x) joined(_mm256_cvtepi8_epi32(x), _mm256_cvtepi8_epi32(_mm_srli_si128(x, 8)))
