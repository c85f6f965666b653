// Rows of a matrix in bfloat16: all of them, for cuBLAS, or if it GATHERS, those that tokens name. A block takes a row.
#include <weights.cuh>

constexpr int THREADS = 128;

inline Eight eight_weights(const Matrix& m, size_t index) {
  if constexpr (BITS == 16) {
    return eight(reinterpret_cast<const bf16*>(m.words) + index);
  } else if constexpr (FLOATS) {
    return expand_floats(m.words[index / 8], exponent_of(m, index / GROUP));
  } else {
    const size_t word = index * BITS / 32;
    const int shift = index * BITS % 32;
    const unsigned long long next = shift + 8 * BITS > 32 ? m.words[word + 1] : 0;
    return expand<BITS>((next << 32 | m.words[word]) >> shift, m.scales[index / GROUP], m.minima[index / GROUP]);
  }
}

extern "C" __global__ void KERNEL(const unsigned* ids, MATRIX_PARAMETERS(m), bf16* __restrict__ out, int rows) {
  wait_for_inputs();
  const size_t row = GATHERS ? min(ids[blockIdx.x], unsigned(rows - 1)) : blockIdx.x;
#pragma unroll 4
  for (int pass = 0; pass < ceil_div(DEPTH, 8 * THREADS); pass++) {
    const int column = 8 * (pass * THREADS + threadIdx.x);
    if (column < DEPTH) eight(out + size_t(blockIdx.x) * DEPTH + column) = eight_weights(MATRIX(m), row * DEPTH + column);
  }
}
