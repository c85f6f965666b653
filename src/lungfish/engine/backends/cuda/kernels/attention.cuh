// What attend.cu and merge.cu share. A result has HEADS heads of HEAD features. If it has gates, they follow each
// head's query in `qkv`, whose rows are GATE_STRIDE apart.
#pragma once
#include <prelude.cuh>

constexpr int PARTIAL_WIDTH = HEAD + 4;  // A head's weighted values, its peak score, its total weight, and padding.
constexpr float NO_SCORE = -1e30f;       // Finite, so that a part with no visible key merges as weight 0.

// Cuts all sequences' keys into at most `most` parts of `span`, so that one long sequence is spread over the GPU.
// A whole warp computes this, and lane n holds sequence n's share. There are no more sequences than parts.
struct Split {
  Row row;
  int span, parts, first_part;

  Split(const Row* rows, int sequences, int most) {
    const int lane = threadIdx.x % 32;
    row = lane < sequences ? rows[lane] : Row{};
    const int keys = row.past + row.length;
    span = 64 * ceil_div(__reduce_add_sync(~0u, keys), 64 * (most - sequences + 1));
    first_part = parts = ceil_div(keys, span);
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      const int before = __shfl_up_sync(~0u, first_part, step);
      if (lane >= step) first_part += before;
    }
    first_part -= parts;
  }

  // Gives every lane that sequence's share.
  void choose(int sequence) {
    const auto take = [&](int& field) { field = __shfl_sync(~0u, field, sequence); };
    take(row.first), take(row.length), take(row.past), take(row.capacity), take(parts), take(first_part);
  }
};

inline size_t partial_at(int part, int longest, int token, int head) {
  return ((size_t(part) * longest + token) * HEADS + head) * PARTIAL_WIDTH;
}

// Stores two columns of a head's result. The token is counted through all the sequences.
inline void store_result(const bf16* qkv, bf16* out, size_t token, int head, int column, float a, float b) {
  if (GATE_STRIDE) {
    const Pair gates = *reinterpret_cast<const Pair*>(qkv + token * GATE_STRIDE + (2 * head + 1) * HEAD + column);
    a *= sigmoid(widen(gates)), b *= sigmoid(widen(gates >> 16));
  }
  *reinterpret_cast<Pair*>(out + (token * HEADS + head) * HEAD + column) = pack(a, b);
}
