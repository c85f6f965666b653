// An MLP's activation, where no product has applied it. A thread takes eight columns of a row (x).
#include <activation.cuh>

extern "C" __global__ void KERNEL(const bf16* gates, const bf16* ups, bf16* out, int columns, int gate_stride, int up_stride) {
  let_next_kernel_start();
  wait_for_inputs();
  const size_t row = blockIdx.x;
  const int column = 8 * (blockIdx.y * blockDim.x + threadIdx.x);
  if (column >= columns) return;
  const Eight up = eight(ups + row * up_stride + column), gate = GATED ? eight(gates + row * gate_stride + column) : up;
  float result[8];
#pragma unroll
  for (int i = 0; i < 8; i++) result[i] = activate(gate[i], up[i]);
  eight(out + row * columns + column) = pack(result);
}
