// The gate of an MLP, for long chunks. A row of `both` is a token's `columns` gates and then its `columns` values.
#include <prelude.cuh>

extern "C" __global__ void KERNEL(const bf16* both, bf16* out, int columns) {
  wait_for_inputs();
  const size_t token = blockIdx.x;
  const int column = 8 * (blockIdx.y * blockDim.x + threadIdx.x);
  if (column >= columns) return;
  const bf16* from = both + 2 * token * columns + column;
  const Eight gate = eight(from), up = eight(from + columns);
  float result[8];
#pragma unroll
  for (int i = 0; i < 8; i++) result[i] = silu(gate[i]) * up[i];
  eight(out + token * columns + column) = pack(result);
}
