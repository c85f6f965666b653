// Copies `size` words to an address that MLX knows nothing of, in a graph's scratch or in the host's pinned memory.
#include <prelude.cuh>

extern "C" __global__ void KERNEL(const unsigned* from, bf16* unused, int size, unsigned low, unsigned high) {
  const int at = blockIdx.x * blockDim.x + threadIdx.x;
  if (at < size) at_address(low, high)[at] = from[at];
}
