// An encoder's norms, activations and RoPE. MLX computes them on one core, and mostly a number at a time.
#include <stdbool.h>

#include "step.h"

#define TASK_FLOATS 16384

struct job {
    void (*run)(const void *op, size_t row);
    const void *op;
    int rows, task_rows;
};

static void run_task(const void *context, int task) {
    const struct job *job = context;
    for (int row = task * job->task_rows; row < MIN(job->rows, (task + 1) * job->task_rows); row++)
        job->run(job->op, row);
}

static void each_row(void (*run)(const void *op, size_t row), const void *op, int rows, int size) {
    const struct job job = {run, op, rows, CEIL_DIV(TASK_FLOATS, size)};
    parallel(CEIL_DIV(rows, job.task_rows), run_task, &job);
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

INLINE void normalise(const struct rowwise *op, size_t row, bool centred) {
    const float *input = op->input + row * op->size;
    float *output = op->output + row * op->size;
    const float centre = centred ? moment(input, op->size, 0, false) / op->size : 0;
    const float scale = 1 / sqrtf(moment(input, op->size, centre, true) / op->size + op->epsilon);
    for (int i = 0; i < op->size; i++)
        output[i] = (input[i] - centre) * scale * (op->weights ? op->weights[i] : 1) + (op->bias ? op->bias[i] : 0);
}

// The normal distribution's tail is from Abramowitz and Stegun's formula 7.1.26, and within 1e-7.
INLINE floats gelu(floats x) {
    const float terms[] = {-1.453152027f / 2, 1.421413741f / 2, -0.284496736f / 2, 0.254829592f / 2};
    const floats t = 1 / (1 + larger(x, -x) * (float)(0.3275911 * M_SQRT1_2));
    floats series = splat(1.061405429f / 2);
    UNROLL for (int n = 0; n < 4; n++) series = series * t + terms[n];
    const floats tail = series * t * decay(x * x * -0.5f);
    return x * choose(x < 0.0f, tail, 1 - tail);
}

INLINE void activate(const struct rowwise *op, size_t row, floats (*function)(floats)) {
    const float *input = op->input + row * op->size;
    float *output = op->output + row * op->size;
    for (int i = 0, size = op->size; i < size; i += LANES) store(output + i, function(load(input + i)));
}

static void layer_norm_row(const void *op, size_t row) { normalise(op, row, true); }
static void rms_norm_row(const void *op, size_t row) { normalise(op, row, false); }
static void gelu_row(const void *op, size_t row) { activate(op, row, gelu); }
static void gelu_tanh_row(const void *op, size_t row) { activate(op, row, gelu_tanh); }

static void rotate_row(const void *arguments, size_t token) {
    const struct rotation *op = arguments;
    const float *cosines = op->cosines + token * op->pairs, *sines = op->sines + token * op->pairs;
    for (int head = 0; head < op->count; head++) {
        float *first = op->heads + token * op->stride + head * 2 * op->pairs, *second = first + op->pairs;
        for (int i = 0; i < op->pairs; i++) {
            const float x = first[i], y = second[i];
            first[i] = x * cosines[i] - y * sines[i];
            second[i] = y * cosines[i] + x * sines[i];
        }
    }
}

void lf_layer_norm(const struct rowwise *op) { each_row(layer_norm_row, op, op->rows, op->size); }
void lf_rms_norm(const struct rowwise *op) { each_row(rms_norm_row, op, op->rows, op->size); }
void lf_gelu(const struct rowwise *op) { each_row(gelu_row, op, op->rows, op->size); }
void lf_gelu_tanh(const struct rowwise *op) { each_row(gelu_tanh_row, op, op->rows, op->size); }
void lf_rotate(const struct rotation *op) { each_row(rotate_row, op, op->tokens, 2 * op->count * op->pairs); }
