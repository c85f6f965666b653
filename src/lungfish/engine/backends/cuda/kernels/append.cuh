// What the two kernels that come before attend.cu share. A warp takes one head (y) of a token (x), and a lane two
// neighbours in each run of 64 features.
#pragma once
#include <kv.cuh>

constexpr int WARPS = 4, RUNS = HEAD / 64;

struct Position {
  int time, row, column;  // They differ only in an image.

  int of(int pair) const {
    return pair % 3 == 1 && pair < 3 * ROW_PAIRS ? row : pair % 3 == 2 && pair < 3 * COLUMN_PAIRS ? column : time;
  }
};

// The first of a pair of features, after RoPE and times GAIN. For the second, pass it first and negate the other.
inline float rotated(float first, float second, int position, float frequency) {
  // The fast sine is only accurate near zero. Whole turns come off in two steps, as a float cannot hold 2 pi.
  const float angle = __fmul_rn(position, frequency), turns = rintf(angle * 0.15915494f);
  float sine, cosine;
  __sincosf(fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, angle)), &sine, &cosine);
  return float(GAIN) * (first * cosine - second * sine);
}

inline float2 two(const bf16* at) {
  const Pair pair = *reinterpret_cast<const Pair*>(at);
  return {widen(pair), widen(pair >> 16)};
}

// What an RMS norm multiplies a head by, before its gains.
inline float norm_factor(const bf16* head) {
  float squares = 0;
#pragma unroll
  for (int run = 0; run < RUNS; run++) {
    const float2 x = two(head + 64 * run + threadIdx.x % 32 * 2);
    squares += x.x * x.x + x.y * x.y;
  }
  return rsqrtf(sum_of_lanes(squares) / HEAD + float(EPSILON));
}

// Where the block's token goes.
inline Stored place_of(const Row* table, const Arrays* states, int sequences, int kind, int kv_head) {
  const int lane = threadIdx.x % 32, token = blockIdx.x;
  const int sequence = __popc(__ballot_sync(~0u, lane < sequences && table[lane].first <= token)) - 1;
  const Row row = table[sequence];
  return Stored(states, sequences, sequence, kind, size_t(kv_head) * row.capacity + row.past + token - row.first);
}
