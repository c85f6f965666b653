// Widens a few rows' scales and minima, and transposes them so that each lane is one row.
#include "integer_rows.h"

INLINE floats factor_in(floats word, enum format format, int place) {
    switch (format) {
    case FLOAT32: return word;
    case BFLOAT16: return (floats)(place ? (words)word & 0xffff0000 : (words)word << 16);
    case FLOAT16: return from_halves((words)word >> 16 * place);
    default: return (floats)(((words)word >> 8 * place & 0xff) << 23) * 0.5f;  // Its codes are doubled.
    }
}

// Some groups of a vector of rows, to every `step`th vector. It writes whole words of them.
struct reading {
    int row, first, count;
    floats *to;
    int step;
};

INLINE void read_as(const struct matrix *m, enum format format, const uint8_t *factors, struct reading r) {
    const int bytes = format == MXFP4 ? 1 : bits_of(format) / 8, per_word = 4 / bytes;
    const size_t stride = groups_of(m) * bytes;
    for (int done = 0; done < r.count; done += LANES * per_word) {
        floats square[LANES];
        read_square(square, factors + r.row * stride + (r.first + done) * bytes, stride, factors + m->rows * stride);
        UNROLL_LANES for (int i = 0; i < LANES; i++) {
            if (done + i * per_word >= r.count) break;
            UNROLL for (int place = 0; place < per_word; place++, r.to += r.step)
                *r.to = factor_in(square[i], format, place);
        }
    }
}

void read_factors(const struct matrix *m, int row, int block, int vectors, struct factors *to) {
    const int shift = __builtin_ctz(m->group_size / BLOCK), first = block >> shift;
    const int count = MIN(STRETCH_BLOCKS >> shift, groups_of(m) - first);
    for (int v = 0; v < vectors; v++, row += LANES, to++) {
        struct reading r = {row, first, count, &to->scale, 2 * vectors};
        if (m->format == MXFP4) {
            read_as(m, MXFP4, m->scales, r);
            for (int g = 0; g < count; g++) to[g * vectors].minimum = to[g * vectors].scale * -FP4_OFFSET;
        } else {
            ROLLED for (int part = 0; part < 2; part++, r.to = &to->minimum) switch (m->scale_format) {
#define CASE(format) case format: read_as(m, format, part ? m->minima : m->scales, r); break;
                CASE(FLOAT32) CASE(BFLOAT16) CASE(FLOAT16)
#undef CASE
            }
        }
    }
}
