// Writes in place, which MLX's own ops cannot. `size` is a multiple of 8.

extern "C" __global__ void KERNEL(const bf16* from, bf16* to, void* unused_result, int size) {
  const int at = 8 * (blockIdx.x * blockDim.x + threadIdx.x);
  if (at < size) eight(to + at) = eight(from + at);
}
