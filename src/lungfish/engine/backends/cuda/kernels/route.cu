// Chooses each token's CHOSEN of EXPERTS experts, and lists each expert's choices in tiles of `tile_size`.
// `counts` starts as zeros, and ends as the number of tiles and then each expert's number of choices. The order within
// an expert varies from run to run, and changes no result. A warp takes a token.
#include <prelude.cuh>

constexpr int EACH = ceil_div(EXPERTS, 32);

// Sorts by score, with the lower expert first among equals. It is never zero.
inline unsigned key_of(bf16 score, int expert) {
  return unsigned(score & 0x8000 ? bf16(~score) : score | 0x8000) << 16 | (0xffff - expert);
}

extern "C" __global__ void KERNEL(const bf16* scores, int* counts, int2* tiles, int* members, float* weights, int tokens,
                                  int stride, int tile_size) {
  let_next_kernel_start();
  wait_for_inputs();
  const int token = blockIdx.x, lane = threadIdx.x;
  scores += size_t(token) * stride;
  unsigned keys[EACH];
#pragma unroll
  for (int i = 0; i < EACH; i++) keys[i] = i * 32 + lane < EXPERTS ? key_of(scores[i * 32 + lane], i * 32 + lane) : 0;

  int expert = 0;  // Lane n keeps the nth choice.
  unsigned last = ~0u;
#pragma unroll
  for (int rank = 0; rank < CHOSEN; rank++) {
    unsigned best = 0;
#pragma unroll
    for (int i = 0; i < EACH; i++) best = rank == 0 || keys[i] < last ? max(best, keys[i]) : best;
    last = __reduce_max_sync(~0u, best);
    if (lane == rank) expert = 0xffff - (last & 0xffff);
  }

  const float score = widen(scores[expert]), peak = __shfl_sync(~0u, score, 0);
  const float weight = lane < CHOSEN ? __expf(score - peak) : 0;
  float total = RENORMALISES ? weight : 0;
  for (int other = lane; !RENORMALISES && other < EXPERTS; other += 32) total += __expf(widen(scores[other]) - peak);
  total = sum_of_lanes(total);
  if (lane >= CHOSEN) return;

  const int choice = token * CHOSEN + lane, slot = atomicAdd(counts + 1 + expert, 1);
  weights[choice] = weight / total;
  members[expert * tokens + slot] = choice;
  if (slot % tile_size == 0) tiles[atomicAdd(counts, 1)] = {expert, slot};
}
