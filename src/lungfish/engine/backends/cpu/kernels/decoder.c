// A whole step of a Llama-style decoder. Run through MLX, each of its hundreds of small operations would cost a
// hand-over between threads.
#include <math.h>

#include "kernels.h"
#include "simd.h"

#define TOKENS_PER_TASK 4

struct step {
    const struct decoder *decoder;
    const struct batch *batch;
    const struct layer *layer;
    const struct state *states;
    const float *norm;
    // A row for each token.
    float *hidden, *normed, *update, *queries, *keys, *values, *attended, *gates, *ups;
    void (*stage)(const struct step *, size_t token);
};

static void stage_task(const void *context, int task) {
    const struct step *s = context;
    const int end = MIN((task + 1) * TOKENS_PER_TASK, s->batch->sequences * s->batch->length);
    for (int token = task * TOKENS_PER_TASK; token < end; token++) s->stage(s, token);
}

static void each_token(struct step *s, void (*stage)(const struct step *, size_t token)) {
    s->stage = stage;
    parallel(CEIL_DIV(s->batch->sequences * s->batch->length, TOKENS_PER_TASK), stage_task, s);
}

static void rms_norm(const float *input, const float *weights, int size, float epsilon, float *output) {
    floats squares = splat(0);
    int i = 0;
    for (; i + LANES <= size; i += LANES) squares += load(input + i) * load(input + i);
    float total = 0;
    for (; i < size; i++) total += input[i] * input[i];
    for (int lane = 0; lane < LANES; lane++) total += squares[lane];
    const float scale = 1 / sqrtf(total / size + epsilon);
    for (i = 0; i < size; i++) output[i] = input[i] * scale * weights[i];
}

static void embed(const struct step *s, size_t token) {
    const size_t size = s->decoder->embedding.columns;
    unpack_row(&s->decoder->embedding, s->batch->tokens[token], s->update + token * size);
    memset(s->hidden + token * size, 0, size * sizeof(float));
}

static void add_and_norm(const struct step *s, size_t token) {
    const size_t size = s->decoder->embedding.columns;
    float *hidden = s->hidden + token * size;
    for (size_t i = 0; i < size; i++) hidden[i] += s->update[token * size + i];
    rms_norm(hidden, s->norm, size, s->decoder->epsilon, s->normed + token * size);
}

static void norm_and_rotate(const struct step *s, size_t token, const float *norm, float *head) {
    const int size = s->decoder->heads.size, half = size / 2;
    const float *cosines = s->batch->turns + token * size, *sines = cosines + half;
    if (norm) rms_norm(head, norm, size, s->decoder->epsilon, head);
    for (int i = 0; i < half; i++) {
        const float a = head[i], b = head[half + i];
        head[i] = a * cosines[i] - b * sines[i];
        head[half + i] = a * sines[i] + b * cosines[i];
    }
}

static void place_in_sequence(const struct step *s, size_t token) {
    const struct heads h = s->decoder->heads;
    const struct state *state = &s->states[token / s->batch->length];
    for (int head = 0; head < h.query; head++)
        norm_and_rotate(s, token, s->layer->query_norm, s->queries + (token * h.query + head) * h.size);
    for (int head = 0; head < h.kv; head++) {
        const size_t from = (token * h.kv + head) * h.size;
        const size_t to = (head * state->capacity + state->past + token % s->batch->length) * h.size;
        norm_and_rotate(s, token, s->layer->key_norm, s->keys + from);
        memcpy((float *)state->keys + to, s->keys + from, h.size * sizeof(float));
        memcpy((float *)state->values + to, s->values + from, h.size * sizeof(float));
    }
}

static void swiglu(const struct step *s, size_t token) {
    const size_t size = s->layer->gate.rows;
    for (size_t i = token * size; i < (token + 1) * size; i += LANES) {
        const floats gate = load(s->gates + i), small = decay(-larger(gate, -gate));
        const floats sigmoid = choose(gate < 0.0f, small, splat(1)) / (1 + small);
        store(s->gates + i, gate * sigmoid * load(s->ups + i));
    }
}

static void run_layer(struct step *s) {
    const struct layer *l = s->layer;
    const int tokens = s->batch->sequences * s->batch->length;

    s->norm = l->attention_norm;
    each_token(s, add_and_norm);
    const struct product qkv[] = {{&l->query, s->queries}, {&l->key, s->keys}, {&l->value, s->values}};
    matmul_each(qkv, 3, s->normed, tokens);
    each_token(s, place_in_sequence);
    lf_attend(s->decoder->heads, s->states, s->batch->sequences, s->batch->length, s->queries, s->attended);
    lf_matmul(&l->output, s->attended, tokens, s->update);

    s->norm = l->mlp_norm;
    each_token(s, add_and_norm);
    matmul_each((struct product[]){{&l->gate, s->gates}, {&l->up, s->ups}}, 2, s->normed, tokens);
    each_token(s, swiglu);
    lf_matmul(&l->down, s->gates, tokens, s->update);
}

// Shares out the scratch memory, each part on a cache line's boundary, and returns where it ends.
static uintptr_t lay_out(struct step *s, uintptr_t next, size_t tokens) {
    const struct layer *l = s->decoder->layers;
    const size_t size = l->query.columns, query = l->query.rows, kv = l->key.rows, inner = l->gate.rows;
    const struct {
        float **rows;
        size_t size;
    } parts[] = {{&s->hidden, size}, {&s->normed, size},    {&s->update, size}, {&s->queries, query}, {&s->keys, kv},
                 {&s->values, kv},   {&s->attended, query}, {&s->gates, inner}, {&s->ups, inner}};
    for (size_t i = 0; i < sizeof parts / sizeof *parts; i++) {
        next = CEIL_DIV(next, 64) * 64;
        *parts[i].rows = (float *)next;
        next += tokens * parts[i].size * sizeof(float);
    }
    return next;
}

size_t lf_scratch_size(const struct decoder *decoder, int tokens) {
    return lay_out(&(struct step){.decoder = decoder}, sizeof(float), tokens) / sizeof(float);  // The worst alignment.
}

void lf_decode(const struct decoder *decoder, const struct batch *batch, float *scratch, float *output) {
    struct step s = {.decoder = decoder, .batch = batch};
    lay_out(&s, (uintptr_t)scratch, batch->sequences * batch->length);
    each_token(&s, embed);
    for (int i = 0; i < decoder->depth; i++) {
        s.layer = &decoder->layers[i];
        s.states = batch->states + i * batch->sequences;
        run_layer(&s);
    }
    s.norm = decoder->final_norm;
    s.normed = output;
    each_token(&s, add_and_norm);
}
