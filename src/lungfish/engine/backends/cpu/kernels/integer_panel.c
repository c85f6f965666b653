// Integer products with many inputs, where the cost is arithmetic. A panel of a strip of rows is unpacked once, and
// stays in the cache.
#include "integer_rows.h"

#define PANEL_BLOCKS 16

// Its first block starts a group.
struct panel {
    const words *codes;  // By block, vector of rows and step.
    const struct factors *factors;
    int blocks, group_shift;
};

// Whole spans, so the last may have codes that are never used.
INLINE void unpack_panel(const struct matrix *m, enum format format, int row, int first, int blocks, words *codes) {
    ROLLED for (int v = 0; v < STRIP_VECTORS; v++)
        for (int span = 0; span < blocks; span += SPAN_BLOCKS) {
            floats packed[2 * LANES];
            read_span(m, format, row + v * LANES, first + span, packed);
            UNROLL for (int i = 0; i < SPAN_BLOCKS; i++)
                unpack_block(format, packed, i, codes + ((span + i) * STRIP_VECTORS + v) * steps_of(format));
        }
}

// Meanwhile it reads `lines` ahead for each block.
INLINE void multiply_tile(enum format format, struct panel panel, const struct rounded *inputs, size_t stride,
                          int count, floats sums[][STRIP_VECTORS], struct ahead *ahead, int lines) {
    floats held[TILE_INPUTS][STRIP_VECTORS];
    UNROLL for (int i = 0; i < count; i++) UNROLL for (int v = 0; v < STRIP_VECTORS; v++) held[i][v] = sums[i][v];
    for (int b = 0; b < panel.blocks; b++) {
        read_weights_ahead(ahead, lines);
        multiply_block(format, STRIP_VECTORS, panel.codes + b * STRIP_VECTORS * steps_of(format),
                       panel.factors + (b >> panel.group_shift) * STRIP_VECTORS, inputs + b * stride, count, held);
    }
    UNROLL for (int i = 0; i < count; i++) UNROLL for (int v = 0; v < STRIP_VECTORS; v++) sums[i][v] = held[i][v];
}

// The tiles share out the lines to read ahead, so that memory is not left idle.
INLINE void multiply_panel(enum format format, struct panel panel, const struct rounded *inputs, int count,
                           floats sums[][STRIP_VECTORS], struct ahead *ahead, int lines) {
    for (int first = 0, tiles = CEIL_DIV(count, TILE_INPUTS); tiles > 0; tiles--) {
        const int height = CEIL_DIV(count - first, tiles), share = CEIL_DIV(lines, tiles);
#define CASE(n) case n: multiply_tile(format, panel, inputs + first, count, n, sums + first, ahead, share); break;
        switch (height) {
            CASE(2) CASE(3) CASE(4)
#if TILE_INPUTS == 6
            CASE(5) CASE(6)
#endif
        }
#undef CASE
        first += height, lines -= share;
    }
}

INLINE void multiply_strips(const struct rows *rows, enum format format) {
    const struct matrix matrix = *rows->product->matrix, *m = &matrix;
    const int blocks = m->columns / BLOCK, panel_blocks = PANEL_BLOCKS * STEPS / steps_of(format);
    const int group_shift = __builtin_ctz(m->group_size / BLOCK), count = rows->product->count;
    struct factors factors[STRETCH_BLOCKS * STRIP_VECTORS];
    words codes[PANEL_BLOCKS * STRIP_VECTORS * STEPS];
    floats sums[MOST_INPUTS][STRIP_VECTORS];
    struct ahead ahead = start_reading(m, format, rows->first, STRIP_ROWS);
    for (int row = rows->first; row < rows->end; row += STRIP_ROWS) {
        const int lines = row + STRIP_ROWS < rows->end ? STRIP_ROWS * block_bytes(format) / CACHE_LINE : 0;
        memset(sums, 0, count * sizeof sums[0]);
        for (int first = 0; first < blocks; first += panel_blocks) {
            if (first % STRETCH_BLOCKS == 0) read_factors(rows->product->matrix, row, first, STRIP_VECTORS, factors);
            const struct panel panel = {codes, factors + (first % STRETCH_BLOCKS >> group_shift) * STRIP_VECTORS,
                                        MIN(panel_blocks, blocks - first), group_shift};
            read_factors_ahead(&ahead, m, row + STRIP_ROWS, STRIP_ROWS, first);
            unpack_panel(m, format, row, first, panel.blocks, codes);
            multiply_panel(format, panel, rows->inputs + first * count, count, sums, &ahead, lines);
        }
        for (int i = 0; i < count; i++)
            UNROLL for (int v = 0; v < STRIP_VECTORS; v++) write_sums(rows->product, i, row + v * LANES, sums[i][v]);
    }
}

void multiply_panels(const struct rows *rows) {
    switch (rows->product->matrix->format) {
#define CASE(format) case format: multiply_strips(rows, format); break;
        CASE(AFFINE4) CASE(AFFINE8) CASE(MXFP4)
#undef CASE
    }
}
