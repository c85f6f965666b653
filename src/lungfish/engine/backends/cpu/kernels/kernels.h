// The library's kernels. native.py mirrors the structures. Activations are float32, and nothing allocates.
//
// Each result is summed in an order that depends only on the model's sizes, so a token's logits and state are the
// same to the bit in any batch, after any chunking and on any number of threads.
#pragma once

#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

#define COLUMN_STEP 16     // A matrix's columns are a multiple of this,
#define MAX_COLUMNS 65536  // and no more than this, since a few rows are unpacked on the stack.

enum format { FLOAT32, BFLOAT16, FLOAT16, AFFINE2, AFFINE3, AFFINE4, AFFINE5, AFFINE6, AFFINE8, MXFP4 };

// Weights as MLX lays them out, a row for each output.
struct matrix {
    const uint8_t *weights;
    const void *scales;  // For each group: a float, or for MXFP4 an exponent byte.
    const void *minima;  // For each affine group: what code 0 stands for.
    const float *bias;   // May be null.
    int32_t format, rows, columns, group_size;
    int32_t scale_format;  // Of affine scales and minima: one of the first three.
};

struct product {
    const struct matrix *matrix;
    const float *input;
    int count;
    float *output;
    size_t stride;  // From one input's results to the next one's.
};

// One sequence's keys and values in one layer, each (kv_heads, capacity, head_size).
struct attention_state {
    void *keys, *values;
    int64_t past, capacity;
    int32_t first, length;  // Of its new tokens, among those of all the sequences.
    const float *key_scales, *key_minima, *value_scales, *value_minima;  // If they are quantised.
    int64_t start;   // The position of the arrays' first token.
    int32_t mutual;  // Whether its new tokens also see the later ones.
};

struct heads {
    int32_t query, kv, size;  // The size is a multiple of 8.
    float scale;
    int32_t format, group_size;  // Of keys and values: FLOAT32, or an affine format.
    int32_t window;              // The most tokens that a query sees, or 0 for all.
    int32_t rotated;     // If not 0, values are latents and keys have this size. A query faces one and then the other.
    const float *sinks;  // For each query head. May be null.
};

// A recurrence's inputs, each (tokens, heads, ...).
struct recurrence {
    const float *queries, *keys, *values, *decays, *strengths;
    int32_t key_heads, value_heads;
    int32_t key_size, value_size;  // Multiples of COLUMN_STEP.
    int32_t corrects;              // Whether what a key recalls is first taken from its value: the gated delta rule.
};

// One sequence's matrices, (value_heads, value_size, key_size). Before and after may be the same, or after null.
struct recurrent_state {
    const float *before;
    float *after;
    int32_t first, length;
};

// Floats by (sequence, head, token, ...). The last axis has no gaps, and a stride of 0 repeats.
struct strided {
    const float *start;
    int64_t sequence, head, token;
};

// The mask is added to the scores. Its last axis is the keys, and its start may be null.
struct encoder_attention {
    struct strided queries, keys, values, mask;
    struct heads heads;
    int32_t sequences, query_count, key_count;
};

// A function of each row of floats. Only norms have the last three, and their weights and bias may be null.
struct rowwise {
    const float *input;
    float *output;
    int32_t rows, size;
    const float *weights, *bias;
    float epsilon;
};

// RoPE in place, for `count` heads of each token. A pair is an element of each half of a head.
struct rotation {
    float *heads;
    const float *cosines, *sines;  // (tokens, pairs)
    int32_t tokens, stride, count, pairs;
};

// pool.c
EXPORT void lf_start_threads(int count);
int thread_count(void);
void parallel(int tasks, void (*run)(const void *job, int task), const void *job);

// matmul.c: output (count, rows) = input (count, columns) times the matrix transposed, plus its bias.
EXPORT void lf_matmul(const struct matrix *matrix, const float *input, int count, float *output);
void matmul_each(const struct product *products, int n);
void unpack_row(const struct matrix *matrix, int row, float *output);
EXPORT void lf_unpack_rows(const struct matrix *matrix, const uint32_t *rows, int count, float *output);
struct matrix matrix_in_stack(const struct matrix *first, size_t index);

// integer_matmul.c: those of the products whose weights have 4 or 8 bits. It rounds their inputs to 8 bits.
void integer_matmul_each(const struct product *products, int n);

// encoder_matmul.c: the product in float32, summed in an order which is faster for hundreds of inputs. The count is not
// 0. The residual is added, and may be null or the output itself.
EXPORT void lf_encoder_matmul(const struct matrix *matrix, const float *input, int count, const float *residual,
                              float *output);

// attention.c: causal. Queries and output are (tokens, heads, head_size), and the states hold the new tokens.
EXPORT void lf_attend(struct heads heads, const struct attention_state *states, int sequences, const float *queries,
                      float *output);

// encoder_attention.c: not causal. The output is (sequences, queries, heads, head_size).
EXPORT void lf_encoder_attend(const struct encoder_attention *inputs, float *output);

// rowwise.c: input and output may be the same. For an activation, the size is a multiple of COLUMN_STEP.
EXPORT void lf_layer_norm(const struct rowwise *op);
EXPORT void lf_rms_norm(const struct rowwise *op);
EXPORT void lf_gelu(const struct rowwise *op);
EXPORT void lf_gelu_tanh(const struct rowwise *op);
EXPORT void lf_rotate(const struct rotation *op);

// recurrence.c: the output is shaped like the values.
EXPORT void lf_recur(const struct recurrence *inputs, const struct recurrent_state *states, int sequences,
                     float *output);
