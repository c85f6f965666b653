// Reads weights in the form that the checkpoint has, a vector at a time.
#pragma once

#include <stdbool.h>

#include "kernels.h"
#include "simd.h"

struct row {
    const uint8_t *weights;
    size_t first_group;
};

INLINE int bits_of(enum format format) {
    const int bits[] = {[FLOAT32] = 32, [BFLOAT16] = 16, [FLOAT16] = 16, [AFFINE2] = 2, [AFFINE3] = 3,
                        [AFFINE4] = 4,  [AFFINE5] = 5,   [AFFINE6] = 6,  [AFFINE8] = 8, [MXFP4] = 4};
    return bits[format];
}

INLINE bool is_grouped(enum format format) { return bits_of(format) <= 8; }
INLINE bool has_integer_kernel(enum format format) { return bits_of(format) == 4 || bits_of(format) == 8; }
INLINE int scale_bytes(const struct matrix *m) { return m->format == MXFP4 ? 1 : bits_of(m->scale_format) / 8; }
INLINE size_t row_bytes(const struct matrix *m, enum format format) { return (size_t)m->columns * bits_of(format) / 8; }
INLINE size_t group_size(const struct matrix *m, enum format format) {
    return is_grouped(format) ? m->group_size : m->columns;
}

INLINE struct row row_of(const struct matrix *m, enum format format, size_t row) {
    size_t groups = is_grouped(format) ? (size_t)m->columns >> __builtin_ctz(m->group_size) : 0;
    return (struct row){m->weights + row * row_bytes(m, format), row * groups};
}

// A row is one stream of bits, lowest first, in which a code may straddle two words.
INLINE words load_codes(const uint8_t *row, int bits, size_t column) {
    const uint8_t *from = row + column * bits / 8;
    if (bits == 8) return load_bytes(from);
    const int bytes = CEIL_DIV(LANES * bits, 8);
    const words starts = LANE_NUMBERS * bits + (LANES * bits % 8 ? (uint32_t)column * bits % 8 : 0);
    words low = {0}, high = {0};
    UNROLL for (int i = 0; 4 * i < bytes; i++) {
        uint32_t word = 0;
        memcpy(&word, from + 4 * i, MIN(4, bytes - 4 * i));
        low |= word & (words)(starts / 32 == (uint32_t)i);
        high |= word & (words)(starts / 32 + 1 == (uint32_t)i);
    }
    words codes = low >> starts % 32;
    if (32 % bits) codes |= high << 1 << (31 - starts % 32);
    return codes & ((1 << bits) - 1);
}

#if LANES == 16
// A table of all 16 values fits in one vector, and the permutation ignores an index's higher bits.
INLINE floats look_up_nibbles(const void *from, floats table) {
    const __m512i two_words = _mm512_castsi128_si512(_mm_loadl_epi64(from));
    const words spread = (words)_mm512_permutexvar_epi32((__m512i)(LANE_NUMBERS / 8), two_words);
    return _mm512_permutexvar_ps((__m512i)(spread >> LANE_NUMBERS % 8 * 4), table);
}
#endif

// A sign, and one of 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
INLINE floats from_fp4(words codes) {
    floats step = to_floats(codes & 7);
    return (floats)((words)larger(step * 0.5f, larger(step - 2, step * 2 - 8)) | (codes & 8) << 28);
}

// A scale or a minimum, in every lane.
INLINE floats load_factor(const struct matrix *m, const void *factors, size_t group) {
    if (m->scale_format == FLOAT32) return splat(((const float *)factors)[group]);
    const words narrow = (words){0} + ((const uint16_t *)factors)[group];
    return m->scale_format == BFLOAT16 ? (floats)(narrow << 16) : from_halves(narrow);
}

INLINE floats load_weights(const struct matrix *m, enum format format, struct row row, size_t group, size_t column) {
    switch (format) {
    case FLOAT32:
        return load(row.weights + 4 * column);
    case BFLOAT16:
        return (floats)(load_shorts(row.weights + 2 * column) << 16);
    case FLOAT16:
        return load_halves(row.weights + 2 * column);
    case MXFP4: {
        uint32_t exponent = ((const uint8_t *)m->scales)[row.first_group + group];
        return from_fp4(load_codes(row.weights, 4, column)) * (floats)((words){0} + (exponent << 23));
    }
    default: {
        const floats scale = load_factor(m, m->scales, row.first_group + group);
        const floats minimum = load_factor(m, m->minima, row.first_group + group);
#if LANES == 16
        if (format == AFFINE4)
            return look_up_nibbles(row.weights + column / 2, to_floats(LANE_NUMBERS) * scale + minimum);
#endif
        return to_floats(load_codes(row.weights, bits_of(format), column)) * scale + minimum;
    }
    }
}
