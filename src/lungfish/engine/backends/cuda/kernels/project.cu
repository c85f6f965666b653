// Up to four linear layers of one input, for a few tokens, at the speed of reading their weights once.
// A block makes PAIRS times COLUMNS columns (y) for TILES tiles of 8 tokens (x). Its WARPS warps share out the strips.
// With many tokens, reading the inputs is the limit, and more PAIRS share it.
// An input row is HEADS heads of HEAD features. If there are several, each (z) has a matrix of its own in one stack.
#include <product.cuh>

constexpr int BLOCK_COLUMNS = PAIRS * COLUMNS;
using Shares = float[TILES * 8][PAIRS * 16 + 4];  // The padding staggers tokens over the banks.

extern "C" __global__ void __launch_bounds__(WARPS * 32) KERNEL(
    const bf16* x, MATRIX_PARAMETERS(a), MATRIX_PARAMETERS(b), MATRIX_PARAMETERS(c),
    MATRIX_PARAMETERS(d), const int* counts, const int2* tiles, const int* members, bf16* out, int tokens, int stride,
    int a_rows, int a_column, int b_rows, int b_column, int c_rows, int c_column, int d_rows, int d_column) {
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  Matrix matrix = MATRIX(a);
  int rows = a_rows, column = a_column, first = blockIdx.y * BLOCK_COLUMNS;
  const auto pass_on_to = [&](Matrix next, int next_rows, int next_column) {
    if (first >= rows) first -= ceil_div(rows, BLOCK_COLUMNS) * BLOCK_COLUMNS, matrix = next, rows = next_rows, column = next_column;
  };
  if (!GATED && !ROUTED)
    pass_on_to(MATRIX(b), b_rows, b_column), pass_on_to(MATRIX(c), c_rows, c_column), pass_on_to(MATRIX(d), d_rows, d_column);

  ExpertTile routed;
  if (ROUTED) {
    wait_for_inputs();
    routed = ExpertTile(counts, tiles, members, tokens, blockIdx.x, TILES * 8);
    if (!routed.count) return;
  }
  const int head = HEADS > 1 ? blockIdx.z : 0;
  const size_t base = size_t(ROUTED ? routed.expert : head) * rows;
  RowPair own[PAIRS];
  StripPair strips[PAIRS];
#pragma unroll
  for (int p = 0; p < PAIRS; p++) {
    own[p] = RowPair(matrix, MATRIX(b), base, first + p * COLUMNS, rows);
    strips[p].load(own[p], warp);
  }
  if (!ROUTED) wait_for_inputs();

  const int count = ROUTED ? routed.count : tokens - blockIdx.x * TILES * 8;
  const auto output_row = [&](int slot) { return ROUTED ? routed.choices[slot] : blockIdx.x * TILES * 8 + slot; };
  const bf16* inputs[TILES];
#pragma unroll
  for (int tile = 0; tile < TILES; tile++)
    inputs[tile] = x + (size_t(output_row(tile * 8 + g < count ? tile * 8 + g : 0) / (ROUTED ? ROUTED : 1)) * HEADS + head) * HEAD;

  float sums[PAIRS][TILES][4] = {};
#pragma unroll 1
  for (int strip = warp; strip < STRIPS; strip += WARPS) {
#pragma unroll
    for (int part = 0; part < 4; part++) {
      const int depth = strip * STRIP + depth_in_strip<SPAN>(part, t);
      const bool inside = DEPTH % STRIP == 0 || depth < DEPTH;
      Eight input[TILES];
#pragma unroll
      for (int tile = 0; tile < TILES; tile++)
        input[tile] = tile * 8 + g < count && inside ? eight(inputs[tile] + depth) : Eight{};
#pragma unroll
      for (int p = 0; p < PAIRS; p++) {
        const Eight upper = strips[p].upper.part(part), lower = strips[p].lower.part(part);
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) multiply(sums[p][tile], upper, lower, input[tile]);
      }
    }
#pragma unroll
    for (int p = 0; p < PAIRS; p++)
      if (STRIPS > WARPS) strips[p].load(own[p], strip + WARPS);
  }

  // If the next kernel started sooner, its blocks would crowd onto the few cores that have room.
  let_next_kernel_start();
  DYNAMIC_SHARED(Shares, shares);  // One for each warp.
#pragma unroll
  for (int i = 0; i < PAIRS * TILES * 4; i++) {
    const int p = i / 4 / TILES, tile = i / 4 % TILES;
    shares[warp][tile * 8 + 2 * t + i % 2][p * 16 + g + i % 4 / 2 * 8] = sums[p][tile][i % 4];
  }
  __syncthreads();

#pragma unroll 1
  for (int item = threadIdx.x; item < min(count, TILES * 8) * BLOCK_COLUMNS; item += WARPS * 32) {
    const int slot = item / BLOCK_COLUMNS, row = first + item % BLOCK_COLUMNS;
    if (row >= rows) continue;
    const auto total = [&](int half) {
      float sum = 0;
#pragma unroll
      for (int w = 0; w < WARPS; w++) sum += shares[w][slot][item % BLOCK_COLUMNS / COLUMNS * 16 + item % COLUMNS + half];
      return sum;
    };
    bf16& result = out[size_t(output_row(slot)) * stride + column + head * rows + row];
    finish(result, total(0), GATED ? total(8) : 0, matrix.bias, b_bias, base + row);
  }
}
