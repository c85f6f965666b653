// Copies tokens out of a graph's scratch, where each column is `stride` words after the one before, row by row.
#include <prelude.cuh>

extern "C" __global__ void KERNEL(const unsigned* scratch, unsigned* out, int first, int stride) {
  out[blockIdx.x * blockDim.x + threadIdx.x] = scratch[first + threadIdx.x * stride + blockIdx.x];
}
