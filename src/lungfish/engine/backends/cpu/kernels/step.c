// Runs a list of ops, and defines those that any kind of layer may use.
#include "step.h"

#define TOKENS_PER_TASK 4
#define CLAMP 7.0f
#define CLAMPED_SLOPE 1.702f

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

INLINE floats at_most(floats x, float limit) { return -larger(-x, splat(-limit)); }

INLINE floats activated(enum activation activation, floats gate, floats up) {
    switch (activation) {
    case SILU:
        return gate * sigmoids(gate) * up;
    case GELU:
        return gelu_tanh(gate) * up;
    case CLAMPED:
        gate = at_most(gate, CLAMP);
        return gate * sigmoids(CLAMPED_SLOPE * gate) * (larger(at_most(up, CLAMP), splat(-CLAMP)) + 1);
    default:
        up = larger(splat(0), up);
        return up * up;
    }
}

INLINE void activate(enum activation activation, const float *gates, const float *ups, size_t size, float *output) {
    for (size_t i = 0; i < size; i += LANES) store(output + i, activated(activation, load(gates + i), load(ups + i)));
}

void swiglu(const float *gates, const float *values, size_t size, float *output) {
    activate(SILU, gates, values, size, output);
}

// Rows of choices are in no token's order, but pointwise work can be shared out as if they were.
static size_t first_row(struct buffer buffer, size_t token) { return token * MAX(1, buffer.choices); }

static void norm_token(const void *arguments, const struct batch *batch, size_t token) {
    const struct norm_op *op = arguments;
    const int size = op->input.width;
    float normed[op->adds ? size : 1], *output = row_in(batch, op->output, token);
    rms_norm(row_in(batch, op->input, token), op->norm, size, op->adds ? normed : output);
    if (op->adds) for (int i = 0; i < size; i++) output[i] += normed[i];
    if (op->scale != 1) for (int i = 0; i < size; i++) output[i] *= op->scale;
}

static void activate_token(const void *arguments, const struct batch *batch, size_t token) {
    const struct activate_op *op = arguments;
    for (size_t row = first_row(op->output, token); row < first_row(op->output, token + 1); row++) {
        const float *ups = row_in(batch, op->up, row), *gates = op->gate.width ? row_in(batch, op->gate, row) : ups;
        activate(op->activation, gates, ups, op->output.width, row_in(batch, op->output, row));
    }
}

static void add_token(const void *arguments, const struct batch *batch, size_t token) {
    const struct add_op *op = arguments;
    for (size_t row = first_row(op->output, token); row < first_row(op->output, token + 1); row++) {
        const float *input = row_in(batch, op->input, row);
        float *output = row_in(batch, op->output, row);
        for (int i = 0; i < op->output.width; i++) output[i] += input[i];
    }
}

void lf_norm_op(const void *op, const struct batch *batch) { each_token(norm_token, op, batch); }
void lf_activate_op(const void *op, const struct batch *batch) { each_token(activate_token, op, batch); }
void lf_add_op(const void *op, const struct batch *batch) { each_token(add_token, op, batch); }

void lf_project_op(const void *arguments, const struct batch *batch) {
    const struct project_op *op = arguments;
    struct product products[op->count];
    float *output = row_in(batch, op->output, 0);
    for (int i = 0; i < op->count; output += op->matrices[i++].rows)
        products[i] = (struct product){&op->matrices[i], row_in(batch, op->input, 0), batch->tokens, output,
                                       op->output.stride};
    matmul_each(products, op->count);
}

// A product's inputs have no gaps, so they are gathered as (heads, tokens, columns).
static float *gathered_head(const struct project_heads_op *op, const struct batch *batch, size_t head, size_t token) {
    return row_in(batch, op->gathered, 0) + (head * batch->tokens + token) * op->stack.columns;
}

static void gather_heads(const void *arguments, const struct batch *batch, size_t token) {
    const struct project_heads_op *op = arguments;
    const float *input = row_in(batch, op->input, token);
    for (int head = 0; head < op->heads; head++, input += op->input.width / op->heads)
        memcpy(gathered_head(op, batch, head, token), input, op->stack.columns * sizeof(float));
}

void lf_project_heads_op(const void *arguments, const struct batch *batch) {
    const struct project_heads_op *op = arguments;
    each_token(gather_heads, op, batch);
    struct matrix matrices[op->heads];
    struct product products[op->heads];
    for (int head = 0; head < op->heads; head++) {
        matrices[head] = matrix_in_stack(&op->stack, head);
        products[head] = (struct product){&matrices[head], gathered_head(op, batch, head, 0), batch->tokens,
                                          row_in(batch, op->output, 0) + head * op->stack.rows, op->output.stride};
    }
    matmul_each(products, op->heads);
}
