// One projection of a stack of experts, for a long chunk, without ever storing their weights in full precision.
// A block takes a tile of one expert's choices (y) and 128 of its rows (x). The tile's inputs pass through shared
// memory a strip at a time, and each warp multiplies them by 32 rows.
#include <product.cuh>

constexpr int THREADS = 128, TILES = 8, PAIRS = 2;
constexpr int PITCH = 20;  // In Eights. A row holds 16, and the rest staggers it over the banks.

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL(
    const bf16* x, MATRIX_PARAMETERS(a), MATRIX_PARAMETERS(b), const int* counts, const int2* tiles, const int* members,
    bf16* out, int tokens, int rows, int stride) {
  wait_for_inputs();
  const ExpertTile routed(counts, tiles, members, tokens, blockIdx.y, TILES * 8);
  if (!routed.count) return;
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int first = (blockIdx.x * THREADS + threadIdx.x) / 32 * PAIRS * COLUMNS;
  const size_t base = size_t(routed.expert) * rows;

  RowPair own[PAIRS];
  StripPair next[PAIRS];
#pragma unroll
  for (int p = 0; p < PAIRS; p++) {
    own[p] = RowPair(MATRIX(a), MATRIX(b), base, first + p * COLUMNS, rows);
    next[p].load(own[p], 0);
  }

  // A thread copies one Eight of every eighth row, to where the lane that needs it will read.
  __shared__ Eight staged[2][TILES * 8][PITCH];
  const int place = threadIdx.x % 16, slot = threadIdx.x / 16;
  int sources[TILES];
#pragma unroll
  for (int tile = 0; tile < TILES; tile++) sources[tile] = routed.choices[min(tile * 8 + slot, routed.count - 1)] / ROUTED;
  const auto stage = [&](int strip) {
    const int depth = strip * STRIP + depth_in_strip<SPAN>(place / 4, place);
#pragma unroll
    for (int tile = 0; tile < TILES; tile++)
      if (tile * 8 < routed.count)
        copy_soon(&staged[strip % 2][tile * 8 + slot][place], x + size_t(sources[tile]) * DEPTH + min(depth, DEPTH - 8),
                  depth < DEPTH);
  };
  stage(0);

  float sums[PAIRS][TILES][4] = {};
#pragma unroll 1
  for (int strip = 0; strip < STRIPS; strip++) {
    wait_for_copies();
    __syncthreads();
    StripPair now[PAIRS];
#pragma unroll
    for (int p = 0; p < PAIRS; p++) now[p] = next[p], next[p].load(own[p], strip + 1);
    if (strip + 1 < STRIPS) stage(strip + 1);
#pragma unroll
    for (int part = 0; part < 4; part++) {
      Eight upper[PAIRS], lower[PAIRS];
#pragma unroll
      for (int p = 0; p < PAIRS; p++) upper[p] = now[p].upper.part(part), lower[p] = now[p].lower.part(part);
      // Two tiles between branches, so that the second's inputs arrive while the first is multiplied.
#pragma unroll
      for (int tile = 0; tile < TILES; tile++) {
        if (tile % 2 == 0 && tile * 8 >= routed.count) break;
        const Eight input = staged[strip % 2][tile * 8 + g][part * 4 + t];
#pragma unroll
        for (int p = 0; p < PAIRS; p++) multiply(sums[p][tile], upper[p], lower[p], input);
      }
    }
  }

#pragma unroll
  for (int i = 0; i < 2 * TILES; i++) {
    const int tile = i / 2, member = tile * 8 + 2 * t + i % 2;
    if (member >= routed.count) continue;
    bf16* results = out + size_t(routed.choices[member]) * stride;
#pragma unroll
    for (int p = 0; p < PAIRS; p++) {
      const int row = first + p * COLUMNS + g;
      const float upper = sums[p][tile][i % 2], lower = sums[p][tile][2 + i % 2];
      if (row < rows) finish(results[row], upper, lower, a_bias, b_bias, base + row);
      if (!GATED && row + 8 < rows) finish(results[row + 8], lower, 0, a_bias, b_bias, base + row + 8);
    }
  }
}
