// A whole step as a list of ops, run by one call. Through MLX, each of its hundreds of small operations would cost a
// hand-over between threads. step.py mirrors the structures, and architecture/ops.py says what each op computes.
#pragma once

#include <math.h>

#include "kernels.h"
#include "simd.h"

#define MAX_EXPERTS 4096  // Their matrices are listed on the stack.

// One sequence's part of a batch.
struct sequence {
    void *const *arrays;  // All its state, in the order of the layers.
    int64_t past, capacity;
    int64_t window_start, window_capacity;  // The positions that a window's arrays have a place for.
    int32_t first, length;                  // Among the batch's tokens.
    int32_t mutual;
};

struct batch {
    const struct sequence *sequences;
    const int32_t *sequence_of, (*positions)[3];  // For each token. An image's differ by row and column.
    float *stream, *layer_inputs, *scratch;
    int32_t count, tokens;
    int32_t drafted;  // If so, recurrent state is left as it is.
};

enum { STREAM = -1, LAYER_INPUTS = -2 };

// Some columns of a matrix. The offset is in floats for one token, so that a list of ops suits a batch of any size.
struct buffer {
    int64_t offset;  // In the scratch, or one of the two above.
    int32_t stride, first;
    int32_t width;    // 0 where a buffer is optional and absent.
    int32_t choices;  // 0 for a row a token. Otherwise each token has so many, and all are sorted by expert.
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
    float scale;
    int32_t adds;
};

struct project_op {
    struct buffer input, output;
    const struct matrix *matrices;
    int32_t count;
};

struct project_heads_op {
    struct buffer input, gathered, output;
    struct matrix stack;
    int32_t heads;
};

struct add_op {
    struct buffer input, output;
};

enum activation { SILU = 1, GELU, CLAMPED, SQUARED_RELU };

struct activate_op {
    struct buffer gate, up, output;
    int32_t activation;
};

struct rotary {
    const float *frequencies;
    float gain;
    int32_t pairs;
    int32_t sections[2];  // How many pairs follow an image's rows, and its columns.
};

struct attention_op {
    struct buffer queries, keys, values;  // The last two are absent in a layer that reads another's.
    struct buffer rotated, output;
    struct norm query_norm, key_norm, value_norm;
    struct rotary rotary;
    struct heads heads;
    int32_t slot, gated;
};

struct latent_attention_op {
    struct buffer absorbed, queries, compressed, joined, output;
    struct norm norm;
    struct rotary rotary;
    struct heads heads;
    int32_t slot;
};

// The gated delta rule, or Mamba 2, which alone has the last three vectors and lacks `raw_strengths`.
struct recurrence_op {
    struct buffer channels, gates, raw_strengths, steps;
    struct buffer queries, keys, values, decays, strengths, output;
    struct norm norm;
    const float *convolution;  // (taps, channels)
    const float *log_rates, *step_bias, *convolution_bias, *skip, *step_limits;
    int32_t slot, taps, key_heads, value_heads, key_size, value_size;
};

// The experts that each token takes.
struct routes {
    struct buffer choices;  // A row for each token.
    int32_t experts, chosen;
};

struct route_op {
    struct buffer scores;
    struct routes routes;
    const float *correction, *gains;  // Either may be null.
    int32_t renormalises;
};

struct gather_op {
    struct buffer input, output;
    struct routes routes;
};

struct project_experts_op {
    struct project_op stacks;  // Its matrices are the first of each.
    struct routes routes;
};

struct combine_op {
    struct buffer results, shared, shared_gate, output;
    struct routes routes;
    int32_t adds;
};

EXPORT void lf_run(const struct op *ops, int count, const struct batch *batch);

typedef void step_op(const void *op, const struct batch *batch);
EXPORT step_op lf_norm_op, lf_project_op, lf_project_heads_op, lf_add_op, lf_activate_op;  // step.c
EXPORT step_op lf_attention_op, lf_latent_attention_op;                                    // attention_op.c
EXPORT step_op lf_recurrence_op;                                                           // recurrence_op.c
EXPORT step_op lf_route_op, lf_gather_op, lf_project_experts_op, lf_combine_op;            // experts_op.c

typedef void stage(const void *op, const struct batch *batch, size_t token);
void each_token(stage *run, const void *op, const struct batch *batch);

// Input and output may be the same.
void scale_to_length(const float *input, int size, float length, float epsilon, float *output);
void rms_norm(const float *input, struct norm norm, int size, float *output);
void swiglu(const float *gates, const float *values, size_t size, float *output);

INLINE float *row_in(const struct batch *batch, struct buffer buffer, size_t row) {
    float *start = buffer.offset == STREAM         ? batch->stream
                   : buffer.offset == LAYER_INPUTS ? batch->layer_inputs
                                                   : batch->scratch + buffer.offset * batch->tokens;
    return start + row * buffer.stride + buffer.first;
}

INLINE const struct sequence *sequence_of(const struct batch *batch, size_t token) {
    return &batch->sequences[batch->sequence_of[token]];
}

INLINE floats sigmoids(floats x) {
    const floats small = decay(-larger(x, -x));
    return choose(x < 0.0f, small, splat(1)) / (1 + small);
}

INLINE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

// (1 + tanh y) / 2 is the sigmoid of 2y.
INLINE floats gelu_tanh(floats x) {
    const float slope = 2 * sqrt(2 / M_PI);
    return x * sigmoids(x * (slope + slope * 0.044715f * x * x));
}
