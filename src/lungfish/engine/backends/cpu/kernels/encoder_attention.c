// Attention in which a query sees every key that a mask does not hide. Hidden keys are mostly skipped.
#include <float.h>

#include "attention.h"

#define HIDDEN -1e8f  // Models hide a key with -1e9, the lowest float or minus infinity.
#define TASK_QUERIES (WIDE * LANES)

struct job {
    const struct encoder_attention *inputs;
    float *output;
};

static const float *row_at(struct strided array, int sequence, int head, int token) {
    return array.start + sequence * array.sequence + head * array.head + token * array.token;
}

// Turns `count` rows into `size` columns of `width` vectors. Lanes past the last row repeat it.
static void to_lanes(const float *rows, int64_t stride, int count, int size, floats *columns, int width) {
    for (int v = 0; v < width; v++) {
        const float *from[LANES];
        for (int i = 0; i < LANES; i++) from[i] = rows + MIN(v * LANES + i, count - 1) * stride;
        int d = 0;
        for (; d + LANES <= size; d += LANES) {
            floats square[LANES];
            for (int i = 0; i < LANES; i++) square[i] = load(from[i] + d);
            transpose(square);
            for (int i = 0; i < LANES; i++) columns[(d + i) * width + v] = square[i];
        }
        for (; d < size; d++)
            for (int i = 0; i < LANES; i++) columns[d * width + v][i] = from[i][d];
    }
}

static void from_lanes(const floats *columns, int width, int count, int size, float *rows, int64_t stride) {
    for (int v = 0; v < width; v++, rows += LANES * stride, count -= LANES) {
        int d = 0;
        for (; d + LANES <= size; d += LANES) {
            floats square[LANES];
            for (int i = 0; i < LANES; i++) square[i] = columns[(d + i) * width + v];
            transpose(square);
            for (int i = 0; i < MIN(LANES, count); i++) store(rows + i * stride + d, square[i]);
        }
        for (; d < size; d++)
            for (int i = 0; i < MIN(LANES, count); i++) rows[i * stride + d] = columns[d * width + v][i];
    }
}

// Puts rows side by side, padded to whole tiles. Where they lie, their stride would crowd a few sets of the cache.
static void gather(const float *rows, int64_t stride, int count, int size, float *block) {
    for (int i = 0; i < count; i++)
        for (int d = 0; d < size; d += 8) {
            __builtin_prefetch(rows + (i + KEY_BLOCK) * stride + d, 0, 2);
            memcpy(block + i * size + d, rows + i * stride + d, 8 * sizeof(float));
        }
    memset(block + count * size, 0, (-count & (MAX_HEIGHT - 1)) * size * sizeof(float));
}

// What a block of the mask does.
struct masking {
    int keys;  // Up to the last that any query sees.
    bool changes_scores;
};

static struct masking inspect(const float *mask, int64_t stride, int queries, int keys) {
    int32_t seen[KEY_BLOCK] = {0}, changed[KEY_BLOCK] = {0};
    for (int q = 0; q < (stride ? queries : 1); q++, mask += stride)
        for (int key = 0; key < keys; key++) seen[key] |= mask[key] > HIDDEN, changed[key] |= mask[key] != 0;
    while (keys > 0 && !seen[keys - 1]) keys--;
    int32_t any = 0;
    for (int key = 0; key < keys; key++) any |= changed[key];
    return (struct masking){keys, any};
}

INLINE void attend_queries(const struct job *job, int sequence, int head, int first, int count, int height, int width) {
    const struct encoder_attention *in = job->inputs;
    const int size = in->heads.size, kv_head = head / (in->heads.query / in->heads.kv);
    floats queries[size * width], mixed[size * width], scores[KEY_BLOCK * WIDE], added[KEY_BLOCK * WIDE];
    _Alignas(floats) float block[KEY_BLOCK * size];
    struct running r = {0};
    for (int v = 0; v < width; v++) r.peak[v] = splat(-FLT_MAX);  // Finite, since a whole block may be hidden.
    to_lanes(row_at(in->queries, sequence, head, first), in->queries.token, count, size, queries, width);
    for (int i = 0; i < size * width; i++) queries[i] *= in->heads.scale, mixed[i] = splat(0);

    for (int key = 0; key < in->key_count; key += KEY_BLOCK) {
        const float *mask = in->mask.start ? row_at(in->mask, sequence, head, first) + key : NULL;
        struct masking m = {MIN(KEY_BLOCK, in->key_count - key), false};
        if (mask) m = inspect(mask, in->mask.token, count, m.keys);
        if (!m.keys) continue;
        gather(row_at(in->keys, sequence, kv_head, key), in->keys.token, m.keys, size, block);
        score(scores, height, width, block, m.keys, queries, size);
        if (m.changes_scores) {
            to_lanes(mask, in->mask.token, count, m.keys, added, width);
            for (int i = 0; i < m.keys * width; i++) scores[i] += added[i];
        }
        weigh(scores, width, key, m.keys, false, &r);
        gather(row_at(in->values, sequence, kv_head, key), in->values.token, m.keys, size, block);
        mix(mixed, height, width, block, m.keys, scores, r.fade, size);
    }

    // A query that sees no key is padding. Its result only has to be finite.
    for (int v = 0; v < width; v++) {
        const floats share = choose(r.total[v] == 0.0f, splat(0), 1 / r.total[v]);
        for (int d = 0; d < size; d++) mixed[d * width + v] *= share;
    }
    const int64_t stride = in->heads.query * size;
    from_lanes(mixed, width, count, size, job->output + ((int64_t)sequence * in->query_count + first) * stride + head * size,
               stride);
}

static void attend_task(const void *context, int task) {
    const struct job *job = context;
    const int blocks = CEIL_DIV(job->inputs->query_count, TASK_QUERIES), heads = job->inputs->heads.query;
    const int sequence = task / blocks / heads, head = task / blocks % heads, first = task % blocks * TASK_QUERIES;
    const int count = MIN(TASK_QUERIES, job->inputs->query_count - first);
    switch (CEIL_DIV(count, LANES)) {
#define CASE(height, width) case width: attend_queries(job, sequence, head, first, count, height, width); break;
        CASE(MAX_HEIGHT, 1) CASE(4, 2) CASE(4, 3)
#if WIDE == 4
        CASE(4, 4)
#endif
#undef CASE
    }
}

void lf_encoder_attend(const struct encoder_attention *inputs, float *output) {
    const int tasks = inputs->sequences * inputs->heads.query * CEIL_DIV(inputs->query_count, TASK_QUERIES);
    parallel(tasks, attend_task, &(struct job){inputs, output});
}
