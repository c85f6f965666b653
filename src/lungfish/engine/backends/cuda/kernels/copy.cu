// If IN_PLACE, copies an array to `first` in a step's scratch, which no op of MLX's can.
// Otherwise copies it out to the result. `size` is a multiple of 8.
#include <prelude.cuh>

extern "C" __global__ void KERNEL(const bf16* from, bf16* existing, bf16* result, int size, int first) {
  const int at = 8 * (blockIdx.x * blockDim.x + threadIdx.x);
  if (at < size) eight((IN_PLACE ? existing + first : result) + at) = eight(from + at);
}
