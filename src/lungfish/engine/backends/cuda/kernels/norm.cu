// An RMS norm. If RESIDUAL, it is added to `out`, and the sum is multiplied by the float that has `scale_bits`.
// A block takes a token. The rows of the input are X_STRIDE apart, and those of the result STRIDE.
#include <prelude.cuh>

constexpr int THREADS = 256, PASSES = ceil_div(WIDTH, 8 * THREADS);

extern "C" __global__ void KERNEL(const bf16* x, const bf16* gains, bf16* out, int scale_bits) {
  let_next_kernel_start();
  x += size_t(blockIdx.x) * X_STRIDE, out += size_t(blockIdx.x) * STRIDE;
  Eight values[PASSES], before[PASSES], own_gains[PASSES];
#pragma unroll
  for (int pass = 0; pass < PASSES; pass++) {
    const int column = 8 * (pass * THREADS + threadIdx.x);
    own_gains[pass] = column < WIDTH ? eight(gains + column) : Eight{};
  }
  wait_for_inputs();
  float squares = 0;
#pragma unroll
  for (int pass = 0; pass < PASSES; pass++) {
    const int column = 8 * (pass * THREADS + threadIdx.x);
    values[pass] = column < WIDTH ? eight(x + column) : Eight{};
    before[pass] = RESIDUAL && column < WIDTH ? eight(out + column) : Eight{};
#pragma unroll
    for (int i = 0; i < 8; i++) squares += values[pass][i] * values[pass][i];
  }

  __shared__ float shares[THREADS / 32];
  squares = sum_of_lanes(squares);
  if (threadIdx.x % 32 == 0) shares[threadIdx.x / 32] = squares;
  __syncthreads();
  const float total = sum_of_lanes<THREADS / 32>(shares[threadIdx.x % (THREADS / 32)]);
  const float factor = rsqrtf(total / WIDTH + float(EPSILON));

#pragma unroll
  for (int pass = 0; pass < PASSES; pass++) {
    const int column = 8 * (pass * THREADS + threadIdx.x);
    float normed[8];
#pragma unroll
    for (int i = 0; i < 8; i++) {
      normed[i] = values[pass][i] * factor * own_gains[pass][i];
      if (RESIDUAL) normed[i] = (before[pass][i] + normed[i]) * __int_as_float(scale_bits);
    }
    if (column < WIDTH) eight(out + column) = pack(normed);
  }
}
