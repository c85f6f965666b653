// Products with a model's weights, in float32. For a few inputs the cost is reading the weights, so they are
// converted in registers as they stream past. For many, a panel of rows is unpacked once and stays in the cache.
#include "formats.h"

#define TILE_ROWS 4
#define TILE_INPUTS (REGISTERS == 32 ? 6 : 3)  // As many as leave registers for the operands.
#define PANEL_ROWS 16
#define PANEL_FLOATS (TILE_ROWS * MAX_COLUMNS)
#define READ_AHEAD_BYTES 4096
#define TASKS_PER_THREAD 4
#define SMALLEST_TASK 32768  // Multiplications that are worth handing to another thread.

// A matrix's rows against some inputs. Results go to output[input * stride + row].
struct block {
    const struct matrix *matrix;
    int first_row, end_row;
    const float *input;
    int count;
    float *output;
    size_t stride;
};

INLINE void multiply_tile(const struct block *b, enum format format, int first_row, int first_input, int inputs) {
    const struct matrix *m = b->matrix;
    const size_t columns = m->columns;
    const float *input = b->input + first_input * columns;
    const int valid_rows = MIN(TILE_ROWS, b->end_row - first_row);
    struct row rows[TILE_ROWS];
    floats sums[TILE_ROWS][TILE_INPUTS];
    UNROLL for (int r = 0; r < TILE_ROWS; r++) {
        rows[r] = row_of(m, format, first_row + MIN(r, valid_rows - 1));
        UNROLL for (int i = 0; i < inputs; i++) sums[r][i] = splat(0);
    }

    // Four short rows side by side defeat the processor's own prefetching.
    const int step_bytes = TILE_ROWS * LANES * bits_of(format) / 8;
    const uint8_t *ahead = rows[0].weights + TILE_ROWS * row_bytes(m, format) + READ_AHEAD_BYTES;
    for (size_t column = 0; column < columns; column += LANES, ahead += step_bytes) {
        if (format != FLOAT32 || inputs < TILE_INPUTS)
            UNROLL for (int line = 0; line < step_bytes; line += 64) __builtin_prefetch(ahead + line);
        floats x[TILE_INPUTS];
        UNROLL for (int i = 0; i < inputs; i++) x[i] = load(input + i * columns + column);
        UNROLL for (int r = 0; r < TILE_ROWS; r++) {
            floats w = load_weights(m, format, rows[r], 0, column);
            UNROLL for (int i = 0; i < inputs; i++) sums[r][i] += w * x[i];
        }
    }

    quad totals[TILE_INPUTS];
    UNROLL for (int i = 0; i < inputs; i++) totals[i] = sum_each(sums[0][i], sums[1][i], sums[2][i], sums[3][i]);
    float *output = b->output + first_input * b->stride + first_row;
    UNROLL for (int i = 0; i < inputs; i++) {
        if (valid_rows == TILE_ROWS) memcpy(output + i * b->stride, &totals[i], sizeof(quad));
        else for (int r = 0; r < valid_rows; r++) output[i * b->stride + r] = totals[i][r];
    }
}

INLINE void multiply_rows(const struct block *b, enum format format, int first_input, int inputs) {
    for (int row = b->first_row; row < b->end_row; row += TILE_ROWS) multiply_tile(b, format, row, first_input, inputs);
}

INLINE void multiply_block(const struct block *b, enum format format) {
    for (int first = 0, tiles = CEIL_DIV(b->count, TILE_INPUTS); tiles > 0; tiles--) {
        const int inputs = CEIL_DIV(b->count - first, tiles);
#define CASE(n) case n: multiply_rows(b, format, first, n); break;
        switch (inputs) {
            CASE(1) CASE(2) CASE(3)
#if TILE_INPUTS == 6
            CASE(4) CASE(5) CASE(6)
#endif
        }
#undef CASE
        first += inputs;
    }
}

static void multiply_floats(const struct block *b) { multiply_block(b, FLOAT32); }

// False where unpacking once costs less than converting for each tile of inputs, and for quantised formats.
static bool multiply_streaming(const struct block *b) {
    if (b->count > 8 * TILE_INPUTS) return false;
    switch (b->matrix->format) {
    case FLOAT32: multiply_floats(b); return true;
#define CASE(format) case format: multiply_block(b, format); return true;
        CASE(BFLOAT16) CASE(FLOAT16)
#undef CASE
    default: return false;
    }
}

INLINE void unpack_as(const struct matrix *m, enum format format, int index, float *restrict output) {
    const struct row row = row_of(m, format, index);
    const size_t columns = m->columns, span = group_size(m, format);
    for (size_t group = 0, column = 0; column < columns; group++)
        for (const size_t end = column + span; column < end; column += LANES) {
            __builtin_prefetch(row.weights + column * bits_of(format) / 8 + READ_AHEAD_BYTES);
            store(output + column, load_weights(m, format, row, group, column));
        }
}

void unpack_row(const struct matrix *matrix, int row, float *output) {
    switch (matrix->format) {
#define CASE(format) case format: unpack_as(matrix, format, row, output); break;
        CASE(FLOAT32) CASE(BFLOAT16) CASE(FLOAT16) CASE(MXFP4)
        CASE(AFFINE2) CASE(AFFINE3) CASE(AFFINE4) CASE(AFFINE5) CASE(AFFINE6) CASE(AFFINE8)
#undef CASE
    }
}

void lf_unpack_rows(const struct matrix *matrix, const uint32_t *rows, int count, float *output) {
    for (int i = 0; i < count; i++) unpack_row(matrix, rows[i], output + (size_t)i * matrix->columns);
}

struct matrix matrix_in_stack(const struct matrix *first, size_t index) {
    struct matrix m = *first;
    const struct row row = row_of(first, m.format, index * m.rows);
    m.weights = row.weights;
    if (m.scales) m.scales = (const uint8_t *)m.scales + row.first_group * scale_bytes(first);
    if (m.minima) m.minima = (const uint8_t *)m.minima + row.first_group * scale_bytes(first);
    if (m.bias) m.bias += index * m.rows;
    return m;
}

static void multiply_unpacked(const struct block *b) {
    const int rows = b->end_row - b->first_row, columns = b->matrix->columns;
    floats panel[rows * columns / LANES];
    for (int r = 0; r < rows; r++) unpack_row(b->matrix, b->first_row + r, (float *)panel + r * columns);
    const struct matrix unpacked = {.weights = (const uint8_t *)panel, .rows = rows, .columns = columns};
    multiply_floats(&(struct block){&unpacked, 0, rows, b->input, b->count, b->output + b->first_row, b->stride});
}

static void add_bias(const struct block *b) {
    for (int i = 0; i < b->count; i++)
        for (int row = b->first_row; row < b->end_row; row++) b->output[i * b->stride + row] += b->matrix->bias[row];
}

struct job {
    const struct product *products;
    int task_rows;
};

static int float_rows(const struct product *p) { return has_integer_kernel(p->matrix->format) ? 0 : p->matrix->rows; }

static void multiply_task(const void *context, int task) {
    const struct job *job = context;
    const struct product *product = job->products;
    for (int tasks; task >= (tasks = CEIL_DIV(float_rows(product), job->task_rows)); product++) task -= tasks;

    const struct matrix *m = product->matrix;
    const int end = MIN(m->rows, (task + 1) * job->task_rows);
    const int panel_rows = MIN(PANEL_ROWS, PANEL_FLOATS / m->columns / TILE_ROWS * TILE_ROWS);
    for (int row = task * job->task_rows; row < end; row += panel_rows) {
        const struct block b = {m, row, MIN(end, row + panel_rows), product->input, product->count, product->output,
                                product->stride};
        if (!multiply_streaming(&b)) multiply_unpacked(&b);
        if (m->bias) add_bias(&b);
    }
}

// Several products are one job, which saves a barrier between them.
void matmul_each(const struct product *products, int n) {
    integer_matmul_each(products, n);
    int64_t rows = 0, multiplications = 0;
    for (const struct product *p = products; p < products + n; p++)
        rows += float_rows(p), multiplications += (int64_t)float_rows(p) * p->matrix->columns * p->count;
    if (!rows) return;
    const int64_t worthwhile = 1 + multiplications / SMALLEST_TASK;
    const int64_t shares = MIN(worthwhile, TASKS_PER_THREAD * thread_count());
    const struct job job = {products, CEIL_DIV(rows, shares * PANEL_ROWS) * PANEL_ROWS};
    int tasks = 0;
    for (int i = 0; i < n; i++) tasks += CEIL_DIV(float_rows(&products[i]), job.task_rows);
    parallel(tasks, multiply_task, &job);
}

void lf_matmul(const struct matrix *matrix, const float *input, int count, float *output) {
    matmul_each(&(struct product){matrix, input, count, output, matrix->rows}, 1);
}
