// MLX's wheel calls cblas_sgemm in the reference BLAS that it bundles. Loaded first, this one is found instead.
// OpenBLAS's wheel cannot stand in directly, since it prefixes its symbols.
#include <stdbool.h>

#include "kernels.h"

enum { ROW_MAJOR = 101, AS_IS = 111, TRANSPOSED = 112 };

typedef void gemm(int order, int a_form, int b_form, int m, int n, int k, float alpha, const float *a, int a_stride,
                  const float *b, int b_stride, float beta, float *c, int c_stride);
typedef void gemv(int order, int a_form, int m, int n, float alpha, const float *a, int a_stride, const float *x,
                  int x_step, float beta, float *y, int y_step);

static gemm *openblas_gemm;
static gemv *openblas_gemv;

EXPORT void lf_use_blas(gemm *matrix_product, gemv *vector_product) {
    openblas_gemm = matrix_product;
    openblas_gemv = vector_product;
}

EXPORT void cblas_sgemm(int order, int a_form, int b_form, int m, int n, int k, float alpha, const float *a,
                        int a_stride, const float *b, int b_stride, float beta, float *c, int c_stride) {
    const bool plain = order == ROW_MAJOR && a_form == AS_IS && m > 0 && n > 0 && k > 0;
    const bool like_a_layer = plain && b_form == TRANSPOSED && alpha == 1 && beta == 0 && a_stride == k &&
                              b_stride == k && c_stride == n && k % COLUMN_STEP == 0 && k <= MAX_COLUMNS;
    if (like_a_layer)
        lf_matmul(&(struct matrix){.weights = (const uint8_t *)b, .format = FLOAT32, .rows = n, .columns = k}, a, m, c);
    else if (plain && m == 1 && b_form == AS_IS)  // OpenBLAS would repack all of b for the one row.
        openblas_gemv(order, TRANSPOSED, k, n, alpha, b, b_stride, a, 1, beta, c, 1);
    else if (plain && m == 1)
        openblas_gemv(order, AS_IS, n, k, alpha, b, b_stride, a, 1, beta, c, 1);
    else
        openblas_gemm(order, a_form, b_form, m, n, k, alpha, a, a_stride, b, b_stride, beta, c, c_stride);
}
