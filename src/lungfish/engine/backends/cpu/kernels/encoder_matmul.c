// Products with hundreds of inputs, where arithmetic is the whole cost. A panel of the weights is transposed once and
// stays in the cache. Each lane of a vector is then one output, so no sum has to cross lanes.
#include "formats.h"

#define TILE_INPUTS 6
#define TILE_VECTORS (REGISTERS == 32 ? 4 : 2)
#define STRIP_ROWS (TILE_VECTORS * LANES)
#define PANEL_ROWS 128
#define PANEL_COLUMNS 768
#define FEWEST_TASK_INPUTS 256  // Each task transposes its own panels.
#define TASKS_PER_THREAD 3

struct job {
    struct product product;
    int task_inputs;
};

// Some of a matrix's rows and columns, as strips of STRIP_ROWS rows, each stored a column at a time.
struct panel {
    floats *strips;
    int first_row, rows, first_column, columns;
};

INLINE void pack_as(const struct matrix *m, enum format format, const struct panel *p) {
    const int group_shift = is_grouped(format) ? __builtin_ctz(m->group_size) : 0;
    for (int vector = 0; vector < CEIL_DIV(p->rows, STRIP_ROWS) * TILE_VECTORS; vector++) {
        struct row rows[LANES];
        for (int i = 0; i < LANES; i++) rows[i] = row_of(m, format, MIN(p->first_row + vector * LANES + i, m->rows - 1));
        floats *to = p->strips + vector / TILE_VECTORS * p->columns * TILE_VECTORS + vector % TILE_VECTORS;
        for (int column = p->first_column; column < p->first_column + p->columns; column += LANES) {
            floats square[LANES];
            for (int i = 0; i < LANES; i++) square[i] = load_weights(m, format, rows[i], column >> group_shift, column);
            transpose(square);
            for (int i = 0; i < LANES; i++, to += TILE_VECTORS) *to = square[i];
        }
    }
}

static void pack(const struct matrix *matrix, const struct panel *panel) {
    switch (matrix->format) {
#define CASE(format) case format: pack_as(matrix, format, panel); break;
        CASE(FLOAT32) CASE(BFLOAT16) CASE(FLOAT16) CASE(MXFP4)
        CASE(AFFINE2) CASE(AFFINE3) CASE(AFFINE4) CASE(AFFINE5) CASE(AFFINE6) CASE(AFFINE8)
#undef CASE
    }
}

// Floats in rows. With a stride of 0, all rows are the same.
struct grid {
    float *start;
    size_t stride;
};

// output = before + inputs times strip, for a whole tile.
static void multiply_tile(const float *inputs[TILE_INPUTS], const floats *strip, int columns, struct grid before,
                          struct grid output) {
    floats sums[TILE_INPUTS][TILE_VECTORS] = {0};
    for (int column = 0; column < columns; column++, strip += TILE_VECTORS)
        UNROLL for (int i = 0; i < TILE_INPUTS; i++) {
            const floats x = splat(inputs[i][column]);
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) sums[i][v] += x * strip[v];
        }
    UNROLL for (int i = 0; i < TILE_INPUTS; i++)
        UNROLL for (int v = 0; v < TILE_VECTORS; v++)
            store(output.start + i * output.stride + v * LANES,
                  sums[i][v] + load(before.start + i * before.stride + v * LANES));
}

static void copy(struct grid from, struct grid to, int height, int width) {
    for (int i = 0; i < height; i++) memcpy(to.start + i * to.stride, from.start + i * from.stride, width * sizeof(float));
}

static void multiply_panel(const struct product *product, const struct panel *p, float *bias, int first, int end) {
    for (int input = first; input < end; input += TILE_INPUTS) {
        const int height = MIN(TILE_INPUTS, end - input);
        const float *inputs[TILE_INPUTS];
        for (int i = 0; i < TILE_INPUTS; i++)
            inputs[i] = product->input + (size_t)MIN(input + i, end - 1) * product->matrix->columns + p->first_column;
        for (int row = 0; row < p->rows; row += STRIP_ROWS) {
            const int width = MIN(STRIP_ROWS, p->rows - row);
            const floats *strip = p->strips + row / LANES * p->columns;
            const struct grid output = {product->output + input * product->stride + p->first_row + row, product->stride};
            const struct grid before = p->first_column ? output : (struct grid){bias + row, 0};
            if (height == TILE_INPUTS && width == STRIP_ROWS) {
                multiply_tile(inputs, strip, p->columns, before, output);
            } else {
                const struct grid whole = {(float[TILE_INPUTS * STRIP_ROWS]){0}, STRIP_ROWS};
                copy(before, whole, height, width);
                multiply_tile(inputs, strip, p->columns, whole, whole);
                copy(whole, output, height, width);
            }
        }
    }
}

static void multiply_task(const void *context, int task) {
    const struct job *job = context;
    const struct matrix *m = job->product.matrix;
    const int panels = CEIL_DIV(m->rows, PANEL_ROWS), first_row = task % panels * PANEL_ROWS;
    const int rows = MIN(PANEL_ROWS, m->rows - first_row), first = task / panels * job->task_inputs;
    floats strips[PANEL_ROWS * PANEL_COLUMNS / LANES];
    float bias[PANEL_ROWS] = {0};
    if (m->bias) memcpy(bias, m->bias + first_row, rows * sizeof(float));
    for (int column = 0; column < m->columns; column += PANEL_COLUMNS) {
        const struct panel panel = {strips, first_row, rows, column, MIN(PANEL_COLUMNS, m->columns - column)};
        pack(m, &panel);
        multiply_panel(&job->product, &panel, bias, first, MIN(first + job->task_inputs, job->product.count));
    }
}

void lf_encoder_matmul(const struct matrix *matrix, const float *input, int count, float *output) {
    const int panels = CEIL_DIV(matrix->rows, PANEL_ROWS);
    const int shares = MIN(CEIL_DIV(TASKS_PER_THREAD * thread_count(), panels), CEIL_DIV(count, FEWEST_TASK_INPUTS));
    const struct job job = {{matrix, input, count, output, matrix->rows},
                            CEIL_DIV(count, shares * TILE_INPUTS) * TILE_INPUTS};
    parallel(panels * CEIL_DIV(count, job.task_inputs), multiply_task, &job);
}
