// Products with 4-bit and 8-bit weights. Each input is rounded to 8 bits once, for all threads and all the matrices
// that take it. That happens on the caller's stack, so a large batch goes in several passes.
#include "integer_rows.h"

#define PASS_BLOCKS 16384  // 640 KiB, which stays in the second-level cache of a recent processor.
#define PASS_PARTS 128
#define ROUNDING_TASK_BLOCKS 512
#define TASKS_PER_THREAD 8
#define SMALLEST_TASK 65536  // In multiplications, as is the next.
#define USUAL_TASK 4194304   // A task starts with none of its weights read ahead, so it should not be short.
#define READING_COST 3       // Reading a weight takes as long as multiplying it by this many inputs.

// Some of a product's inputs. Neighbours that have the same inputs share their blocks.
struct part {
    struct product product;
    int first_block;
};

struct pass {
    struct part parts[PASS_PARTS];
    int count, blocks, tasks;
    struct rounded *inputs;
};

static int blocks_of(const struct product *p) { return p->count * (p->matrix->columns / BLOCK); }

INLINE void round_block(const float *restrict input, bool evens_first, struct rounded *restrict output) {
    // Magnitudes are ordered as their bits are, with NaN last, so a NaN reaches the scale.
    int32_t bits[BLOCK], top = 0, sum = 0;
    memcpy(bits, input, sizeof bits);
    ROLLED for (int i = 0; i < BLOCK; i++) top = (bits[i] & INT32_MAX) > top ? bits[i] & INT32_MAX : top;
    float peak, shifted[BLOCK];
    memcpy(&peak, &top, sizeof peak);

    const float rounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
    const float gain = peak > 0x1p-100f ? 127 / peak : 0;
    for (int i = 0; i < BLOCK; i += LANES)
        store(shifted + i, multiply_add(load(input + i), splat(gain), splat(rounder)));
    memcpy(bits, shifted, sizeof bits);
    ROLLED for (int i = 0; i < BLOCK; i++) sum += (int32_t)((uint32_t)bits[i] << 24) >> 24;
    if (evens_first)
        ROLLED for (int i = 0; i < BLOCK / 2; i++)
            output->codes[i] = bits[2 * i], output->codes[BLOCK / 2 + i] = bits[2 * i + 1];
    else
        ROLLED for (int i = 0; i < BLOCK; i++) output->codes[i] = bits[i];
    output->scale = peak / 127;
    output->sum = sum * output->scale;
}

static void round_task(const void *context, int task) {
    const struct pass *pass = context;
    const int last = MIN((task + 1) * ROUNDING_TASK_BLOCKS, pass->blocks);
    int at = task * ROUNDING_TASK_BLOCKS;
    for (const struct part *part = pass->parts; at < last; part++) {
        const struct product *p = &part->product;
        const int width = p->matrix->columns / BLOCK, end = MIN(last, part->first_block + blocks_of(p));
        const bool evens_first = bits_of(p->matrix->format) == 4;
        for (int input = (at - part->first_block) / width, block = (at - part->first_block) % width; at < end; at++) {
            round_block(p->input + ((size_t)input * width + block) * BLOCK, evens_first,
                        pass->inputs + part->first_block + block * p->count + input);
            if (++block == width) block = 0, input++;
        }
    }
}

static int64_t strip_cost(const struct product *p) {
    return (int64_t)STRIP_ROWS * p->matrix->columns * (p->count + READING_COST);
}

static int64_t cost_of(const struct pass *pass) {
    int64_t cost = 0;
    for (const struct part *part = pass->parts; part < pass->parts + pass->count; part++)
        cost += CEIL_DIV(part->product.matrix->rows, STRIP_ROWS) * strip_cost(&part->product);
    return cost;
}

// All the parts' strips stand in a line, and a task takes those that start in its equal share of their cost.
static void multiply_task(const void *context, int task) {
    const struct pass *pass = context;
    const int64_t cost = cost_of(pass);
    int64_t from = cost * task / pass->tasks, to = cost * (task + 1) / pass->tasks;
    for (const struct part *part = pass->parts; to > 0; part++) {
        const struct product *p = &part->product;
        const int64_t each = strip_cost(p), rows = p->matrix->rows;
        const int64_t first = from > 0 ? CEIL_DIV(from, each) * STRIP_ROWS : 0;
        const int64_t end = MIN(rows, CEIL_DIV(to, each) * STRIP_ROWS), whole = CEIL_DIV(rows, STRIP_ROWS) * each;
        const struct rows own = {p, pass->inputs + part->first_block, first, end};
        if (first < end) (p->count <= FEW_INPUTS ? stream_rows : multiply_panels)(&own);
        from -= whole, to -= whole;
    }
}

static void run(struct pass *pass) {
    if (!pass->count) return;
    struct rounded inputs[pass->blocks];
    pass->inputs = inputs;
    parallel(CEIL_DIV(pass->blocks, ROUNDING_TASK_BLOCKS), round_task, pass);
    const int64_t cost = cost_of(pass), threads = thread_count();
    const int64_t each_thread = MIN(CEIL_DIV(cost, threads * USUAL_TASK), TASKS_PER_THREAD);
    pass->tasks = MIN(each_thread * threads, CEIL_DIV(cost, SMALLEST_TASK));
    parallel(pass->tasks, multiply_task, pass);
    pass->count = pass->blocks = 0;
}

static bool have_same_inputs(const struct product *a, const struct product *b) {
    return a->input == b->input && a->count == b->count && a->matrix->columns == b->matrix->columns &&
           bits_of(a->matrix->format) == bits_of(b->matrix->format);
}

static void add_part(struct pass *pass, struct product p) {
    if (pass->count == PASS_PARTS) run(pass);
    if (!pass->count || !have_same_inputs(&pass->parts[pass->count - 1].product, &p)) {
        if (pass->blocks + blocks_of(&p) > PASS_BLOCKS) run(pass);
        pass->blocks += blocks_of(&p);
    }
    pass->parts[pass->count++] = (struct part){p, pass->blocks - blocks_of(&p)};
}

void integer_matmul_each(const struct product *products, int n) {
    struct pass pass;
    pass.count = pass.blocks = 0;
    for (const struct product *first = products, *end; first < products + n; first = end) {
        for (end = first + 1; end < products + n && have_same_inputs(first, end);) end++;
        if (!has_integer_kernel(first->matrix->format)) continue;
        const size_t columns = first->matrix->columns;
        const int most = MIN(MOST_INPUTS, PASS_BLOCKS / (columns / BLOCK));
        for (int done = 0, parts = CEIL_DIV(first->count, most); parts > 0; parts--) {
            const int count = CEIL_DIV(first->count - done, parts);
            for (const struct product *p = first; p < end; p++)
                add_part(&pass, (struct product){p->matrix, p->input + done * columns, count,
                                                 p->output + done * p->stride, p->stride});
            done += count;
        }
    }
    run(&pass);
}
