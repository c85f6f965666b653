// What integer_matmul.c, which rounds inputs and shares out the work, hands to integer_rows.c, which multiplies.
#pragma once

#include "formats.h"

#define BLOCK 32         // Columns whose inputs share a scale. Every group of weights is a whole number of them.
#define MOST_INPUTS 192  // Of one call, whose sums are on the stack.
#define STRIP_VECTORS 2
#define STRIP_ROWS (STRIP_VECTORS * LANES)

// Inputs are codes times the scale. For 4-bit weights the even columns come first, since those are the low nibbles.
struct rounded {
    int8_t codes[BLOCK];
    float scale, sum;
};

// `inputs` has the product's own, rounded: the first block of each, then the second of each, and so on.
void multiply_integer_rows(const struct product *product, const struct rounded *inputs, int first_row, int end_row);
