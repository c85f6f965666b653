// Causal attention over a cache. Keys and values are read in place, once for all the heads that share them.
#include "attention.h"

struct job {
    struct heads heads;
    const struct attention_state *states;
    const float *queries;
    float *output;
};

// Some keys or values as floats, padded to whole tiles. They are copied to `spare` unless they are already so.
static const float *read_rows(const struct matrix *m, int first, int count, float *spare) {
    const size_t size = m->columns;
    if (m->format == FLOAT32) {
        const float *rows = (const float *)m->weights + first * size;
        if (count % MAX_HEIGHT == 0) return rows;
        memcpy(spare, rows, count * size * sizeof(float));
    } else {
        for (int i = 0; i < count; i++) unpack_row(m, first + i, spare + i * size);
    }
    memset(spare + count * size, 0, (-count & (MAX_HEIGHT - 1)) * size * sizeof(float));
    return spare;
}

static int width_of(struct heads h, const struct attention_state *state) {
    return state->length * h.query / h.kv >= 2 * WIDE * LANES ? WIDE : 1;
}

// For each KV head of a sequence.
static int blocks_of(struct heads h, const struct attention_state *state) {
    return CEIL_DIV(state->length * h.query / h.kv, width_of(h, state) * LANES);
}

INLINE void attend_block(const struct job *job, const struct attention_state *state, int task, int height, int width) {
    const struct heads h = job->heads;
    const int group = h.query / h.kv, lanes = width * LANES;
    const int blocks = blocks_of(h, state), kv_head = task / blocks;
    // Queries are numbered by token, then by head in the group. The last see the most keys, so they start first.
    const int first = (blocks - 1 - task % blocks) * lanes, count = MIN(lanes, state->length * group - first);

    floats queries[h.size * width], mixed[h.size * width], scores[KEY_BLOCK * WIDE];
    size_t places[WIDE * LANES];
    struct running r = {0};
    memset(queries, 0, sizeof queries);
    memset(mixed, 0, sizeof mixed);
    for (int v = 0; v < width; v++) r.peak[v] = splat(-INFINITY);
    for (int q = 0; q < count; q++) {
        const int token = (first + q) / group, head = kv_head * group + (first + q) % group;
        places[q] = (((size_t)state->first + token) * h.query + head) * h.size;
        r.position[q / LANES][q % LANES] = state->past + token;
        for (int d = 0; d < h.size; d++) ((float *)queries)[d * lanes + q] = job->queries[places[q] + d] * h.scale;
    }

    const struct matrix keys = {.weights = state->keys, .scales = state->key_scales, .minima = state->key_minima,
                                .format = h.format, .columns = h.size, .group_size = h.group_size};
    struct matrix values = keys;
    values.weights = state->values, values.scales = state->value_scales, values.minima = state->value_minima;
    float spare[KEY_BLOCK * h.size];

    const int seen_by_all = state->past + first / group + 1, seen = state->past + (first + count - 1) / group + 1;
    for (int key = 0; key < seen; key += KEY_BLOCK) {
        const int rows = MIN(KEY_BLOCK, seen - key), row = kv_head * state->capacity + key;
        score(scores, height, width, read_rows(&keys, row, rows, spare), rows, queries, h.size);
        weigh(scores, width, key, rows, key + rows > seen_by_all, &r);
        mix(mixed, height, width, read_rows(&values, row, rows, spare), rows, scores, r.fade, h.size);
    }

    for (int d = 0; d < h.size; d++)
        for (int v = 0; v < width; v++) mixed[d * width + v] /= r.total[v];
    for (int q = 0; q < count; q++)
        for (int d = 0; d < h.size; d++) job->output[places[q] + d] = ((float *)mixed)[d * lanes + q];
}

static void attend_task(const void *context, int task) {
    const struct job *job = context;
    const struct attention_state *state = job->states;
    for (int tasks; task >= (tasks = job->heads.kv * blocks_of(job->heads, state)); state++) task -= tasks;
    if (width_of(job->heads, state) == 1) attend_block(job, state, task, MAX_HEIGHT, 1);
    else attend_block(job, state, task, 4, WIDE);
}

void lf_attend(struct heads heads, const struct attention_state *states, int sequences, const float *queries,
               float *output) {
    int tasks = 0;
    for (int i = 0; i < sequences; i++) tasks += heads.kv * blocks_of(heads, &states[i]);
    parallel(tasks, attend_task, &(struct job){heads, states, queries, output});
}
