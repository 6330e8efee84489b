// The intrinsics that avx512.h and avxvnni.c use, a lane at a time or from AVX2's, for any x86 CPU.
#include <immintrin.h>
#include <stdint.h>

typedef union {
    __m512i whole;
    __m256i halves[2];
    __m128i quarters[4];
    int16_t words[32];
} Wide;

#define HALF(x, i) ((Wide){(__m512i)(x)}.halves[i])
#define JOINED(low, high) ((Wide){.halves = {(__m256i)(low), (__m256i)(high)}}.whole)
#define BY_HALVES(f, a, b) JOINED(f(HALF(a, 0), HALF(b, 0)), f(HALF(a, 1), HALF(b, 1)))
#define WIDENED(f, x) JOINED(f(_mm256_castsi256_si128(x)), f(_mm256_extracti128_si256(x, 1)))
#define FMADD(a, b, c, i) _mm256_fmadd_ps((__m256)HALF(a, i), (__m256)HALF(b, i), (__m256)HALF(c, i))
#define MAX_OF(a, b) _mm256_max_ps((__m256)(a), (__m256)(b))
#define EACH_WORD(value) \
    ({ \
        Wide out; \
        for (int w = 0; w < 32; w++) out.words[w] = (value); \
        out.whole; \
    })
#define WORD_OF(x) ((Wide){x}.words[w])

#define _mm512_fmadd_ps(a, b, c) JOINED(FMADD(a, b, c, 0), FMADD(a, b, c, 1))
#define _mm512_max_ps(a, b) BY_HALVES(MAX_OF, a, b)
#define _mm512_cvtph_ps(x) WIDENED(_mm256_cvtph_ps, x)
#define _mm512_cvtepu16_epi32(x) WIDENED(_mm256_cvtepu16_epi32, x)
#define _mm512_shuffle_epi8(a, b) BY_HALVES(_mm256_shuffle_epi8, a, b)
#define _mm512_mulhrs_epi16(a, b) BY_HALVES(_mm256_mulhrs_epi16, a, b)
#define _mm512_broadcast_i32x4(x) ((Wide){.quarters = {x, x, x, x}}.whole)
#define _mm512_set1_epi16(x) EACH_WORD(x)
#define _mm512_permutex2var_epi16(a, i, b) EACH_WORD((Wide){WORD_OF(i) & 32 ? b : a}.words[WORD_OF(i) & 31])
#undef _mm512_mask_blend_epi16
#define _mm512_mask_blend_epi16(mask, a, b) EACH_WORD(mask >> w & 1 ? WORD_OF(b) : WORD_OF(a))
#define _mm512_test_epi16_mask(a, b) \
    ({ \
        const Wide both = {(a) & (b)}; \
        uint32_t mask = 0; \
        for (int w = 0; w < 32; w++) mask |= (uint32_t)(both.words[w] != 0) << w; \
        mask; \
    })

// VNNI, for vectors of either width. Bytes are widened, so that nothing saturates.
#define emulated_dpwssd(sum, a, b) \
    ({ \
        vi out = sum, x = (vi)(a), y = (vi)(b); \
        for (int h = 0; h < LANES / 8; h++) \
            ((__m256i *)&out)[h] = _mm256_add_epi32( \
                ((__m256i *)&out)[h], _mm256_madd_epi16(((__m256i *)&x)[h], ((__m256i *)&y)[h])); \
        out; \
    })
#define SIGNED_BYTES(x) (((x) ^ 0x80) - 0x80)
#define emulated_dpbusd(sum, w, a) \
    ({ \
        const vi even = emulated_dpwssd(sum, (vuh)w & 0xff, SIGNED_BYTES((vuh)a & 0xff)); \
        emulated_dpwssd(even, (vuh)w >> 8, SIGNED_BYTES((vuh)a >> 8)); \
    })
