// The weighted sum of a token's experts, with any SHARED one, added to `out` if RESIDUAL. It also clears route.cu's
// counts for the next layer. A thread takes eight columns of a token (x).
#include <prelude.cuh>

extern "C" __global__ void KERNEL(const bf16* results, const float* weights, const bf16* shared, const bf16* gates,
                                  int* counts, bf16* out, int width, int gate_stride) {
  let_next_kernel_start();
  wait_for_inputs();
  const size_t token = blockIdx.x;
  if (token == 0 && blockIdx.y == 0)
    for (int i = threadIdx.x; i <= EXPERTS; i += blockDim.x) counts[i] = 0;
  const int column = 8 * (blockIdx.y * blockDim.x + threadIdx.x);
  if (column >= width) return;

  float sums[8] = {};
  const auto add = [&](const bf16* row, float weight) {
    const Eight values = eight(row + column);
#pragma unroll
    for (int i = 0; i < 8; i++) sums[i] += weight * values[i];
  };
#pragma unroll
  for (int rank = 0; rank < CHOSEN; rank++) add(results + (token * CHOSEN + rank) * width, weights[token * CHOSEN + rank]);
  if (SHARED) add(shared + token * width, sigmoid(widen(gates[token * gate_stride])));
  if (RESIDUAL) add(out + token * width, 1);
  eight(out + token * width + column) = pack(sums);
}
