// The ops of experts. Choices are sorted by expert, so that each expert's weights are read once for all of its tokens.
#include "step.h"

struct choice {
    int32_t expert, place;  // The place is among all the batch's choices, once they are sorted.
    float weight;
};

static struct choice *choices_of(const struct routes *routes, const struct batch *batch, size_t token) {
    return (struct choice *)row_in(batch, routes->choices, token);
}

// Where each expert's run of places begins, and then where the last one ends.
static void find_starts(const struct routes *routes, const struct batch *batch, int *starts) {
    const struct choice *choices = choices_of(routes, batch, 0);
    memset(starts, 0, (routes->experts + 1) * sizeof(int));
    for (int i = 0; i < batch->tokens * routes->chosen; i++) starts[choices[i].expert + 1]++;
    for (int expert = 0; expert < routes->experts; expert++) starts[expert + 1] += starts[expert];
}

// An insertion sort that keeps the first few. It gives valid experts even if the merits are NaN.
static void choose_best(const float *merits, int experts, int chosen, struct choice *best) {
    for (int expert = 0; expert < experts; expert++) {
        int rank = MIN(expert, chosen);
        for (; rank > 0 && merits[expert] > merits[best[rank - 1].expert]; rank--)
            if (rank < chosen) best[rank] = best[rank - 1];
        if (rank < chosen) best[rank].expert = expert;
    }
}

static void route(const void *arguments, const struct batch *batch, size_t token) {
    const struct route_op *op = arguments;
    const int experts = op->routes.experts, chosen = op->routes.chosen;
    const float *scores = row_in(batch, op->scores, token);
    struct choice *best = choices_of(&op->routes, batch, token);
    float corrected[experts];
    for (int i = 0; op->correction && i < experts; i++) corrected[i] = sigmoid(scores[i]) + op->correction[i];
    choose_best(op->correction ? corrected : scores, experts, chosen, best);

    const float peak = scores[best[0].expert];
    float total = 1e-20f;  // All the sigmoids may be zero.
    for (int i = 0; i < chosen; i++) {
        const float score = scores[best[i].expert];
        total += best[i].weight = op->correction ? sigmoid(score) : expf(score - peak);
    }
    if (!op->renormalises) {
        total = op->correction ? 1 : 0;
        for (int i = 0; !op->correction && i < experts; i++) total += expf(scores[i] - peak);
    }
    for (int i = 0; i < chosen; i++)
        best[i].weight = best[i].weight / total * (op->gains ? op->gains[best[i].expert] : 1);
}

void lf_route_op(const void *arguments, const struct batch *batch) {
    const struct route_op *op = arguments;
    each_token(route, op, batch);
    int next[op->routes.experts + 1];
    find_starts(&op->routes, batch, next);
    struct choice *choices = choices_of(&op->routes, batch, 0);
    for (int i = 0; i < batch->tokens * op->routes.chosen; i++) choices[i].place = next[choices[i].expert]++;
}

static void gather(const void *arguments, const struct batch *batch, size_t token) {
    const struct gather_op *op = arguments;
    for (int i = 0; i < op->routes.chosen; i++)
        memcpy(row_in(batch, op->output, choices_of(&op->routes, batch, token)[i].place),
               row_in(batch, op->input, token), op->input.width * sizeof(float));
}

void lf_gather_op(const void *op, const struct batch *batch) { each_token(gather, op, batch); }

void lf_project_experts_op(const void *arguments, const struct batch *batch) {
    const struct project_experts_op *op = arguments;
    const struct project_op *stacks = &op->stacks;
    const int experts = op->routes.experts;
    int starts[experts + 1], n = 0;
    find_starts(&op->routes, batch, starts);
    struct matrix matrices[stacks->count * experts];
    struct product products[stacks->count * experts];
    for (int expert = 0; expert < experts; expert++) {
        const int first = starts[expert], count = starts[expert + 1] - first;
        float *output = row_in(batch, stacks->output, first);
        for (int i = 0; count && i < stacks->count; output += stacks->matrices[i++].rows, n++) {
            matrices[n] = matrix_in_stack(&stacks->matrices[i], expert);
            products[n] = (struct product){&matrices[n], row_in(batch, stacks->input, first), count, output,
                                           stacks->output.stride};
        }
    }
    matmul_each(products, n);
}

static void add_scaled(float *output, const float *input, float weight, size_t size) {
    for (size_t i = 0; i < size; i += LANES) store(output + i, load(output + i) + weight * load(input + i));
}

static void combine(const void *arguments, const struct batch *batch, size_t token) {
    const struct combine_op *op = arguments;
    const struct choice *choices = choices_of(&op->routes, batch, token);
    float *output = row_in(batch, op->output, token);
    if (!op->adds) memset(output, 0, op->output.width * sizeof(float));
    for (int i = 0; i < op->routes.chosen; i++)
        add_scaled(output, row_in(batch, op->results, choices[i].place), choices[i].weight, op->output.width);
    if (op->shared.width) {
        const float weight = sigmoid(*row_in(batch, op->shared_gate, token));
        add_scaled(output, row_in(batch, op->shared, token), weight, op->output.width);
    }
}

void lf_combine_op(const void *op, const struct batch *batch) { each_token(combine, op, batch); }
