// Dot products of bytes. In each lane, four unsigned codes meet four signed inputs. The sums are exact in every build.
#pragma once

#include "simd.h"

typedef int16_t shorts __attribute__((vector_size(4 * LANES)));

// `add_products` gathers a partial sum and `total` finishes it. With SHORT_SUMS a partial sum is two 16-bit halves, each
// of which takes two of the four products. Codes are at most LARGEST_CODE.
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
    return (ints)((shorts)partial + pairs);
}
#endif

// Each byte, which is below 16, picks an entry of the table.
INLINE words look_up_bytes(const uint8_t table[16], words indices) {
#if LANES == 16
    return (words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)), (__m512i)indices);
#elif LANES == 8
    const __m256i both = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table));
    return (words)_mm256_shuffle_epi8(both, (__m256i)indices);
#elif defined(__aarch64__)
    return (words)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices);
#else
    uint8_t bytes[sizeof indices];
    memcpy(bytes, &indices, sizeof bytes);
    for (size_t i = 0; i < sizeof bytes; i++) bytes[i] = table[bytes[i]];
    return (words)load(bytes);
#endif
}
