// All of a gated delta layer between its projections: the convolution, the recurrence and the gated norm.
// A row of the input is the convolution's channels, then the output's gates, the strengths and the steps.
#include "step.h"

#define LENGTH_EPSILON 1e-6f

static int channels_of(const struct delta_op *op) { return 2 * op->queries.width + op->values.width; }

// The convolution's input at a place in a sequence's new tokens. Those before the first are in its state.
static const float *input_at(const struct delta_op *op, const struct batch *batch, const struct sequence *s, int at) {
    if (at >= 0) return row_in(batch, op->input, s->first + at);
    return s->buffers[2 * op->layer] + (size_t)(op->taps - 1 + at) * channels_of(op);
}

static void convolve(const struct delta_op *op, const float **inputs, int first, int count, float *output) {
    const size_t channels = channels_of(op);
    for (int i = 0; i < count; i += LANES) {
        floats sum = splat(0);
        for (int tap = 0; tap < op->taps; tap++)
            sum += load(inputs[tap] + first + i) * load(op->convolution + tap * channels + first + i);
        store(output + i, sum * sigmoids(sum));
    }
}

static void prepare(const void *arguments, const struct batch *batch, size_t token) {
    const struct delta_op *op = arguments;
    const struct sequence *sequence = &batch->sequences[batch->sequence_of[token]];
    const float *inputs[op->taps];
    for (int tap = 0; tap < op->taps; tap++)
        inputs[tap] = input_at(op, batch, sequence, (int)token - sequence->first - (op->taps - 1) + tap);

    const int width = op->queries.width, size = op->key_size;
    float *queries = row_in(batch, op->queries, token), *keys = row_in(batch, op->keys, token);
    convolve(op, inputs, 0, width, queries);
    convolve(op, inputs, width, width, keys);
    convolve(op, inputs, 2 * width, op->values.width, row_in(batch, op->values, token));
    for (int at = 0; at < width; at += size) {
        scale_to_length(queries + at, size, 1 / sqrtf(size), LENGTH_EPSILON, queries + at);
        scale_to_length(keys + at, size, 1, LENGTH_EPSILON, keys + at);
    }

    const float *strengths = row_in(batch, op->input, token) + channels_of(op) + op->values.width;
    for (int head = 0; head < op->value_heads; head++) {
        const float step = strengths[op->value_heads + head] + op->step_bias[head];
        const float softplus = fmaxf(step, 0) + log1pf(expf(-fabsf(step)));
        row_in(batch, op->decays, token)[head] = expf(-expf(op->log_rates[head]) * softplus);
        row_in(batch, op->strengths, token)[head] = sigmoid(strengths[head]);
    }
}

static void finish(const void *arguments, const struct batch *batch, size_t token) {
    const struct delta_op *op = arguments;
    float *output = row_in(batch, op->output, token);
    for (int at = 0; at < op->output.width; at += op->value_size)
        rms_norm(output + at, op->norm, op->value_size, output + at);
    swiglu(row_in(batch, op->input, token) + channels_of(op), output, op->output.width, output);
}

void lf_delta_op(const void *arguments, const struct batch *batch) {
    const struct delta_op *op = arguments;
    each_token(prepare, op, batch);
    struct delta_state states[batch->count];
    for (int i = 0; i < batch->count; i++) {
        const struct sequence *s = &batch->sequences[i];
        // Oldest first, so that none is overwritten before it has moved.
        for (int kept = 0; kept < op->taps - 1 && !batch->drafted; kept++)
            memcpy(s->buffers[2 * op->layer] + (size_t)kept * channels_of(op),
                   input_at(op, batch, s, s->length - (op->taps - 1) + kept), channels_of(op) * sizeof(float));
        float *matrices = s->buffers[2 * op->layer + 1];
        states[i] = (struct delta_state){matrices, batch->drafted ? NULL : matrices, s->first, s->length};
    }
    const struct recurrence inputs = {
        row_in(batch, op->queries, 0), row_in(batch, op->keys, 0),      row_in(batch, op->values, 0),
        row_in(batch, op->decays, 0),  row_in(batch, op->strengths, 0), op->key_heads,
        op->value_heads,               op->key_size,                    op->value_size};
    lf_recur(&inputs, states, batch->count, row_in(batch, op->output, 0));
    each_token(finish, op, batch);
}
