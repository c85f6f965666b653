// A layer of experts. Tokens are sorted by expert, so that each expert's weights are read once for all of its tokens.
#include "step.h"

struct choice {
    int32_t expert, place;  // The place is among all the batch's choices, once they are sorted.
    float weight;
};

static struct choice *choices_of(const struct experts_op *op, const struct batch *batch, size_t token) {
    return (struct choice *)row_in(batch, op->choices, token);
}

static float *at_place(const struct experts_op *op, const struct batch *batch, struct buffer buffer, size_t place) {
    return row_in(batch, buffer, 0) + place * (buffer.width / op->chosen);
}

static void route(const void *arguments, const struct batch *batch, size_t token) {
    const struct experts_op *op = arguments;
    const float *scores = row_in(batch, op->scores, token);
    struct choice *best = choices_of(op, batch, token);
    // An insertion sort that keeps the first few. It gives valid experts even if the scores are NaN.
    for (int expert = 0; expert < op->count; expert++) {
        int rank = MIN(expert, op->chosen);
        for (; rank > 0 && scores[expert] > scores[best[rank - 1].expert]; rank--)
            if (rank < op->chosen) best[rank] = best[rank - 1];
        if (rank < op->chosen) best[rank].expert = expert;
    }

    const float peak = scores[best[0].expert];
    float total = 0;
    for (int i = 0; i < op->chosen; i++) total += best[i].weight = expf(scores[best[i].expert] - peak);
    if (!op->renormalises) {
        total = 0;
        for (int expert = 0; expert < op->count; expert++) total += expf(scores[expert] - peak);
    }
    for (int i = 0; i < op->chosen; i++) best[i].weight /= total;
}

static void gather(const void *arguments, const struct batch *batch, size_t token) {
    const struct experts_op *op = arguments;
    for (int i = 0; i < op->chosen; i++)
        memcpy(at_place(op, batch, op->gathered, choices_of(op, batch, token)[i].place),
               row_in(batch, op->input, token), op->input.width * sizeof(float));
}

static void activate(const void *arguments, const struct batch *batch, size_t token) {
    const struct experts_op *op = arguments;
    for (size_t place = token * op->chosen; place < (token + 1) * op->chosen; place++) {
        const float *gates = at_place(op, batch, op->projected, place);
        swiglu(gates, gates + op->gate.rows, op->gate.rows, at_place(op, batch, op->inner, place));
    }
}

static void add_scaled(float *output, const float *input, float weight, size_t size) {
    for (size_t i = 0; i < size; i += LANES) store(output + i, load(output + i) + weight * load(input + i));
}

static void combine(const void *arguments, const struct batch *batch, size_t token) {
    const struct experts_op *op = arguments;
    float *output = row_in(batch, op->output, token);
    const struct choice *choices = choices_of(op, batch, token);
    for (int i = 0; i < op->chosen; i++)
        add_scaled(output, at_place(op, batch, op->gathered, choices[i].place), choices[i].weight, op->output.width);
    if (op->shared.width) {
        const float weight = sigmoid(row_in(batch, op->scores, token)[op->count]);
        add_scaled(output, row_in(batch, op->shared, token), weight, op->output.width);
    }
}

// Multiplies each expert's run of `input` by its matrix in each of the stacks, with the results side by side.
static void multiply(const struct experts_op *op, const struct batch *batch, const int *starts,
                     const struct matrix *stacks, int count, struct buffer input, struct buffer output) {
    struct matrix matrices[count * op->count];
    struct product products[count * op->count];
    int n = 0;
    for (int expert = 0; expert < op->count; expert++) {
        const int first = starts[expert], tokens = starts[expert + 1] - first;
        for (int stack = 0; tokens && stack < count; stack++, n++) {
            matrices[n] = matrix_in_stack(&stacks[stack], expert);
            float *results = at_place(op, batch, output, first) + stack * stacks->rows;
            products[n] = (struct product){&matrices[n], at_place(op, batch, input, first), tokens, results,
                                           output.width / op->chosen};
        }
    }
    matmul_each(products, n);
}

void lf_experts_op(const void *arguments, const struct batch *batch) {
    const struct experts_op *op = arguments;
    each_token(route, op, batch);
    struct choice *choices = choices_of(op, batch, 0);
    const int total = batch->tokens * op->chosen;
    int starts[op->count + 1];
    memset(starts, 0, sizeof starts);
    for (int i = 0; i < total; i++) choices[i].place = starts[choices[i].expert + 1]++;
    for (int expert = 0; expert < op->count; expert++) starts[expert + 1] += starts[expert];
    for (int i = 0; i < total; i++) choices[i].place += starts[choices[i].expert];

    each_token(gather, op, batch);
    multiply(op, batch, starts, (struct matrix[]){op->gate, op->up}, 2, op->gathered, op->projected);
    each_token(activate, op, batch);
    multiply(op, batch, starts, &op->down, 1, op->inner, op->gathered);
    each_token(combine, op, batch);
}
