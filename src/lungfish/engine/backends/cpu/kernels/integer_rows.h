// The steps of a product with 4-bit or 8-bit weights. They stay as MLX lays them out, and are transposed as they are
// read, so that each lane is one row and no sum has to cross lanes.
//
// A block's dot product is an exact integer, and `multiply_block` adds the blocks in order. So a result depends neither
// on the other inputs nor on which kernel took them.
#pragma once

#include "dot.h"
#include "formats.h"

#define BLOCK 32                 // Columns whose inputs share a scale. A group of weights is a whole number of them.
#define STEPS (BLOCK / 4)        // A lane takes four columns at a time.
#define SPAN_BLOCKS (LANES / 4)  // Of 4-bit codes, that fill a vector.
#define STRETCH_BLOCKS 64        // Those whose scales are read together.
#define STRIP_VECTORS 2
#define STRIP_ROWS (STRIP_VECTORS * LANES)
#define FEW_INPUTS (REGISTERS == 32 ? 4 : 2)   // As many as leave registers for a span,
#define TILE_INPUTS (REGISTERS == 32 ? 6 : 4)  // and for a strip's operands.
#define MOST_INPUTS 192                        // Of one call, whose sums are on the stack.
#define CACHE_LINE 64
#define LEAD_BYTES 4096  // How far past the next rows the weights are asked for.

// Inputs are codes times the scale. For 4-bit weights the even columns come first, since those are the low nibbles.
struct rounded {
    int8_t codes[BLOCK];
    float scale, sum;
};

// One group of a vector of rows. A weight is its code times the scale, plus the minimum.
struct factors {
    floats scale, minimum;
};

// Some rows of a product. `inputs` has the first block of each input, then the second of each, and so on.
struct rows {
    const struct product *product;
    const struct rounded *inputs;
    int first, end;
};

// integer_stream.c, for up to FEW_INPUTS, and integer_panel.c for more.
void stream_rows(const struct rows *rows);
void multiply_panels(const struct rows *rows);
// integer_factors.c: those of the stretch that starts at `block`, by group and then by vector of rows.
void read_factors(const struct matrix *m, int row, int block, int vectors, struct factors *to);

INLINE int groups_of(const struct matrix *m) { return m->columns >> __builtin_ctz(m->group_size); }
INLINE int block_bytes(enum format format) { return BLOCK * bits_of(format) / 8; }

// Where bytes are too large to be codes, their low nibbles are multiplied first and then their high ones.
INLINE int steps_of(enum format format) { return format == AFFINE8 && LARGEST_CODE < 255 ? 2 * STEPS : STEPS; }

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

INLINE void read_span(const struct matrix *m, enum format format, int row, int block, floats packed[2 * LANES]) {
    const size_t stride = row_bytes(m, format);
    const uint8_t *from = m->weights + row * stride + block * block_bytes(format);
    UNROLL for (int word = 0; 4 * word < SPAN_BLOCKS * block_bytes(format); word += LANES)
        read_square(packed + word, from + 4 * word, stride, m->weights + m->rows * stride);
}

// One block of a span, as a vector of codes for each step.
INLINE void unpack_block(enum format format, const floats *packed, int block, words *codes) {
    const int count = block_bytes(format) / 4;
    UNROLL_LANES for (int step = 0; step < steps_of(format); step++) {
        words code = (words)packed[block * count + step % count];
        if (count < steps_of(format)) code = code >> step / count * 4 & 0x0f0f0f0f;
        codes[step] = format == MXFP4 ? fp4_codes(code) : code;
    }
}

// Adds one block to the sums of a few inputs, for each of a few vectors of rows.
INLINE void multiply_block(enum format format, int vectors, const words *codes, const struct factors *factors,
                           const struct rounded *inputs, int count, floats sums[][STRIP_VECTORS]) {
    const int run = SHORT_SUMS && format == MXFP4 ? STEPS / 2 : STEPS;  // Steps that cannot overflow a partial sum.
    ints dots[TILE_INPUTS][STRIP_VECTORS] = {0};
    UNROLL for (int first = 0; first < steps_of(format); first += run) {
        __asm__("" : "+r"(inputs));  // Or the compiler keeps the first plane's inputs for the second, on the stack.
        ints partial[TILE_INPUTS][STRIP_VECTORS] = {0};
        UNROLL for (int step = first; step < first + run; step++)
            UNROLL for (int i = 0; i < count; i++) {
                uint32_t four;
                memcpy(&four, inputs[i].codes + step % STEPS * 4, sizeof four);
                UNROLL for (int v = 0; v < vectors; v++)
                    partial[i][v] = add_products(partial[i][v], codes[v * steps_of(format) + step], (words){0} + four);
            }
        UNROLL for (int i = 0; i < count; i++)
            UNROLL for (int v = 0; v < vectors; v++) dots[i][v] += total(partial[i][v]) * (first < STEPS ? 1 : 16);
    }
    UNROLL for (int i = 0; i < count; i++)
        UNROLL for (int v = 0; v < vectors; v++) {
            const floats sum = multiply_add(factors[v].minimum, splat(inputs[i].sum), sums[i][v]);
            sums[i][v] = multiply_add(to_floats((words)dots[i][v]), factors[v].scale * inputs[i].scale, sum);
        }
}

INLINE void write_sums(const struct product *p, int input, int row, floats sums) {
    const struct matrix *m = p->matrix;
    float *output = p->output + input * p->stride + row;
    if (row + LANES <= m->rows) store(output, m->bias ? sums + load(m->bias + row) : sums);
    else ROLLED for (int r = 0; r < m->rows - row; r++) output[r] = m->bias ? sums[r] + m->bias[row + r] : sums[r];
}

// Rows side by side defeat the processor's own prefetching, so the next ones are asked for in the order of memory.
// That is done a little at a time, since a burst stalls the arithmetic and a pause leaves memory idle.
struct ahead {
    const uint8_t *weights;
    size_t factors;  // In bytes, from the start of the scales and of the minima.
};

INLINE void read_weights_ahead(struct ahead *ahead, int lines) {
    for (int line = 0; line < lines; line++, ahead->weights += CACHE_LINE) __builtin_prefetch(ahead->weights);
}

// As far into those of some rows as `block` is into one row.
INLINE void read_factors_ahead(struct ahead *ahead, const struct matrix *m, size_t row, int rows, size_t block) {
    const size_t groups = row * groups_of(m) + (rows * block * BLOCK >> __builtin_ctz(m->group_size));
    for (; ahead->factors < groups * scale_bytes(m) + LEAD_BYTES / 8; ahead->factors += CACHE_LINE) {
        __builtin_prefetch((const uint8_t *)m->scales + ahead->factors);
        if (m->minima) __builtin_prefetch((const uint8_t *)m->minima + ahead->factors);
    }
}

// Asks for the first few rows.
INLINE struct ahead start_reading(const struct matrix *m, enum format format, int row, int rows) {
    const struct row first = row_of(m, format, row);
    struct ahead ahead = {first.weights, first.first_group * scale_bytes(m)};
    read_factors_ahead(&ahead, m, row + rows, rows, 0);
    read_weights_ahead(&ahead, (rows * row_bytes(m, format) + LEAD_BYTES) / CACHE_LINE);
    return ahead;
}
