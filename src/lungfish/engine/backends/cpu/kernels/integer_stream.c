// Integer products with a few inputs, where the cost is reading the weights. They are transposed in registers as they
// stream past.
#include "integer_rows.h"

INLINE void stream_as(const struct rows *rows, enum format format, int count) {
    const struct matrix matrix = *rows->product->matrix, *m = &matrix;
    const int blocks = m->columns / BLOCK, group_shift = __builtin_ctz(m->group_size / BLOCK);
    struct factors factors[STRETCH_BLOCKS];
    struct ahead ahead = start_reading(m, format, rows->first, LANES);
    for (int row = rows->first; row < rows->end; row += LANES) {
        floats sums[FEW_INPUTS][STRIP_VECTORS] = {0};
        for (int span = 0; span < blocks; span += SPAN_BLOCKS) {
            if (span % STRETCH_BLOCKS == 0) read_factors(rows->product->matrix, row, span, 1, factors);
            read_factors_ahead(&ahead, m, row + LANES, LANES, span);
            floats packed[2 * LANES];
            read_span(m, format, row, span, packed);
            UNROLL for (int i = 0; i < SPAN_BLOCKS; i++) {
                const unsigned block = span + i;
                if (block == (unsigned)blocks) break;
                if (row + LANES < rows->end) read_weights_ahead(&ahead, LANES * block_bytes(format) / CACHE_LINE);
                words codes[2 * STEPS];
                unpack_block(format, packed, i, codes);
                multiply_block(format, 1, codes, &factors[block % STRETCH_BLOCKS >> group_shift],
                               rows->inputs + block * count, count, sums);
            }
        }
        UNROLL for (int i = 0; i < count; i++) write_sums(rows->product, i, row, sums[i][0]);
    }
}

INLINE void stream_count(const struct rows *rows, enum format format) {
    switch (rows->product->count) {
#define CASE(n) case n: stream_as(rows, format, n); break;
        CASE(1) CASE(2)
#if FEW_INPUTS == 4
        CASE(3) CASE(4)
#endif
#undef CASE
    }
}

void stream_rows(const struct rows *rows) {
    switch (rows->product->matrix->format) {
#define CASE(format) case format: stream_count(rows, format); break;
        CASE(AFFINE4) CASE(AFFINE8) CASE(MXFP4)
#undef CASE
    }
}
