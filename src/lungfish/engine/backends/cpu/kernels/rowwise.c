// An encoder's norms and activations. MLX computes them on one core, and mostly a number at a time.
#include <stdbool.h>

#include "step.h"

#define TASK_FLOATS 16384

struct job {
    void (*run)(const struct rowwise *op, const float *input, float *output);
    const struct rowwise *op;
    int task_rows;
};

static void run_task(const void *context, int task) {
    const struct job *job = context;
    const struct rowwise *op = job->op;
    for (int64_t row = task * job->task_rows; row < MIN(op->rows, (task + 1) * job->task_rows); row++)
        job->run(op, op->input + row * op->size, op->output + row * op->size);
}

static void each_row(void (*run)(const struct rowwise *, const float *, float *), const struct rowwise *op) {
    const struct job job = {run, op, CEIL_DIV(TASK_FLOATS, op->size)};
    parallel(CEIL_DIV(op->rows, job.task_rows), run_task, &job);
}

// The sum of each float's distance from `centre`, or of its square.
INLINE float moment(const float *input, int size, float centre, bool squared) {
    floats sums = splat(0);
    int i = 0;
    for (; i + LANES <= size; i += LANES) {
        const floats distance = load(input + i) - centre;
        sums += squared ? distance * distance : distance;
    }
    float total = sum_each(sums, sums, sums, sums)[0];
    for (; i < size; i++) total += (input[i] - centre) * (squared ? input[i] - centre : 1);
    return total;
}

INLINE void normalise(const struct rowwise *op, const float *input, float centre, float *restrict output) {
    const float scale = 1 / sqrtf(moment(input, op->size, centre, true) / op->size + op->epsilon);
    for (int i = 0; i < op->size; i++)
        output[i] = (input[i] - centre) * scale * (op->weights ? op->weights[i] : 1) + (op->bias ? op->bias[i] : 0);
}

static void layer_norm_row(const struct rowwise *op, const float *input, float *output) {
    normalise(op, input, moment(input, op->size, 0, false) / op->size, output);
}

static void rms_norm_row(const struct rowwise *op, const float *input, float *output) { normalise(op, input, 0, output); }

// The normal distribution's tail is from Abramowitz and Stegun's 7.1.26, and within 1e-7.
static void gelu_row(const struct rowwise *op, const float *input, float *output) {
    const float terms[] = {-1.453152027f / 2, 1.421413741f / 2, -0.284496736f / 2, 0.254829592f / 2};
    for (int i = 0; i < op->size; i += LANES) {
        const floats x = load(input + i), t = 1 / (1 + larger(x, -x) * (float)(0.3275911 * M_SQRT1_2));
        floats series = splat(1.061405429f / 2);
        UNROLL for (int n = 0; n < 4; n++) series = series * t + terms[n];
        const floats tail = series * t * decay(x * x * -0.5f);
        store(output + i, x * choose(x < 0.0f, tail, 1 - tail));
    }
}

// (1 + tanh y) / 2 is the sigmoid of 2y.
static void gelu_tanh_row(const struct rowwise *op, const float *input, float *output) {
    const float slope = 2 * sqrt(2 / M_PI);
    for (int i = 0; i < op->size; i += LANES) {
        const floats x = load(input + i);
        store(output + i, x * sigmoids(x * (slope + slope * 0.044715f * x * x)));
    }
}

void lf_layer_norm(const struct rowwise *op) { each_row(layer_norm_row, op); }
void lf_rms_norm(const struct rowwise *op) { each_row(rms_norm_row, op); }
void lf_gelu(const struct rowwise *op) { each_row(gelu_row, op); }
void lf_gelu_tanh(const struct rowwise *op) { each_row(gelu_tanh_row, op); }
