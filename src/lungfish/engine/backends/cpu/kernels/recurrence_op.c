// All of a recurrent layer between its projections: the convolution, the recurrence and the gated norm.
#include <stdbool.h>

#include "step.h"

#define LENGTH_EPSILON 1e-6f

static bool is_delta(const struct recurrence_op *op) { return op->raw_strengths.width; }

// The convolution's input at a place in a sequence's new tokens. Those before the first are in its state.
static float *input_at(const struct recurrence_op *op, const struct batch *batch, const struct sequence *s, int at) {
    if (at >= 0) return row_in(batch, op->channels, s->first + at);
    return (float *)s->arrays[op->slot] + (size_t)(op->taps - 1 + at) * op->channels.width;
}

static void convolve(const struct recurrence_op *op, const float **inputs, int first, int count, float *output) {
    const size_t channels = op->channels.width;
    for (int i = 0; i < count; i += LANES) {
        floats sum = op->convolution_bias ? load(op->convolution_bias + first + i) : splat(0);
        for (int tap = 0; tap < op->taps; tap++)
            sum += load(inputs[tap] + first + i) * load(op->convolution + tap * channels + first + i);
        store(output + i, sum * sigmoids(sum));
    }
}

static void prepare(const void *arguments, const struct batch *batch, size_t token) {
    const struct recurrence_op *op = arguments;
    const struct sequence *sequence = sequence_of(batch, token);
    const float *inputs[op->taps];
    for (int tap = 0; tap < op->taps; tap++)
        inputs[tap] = input_at(op, batch, sequence, (int)token - sequence->first - (op->taps - 1) + tap);

    const bool delta = is_delta(op);
    const int width = op->queries.width, size = op->key_size;
    float *queries = row_in(batch, op->queries, token), *keys = row_in(batch, op->keys, token);
    convolve(op, inputs, delta ? 0 : op->values.width + width, width, queries);
    convolve(op, inputs, delta ? width : op->values.width, width, keys);
    convolve(op, inputs, delta ? 2 * width : 0, op->values.width, row_in(batch, op->values, token));
    for (int at = 0; delta && at < width; at += size) {
        scale_to_length(queries + at, size, 1 / sqrtf(size), LENGTH_EPSILON, queries + at);
        scale_to_length(keys + at, size, 1, LENGTH_EPSILON, keys + at);
    }

    for (int head = 0; head < op->value_heads; head++) {
        const float raw = row_in(batch, op->steps, token)[head] + op->step_bias[head];
        float step = fmaxf(raw, 0) + log1pf(expf(-fabsf(raw)));
        if (!delta) step = fminf(fmaxf(step, op->step_limits[0]), op->step_limits[1]);
        row_in(batch, op->decays, token)[head] = expf(-expf(op->log_rates[head]) * step);
        const float strength = delta ? sigmoid(row_in(batch, op->raw_strengths, token)[head]) : step;
        row_in(batch, op->strengths, token)[head] = strength;
    }
}

static void finish_delta(const void *arguments, const struct batch *batch, size_t token) {
    const struct recurrence_op *op = arguments;
    float *output = row_in(batch, op->output, token);
    for (int at = 0; at < op->output.width; at += op->value_size)
        rms_norm(output + at, op->norm, op->value_size, output + at);
    swiglu(row_in(batch, op->gates, token), output, op->output.width, output);
}

static void finish_state_space(const void *arguments, const struct batch *batch, size_t token) {
    const struct recurrence_op *op = arguments;
    const float *values = row_in(batch, op->values, token);
    float *output = row_in(batch, op->output, token);
    for (int i = 0; i < op->output.width; i += LANES)
        store(output + i, load(output + i) + op->skip[i / op->value_size] * load(values + i));
    swiglu(row_in(batch, op->gates, token), output, op->output.width, output);
    for (int at = 0, size = op->output.width / op->key_heads; at < op->output.width; at += size)
        rms_norm(output + at, (struct norm){op->norm.weights + at, op->norm.epsilon}, size, output + at);
}

void lf_recurrence_op(const void *arguments, const struct batch *batch) {
    const struct recurrence_op *op = arguments;
    each_token(prepare, op, batch);
    struct recurrent_state states[batch->count];
    for (int i = 0; i < batch->count; i++) {
        const struct sequence *s = &batch->sequences[i];
        // Oldest first, so that none is overwritten before it has moved.
        for (int at = 1 - op->taps; at < 0 && !batch->drafted; at++)
            memcpy(input_at(op, batch, s, at), input_at(op, batch, s, s->length + at),
                   op->channels.width * sizeof(float));
        float *matrices = s->arrays[op->slot + 1];
        states[i] = (struct recurrent_state){matrices, batch->drafted ? NULL : matrices, s->first, s->length};
    }
    const struct recurrence inputs = {
        row_in(batch, op->queries, 0), row_in(batch, op->keys, 0),      row_in(batch, op->values, 0),
        row_in(batch, op->decays, 0),  row_in(batch, op->strengths, 0), op->key_heads,
        op->value_heads,               op->key_size,                    op->value_size,
        .corrects = is_delta(op)};
    lf_recur(&inputs, states, batch->count, row_in(batch, op->output, 0));
    each_token(is_delta(op) ? finish_delta : finish_state_space, op, batch);
}
