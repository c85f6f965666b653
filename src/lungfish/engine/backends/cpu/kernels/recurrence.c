// The gated delta rule, and Mamba 2's scan. The rows of a head's state are independent, so four at a time stay in
// the L1 cache for a whole chunk.
#include "kernels.h"
#include "simd.h"

struct job {
    const struct recurrence *inputs;
    const struct recurrent_state *states;
    float *output;
};

// Sets each of four rows to row * keep + amount * key, and returns their products with the probe.
INLINE quad update(floats *rows, int vectors, float keep, quad amounts, const float *key, const float *probe) {
    floats sums[4] = {0};
    for (int i = 0; i < vectors; i++)
        UNROLL for (int r = 0; r < 4; r++) {
            rows[r * vectors + i] = rows[r * vectors + i] * keep + amounts[r] * load(key + i * LANES);
            sums[r] += rows[r * vectors + i] * load(probe + i * LANES);
        }
    return sum_each(sums[0], sums[1], sums[2], sums[3]);
}

static void run_head(const void *context, int task) {
    const struct job *job = context;
    const struct recurrence *in = job->inputs;
    const struct recurrent_state *state = &job->states[task / in->value_heads];
    const size_t head = task % in->value_heads;
    const size_t key_head = head / (in->value_heads / in->key_heads);
    const int vectors = in->key_size / LANES;
    floats rows[4 * vectors];
    for (int row = 0; row < in->value_size; row += 4) {
        const size_t place = (head * in->value_size + row) * in->key_size;
        memcpy(rows, state->before + place, sizeof rows);
        for (size_t token = state->first; token < (size_t)state->first + state->length; token++) {
            const size_t gate = token * in->value_heads + head, value = gate * in->value_size + row;
            const size_t key = (token * in->key_heads + key_head) * in->key_size;
            quad wanted;
            memcpy(&wanted, in->values + value, sizeof wanted);
            float keep = in->decays[gate];
            if (in->corrects) {
                wanted -= update(rows, vectors, keep, (quad){0}, in->keys + key, in->keys + key);
                keep = 1;
            }
            const quad amounts = wanted * in->strengths[gate];
            const quad read = update(rows, vectors, keep, amounts, in->keys + key, in->queries + key);
            memcpy(job->output + value, &read, sizeof read);
        }
        if (state->after) memcpy(state->after + place, rows, sizeof rows);
    }
}

void lf_recur(const struct recurrence *inputs, const struct recurrent_state *states, int sequences, float *output) {
    parallel(sequences * inputs->value_heads, run_head, &(struct job){inputs, states, output});
}
