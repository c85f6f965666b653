// Attention in which a query sees every key that a mask does not hide. Hidden keys are mostly skipped.
#include <float.h>

#include "attention.h"

#define HIDDEN -1e8f  // Models hide a key with -1e9, the lowest float or minus infinity.
#define BLOCK_QUERIES (WIDE * LANES)
#define TASK_BLOCKS 4  // They share the cost of fetching keys and values.
#define TASK_QUERIES (TASK_BLOCKS * BLOCK_QUERIES)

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
static void gather(const float *rows, int64_t stride, int count, size_t size, float *block) {
    for (int i = 0; i < count; i++, rows += stride, block += size) {
        size_t d = 0;
        for (; d + LANES <= size; d += LANES) store(block + d, load(rows + d));
        if (d < size) memcpy(block + d, rows + d, 8 * sizeof(float));
    }
    memset(block, 0, (-count & (MAX_HEIGHT - 1)) * size * sizeof(float));
}

// What a block of the mask does.
struct masking {
    int keys;  // Up to the last that any query sees.
    bool changes_scores;
};

static struct masking inspect(const float *mask, int64_t stride, int queries, int keys) {
    if (!mask) return (struct masking){keys, false};
    int32_t seen[KEY_BLOCK] = {0}, changed[KEY_BLOCK] = {0};
    for (int q = 0; q < (stride ? queries : 1); q++, mask += stride)
        for (int key = 0; key < keys; key++) seen[key] |= mask[key] > HIDDEN, changed[key] |= mask[key] != 0;
    while (keys > 0 && !seen[keys - 1]) keys--;
    int32_t any = 0;
    for (int key = 0; key < keys; key++) any |= changed[key];
    return (struct masking){keys, any};
}

// Up to BLOCK_QUERIES queries of one head, and what they have gathered so far.
struct query_block {
    int first, count, width;
    floats *queries, *mixed;
    struct running softmax;
};

struct key_block {
    const float *keys, *values;
    int count;
    const float *mask;  // Null where it changes no score.
    int64_t mask_stride;
};

INLINE void attend_as(struct query_block *q, const struct key_block *k, int size, int height, int width) {
    floats scores[KEY_BLOCK * WIDE], added[KEY_BLOCK * WIDE];
    score(scores, height, width, k->keys, k->count, q->queries, size);
    if (k->mask) {
        to_lanes(k->mask, k->mask_stride, q->count, k->count, added, width);
        for (int i = 0; i < k->count * width; i++) scores[i] += added[i];
    }
    weigh(scores, width, k->count, &q->softmax);
    mix(q->mixed, height, width, k->values, k->count, scores, q->softmax.fade, size);
}

static void attend(struct query_block *q, const struct key_block *k, int size) {
    switch (q->width) {
#define CASE(height, width) case width: attend_as(q, k, size, height, width); break;
        CASE(MAX_HEIGHT, 1) CASE(4, 2) CASE(4, 3)
#if WIDE == 4
        CASE(4, 4)
#endif
#undef CASE
    }
}

static void attend_to_all(const struct encoder_attention *in, int sequence, int head, struct query_block *blocks,
                          int count) {
    const int size = in->heads.size, kv_head = head / (in->heads.query / in->heads.kv);
    _Alignas(floats) float keys[KEY_BLOCK * size], values[KEY_BLOCK * size];
    for (int key = 0; key < in->key_count; key += KEY_BLOCK) {
        const int rows = MIN(KEY_BLOCK, in->key_count - key);
        bool gathered = false;
        for (struct query_block *q = blocks; q < blocks + count; q++) {
            const float *mask = in->mask.start ? row_at(in->mask, sequence, head, q->first) + key : NULL;
            const struct masking m = inspect(mask, in->mask.token, q->count, rows);
            if (!m.keys) continue;
            if (!gathered) {
                gather(row_at(in->keys, sequence, kv_head, key), in->keys.token, rows, size, keys);
                gather(row_at(in->values, sequence, kv_head, key), in->values.token, rows, size, values);
                gathered = true;
            }
            attend(q, &(struct key_block){keys, values, m.keys, m.changes_scores ? mask : NULL, in->mask.token}, size);
        }
    }
}

static void attend_task(const void *context, int task) {
    const struct job *job = context;
    const struct encoder_attention *in = job->inputs;
    const int parts = CEIL_DIV(in->query_count, TASK_QUERIES), heads = in->heads.query, size = in->heads.size;
    const int sequence = task / parts / heads, head = task / parts % heads, first = task % parts * TASK_QUERIES;
    const int count = MIN(TASK_BLOCKS, CEIL_DIV(in->query_count - first, BLOCK_QUERIES));
    floats queries[count][WIDE * size], mixed[count][WIDE * size];
    struct query_block blocks[TASK_BLOCKS];
    for (int i = 0; i < count; i++) {
        struct query_block *q = &blocks[i];
        q->first = first + i * BLOCK_QUERIES, q->count = MIN(BLOCK_QUERIES, in->query_count - q->first);
        q->width = CEIL_DIV(q->count, LANES), q->queries = queries[i], q->mixed = mixed[i];
        const float *rows = row_at(in->queries, sequence, head, q->first);
        to_lanes(rows, in->queries.token, q->count, size, q->queries, q->width);
        for (int d = 0; d < size * q->width; d++) q->queries[d] *= in->heads.scale, q->mixed[d] = splat(0);
        // The peak is finite, since a whole block may be hidden from some of the queries.
        for (int v = 0; v < q->width; v++) q->softmax.peak[v] = splat(-FLT_MAX), q->softmax.total[v] = splat(0);
    }

    attend_to_all(in, sequence, head, blocks, count);

    float *output = job->output + ((size_t)sequence * in->query_count * heads + head) * size;
    for (const struct query_block *q = blocks; q < blocks + count; q++) {
        for (int v = 0; v < q->width; v++) {
            // A query that sees no key is padding. Its result only has to be finite.
            const floats total = q->softmax.total[v], share = choose(total == 0.0f, splat(0), 1 / total);
            for (int d = 0; d < size; d++) q->mixed[d * q->width + v] *= share;
        }
        from_lanes(q->mixed, q->width, q->count, size, output + (size_t)q->first * heads * size, heads * size);
    }
}

void lf_encoder_attend(const struct encoder_attention *inputs, float *output) {
    const int tasks = inputs->sequences * inputs->heads.query * CEIL_DIV(inputs->query_count, TASK_QUERIES);
    parallel(tasks, attend_task, &(struct job){inputs, output});
}
