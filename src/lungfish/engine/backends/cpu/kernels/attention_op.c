// All of an attention layer between its projections: norms, rotation, the append to KV, attention and the gate.
#include "formats.h"
#include "step.h"

#define SMALLEST_SCALE 1e-7f

// A token's cosines, and then its sines.
static void find_turns(const struct rotary *rotary, const int32_t positions[3], float *turns) {
    for (int i = 0; i < rotary->pairs; i++) {
        const int axis = i % 3 && i < 3 * rotary->sections[i % 3 - 1] ? i % 3 : 0;
        const float angle = positions[axis] * rotary->frequencies[i];
        turns[i] = rotary->gain * cosf(angle), turns[rotary->pairs + i] = rotary->gain * sinf(angle);
    }
}

// Pair i is at i * step, and `apart` further on.
INLINE void rotate(float *head, const float *turns, int pairs, int step, int apart) {
    for (int i = 0; i < pairs; i++) {
        const float a = head[i * step], b = head[i * step + apart];
        head[i * step] = a * turns[i] - b * turns[pairs + i];
        head[i * step + apart] = a * turns[pairs + i] + b * turns[i];
    }
}

static void copy_normed(const float *from, struct norm norm, int size, float *to) {
    if (norm.weights) rms_norm(from, norm, size, to);
    else memcpy(to, from, size * sizeof(float));
}

// To the bit as mx.quantize does on a CPU: code 0 is the value farthest from zero, and zero too has a code.
static void quantise(const float *group, int size, int bits, uint8_t *codes, float *scale, float *minimum) {
    const float last_code = (1 << bits) - 1;
    float low = group[0], high = group[0];
    for (int i = 1; i < size; i++) low = MIN(low, group[i]), high = MAX(high, group[i]);
    const bool rises = fabsf(low) > fabsf(high);
    const float edge = rises ? low : high, rough = MAX((high - low) / last_code, SMALLEST_SCALE) * (rises ? 1 : -1);
    const float steps = rintf(edge / rough), step = steps ? edge / steps : rough, start = steps ? edge : 0;
    memset(codes, 0, size * bits / 8);
    for (int i = 0; i < size; i++) {
        const float code = rintf((group[i] - start) / step);
        codes[i * bits / 8] |= (int)(code > 0 ? MIN(code, last_code) : 0) << i * bits % 8;
    }
    *scale = step, *minimum = start;
}

// Keys and values each have this many of a sequence's arrays: floats, or codes with their scales and minima.
static int arrays_in_each(struct heads h) { return h.format == FLOAT32 ? 1 : 3; }

static void append(struct heads h, void *const *arrays, size_t row, const float *head) {
    if (h.format == FLOAT32) {
        memcpy((float *)arrays[0] + row * h.size, head, h.size * sizeof(float));
        return;
    }
    const int bits = bits_of(h.format);
    for (size_t at = 0, group = row * h.size / h.group_size; at < (size_t)h.size; at += h.group_size, group++)
        quantise(head + at, h.group_size, bits, (uint8_t *)arrays[0] + group * h.group_size * bits / 8,
                 (float *)arrays[1] + group, (float *)arrays[2] + group);
}

static struct attention_state state_of(struct heads h, const struct sequence *s, int slot) {
    void *const *keys = s->arrays + slot, *const *values = keys + arrays_in_each(h);
    struct attention_state state = {*keys, *values, s->past, s->capacity, .first = s->first, .length = s->length};
    if (h.rotated) state.keys = *values, state.values = *keys;  // mlx-lm keeps the latents first.
    if (h.window) state.start = s->window_start, state.capacity = s->window_capacity, state.mutual = s->mutual;
    if (h.format != FLOAT32) {
        state.key_scales = keys[1], state.key_minima = keys[2];
        state.value_scales = values[1], state.value_minima = values[2];
    }
    return state;
}

static void attend(struct heads h, int slot, const struct batch *batch, struct buffer queries, struct buffer output) {
    struct attention_state states[batch->count];
    for (int i = 0; i < batch->count; i++) states[i] = state_of(h, &batch->sequences[i], slot);
    lf_attend(h, states, batch->count, row_in(batch, queries, 0), row_in(batch, output, 0));
}

static void place(const void *arguments, const struct batch *batch, size_t token) {
    const struct attention_op *op = arguments;
    const struct heads h = op->heads;
    const int pairs = op->rotary.pairs;
    float turns[h.size], head[h.size];
    find_turns(&op->rotary, batch->positions[token], turns);
    for (int i = 0; i < h.query; i++) {
        float *query = row_in(batch, op->rotated, token) + i * h.size;
        copy_normed(row_in(batch, op->queries, token) + i * (1 + op->gated) * h.size, op->query_norm, h.size, query);
        rotate(query, turns, pairs, 1, pairs);
    }
    if (!op->keys.width) return;

    const struct sequence *sequence = sequence_of(batch, token);
    const struct attention_state state = state_of(h, sequence, op->slot);
    for (int i = 0; i < h.kv; i++) {
        const size_t row = i * state.capacity + state.past - state.start + token - state.first;
        copy_normed(row_in(batch, op->keys, token) + i * h.size, op->key_norm, h.size, head);
        rotate(head, turns, pairs, 1, pairs);
        append(h, sequence->arrays + op->slot, row, head);
        copy_normed(row_in(batch, op->values, token) + i * h.size, op->value_norm, h.size, head);
        append(h, sequence->arrays + op->slot + arrays_in_each(h), row, head);
    }
}

// A gated head's size is a multiple of COLUMN_STEP.
static void gate(const void *arguments, const struct batch *batch, size_t token) {
    const struct attention_op *op = arguments;
    const int size = op->heads.size;
    for (int head = 0; head < op->heads.query; head++) {
        const float *gates = row_in(batch, op->queries, token) + (2 * head + 1) * size;
        float *output = row_in(batch, op->output, token) + head * size;
        for (int i = 0; i < size; i += LANES) store(output + i, load(output + i) * sigmoids(load(gates + i)));
    }
}

void lf_attention_op(const void *arguments, const struct batch *batch) {
    const struct attention_op *op = arguments;
    each_token(place, op, batch);
    attend(op->heads, op->slot, batch, op->rotated, op->output);
    if (op->gated) each_token(gate, op, batch);
}

static void copy_rotated(const float *from, const float *turns, int size, float *to) {
    memcpy(to, from, size * sizeof(float));
    rotate(to, turns, size / 2, 2, 1);
}

static void place_latent(const void *arguments, const struct batch *batch, size_t token) {
    const struct latent_attention_op *op = arguments;
    const struct heads h = op->heads;
    const int query_size = op->queries.width / h.query;
    float turns[h.rotated];
    find_turns(&op->rotary, batch->positions[token], turns);
    for (int i = 0; i < h.query; i++) {
        float *query = row_in(batch, op->joined, token) + i * (h.size + h.rotated);
        memcpy(query, row_in(batch, op->absorbed, token) + i * h.size, h.size * sizeof(float));
        const float *own = row_in(batch, op->queries, token) + (i + 1) * query_size - h.rotated;
        copy_rotated(own, turns, h.rotated, query + h.size);
    }

    const struct attention_state state = state_of(h, sequence_of(batch, token), op->slot);
    const size_t row = state.past + token - state.first;
    const float *compressed = row_in(batch, op->compressed, token);
    rms_norm(compressed, op->norm, h.size, (float *)state.values + row * h.size);
    copy_rotated(compressed + h.size, turns, h.rotated, (float *)state.keys + row * h.rotated);
}

void lf_latent_attention_op(const void *arguments, const struct batch *batch) {
    const struct latent_attention_op *op = arguments;
    each_token(place_latent, op, batch);
    attend(op->heads, op->slot, batch, op->joined, op->output);
}
