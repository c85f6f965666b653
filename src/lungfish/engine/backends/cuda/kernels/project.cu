// Up to four linear layers of one input, for a few tokens, at the speed of reading their weights once:
//   NORM      RMS-normalise the input first
//   BIAS      add the layers' biases
//   RESIDUAL  add to what the output holds
//   ROUTED    the layers are stacks of experts, and the output has a row for each choice. An input row serves this many
// A block makes COLUMNS columns (y) for TILES tiles of 8 tokens (x). Its WARPS warps share out the strips, and each has
// AHEAD of them on their way.
#include <product.cuh>

extern "C" __global__ void __launch_bounds__(WARPS * 32) KERNEL(
    const bf16* x, const bf16* gains, MATRIX_PARAMETERS(a), MATRIX_PARAMETERS(b), MATRIX_PARAMETERS(c),
    MATRIX_PARAMETERS(d), const int* counts, const int2* tiles, const int* members, bf16* out, int tokens, int stride,
    int a_rows, int a_column, int b_rows, int b_column, int c_rows, int c_column, int d_rows, int d_column) {
  let_next_kernel_start();
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  Matrix matrix = MATRIX(a);
  int rows = a_rows, column = a_column, first = blockIdx.y * COLUMNS;
  const auto pass_on_to = [&](Matrix next, int next_rows, int next_column) {
    if (first >= rows) first -= ceil_div(rows, COLUMNS) * COLUMNS, matrix = next, rows = next_rows, column = next_column;
  };
  if (!GATED && !ROUTED)
    pass_on_to(MATRIX(b), b_rows, b_column), pass_on_to(MATRIX(c), c_rows, c_column), pass_on_to(MATRIX(d), d_rows, d_column);
  if (NORM && threadIdx.x * 64 < DEPTH) prefetch(gains + threadIdx.x * 64);

  ExpertTile routed;
  if (ROUTED) {
    wait_for_inputs();
    routed = ExpertTile(counts, tiles, members, tokens, blockIdx.x, TILES * 8);
    if (!routed.count) return;
  }
  const size_t base = size_t(routed.expert) * rows;
  const RowPair own(matrix, MATRIX(b), base, first, rows);
  StripPair strips[AHEAD];
#pragma unroll
  for (int i = 0; i < AHEAD; i++) strips[i].load(own, warp + i * WARPS);
  if (!ROUTED) wait_for_inputs();

  const int count = ROUTED ? routed.count : tokens - blockIdx.x * TILES * 8;
  const auto output_row = [&](int slot) { return ROUTED ? routed.choices[slot] : blockIdx.x * TILES * 8 + slot; };
  const bf16* inputs[TILES];
#pragma unroll
  for (int tile = 0; tile < TILES; tile++)
    inputs[tile] = x + size_t(output_row(tile * 8 + g < count ? tile * 8 + g : 0) / (ROUTED ? ROUTED : 1)) * DEPTH;

  float sums[TILES][4] = {}, squares[TILES][4] = {};
#pragma unroll 1
  for (int round = warp; round < STRIPS; round += AHEAD * WARPS) {
#pragma unroll
    for (int i = 0; i < AHEAD; i++) {
      const int strip = round + i * WARPS;
      if (STRIPS % (AHEAD * WARPS) && strip >= STRIPS) break;
#pragma unroll
      for (int part = 0; part < 4; part++) {
        const int depth = strip * STRIP + depth_in_strip<SPAN>(part, t);
        const bool inside = DEPTH % STRIP == 0 || depth < DEPTH;
        const Eight upper = strips[i].upper.part(part), lower = strips[i].lower.part(part);
        const Eight gain = NORM && inside ? eight(gains + depth) : Eight{};
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
          Eight input = tile * 8 + g < count && inside ? eight(inputs[tile] + depth) : Eight{};
          if (NORM) {
            // The diagonal of the inputs times themselves is each token's sum of squares.
            multiply(squares[tile], input, Eight{}, input);
#pragma unroll
            for (int p = 0; p < 4; p++) input.pairs[p] = multiply_add(input.pairs[p], gain.pairs[p], 0);
          }
          multiply(sums[tile], upper, lower, input);
        }
      }
      if (STRIPS > AHEAD * WARPS) strips[i].load(own, strip + AHEAD * WARPS);
    }
  }

  constexpr int SQUARES = 16;  // After a token's 16 sums.
  __shared__ float shares[WARPS][TILES * 8][17];
#pragma unroll
  for (int tile = 0; tile < TILES; tile++) {
#pragma unroll
    for (int i = 0; i < 4; i++) shares[warp][tile * 8 + 2 * t + i % 2][g + i / 2 * 8] = sums[tile][i];
    if (NORM && t == g / 2) shares[warp][tile * 8 + g][SQUARES] = g % 2 ? squares[tile][1] : squares[tile][0];
  }
  __syncthreads();

#pragma unroll 1
  for (int item = threadIdx.x; item < TILES * 8 * COLUMNS; item += WARPS * 32) {
    const int slot = item / COLUMNS, share = item % COLUMNS, row = first + share;
    if (slot >= count || row >= rows) continue;
    const auto total = [&](int of) {
      float sum = 0;
#pragma unroll
      for (int w = 0; w < WARPS; w++) sum += shares[w][slot][of];
      return sum;
    };
    bf16& result = out[size_t(output_row(slot)) * stride + column + row];
    const float factor = NORM ? rsqrtf(total(SQUARES) / DEPTH + float(EPSILON)) : 1;
    float value = total(share) * factor + (BIAS ? widen(matrix.bias[base + row]) : 0);
    if (GATED) value = silu(value) * (total(share + 8) * factor + (BIAS ? widen(b_bias[base + row]) : 0));
    result = narrow(RESIDUAL ? value + widen(result) : value);
  }
}
