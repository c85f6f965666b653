// Runs a list of ops, and defines those that every layer uses.
#include "step.h"

#define TOKENS_PER_TASK 4

void lf_run(const struct op *ops, int count, const struct batch *batch) {
    for (int i = 0; i < count; i++) ops[i].run(ops[i].arguments, batch);
}

struct job {
    stage *run;
    const void *op;
    const struct batch *batch;
};

static void run_task(const void *context, int task) {
    const struct job *job = context;
    const int end = MIN((task + 1) * TOKENS_PER_TASK, job->batch->tokens);
    for (int token = task * TOKENS_PER_TASK; token < end; token++) job->run(job->op, job->batch, token);
}

void each_token(stage *run, const void *op, const struct batch *batch) {
    parallel(CEIL_DIV(batch->tokens, TOKENS_PER_TASK), run_task, &(struct job){run, op, batch});
}

static float sum_of_squares(const float *input, int size) {
    floats squares = splat(0);
    int i = 0;
    for (; i + LANES <= size; i += LANES) squares += load(input + i) * load(input + i);
    float total = 0;
    for (; i < size; i++) total += input[i] * input[i];
    for (int lane = 0; lane < LANES; lane++) total += squares[lane];
    return total;
}

void scale_to_length(const float *input, int size, float length, float epsilon, float *output) {
    const float scale = length / sqrtf(sum_of_squares(input, size) + epsilon);
    for (int i = 0; i < size; i++) output[i] = input[i] * scale;
}

void rms_norm(const float *input, struct norm norm, int size, float *output) {
    const float scale = 1 / sqrtf(sum_of_squares(input, size) / size + norm.epsilon);
    for (int i = 0; i < size; i++) output[i] = input[i] * scale * norm.weights[i];
}

void swiglu(const float *gates, const float *values, size_t size, float *output) {
    for (size_t i = 0; i < size; i += LANES) {
        const floats gate = load(gates + i);
        store(output + i, gate * sigmoids(gate) * load(values + i));
    }
}

static void norm_token(const void *arguments, const struct batch *batch, size_t token) {
    const struct norm_op *op = arguments;
    rms_norm(row_in(batch, op->input, token), op->norm, op->input.width, row_in(batch, op->output, token));
}

static void swiglu_token(const void *arguments, const struct batch *batch, size_t token) {
    const struct pointwise_op *op = arguments;
    const float *gates = row_in(batch, op->input, token);
    swiglu(gates, gates + op->output.width, op->output.width, row_in(batch, op->output, token));
}

static void add_token(const void *arguments, const struct batch *batch, size_t token) {
    const struct pointwise_op *op = arguments;
    const float *input = row_in(batch, op->input, token);
    float *output = row_in(batch, op->output, token);
    for (int64_t i = 0; i < op->output.width; i++) output[i] += input[i];
}

void lf_norm_op(const void *op, const struct batch *batch) { each_token(norm_token, op, batch); }
void lf_swiglu_op(const void *op, const struct batch *batch) { each_token(swiglu_token, op, batch); }
void lf_add_op(const void *op, const struct batch *batch) { each_token(add_token, op, batch); }

void lf_project_op(const void *arguments, const struct batch *batch) {
    const struct project_op *op = arguments;
    struct product products[op->count];
    float *output = row_in(batch, op->output, 0);
    for (int i = 0; i < op->count; output += op->matrices[i++].rows)
        products[i] = (struct product){&op->matrices[i], row_in(batch, op->input, 0), batch->tokens, output,
                                       op->output.width};
    matmul_each(products, op->count);
}
