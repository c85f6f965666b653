// Multiplies rows of 4-bit or 8-bit weights by rounded inputs. The weights stay as MLX lays them out, and are transposed
// as they are read, so that each lane is one row and no sum has to cross lanes. For a few inputs that happens in
// registers. For more, a panel is unpacked once and stays in the cache.
//
// A block's dot product is an exact integer, and blocks are added in order. So nothing depends on the other inputs.
#include "dot.h"
#include "integer_matmul.h"

#define STEPS (BLOCK / 4)        // A lane takes four columns at a time.
#define SPAN_BLOCKS (LANES / 4)  // Of 4-bit codes, that fill a vector.
#ifndef PANEL_BLOCKS
#define PANEL_BLOCKS 16
#endif
#ifndef FEW_INPUTS
#define FEW_INPUTS (REGISTERS == 32 ? 4 : 2)
#endif
#ifndef TILE_INPUTS
#define TILE_INPUTS (REGISTERS == 32 ? 6 : 4)
#endif
#define FP4_OFFSET 12  // Makes twice an FP4 value an unsigned code.
#define LINE 64
#ifndef LEAD
#define LEAD 4096
#endif
#define FACTORS_LEAD (LEAD / 16)

// Where bytes are too large to be codes, their nibbles are multiplied apart.
INLINE int planes_of(enum format format) { return format == AFFINE8 && LARGEST_CODE < 255 ? 2 : 1; }

// How many steps a partial sum can take without overflowing.
INLINE int run_of(enum format format) { return SHORT_SUMS && format == MXFP4 ? STEPS / 2 : STEPS; }

INLINE int groups_of(const struct matrix *m) { return m->columns >> __builtin_ctz(m->group_size); }

// One group of a vector of rows. A weight is its code times the scale, plus the minimum.
struct factors {
    floats scale, minimum;
};

// Each vector gets a word from each of LANES rows. The reading may run on into the next rows, but not past `end`.
INLINE void read_square(floats square[LANES], const uint8_t *from, size_t stride, const uint8_t *end) {
    floats padded[LANES];
    if (__builtin_expect(end - from < (ptrdiff_t)((LANES - 1) * stride + sizeof(floats)), 0)) {
        memset(padded, 0, sizeof padded);
        ROLLED for (ptrdiff_t r = 0, left = end - from; r < LANES && left > 0; r++, left -= stride)
            memcpy(&padded[r], from + r * stride, MIN((size_t)left, sizeof(floats)));
        from = (const uint8_t *)padded, stride = sizeof(floats);
    }
    UNROLL_LANES for (int r = 0; r < LANES; r++, from += stride) {
        __asm__("" : "+r"(from));  // Or the compiler keeps a pointer for each row, and runs out of registers.
        square[r] = load(from);
    }
    transpose(square);
}

INLINE floats factor_in(floats word, enum format format, int place) {
    switch (format) {
    case FLOAT32: return word;
    case BFLOAT16: return (floats)(place ? (words)word & 0xffff0000 : (words)word << 16);
    case FLOAT16: return from_halves((words)word >> 16 * place);
    default: return (floats)(((words)word >> 8 * place & 0xff) << 23) * 0.5f;
    }
}

// Writes every `step`th vector.
INLINE void read_factors_as(const struct matrix *m, enum format format, const uint8_t *factors, size_t row, floats *to,
                            int step) {
    const int groups = groups_of(m), bytes = format == MXFP4 ? 1 : bits_of(format) / 8, per_word = 4 / bytes;
    const size_t stride = groups * bytes;
    for (int first = 0; first < groups; first += LANES * per_word) {
        floats square[LANES];
        read_square(square, factors + row * stride + first * bytes, stride, factors + m->rows * stride);
        UNROLL_LANES for (int i = 0; i < LANES; i++)
            if (first + i * per_word < groups)
                UNROLL for (int place = 0; place < per_word; place++, to += step) *to = factor_in(square[i], format, place);
    }
}

// For some vectors of rows, by group and then by vector. It writes up to SPARE_GROUPS past the last.
#define SPARE_GROUPS 3
static void read_factors(const struct matrix *m, size_t row, int vectors, struct factors *to) {
    for (int v = 0; v < vectors; v++, row += LANES, to++) {
        if (m->format == MXFP4) {
            read_factors_as(m, MXFP4, m->scales, row, &to->scale, 2 * vectors);
            for (int g = 0; g < groups_of(m); g++) to[g * vectors].minimum = to[g * vectors].scale * -FP4_OFFSET;
            continue;
        }
        ROLLED for (int minima = 0; minima < 2; minima++) switch (m->scale_format) {
#define CASE(format) \
    case format: read_factors_as(m, format, minima ? m->minima : m->scales, row, (floats *)to + minima, 2 * vectors); break;
            CASE(FLOAT32) CASE(BFLOAT16) CASE(FLOAT16)
#undef CASE
        }
    }
}

// A span's words, of which a block takes as many as a code has bits. Those past the end of the rows are never used.
INLINE void read_span(const struct matrix *m, enum format format, size_t row, int block, floats packed[2 * LANES]) {
    const size_t stride = row_bytes(m, format);
    UNROLL for (int word = 0; word < SPAN_BLOCKS * bits_of(format); word += LANES)
        read_square(packed + word, m->weights + row * stride + 4 * (block * bits_of(format) + word), stride,
                    m->weights + m->rows * stride);
}

// Of one block: STEPS vectors for each plane.
INLINE void unpack_block(enum format format, const floats *packed, words *codes) {
    static const uint8_t fp4_codes[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    const int count = bits_of(format);
    UNROLL for (int i = 0; i < planes_of(format) * STEPS; i++) {
        codes[i] = (words)packed[i % count];
        if (count < planes_of(format) * STEPS) codes[i] = codes[i] >> i / count * 4 & 0x0f0f0f0f;
        if (format == MXFP4) codes[i] = look_up_bytes(fp4_codes, codes[i]);
    }
}

// Adds one block to the sums of a few inputs, for each of a few vectors of rows.
INLINE void multiply_block(enum format format, int vectors, const words *codes, const struct factors *factors,
                           const struct rounded *inputs, int count, floats sums[][STRIP_VECTORS]) {
    const int steps = planes_of(format) * STEPS;
    ints dots[TILE_INPUTS][STRIP_VECTORS];
    UNROLL for (int first = 0; first < steps; first += run_of(format)) {
        ints partial[TILE_INPUTS][STRIP_VECTORS] = {0};
        UNROLL for (int step = first; step < first + run_of(format); step++)
            UNROLL for (int i = 0; i < count; i++) {
                uint32_t four;
                memcpy(&four, inputs[i].codes + step % STEPS * 4, sizeof four);
                UNROLL for (int v = 0; v < vectors; v++)
                    partial[i][v] = add_products(partial[i][v], codes[v * steps + step], (words){0} + four);
            }
        UNROLL for (int i = 0; i < count; i++)
            UNROLL for (int v = 0; v < vectors; v++)
                dots[i][v] = total(partial[i][v]) * (first < STEPS ? 1 : 16) + (first ? dots[i][v] : (ints){0});
    }
    UNROLL for (int i = 0; i < count; i++)
        UNROLL for (int v = 0; v < vectors; v++) {
            const floats sum = multiply_add(factors[v].minimum, splat(inputs[i].sum), sums[i][v]);
            sums[i][v] = multiply_add(to_floats((words)dots[i][v]), factors[v].scale * inputs[i].scale, sum);
        }
}

// Rows side by side defeat the processor's own prefetching, so the next ones are asked for, in the order of memory.
INLINE void read_ahead(const void *from, size_t bytes) {
    UNROLL for (size_t at = 0; at < bytes; at += LINE) __builtin_prefetch((const uint8_t *)from + at);
}

INLINE void read_factors_ahead(const struct matrix *m, size_t row, int rows) {
    const size_t stride = groups_of(m) * scale_bytes(m);
    read_ahead((const uint8_t *)m->scales + row * stride + FACTORS_LEAD, rows * stride);
    if (m->minima) read_ahead((const uint8_t *)m->minima + row * stride + FACTORS_LEAD, rows * stride);
}

INLINE void write_results(const struct product *p, int row, int vectors, int count, floats sums[][STRIP_VECTORS]) {
    const struct matrix *m = p->matrix;
    const int rows = MIN(vectors * LANES, m->rows - row);
    for (int i = 0; i < count; i++) {
        float *output = p->output + i * p->stride + row;
        if (rows == vectors * LANES) UNROLL for (int v = 0; v < vectors; v++) store(output + v * LANES, sums[i][v]);
        else memcpy(output, sums[i], rows * sizeof(float));
        if (m->bias) for (int r = 0; r < rows; r++) output[r] += m->bias[row + r];
    }
}

INLINE void stream_rows(const struct product *p, enum format format, const struct rounded *inputs, int count,
                        int first_row, int end_row) {
    const struct matrix matrix = *p->matrix, *m = &matrix;
    const int blocks = m->columns / BLOCK, group_shift = __builtin_ctz(m->group_size / BLOCK);
    const size_t block_bytes = LANES * 4 * bits_of(format);
    struct factors factors[groups_of(m) + SPARE_GROUPS];
    read_ahead(m->weights + first_row * row_bytes(m, format), LANES * row_bytes(m, format) + LEAD);
    for (int row = first_row; row < end_row; row += LANES) {
        const size_t next = row + LANES < end_row ? row + LANES : row;
        const uint8_t *ahead = m->weights + next * row_bytes(m, format) + LEAD;
        read_factors_ahead(m, next, LANES);
        read_factors(m, row, 1, factors);
        floats sums[FEW_INPUTS][STRIP_VECTORS] = {0}, results[FEW_INPUTS][STRIP_VECTORS];
        for (int span = 0; span < blocks; span += SPAN_BLOCKS) {
            floats packed[2 * LANES];
            read_span(m, format, row, span, packed);
            UNROLL for (int i = 0; i < SPAN_BLOCKS; i++) {
                const int b = span + i;
                if (b == blocks) break;
                words codes[2 * STEPS];
                read_ahead(ahead + b * block_bytes, block_bytes);
                unpack_block(format, packed + i * bits_of(format), codes);
                multiply_block(format, 1, codes, factors + (b >> group_shift), inputs + b * count, count, sums);
            }
        }
        UNROLL for (int i = 0; i < count; i++) results[i][0] = sums[i][0];
        write_results(p, row, 1, count, results);
    }
}

// Some blocks of a strip of rows.
struct panel {
    const words *codes;
    const struct factors *factors;  // Of its first block, which starts a group.
    int blocks, group_shift;
};

// `ahead` is read ahead, by `lines` for each block.
INLINE void multiply_tile(enum format format, struct panel panel, const struct rounded *inputs, size_t stride, int count,
                          floats sums[][STRIP_VECTORS], const uint8_t *ahead, int lines) {
    floats held[TILE_INPUTS][STRIP_VECTORS];
    UNROLL for (int i = 0; i < count; i++) UNROLL for (int v = 0; v < STRIP_VECTORS; v++) held[i][v] = sums[i][v];
    for (int b = 0; b < panel.blocks; b++) {
        ROLLED for (int line = 0; line < lines; line++, ahead += LINE) __builtin_prefetch(ahead);
        multiply_block(format, STRIP_VECTORS, panel.codes + b * STRIP_VECTORS * planes_of(format) * STEPS,
                       panel.factors + (b >> panel.group_shift) * STRIP_VECTORS, inputs + b * stride, count, held);
    }
    UNROLL for (int i = 0; i < count; i++) UNROLL for (int v = 0; v < STRIP_VECTORS; v++) sums[i][v] = held[i][v];
}

INLINE void multiply_panel(enum format format, struct panel panel, const struct rounded *inputs, int count,
                           floats sums[][STRIP_VECTORS], const uint8_t *ahead) {
    int lines_left = STRIP_ROWS * 4 * bits_of(format) / LINE;
    for (int first = 0, tiles = CEIL_DIV(count, TILE_INPUTS); tiles > 0; tiles--) {
        const int height = CEIL_DIV(count - first, tiles), lines = CEIL_DIV(lines_left, tiles);
#define CASE(n) case n: multiply_tile(format, panel, inputs + first, count, n, sums + first, ahead, lines); break;
        switch (height) {
            CASE(2) CASE(3) CASE(4)
#if TILE_INPUTS == 6
            CASE(5) CASE(6)
#endif
        }
#undef CASE
        first += height, lines_left -= lines, ahead += lines * panel.blocks * LINE;
    }
}

INLINE void multiply_strip(const struct product *p, enum format format, const struct rounded *inputs, size_t row,
                           size_t next_row) {
    const struct matrix matrix = *p->matrix, *m = &matrix;
    const int blocks = m->columns / BLOCK, group_shift = __builtin_ctz(m->group_size / BLOCK), count = p->count;
    const int steps = planes_of(format) * STEPS, panel_blocks = PANEL_BLOCKS / planes_of(format);
    struct factors factors[(groups_of(m) + SPARE_GROUPS) * STRIP_VECTORS];
    words codes[PANEL_BLOCKS * STRIP_VECTORS * STEPS];
    floats sums[MOST_INPUTS][STRIP_VECTORS];
    memset(sums, 0, count * sizeof sums[0]);
    read_factors_ahead(m, next_row, STRIP_ROWS);
    read_factors(m, row, STRIP_VECTORS, factors);

    for (int first = 0; first < blocks; first += panel_blocks) {
        const struct panel panel = {codes, factors + (first >> group_shift) * STRIP_VECTORS,
                                    MIN(panel_blocks, blocks - first), group_shift};
        ROLLED for (int v = 0; v < STRIP_VECTORS; v++)
            for (int span = 0; span < panel.blocks; span += SPAN_BLOCKS) {
                floats packed[2 * LANES];
                read_span(m, format, row + v * LANES, first + span, packed);
                UNROLL for (int i = 0; i < SPAN_BLOCKS; i++)
                    unpack_block(format, packed + i * bits_of(format), codes + ((span + i) * STRIP_VECTORS + v) * steps);
            }
        const uint8_t *ahead = m->weights + next_row * row_bytes(m, format) + LEAD + first * STRIP_ROWS * 4 * bits_of(format);
        multiply_panel(format, panel, inputs + (size_t)first * count, count, sums, ahead);
    }
    write_results(p, row, STRIP_VECTORS, count, sums);
}

INLINE void multiply_as(const struct product *p, enum format format, const struct rounded *inputs, int first_row,
                        int end_row) {
    switch (p->count) {
#define CASE(n) case n: stream_rows(p, format, inputs, n, first_row, end_row); break;
        CASE(1) CASE(2)
#if FEW_INPUTS == 4
        CASE(3) CASE(4)
#endif
#undef CASE
    default:
        read_ahead(p->matrix->weights + first_row * row_bytes(p->matrix, format), STRIP_ROWS * row_bytes(p->matrix, format) + LEAD);
        for (int row = first_row; row < end_row; row += STRIP_ROWS)
            multiply_strip(p, format, inputs, row, row + STRIP_ROWS < end_row ? row + STRIP_ROWS : row);
    }
}

void multiply_integer_rows(const struct product *product, const struct rounded *inputs, int first_row, int end_row) {
    switch (product->matrix->format) {
#define CASE(format) case format: multiply_as(product, format, inputs, first_row, end_row); break;
        CASE(AFFINE4)
#ifndef MORE
CASE(AFFINE8) CASE(MXFP4)
#endif
#undef CASE
    }
}
