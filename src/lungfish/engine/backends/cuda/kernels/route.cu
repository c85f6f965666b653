// Chooses each token's CHOSEN of EXPERTS experts, as `Router` says, and lists each expert's choices in tiles of
// `tile_size`. `corrections` are there if CORRECTED, and `gains` may be null. A warp takes a token.
//
// `counts` starts as zeros, and ends as the number of tiles and then each expert's number of choices. The order within
// an expert varies from run to run, and changes no result.
#include <prelude.cuh>

constexpr int EACH = ceil_div(EXPERTS, 32);

// It sorts as the number does, and is never zero.
inline unsigned key_of(float score) {
  const unsigned bits = __float_as_uint(score);
  return max(bits >> 31 ? ~bits : bits | 1u << 31, 1u);
}

extern "C" __global__ void KERNEL(const bf16* scores, const float* corrections, const float* gains, int* counts,
                                  int2* tiles, int* members, float* weights, int tokens, int stride, int tile_size) {
  let_next_kernel_start();
  const int token = blockIdx.x, lane = threadIdx.x;
  float own_corrections[EACH];
#pragma unroll
  for (int i = 0; i < EACH; i++) own_corrections[i] = CORRECTED ? corrections[min(i * 32 + lane, EXPERTS - 1)] : 0;
  if (gains && lane * 32 < EXPERTS) prefetch(gains + lane * 32);
  wait_for_inputs();
  scores += size_t(token) * stride;
  unsigned keys[EACH];
#pragma unroll
  for (int i = 0; i < EACH; i++) {
    const float score = widen(scores[min(i * 32 + lane, EXPERTS - 1)]);
    keys[i] = i * 32 + lane < EXPERTS ? key_of(CORRECTED ? sigmoid(score) + own_corrections[i] : score) : 0;
  }

  int expert = 0;  // Lane n keeps the nth choice.
#pragma unroll
  for (int rank = 0; rank < CHOSEN; rank++) {
    unsigned best = 0, from_end = 0;
#pragma unroll
    for (int i = 0; i < EACH; i++)
      if (keys[i] > best) best = keys[i], from_end = EXPERTS - i * 32 - lane;
    const bool leads = best == __reduce_max_sync(~0u, best);
    const int winner = EXPERTS - __reduce_max_sync(~0u, leads ? from_end : 0);
#pragma unroll
    for (int i = 0; i < EACH; i++) keys[i] = i * 32 + lane == winner ? 0 : keys[i];
    if (lane == rank) expert = winner;
  }

  const float score = widen(scores[expert]), peak = __shfl_sync(~0u, score, 0);
  const float weight = lane >= CHOSEN ? 0 : CORRECTED ? sigmoid(score) : __expf(score - peak);
  float total = RENORMALISES ? weight + 1e-20f : CORRECTED && lane == 0;
  for (int other = lane; !RENORMALISES && !CORRECTED && other < EXPERTS; other += 32) total += __expf(widen(scores[other]) - peak);
  total = sum_of_lanes(total);
  if (lane >= CHOSEN) return;

  const int choice = token * CHOSEN + lane, slot = atomicAdd(counts + 1 + expert, 1);
  weights[choice] = weight / total * (gains ? gains[expert] : 1);
  members[expert * tokens + slot] = choice;
  if (slot % tile_size == 0) tiles[atomicAdd(counts, 1)] = {expert, slot};
}
