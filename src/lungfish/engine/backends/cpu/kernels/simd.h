// Vectors as wide as the target has. The library is compiled once for each instruction set.
#pragma once

#include <stdint.h>
#include <string.h>
#ifdef __SSE2__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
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
#define UNROLL_LANES _Pragma("GCC unroll 16")
#define ROLLED _Pragma("GCC unroll 1")  // Unrolled first, a short loop would not be vectorised.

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

// `from_halves` reads the lower half of each word.
#if LANES == 16
INLINE floats larger(floats a, floats b) { return _mm512_max_ps(a, b); }
INLINE words load_bytes(const void *from) { return (words)_mm512_cvtepu8_epi32(_mm_loadu_si128(from)); }
INLINE words load_shorts(const void *from) { return (words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)); }
INLINE floats load_halves(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE floats from_halves(words x) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)x)); }
#elif LANES == 8
INLINE floats larger(floats a, floats b) { return _mm256_max_ps(a, b); }
INLINE words load_bytes(const void *from) { return (words)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from)); }
INLINE words load_shorts(const void *from) { return (words)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)); }
INLINE floats load_halves(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }

INLINE floats from_halves(words x) {
    const __m256i low = (__m256i)(x & 0xffff);
    return _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}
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
INLINE floats from_halves(words x) { return (floats)((x & 0x8000) << 16 | (x & 0x7fff) << 13) * 0x1p112f; }
INLINE floats load_halves(const void *from) { return from_halves(load_shorts(from)); }
#endif

// Left to itself, a compiler may fuse these in one copy of a loop and not in another, which would round differently.
INLINE floats multiply_add(floats a, floats b, floats c) {
#if LANES == 16
    return _mm512_fmadd_ps(a, b, c);
#elif LANES == 8
    return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
    return (floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
    return a * b + c;
#endif
}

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

#define LOW_SINGLES(i) i, LANES + i, i + 1, LANES + i + 1
#define HIGH_SINGLES(i) LOW_SINGLES(i + 2)
#define LOW_PAIRS(i) i, i + 1, LANES + i, LANES + i + 1
#define HIGH_PAIRS(i) LOW_PAIRS(i + 2)
#define EVEN_QUADS(i) COUNT_FROM(2 * i)
#define ODD_QUADS(i) COUNT_FROM(2 * i + 4)

// Of a square: first within each square of four by four, and then of those squares. Each shuffle is one instruction.
INLINE void transpose(floats rows[LANES]) {
    UNROLL for (floats *r = rows; r < rows + LANES; r += 4) {
        const floats a = SHUFFLE(r[0], r[1], EACH_QUAD(LOW_SINGLES)), b = SHUFFLE(r[2], r[3], EACH_QUAD(LOW_SINGLES));
        const floats c = SHUFFLE(r[0], r[1], EACH_QUAD(HIGH_SINGLES)), d = SHUFFLE(r[2], r[3], EACH_QUAD(HIGH_SINGLES));
        r[0] = SHUFFLE(a, b, EACH_QUAD(LOW_PAIRS)), r[1] = SHUFFLE(a, b, EACH_QUAD(HIGH_PAIRS));
        r[2] = SHUFFLE(c, d, EACH_QUAD(LOW_PAIRS)), r[3] = SHUFFLE(c, d, EACH_QUAD(HIGH_PAIRS));
    }
    UNROLL for (floats *r = rows; r < rows + 4; r++)
        UNROLL for (int round = 4; round < LANES; round *= 2) {
            floats before[LANES / 4];
            UNROLL for (int i = 0; i < LANES / 4; i++) before[i] = r[4 * i];
            UNROLL for (int i = 0; i < LANES / 8; i++) {
                r[4 * i] = SHUFFLE(before[2 * i], before[2 * i + 1], EACH_QUAD(EVEN_QUADS));
                r[4 * i + LANES / 2] = SHUFFLE(before[2 * i], before[2 * i + 1], EACH_QUAD(ODD_QUADS));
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
