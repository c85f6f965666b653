// A whole step as a list of ops, run by one call. Through MLX, each of its hundreds of small operations would cost a
// hand-over between threads. program.py mirrors the structures, and architecture/ops.py says what each op computes.
#pragma once

#include <math.h>

#include "kernels.h"
#include "simd.h"

#define MAX_EXPERTS 4096  // Their matrices are listed on the stack.

// One sequence's part of a batch.
struct sequence {
    float *const *buffers;  // Two for each layer.
    int64_t past, capacity;
    int32_t first, length;  // Among the batch's tokens.
};

struct batch {
    const struct sequence *sequences;
    const int32_t *sequence_of, (*positions)[3];  // For each token. An image's differ by row and column.
    float *stream, *scratch;
    int32_t count, tokens;
    int32_t drafted;  // If so, recurrent state is left as it is.
};

// A row for each token. Both figures are in floats for one token, so that a list of ops suits a batch of any size.
struct buffer {
    int64_t offset;  // In the scratch, or -1 for the residual stream.
    int64_t width;
};

struct op {
    void (*run)(const void *arguments, const struct batch *batch);
    const void *arguments;
};

struct norm {
    const float *weights;  // May be null, where a norm is optional.
    float epsilon;
};

struct norm_op {
    struct buffer input, output;
    struct norm norm;
};

struct project_op {
    struct buffer input, output;
    const struct matrix *matrices;
    int32_t count;
};

// Of swiglu, whose input is gates and then values, and of add.
struct pointwise_op {
    struct buffer input, output;
};

struct attention_op {
    struct buffer input, queries, output;
    struct norm query_norm, key_norm;
    const float *frequencies;
    struct heads heads;
    float gain;
    int32_t layer, pairs, gated;
    int32_t sections[2];  // How many pairs follow an image's rows, and its columns.
};

struct delta_op {
    struct buffer input, queries, keys, values, decays, strengths, output;
    struct norm norm;
    const float *convolution;  // (taps, channels)
    const float *log_rates, *step_bias;
    int32_t layer, taps, key_heads, value_heads, key_size, value_size;
};

struct experts_op {
    struct buffer input, scores, shared, output;  // `shared` has no width if there is no such expert.
    struct buffer choices, gathered, projected, inner;  // Each is as wide as it is for one expert, times `chosen`.
    struct matrix gate, up, down;                       // The first of each stack.
    int32_t count, chosen, renormalises;
};

EXPORT void lf_run(const struct op *ops, int count, const struct batch *batch);
EXPORT void lf_norm_op(const void *op, const struct batch *batch);
EXPORT void lf_project_op(const void *op, const struct batch *batch);
EXPORT void lf_swiglu_op(const void *op, const struct batch *batch);
EXPORT void lf_add_op(const void *op, const struct batch *batch);
EXPORT void lf_attention_op(const void *op, const struct batch *batch);
EXPORT void lf_delta_op(const void *op, const struct batch *batch);
EXPORT void lf_experts_op(const void *op, const struct batch *batch);

typedef void stage(const void *op, const struct batch *batch, size_t token);
void each_token(stage *run, const void *op, const struct batch *batch);

// Input and output may be the same.
void scale_to_length(const float *input, int size, float length, float epsilon, float *output);
void rms_norm(const float *input, struct norm norm, int size, float *output);
void swiglu(const float *gates, const float *values, size_t size, float *output);

INLINE float *row_in(const struct batch *batch, struct buffer buffer, size_t token) {
    return (buffer.offset < 0 ? batch->stream : batch->scratch + buffer.offset * batch->tokens) + token * buffer.width;
}

INLINE floats sigmoids(floats x) {
    const floats small = decay(-larger(x, -x));
    return choose(x < 0.0f, small, splat(1)) / (1 + small);
}

INLINE float sigmoid(float x) { return 1 / (1 + expf(-x)); }
