// All of an attention layer between its projections: norms, rotation, the append to KV, attention and the gate.
#include "step.h"

static void rotate(const struct attention_op *op, struct norm norm, const float *turns, const float *from, float *to) {
    if (norm.weights) rms_norm(from, norm, op->heads.size, to);
    else memcpy(to, from, op->heads.size * sizeof(float));
    const float *cosines = turns, *sines = turns + op->pairs;
    for (int i = 0; i < op->pairs; i++) {
        const float a = to[i], b = to[op->pairs + i];
        to[i] = a * cosines[i] - b * sines[i];
        to[op->pairs + i] = a * sines[i] + b * cosines[i];
    }
}

static void place(const void *arguments, const struct batch *batch, size_t token) {
    const struct attention_op *op = arguments;
    const struct heads h = op->heads;
    float turns[2 * op->pairs];
    for (int i = 0; i < op->pairs; i++) {
        const int axis = i % 3 && i < 3 * op->sections[i % 3 - 1] ? i % 3 : 0;
        const float angle = batch->positions[token][axis] * op->frequencies[i];
        turns[i] = op->gain * cosf(angle), turns[op->pairs + i] = op->gain * sinf(angle);
    }

    const float *from = row_in(batch, op->input, token);
    for (int head = 0; head < h.query; head++, from += (1 + op->gated) * h.size)
        rotate(op, op->query_norm, turns, from, row_in(batch, op->queries, token) + head * h.size);
    const struct sequence *sequence = &batch->sequences[batch->sequence_of[token]];
    float *keys = sequence->buffers[2 * op->layer], *values = sequence->buffers[2 * op->layer + 1];
    for (int head = 0; head < h.kv; head++, from += h.size) {
        const size_t to = (head * sequence->capacity + sequence->past + token - sequence->first) * h.size;
        rotate(op, op->key_norm, turns, from, keys + to);
        memcpy(values + to, from + h.kv * h.size, h.size * sizeof(float));
    }
}

// A gated head's size is a multiple of COLUMN_STEP.
static void gate(const void *arguments, const struct batch *batch, size_t token) {
    const struct attention_op *op = arguments;
    const int size = op->heads.size;
    for (int head = 0; head < op->heads.query; head++) {
        const float *gates = row_in(batch, op->input, token) + (2 * head + 1) * size;
        float *output = row_in(batch, op->output, token) + head * size;
        for (int i = 0; i < size; i += LANES) store(output + i, load(output + i) * sigmoids(load(gates + i)));
    }
}

void lf_attention_op(const void *arguments, const struct batch *batch) {
    const struct attention_op *op = arguments;
    each_token(place, op, batch);
    struct attention_state states[batch->count];
    for (int i = 0; i < batch->count; i++) {
        const struct sequence *s = &batch->sequences[i];
        states[i] = (struct attention_state){.keys = s->buffers[2 * op->layer], .values = s->buffers[2 * op->layer + 1],
                                   .past = s->past, .capacity = s->capacity, .first = s->first, .length = s->length};
    }
    lf_attend(op->heads, states, batch->count, row_in(batch, op->queries, 0), row_in(batch, op->output, 0));
    if (op->gated) each_token(gate, op, batch);
}
