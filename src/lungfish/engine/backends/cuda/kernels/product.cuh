// What the two kernels for products share. One `mma` takes 16 rows of weights: an upper eight, in BITS, GROUP and FLOATS,
// and a lower eight, in the LOWER_ ones. If the activation is GATED, those are a gate's and an up projection's rows for
// the same columns. Otherwise they are 16 rows of one matrix. Both kernels also take:
//   BIAS      add the layers' biases
//   RESIDUAL  add to what the output holds
//   ROUTED    the layers are stacks of experts, and the output has a row for each choice. An input row serves this many
#pragma once
#include <activation.cuh>
#include <weights.cuh>

constexpr int COLUMNS = GATED ? 8 : 16;  // Of the result, for one `mma`.
constexpr int SPAN = span_of(BITS) > span_of(LOWER_BITS) ? span_of(BITS) : span_of(LOWER_BITS);

// A lane's two rows, of the 16 that make the columns from `first` on. Those past the matrix repeat its last.
struct RowPair {
  Matrix upper, lower;
  size_t upper_row, lower_row;

  RowPair() = default;
  RowPair(Matrix a, Matrix b, size_t base, int first, int rows) : upper(a), lower(GATED ? b : a) {
    const int g = threadIdx.x % 32 / 4;
    upper_row = base + min(first + g, rows - 1), lower_row = base + min(first + g + (GATED ? 0 : 8), rows - 1);
  }
};

struct StripPair {
  Strip<BITS, GROUP, FLOATS, SPAN> upper;
  Strip<LOWER_BITS, LOWER_GROUP, LOWER_FLOATS, SPAN> lower;

  void load(const RowPair& rows, int strip) {
    upper.load(rows.upper, rows.upper_row, strip), lower.load(rows.lower, rows.lower_row, strip);
  }
};

inline void multiply(float (&sums)[4], const Eight& upper, const Eight& lower, const Eight& input) {
#pragma unroll
  for (int i = 0; i < 4; i += 2)
    mma(sums, upper.pairs[i], lower.pairs[i], upper.pairs[i + 1], lower.pairs[i + 1], input.pairs[i], input.pairs[i + 1]);
}

// From the sums of that row of `a` and, if GATED, of `b`.
inline void finish(bf16& result, float a_sum, float b_sum, const bf16* a_bias, const bf16* b_bias, size_t row) {
  if (BIAS) a_sum += widen(a_bias[row]), b_sum += GATED ? widen(b_bias[row]) : 0;
  const float value = activate(a_sum, GATED ? b_sum : a_sum);
  result = narrow(RESIDUAL ? value + widen(result) : value);
}

// Some of one expert's work, as route.cu lists it. A choice is a token's number times CHOSEN, plus its rank there.
struct ExpertTile {
  int expert = 0, count = 0;
  const int* choices = nullptr;

  ExpertTile() = default;
  ExpertTile(const int* counts, const int2* tiles, const int* members, int tokens, int index, int size) {
    const int2 tile = tiles[index];
    if (index >= counts[0]) return;
    expert = tile.x, count = min(size, counts[1 + expert] - tile.y), choices = members + expert * tokens + tile.y;
  }
};
