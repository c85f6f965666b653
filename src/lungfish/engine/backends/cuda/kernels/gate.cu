// Ends a gated delta layer: each head's RMS norm, times the SiLU of its gate. A warp takes a head (y) of a token (x).
#include <delta.cuh>

extern "C" __global__ void KERNEL(const float* read, const bf16* input, const float* gains, bf16* out, int stride) {
  let_next_kernel_start();
  const size_t token = blockIdx.x;
  const int column = blockIdx.y * SIZE + threadIdx.x;
  float own_gains[EACH], values[EACH], gates[EACH], squares = 0;
#pragma unroll
  for (int i = 0; i < EACH; i++) own_gains[i] = gains[threadIdx.x + 32 * i];
  wait_for_inputs();
#pragma unroll
  for (int i = 0; i < EACH; i++) {
    values[i] = read[token * VALUE_HEADS * SIZE + column + 32 * i], squares += values[i] * values[i];
    gates[i] = widen(input[token * stride + CHANNELS + column + 32 * i]);
  }
  const float factor = rsqrtf(sum_of_lanes(squares) / SIZE + float(EPSILON));
#pragma unroll
  for (int i = 0; i < EACH; i++)
    out[token * VALUE_HEADS * SIZE + column + 32 * i] = narrow(values[i] * factor * own_gains[i] * silu(gates[i]));
}
