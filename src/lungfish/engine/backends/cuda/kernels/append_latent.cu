// For latent attention: rotates the last ROTATED features of HEADS queries of QUERY_STEP, and appends a token's normed
// latent and its rotated key. Those two are the heads after the queries. Neighbours are rotated together.
#include <append.cuh>

extern "C" __global__ void __launch_bounds__(32 * WARPS) KERNEL(
    const bf16* queries, const bf16* compressed, const float* gains, const float* frequencies, const Row* table,
    const Arrays* states, const Position* positions, Pair* rotated_queries, int stride, int sequences) {
  let_next_kernel_start();
  const int head = blockIdx.y * WARPS + threadIdx.x / 32, lane = threadIdx.x % 32;
  if (head >= HEADS + 2) return wait_for_inputs();
  const size_t token = blockIdx.x;
  const Stored to = place_of(table, states, sequences, head == HEADS ? KEY : VALUE, 0);
  const int position = positions[token].time;
  compressed += token * stride;
  wait_for_inputs();

  if (head == HEADS) {
    const float factor = norm_factor(compressed);
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
      const int at = 64 * run + 2 * lane;
      const float2 x = two(compressed + at);
      to.words[at / 2] = pack(x.x * factor * gains[at], x.y * factor * gains[at + 1]);
    }
    return;
  }
  const bf16* from = head < HEADS ? queries + (token * HEADS + head + 1) * QUERY_STEP - ROTATED : compressed + HEAD;
  Pair* out = head < HEADS ? rotated_queries + (token * HEADS + head) * (ROTATED / 2) : to.words;
  for (int pair = lane; pair < ROTATED / 2; pair += 32) {
    const float2 x = two(from + 2 * pair);
    out[pair] = pack(rotated(x.x, x.y, position, frequencies[pair]), rotated(x.y, -x.x, position, frequencies[pair]));
  }
}
