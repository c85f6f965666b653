// Causal attention with a running softmax, so that no scores are stored. Each lane of a vector is one query, which
// lets keys and values be read in place, once for all the heads that share them.
#include <math.h>
#include <stdbool.h>

#include "kernels.h"
#include "simd.h"

#define KEY_BLOCK 64
#define WIDE (REGISTERS == 32 ? 4 : 3)  // Vectors of queries in a task of a long chunk. Decoding takes one.
#define MAX_HEIGHT 8

struct job {
    struct heads heads;
    const struct attention_state *states;
    const float *queries;
    float *output;
};

// What the softmax has gathered so far, for a task's queries.
struct running {
    floats peak[WIDE], total[WIDE], fade[WIDE];
    ints position[WIDE];
};

// sums[i] += the sum over steps s of scalars[i * across + s * along] * vectors[s], where each term is `width` wide.
INLINE void accumulate(floats sums[][WIDE], int height, int width, const float *scalars, size_t across, size_t along,
                       const floats *vectors, int steps, const float *wanted_soon) {
    for (int s = 0; s < steps; s++, scalars += along, vectors += width) {
        if (width == 1) __builtin_prefetch(wanted_soon + s * height);
        UNROLL for (int i = 0; i < height; i++) {
            const floats scalar = splat(scalars[i * across]);
            UNROLL for (int v = 0; v < width; v++) sums[i][v] += scalar * vectors[v];
        }
    }
}

INLINE void score(floats *scores, int height, int width, const float *keys, int count, const floats *queries,
                  int size) {
    for (int key = 0; key < count; key += height) {
        floats sums[MAX_HEIGHT][WIDE];
        UNROLL for (int i = 0; i < height; i++) UNROLL for (int v = 0; v < width; v++) sums[i][v] = splat(0);
        accumulate(sums, height, width, keys + key * size, size, 1, queries, size, keys + (key + KEY_BLOCK) * size);
        UNROLL for (int i = 0; i < height; i++)
            UNROLL for (int v = 0; v < width; v++) scores[(key + i) * width + v] = sums[i][v];
    }
}

// Turns a block's scores into weights, and works out the factor that rescales the earlier blocks.
INLINE void weigh(floats *scores, int width, int first_key, int count, bool any_hidden, struct running *r) {
    for (int v = 0; v < width; v++) {
        floats peak = r->peak[v], total = splat(0);
        for (int key = 0; key < count; key++) {
            floats *s = &scores[key * width + v];
            if (any_hidden) *s = choose(r->position[v] < first_key + key, splat(-INFINITY), *s);
            peak = larger(peak, *s);
        }
        for (int key = 0; key < count; key++) total += scores[key * width + v] = decay(scores[key * width + v] - peak);
        r->fade[v] = decay(r->peak[v] - peak);
        r->total[v] = r->total[v] * r->fade[v] + total;
        r->peak[v] = peak;
    }
}

INLINE void mix(floats *mixed, int height, int width, const float *values, int count, const floats *weights,
                const floats *fade, int size) {
    for (int d = 0; d < size; d += height) {
        floats sums[MAX_HEIGHT][WIDE];
        UNROLL for (int i = 0; i < height; i++)
            UNROLL for (int v = 0; v < width; v++) sums[i][v] = mixed[(d + i) * width + v] * fade[v];
        accumulate(sums, height, width, values + d, 1, size, weights, count, values + KEY_BLOCK * (size + d));
        UNROLL for (int i = 0; i < height; i++)
            UNROLL for (int v = 0; v < width; v++) mixed[(d + i) * width + v] = sums[i][v];
    }
}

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
