// Causal attention over a cache. Keys and values are read in place, once for all the heads that share them.
//
// Keys are dealt into parts, a stripe at a time. Each part has a softmax of its own, and those are merged in order. So
// threads can share out the keys of a few queries, and get the bits that one thread would. Stripes and blocks begin at
// fixed positions of the sequence, wherever a window's arrays do.
#include <float.h>

#include "attention.h"

#define STRIPE (8 * KEY_BLOCK)
#define PARTS 16
#define MOST_SHARED_BYTES (3 << 20)  // Of parts that wait on the stack to be merged.
#define NO_PEAK splat(-FLT_MAX)      // Finite, since a lane may see none of a block's keys.

struct job {
    struct heads heads;
    const struct attention_state *states;
    const float *queries;
    float *output;
    floats *parts;  // For each tile and part, if threads share a tile.
    size_t part_size;
};

// Queries of one sequence and KV head, a lane each. They are numbered by token, then by head in the group.
struct tile {
    const struct attention_state *state;
    int kv_head, first, count, width;
    int first_key, end_key;  // The positions that any of them sees.
};

static int group_of(struct heads h) { return h.query / h.kv; }

static int width_of(struct heads h, const struct attention_state *state) {
    const int group = group_of(h);
    if (state->length * group >= 2 * WIDE * LANES || group > 2 * LANES) return WIDE;
    return group > LANES ? 2 : 1;
}

// For each KV head of a sequence.
static int tiles_of(struct heads h, const struct attention_state *state) {
    return CEIL_DIV(state->length * group_of(h), width_of(h, state) * LANES);
}

// The vectors in a part's result: its peaks, its totals, and its mixed values.
static size_t part_size(struct heads h, int width) { return (size_t)(2 + h.size) * width; }

static int earliest_seen(struct heads h, const struct attention_state *state, int query) {
    const int end = state->past + query / group_of(h) + 1;
    return h.window && end > h.window ? end - h.window : 0;
}

static int latest_seen(struct heads h, const struct attention_state *state, int query) {
    return state->past + (state->mutual ? state->length - 1 : query / group_of(h));
}

static struct tile tile_at(const struct job *job, int index) {
    const struct heads h = job->heads;
    const struct attention_state *state = job->states;
    for (int tiles; index >= (tiles = h.kv * tiles_of(h, state)); state++) index -= tiles;
    const int tiles = tiles_of(h, state), width = width_of(h, state);
    // The last queries see the most keys, so they start first.
    const int first = (tiles - 1 - index % tiles) * width * LANES;
    const int count = MIN(width * LANES, state->length * group_of(h) - first);
    return (struct tile){state, index / tiles, first, count, width, earliest_seen(h, state, first),
                         latest_seen(h, state, first + count - 1) + 1};
}

static int head_of(struct heads h, const struct tile *t, int lane) {
    return t->kv_head * group_of(h) + (t->first + lane) % group_of(h);
}

// Among all the heads of all the tokens.
static size_t place_of(struct heads h, const struct tile *t, int lane) {
    return ((size_t)t->state->first + (t->first + lane) / group_of(h)) * h.query + head_of(h, t, lane);
}

// Where a part's first stripe for this tile begins. If that is not before its `end_key`, the part is empty.
static int first_stripe(const struct tile *t, int part) {
    const int stripe = t->first_key / STRIPE;
    return (stripe + (part + PARTS - stripe % PARTS) % PARTS) * STRIPE;
}

static void load_queries(const struct job *job, const struct tile *t, floats *queries) {
    const struct heads h = job->heads;
    const int size = h.size + h.rotated, lanes = t->width * LANES;
    memset(queries, 0, size * t->width * sizeof(floats));
    for (int lane = 0; lane < t->count; lane++) {
        const float *query = job->queries + place_of(h, t, lane) * size;
        for (int d = 0; d < size; d++) ((float *)queries)[d * lanes + lane] = query[d] * h.scale;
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

INLINE void hide(floats *scores, int width, int first_key, int count, const ints *earliest, const ints *latest) {
    for (int key = first_key; key < first_key + count; key++, scores += width)
        UNROLL for (int v = 0; v < width; v++)
            scores[v] = choose((earliest[v] > key) | (latest[v] < key), splat(-INFINITY), scores[v]);
}

INLINE void attend_in_shape(struct heads h, const struct tile *t, int part, const floats *queries, floats *result,
                            int height, int width) {
    const struct attention_state *state = t->state;
    const struct matrix keys = {.weights = state->keys, .scales = state->key_scales, .minima = state->key_minima,
                                .format = h.format, .columns = h.rotated ? h.rotated : h.size,
                                .group_size = h.group_size};
    const struct matrix values = {.weights = state->values, .scales = state->value_scales,
                                  .minima = state->value_minima, .format = h.format, .columns = h.size,
                                  .group_size = h.group_size};
    ints earliest[WIDE] = {0}, latest[WIDE] = {0};
    for (int lane = 0; lane < t->count; lane++) {
        earliest[lane / LANES][lane % LANES] = earliest_seen(h, state, t->first + lane);
        latest[lane / LANES][lane % LANES] = latest_seen(h, state, t->first + lane);
    }
    const int first_common = earliest_seen(h, state, t->first + t->count - 1), last_common = latest[0][0];

    floats scores[KEY_BLOCK * WIDE], more_scores[KEY_BLOCK * WIDE], *mixed = result + 2 * width;
    float spare[KEY_BLOCK * MAX(h.size, h.rotated)];
    struct running r = {0};
    for (int v = 0; v < width; v++) r.peak[v] = NO_PEAK;
    memset(mixed, 0, h.size * width * sizeof(floats));

    for (int stripe = first_stripe(t, part); stripe < t->end_key; stripe += PARTS * STRIPE)
        for (int key = MAX(stripe, t->first_key), rows; key < MIN(stripe + STRIPE, t->end_key); key += rows) {
            rows = MIN(KEY_BLOCK - key % KEY_BLOCK, t->end_key - key);
            const int row = t->kv_head * state->capacity + key - state->start;
            const floats *facing_keys = queries + (h.rotated ? h.size * width : 0);
            score(scores, height, width, read_rows(&keys, row, rows, spare), rows, facing_keys, keys.columns);
            const float *block = read_rows(&values, row, rows, spare);
            if (h.rotated) {
                score(more_scores, height, width, block, rows, queries, h.size);
                for (int i = 0; i < rows * width; i++) scores[i] += more_scores[i];
            }
            if (key < first_common || key + rows - 1 > last_common) hide(scores, width, key, rows, earliest, latest);
            weigh(scores, width, rows, &r);
            mix(mixed, height, width, block, rows, scores, r.fade, h.size);
        }
    for (int v = 0; v < width; v++) result[v] = r.peak[v], result[width + v] = r.total[v];
}

static void attend_part(struct heads h, const struct tile *t, int part, const floats *queries, floats *result) {
    if (t->width == 1) attend_in_shape(h, t, part, queries, result, MAX_HEIGHT, 1);
    else if (t->width == 2) attend_in_shape(h, t, part, queries, result, REGISTERS / 4, 2);
    else attend_in_shape(h, t, part, queries, result, 4, WIDE);
}

// A lane that saw no key in one of the two gets the other's bits. Inlined, its products might be fused in two ways.
static __attribute__((noinline)) void merge(struct heads h, int width, const floats *part, floats *sum) {
    for (int v = 0; v < width; v++) {
        const floats peak = larger(sum[v], part[v]), kept = decay(sum[v] - peak), added = decay(part[v] - peak);
        sum[v] = peak;
        for (size_t i = width + v; i < part_size(h, width); i += width) sum[i] = sum[i] * kept + part[i] * added;
    }
}

static void finish(const struct job *job, const struct tile *t, floats *sum) {
    const struct heads h = job->heads;
    const int width = t->width;
    floats *mixed = sum + 2 * width, sinks[WIDE] = {0};
    for (int lane = 0; h.sinks && lane < t->count; lane++)
        sinks[lane / LANES][lane % LANES] = h.sinks[head_of(h, t, lane)];
    for (int v = 0; v < width; v++) {
        floats total = sum[width + v], kept = splat(1);
        if (h.sinks) {
            const floats peak = larger(sum[v], sinks[v]);
            kept = decay(sum[v] - peak);
            total = total * kept + decay(sinks[v] - peak);
        }
        const floats factor = kept / total;
        for (int d = 0; d < h.size; d++) mixed[d * width + v] *= factor;
    }
    for (int lane = 0; lane < t->count; lane++) {
        float *output = job->output + place_of(h, t, lane) * h.size;
        for (int d = 0; d < h.size; d++) output[d] = ((float *)mixed)[d * width * LANES + lane];
    }
}

static void part_task(const void *context, int task) {
    const struct job *job = context;
    const struct tile t = tile_at(job, task / PARTS);
    if (first_stripe(&t, task % PARTS) >= t.end_key) return;
    floats queries[(job->heads.size + job->heads.rotated) * t.width];
    load_queries(job, &t, queries);
    attend_part(job->heads, &t, task % PARTS, queries, job->parts + task * job->part_size);
}

// It computes the parts too, unless the job has them.
static void tile_task(const void *context, int task) {
    const struct job *job = context;
    const struct heads h = job->heads;
    const struct tile t = tile_at(job, task);
    floats queries[(h.size + h.rotated) * t.width], own[2][part_size(h, t.width)], *sum = NULL;
    if (!job->parts) load_queries(job, &t, queries);
    for (int part = 0; part < PARTS; part++) {
        if (first_stripe(&t, part) >= t.end_key) continue;
        floats *result = job->parts ? job->parts + (task * PARTS + part) * job->part_size : own[sum != NULL];
        if (!job->parts) attend_part(h, &t, part, queries, result);
        if (sum) merge(h, t.width, result, sum);
        else sum = result;
    }
    finish(job, &t, sum);
}

void lf_attend(struct heads heads, const struct attention_state *states, int sequences, const float *queries,
               float *output) {
    int tiles = 0, width = 1, keys = 0;
    for (const struct attention_state *state = states; state < states + sequences; state++) {
        tiles += heads.kv * tiles_of(heads, state);
        width = MAX(width, width_of(heads, state));
        keys = MAX(keys, latest_seen(heads, state, 0) + 1 - earliest_seen(heads, state, 0));
    }
    const size_t size = part_size(heads, width), shared = tiles * PARTS * size;
    const bool idle_threads = tiles < 2 * thread_count() && tiles % thread_count();
    const bool shares = idle_threads && keys > STRIPE && shared * sizeof(floats) <= MOST_SHARED_BYTES;
    floats parts[shares ? shared : 1];
    const struct job job = {heads, states, queries, output, shares ? parts : NULL, size};
    if (shares) parallel(tiles * PARTS, part_task, &job);
    parallel(tiles, tile_task, &job);
}
