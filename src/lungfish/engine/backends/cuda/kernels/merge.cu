// Merges the partial results that attend.cu leaves for a sequence of several parts. A block takes one token (x) and one
// slice of a head (y) of a sequence (z). A thread takes four columns of its share of the parts.
#include <attention.cuh>

constexpr int THREADS = 256;

struct Partial {
  float4 sum;
  float peak, total;

  void add(const Partial& other) {
    const float top = fmaxf(peak, other.peak), a = power_of_two(peak - top), b = power_of_two(other.peak - top);
    sum = {sum.x * a + other.sum.x * b, sum.y * a + other.sum.y * b, sum.z * a + other.sum.z * b, sum.w * a + other.sum.w * b};
    total = total * a + other.total * b, peak = top;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL(const bf16* qkv, const Row* rows, const float* partials,
                                                             bf16* out, int most_parts) {
  let_next_kernel_start();
  Split split(rows, gridDim.z, most_parts);
  split.choose(blockIdx.z);
  const int slices = gridDim.y / HEADS, quads = HEAD / 4 / slices, shares = THREADS / quads, share = threadIdx.x / quads;
  const int token = blockIdx.x, head = blockIdx.y / slices, column = (blockIdx.y % slices * quads + threadIdx.x % quads) * 4;
  wait_for_inputs();
  if (split.parts == 1 || token >= split.row.length) return;

  Partial merged = {{}, NO_SCORE, 0};
#pragma unroll 8
  for (int part = share; part < split.parts; part += shares) {
    const float* from = partials + partial_at(split.first_part + part, gridDim.x, token, head);
    merged.add({*reinterpret_cast<const float4*>(from + column), from[HEAD], from[HEAD + 1]});
  }
  __shared__ Partial results[THREADS];
  results[threadIdx.x] = merged;
  __syncthreads();
  if (share) return;
#pragma unroll 4
  for (int other = 1; other < shares; other++) merged.add(results[other * quads + threadIdx.x]);
  const float factor = __fdividef(1, merged.total);
  store_result(qkv, out, split.row.first + token, head, column, merged.sum.x * factor, merged.sum.y * factor);
  store_result(qkv, out, split.row.first + token, head, column + 2, merged.sum.z * factor, merged.sum.w * factor);
}
