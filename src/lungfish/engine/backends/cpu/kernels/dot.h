// Dot products of bytes. In each lane, four unsigned codes meet four signed inputs. The sums are exact in every build.
#pragma once

#include "simd.h"

typedef int8_t chars __attribute__((vector_size(4 * LANES)));
typedef int16_t shorts __attribute__((vector_size(4 * LANES)));

// `add_products` gathers a partial sum and `total` finishes it. With SHORT_SUMS a partial sum is two 16-bit halves,
// each of which takes two of the four products. Codes are at most LARGEST_CODE.
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#define SHORT_SUMS 0
#define LARGEST_CODE 255
INLINE ints total(ints partial) { return partial; }

INLINE ints add_products(ints partial, words codes, words inputs) {
#if LANES == 16
    return (ints)_mm512_dpbusd_epi32((__m512i)partial, (__m512i)codes, (__m512i)inputs);
#else
    return (ints)_mm256_dpbusd_avx_epi32((__m256i)partial, (__m256i)codes, (__m256i)inputs);
#endif
}

#elif defined(__ARM_FEATURE_DOTPROD)
#define SHORT_SUMS 0
#define LARGEST_CODE 127
INLINE ints total(ints partial) { return partial; }

INLINE ints add_products(ints partial, words codes, words inputs) {
    return (ints)vdotq_s32((int32x4_t)partial, (int8x16_t)codes, (int8x16_t)inputs);
}

#elif defined(__SSE2__) && LANES == 4
#define SHORT_SUMS 0
#define LARGEST_CODE 255
INLINE ints total(ints partial) { return partial; }

INLINE ints add_products(ints partial, words codes, words inputs) {
    partial += (ints)_mm_madd_epi16((__m128i)((shorts)codes & 0xff), (__m128i)((shorts)(inputs << 8) >> 8));
    partial += (ints)_mm_madd_epi16(_mm_srli_epi16((__m128i)codes, 8), (__m128i)((shorts)inputs >> 8));
    __asm__("" : "+x"(partial));  // Or the compiler reorders the additions, and runs out of registers.
    return partial;
}

#else
#define SHORT_SUMS 1
#define LARGEST_CODE 127

INLINE ints total(ints partial) {
#if LANES == 16
    return (ints)_mm512_madd_epi16((__m512i)partial, _mm512_set1_epi16(1));
#elif LANES == 8
    return (ints)_mm256_madd_epi16((__m256i)partial, _mm256_set1_epi16(1));
#else
    return ((ints)((words)partial << 16) >> 16) + (partial >> 16);
#endif
}

INLINE ints add_products(ints partial, words codes, words inputs) {
#if LANES == 16
    const shorts pairs = (shorts)_mm512_maddubs_epi16((__m512i)codes, (__m512i)inputs);
#elif LANES == 8
    const shorts pairs = (shorts)_mm256_maddubs_epi16((__m256i)codes, (__m256i)inputs);
#else
    const shorts evens = ((shorts)codes & 0xff) * ((shorts)(inputs << 8) >> 8);
    const shorts pairs = evens + ((shorts)codes >> 8) * ((shorts)inputs >> 8);
#endif
    partial = (ints)((shorts)partial + pairs);
#ifdef __x86_64__
    __asm__("" : "+v"(partial));  // Or the compiler reorders the additions, and runs out of registers.
#endif
    return partial;
}
#endif

#define FP4_OFFSET 12

// Each byte goes from an FP4 number to twice its value, plus the offset that makes that an unsigned code.
INLINE words fp4_codes(words numbers) {
#if LANES > 4
    const __m128i table = _mm_setr_epi8(12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0);
#endif
#if LANES == 16
    return (words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(table), (__m512i)numbers);
#elif LANES == 8
    return (words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), (__m256i)numbers);
#else
    const chars step = (chars)numbers & 7, negative = (chars)numbers > 7;
    const chars doubled = step + ((step - 4) & (step > 4)) + (2 & (step == 7));
    return (words)((doubled ^ negative) - negative + FP4_OFFSET);
#endif
}
