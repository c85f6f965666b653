// Vectors as wide as the target has. The library is compiled once for each instruction set.
#pragma once

#include <stdint.h>
#include <string.h>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
#define LANES 16
#define EACH_QUAD(f) f(0), f(4), f(8), f(12)
#elif defined(__AVX2__)
#define LANES 8
#define EACH_QUAD(f) f(0), f(4)
#else
#define LANES 4
#define EACH_QUAD(f) f(0)
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif

// Inlining with constant arguments stands in for templates: loops unroll and arrays become registers.
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 8")

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef float quad __attribute__((vector_size(16)));

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (ints){__VA_ARGS__})
#endif

#define COUNT_FROM(i) i, i + 1, i + 2, i + 3
#define LANE_NUMBERS ((words){EACH_QUAD(COUNT_FROM)})

INLINE floats splat(float x) { return x - (floats){0}; }
INLINE floats to_floats(words x) { return __builtin_convertvector((ints)x, floats); }
INLINE floats choose(ints mask, floats yes, floats no) { return (floats)((mask & (ints)yes) | (~mask & (ints)no)); }
INLINE void store(float *to, floats x) { memcpy(to, &x, sizeof x); }

INLINE floats load(const void *from) {
    floats x;
    memcpy(&x, from, sizeof x);
    return x;
}

#if LANES == 16
INLINE floats larger(floats a, floats b) { return _mm512_max_ps(a, b); }
INLINE words load_bytes(const void *from) { return (words)_mm512_cvtepu8_epi32(_mm_loadu_si128(from)); }
INLINE words load_shorts(const void *from) { return (words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)); }
INLINE floats load_halves(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
#elif LANES == 8
INLINE floats larger(floats a, floats b) { return _mm256_max_ps(a, b); }
INLINE words load_bytes(const void *from) { return (words)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from)); }
INLINE words load_shorts(const void *from) { return (words)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)); }
INLINE floats load_halves(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
#else
INLINE floats larger(floats a, floats b) { return choose(a > b, a, b); }

INLINE words load_bytes(const void *from) {
    uint32_t four;
    memcpy(&four, from, sizeof four);
    return (four >> LANE_NUMBERS * 8) & 0xff;
}

INLINE words load_shorts(const void *from) {
    uint16_t four __attribute__((vector_size(8)));
    memcpy(&four, from, sizeof four);
    return __builtin_convertvector(four, words);
}

// Finite values only, as weights are.
INLINE floats load_halves(const void *from) {
    words half = load_shorts(from);
    return (floats)((half & 0x8000) << 16 | (half & 0x7fff) << 13) * 0x1p112f;
}
#endif

#define EVENS(i) i, i + 2, LANES + i, LANES + i + 2
#define ODDS(i) i + 1, i + 3, LANES + i + 1, LANES + i + 3
INLINE floats add_neighbours(floats a, floats b) {
    return SHUFFLE(a, b, EACH_QUAD(EVENS)) + SHUFFLE(a, b, EACH_QUAD(ODDS));
}

// The sums of four vectors, in little more time than one takes.
INLINE quad sum_each(floats a, floats b, floats c, floats d) {
    union {
        floats whole;
        quad parts[LANES / 4];
    } sums = {add_neighbours(add_neighbours(a, b), add_neighbours(c, d))};
    quad total = sums.parts[0];
    UNROLL for (int i = 1; i < LANES / 4; i++) total += sums.parts[i];
    return total;
}

#define LOW_PAIRS(i) i / 2, LANES + i / 2, i / 2 + 1, LANES + i / 2 + 1
#define HIGH_PAIRS(i) LOW_PAIRS((LANES + i))

// Of a square. Each round interleaves its two halves.
INLINE void transpose(floats rows[LANES]) {
    UNROLL for (int round = 1; round < LANES; round *= 2) {
        floats before[LANES];
        UNROLL for (int i = 0; i < LANES / 2; i++) before[i] = rows[i], before[LANES / 2 + i] = rows[LANES / 2 + i];
        UNROLL for (int i = 0; i < LANES / 2; i++) {
            rows[2 * i] = SHUFFLE(before[i], before[LANES / 2 + i], EACH_QUAD(LOW_PAIRS));
            rows[2 * i + 1] = SHUFFLE(before[i], before[LANES / 2 + i], EACH_QUAD(HIGH_PAIRS));
        }
    }
}

// e^x for x <= 0, to two units in the last place. Below e^-60 it gives 0, which keeps slow subnormals away.
INLINE floats decay(floats x) {
    const float rounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
    floats rounded = x * 1.44269504f + rounder, twos = rounded - rounder;
    floats rest = x - twos * 0x1.62e4p-1f - twos * 0x1.7f7d1cp-20f;  // ln 2, in two parts.
    floats series = splat(1.0f / 5040);
    const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    UNROLL for (int i = 0; i < 7; i++) series = series * rest + terms[i];
#if LANES == 16
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-60), _CMP_NLT_UQ), series, twos);
#else
    return choose(x < -60.0f, splat(0), series * (floats)(((words)rounded + 127) << 23));
#endif
}
