// Products with hundreds of inputs, where arithmetic is the whole cost. A panel of the weights is transposed once and
// stays in the cache. Each lane of a vector is then one output, so no sum has to cross lanes.
#include "formats.h"

#define TILE_INPUTS 6
#define TILE_VECTORS (REGISTERS == 32 ? 4 : 2)
#define STRIP_ROWS (TILE_VECTORS * LANES)
#define PANEL_ROWS 128
#define PANEL_COLUMNS 768
#define FEWEST_TASK_INPUTS 64  // Each task transposes its own panels, which costs as much as about 16 inputs.
#define TASKS_PER_THREAD 3

struct job {
    struct product product;
    const float *residual;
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
        for (int i = 0; i < LANES; i++)
            rows[i] = row_of(m, format, MIN(p->first_row + vector * LANES + i, m->rows - 1));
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

// output = inputs times strip + bias + before. The last may be null.
struct tile {
    const float *inputs[TILE_INPUTS], *bias, *before;
    float *output;
    size_t stride;  // Of the last two.
};

static void multiply_tile(const struct tile *t, const floats *strip, int columns) {
    floats sums[TILE_INPUTS][TILE_VECTORS];
    UNROLL for (int i = 0; i < TILE_INPUTS; i++)
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) sums[i][v] = load(t->bias + v * LANES);
    for (int column = 0; column < columns; column++, strip += TILE_VECTORS)
        UNROLL for (int i = 0; i < TILE_INPUTS; i++) {
            const floats x = splat(t->inputs[i][column]);
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) sums[i][v] += x * strip[v];
        }
    const struct tile end = *t;
    UNROLL for (int i = 0; i < TILE_INPUTS; i++)
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
            const size_t place = i * end.stride + v * LANES;
            store(end.output + place, end.before ? sums[i][v] + load(end.before + place) : sums[i][v]);
        }
}

// A tile that overhangs the output is computed whole, elsewhere.
static void multiply_edge(struct tile t, const floats *strip, int columns, int height, int width) {
    float whole[TILE_INPUTS][STRIP_ROWS];
    const struct tile edge = t;
    t.before = NULL, t.output = whole[0], t.stride = STRIP_ROWS;
    multiply_tile(&t, strip, columns);
    for (int i = 0; i < height; i++)
        for (int row = 0; row < width; row++)
            edge.output[i * edge.stride + row] = whole[i][row] + (edge.before ? edge.before[i * edge.stride + row] : 0);
}

static void multiply_panel(const struct job *job, const struct panel *p, int first, int end) {
    const struct product *product = &job->product;
    const struct matrix *m = product->matrix;
    const float *before = p->first_column ? product->output : job->residual;
    float bias[PANEL_ROWS] = {0};
    if (m->bias && !p->first_column) memcpy(bias, m->bias + p->first_row, p->rows * sizeof(float));
    for (int input = first; input < end; input += TILE_INPUTS) {
        struct tile t = {.stride = product->stride};
        for (int i = 0; i < TILE_INPUTS; i++)
            t.inputs[i] = product->input + (size_t)MIN(input + i, end - 1) * m->columns + p->first_column;
        for (int row = 0; row < p->rows; row += STRIP_ROWS) {
            const int height = MIN(TILE_INPUTS, end - input), width = MIN(STRIP_ROWS, p->rows - row);
            const floats *strip = p->strips + row / LANES * p->columns;
            const size_t place = input * t.stride + p->first_row + row;
            t.bias = bias + row, t.before = before ? before + place : NULL, t.output = product->output + place;
            if (height == TILE_INPUTS && width == STRIP_ROWS) multiply_tile(&t, strip, p->columns);
            else multiply_edge(t, strip, p->columns, height, width);
        }
    }
}

static void multiply_task(const void *context, int task) {
    const struct job *job = context;
    const struct matrix *m = job->product.matrix;
    const int panels = CEIL_DIV(m->rows, PANEL_ROWS), first_row = task % panels * PANEL_ROWS;
    const int rows = MIN(PANEL_ROWS, m->rows - first_row), first = task / panels * job->task_inputs;
    floats strips[PANEL_ROWS * PANEL_COLUMNS / LANES];
    for (int column = 0; column < m->columns; column += PANEL_COLUMNS) {
        const struct panel panel = {strips, first_row, rows, column, MIN(PANEL_COLUMNS, m->columns - column)};
        pack(m, &panel);
        multiply_panel(job, &panel, first, MIN(first + job->task_inputs, job->product.count));
    }
}

// Whether there are enough to make up for a slow thread, and the last of them leave few threads idle.
static bool is_balanced(int tasks) {
    const int threads = thread_count(), idle = CEIL_DIV(tasks, threads) * threads - tasks;
    return tasks >= TASKS_PER_THREAD * threads && 16 * idle <= tasks;
}

void lf_encoder_matmul(const struct matrix *matrix, const float *input, int count, const float *residual,
                       float *output) {
    const int panels = CEIL_DIV(matrix->rows, PANEL_ROWS);
    int shares = 1;
    while (!is_balanced(panels * shares) && count / (shares + 1) >= FEWEST_TASK_INPUTS) shares++;
    const int task_inputs = CEIL_DIV(count, shares * TILE_INPUTS) * TILE_INPUTS;
    const struct job job = {{matrix, input, count, output, matrix->rows}, residual, task_inputs};
    parallel(panels * CEIL_DIV(count, task_inputs), multiply_task, &job);
}
