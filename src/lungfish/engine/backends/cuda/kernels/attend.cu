// Causal attention for the new tokens of several sequences, over each sequence's own KV buffers. With a WINDOW, a query
// sees that many tokens, and the `mutual` tokens of an image see each other. `sinks` may be null.
//
// A row is one query head of one token. A block takes a part of one sequence's keys (x), one KV head (y), and a tile of
// the rows that share it (z). If the sequence has other parts, merge.cu finishes the result.
#include <attention.cuh>
#include <tiles.cuh>

// A warp's registers hold 256 features of 16 rows. So TEAM warps share those rows, and add up their scores.
constexpr int TEAM = ceil_div(HEAD, 256), OWN = HEAD / TEAM, OWN_ROTATED = ROTATED / TEAM;
constexpr int ROWS = 16 * THREADS / 32 / TEAM;
constexpr int GROUP = HEADS / KV_HEADS;
constexpr float LOG2_E = 1.4426950409, LOG2_SCALE = SCALE * LOG2_E;  // Scores are exponents of 2, which is one instruction.

using Scores = float[KEYS / 8][4];

// SIZE features of a warp's 16 rows. A lane has a share of two of them: 0 is row lane / 4, and 1 is 8 further.
template <int SIZE>
struct Queries {
  Pair parts[SIZE ? SIZE / 16 : 1][4];

  Queries(const bf16* first_row, const bf16* second_row) {
#pragma unroll
    for (int i = 0; i < SIZE / 4; i++)
      parts[i / 4][i % 4] = reinterpret_cast<const Pair*>(i % 2 ? second_row : first_row)[i / 2 * 4 + threadIdx.x % 4];
  }

  template <int PITCH>
  void score(Scores& scores, const bf16 (&keys)[KEYS][PITCH], int first) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int d = 0; d < SIZE / 16; d += 2) {
#pragma unroll
      for (int n = 0; n < KEYS / 8; n++) {
        const Eight k = matrices(&keys[n * 8 + lane % 8][first + d * 16 + lane / 8 * 8]);
        const Pair *q = parts[d], *r = parts[d + 1];
        mma(scores[n], q[0], q[1], q[2], q[3], k.pairs[0], k.pairs[1]);
        mma(scores[n], r[0], r[1], r[2], r[3], k.pairs[2], k.pairs[3]);
      }
    }
  }
};

// All the block's threads call it.
inline void add_up_in_teams(Scores& scores) {
  __shared__ float4 shares[KEYS / 8][THREADS];
#pragma unroll
  for (int n = 0; n < KEYS / 8; n++) shares[n][threadIdx.x] = {scores[n][0], scores[n][1], scores[n][2], scores[n][3]};
  __syncthreads();
#pragma unroll
  for (int n = 0; n < KEYS / 8; n++) {
    const float4 other = shares[n][threadIdx.x ^ 32];
    scores[n][0] += other.x, scores[n][1] += other.y, scores[n][2] += other.z, scores[n][3] += other.w;
  }
}

// The running softmax of a warp's rows.
struct Softmax {
  float values[OWN / 8][4] = {};
  float peak[2] = {NO_SCORE, NO_SCORE}, total[2] = {};

  // Turns row r's scores into weights, and rescales the earlier sums to the new maximum. It sees keys `first` to `last`.
  void weigh(Scores& scores, int r, int first, int last) {
    float top = NO_SCORE;
#pragma unroll
    for (int i = 0; i < KEYS / 4; i++) {
      float& score = scores[i / 2][2 * r + i % 2];
      const int key = i / 2 * 8 + i % 2;
      if (key > last || (WINDOW && key < first)) score = __int_as_float(0xff800000);  // Minus infinity.
      top = fmaxf(top, score * LOG2_SCALE);
    }
    top = fmaxf(top, __shfl_xor_sync(~0u, top, 1));
    top = fmaxf(fmaxf(top, __shfl_xor_sync(~0u, top, 2)), peak[r]);
    const float fade = power_of_two(peak[r] - top);
    peak[r] = top, total[r] *= fade;
#pragma unroll
    for (int i = 0; i < KEYS / 4; i++) {
      float& score = scores[i / 2][2 * r + i % 2];
      total[r] += score = power_of_two(score * LOG2_SCALE - top);
    }
#pragma unroll
    for (int i = 0; i < OWN / 4; i++) values[i / 2][2 * r + i % 2] *= fade;
  }

  template <int PITCH>
  void add(const Scores& weights, const bf16 (&v)[KEYS][PITCH], int first) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int n = 0; n < KEYS / 8; n += 2) {
      const Pair p0 = pack(weights[n][0], weights[n][1]), p1 = pack(weights[n][2], weights[n][3]);
      const Pair p2 = pack(weights[n + 1][0], weights[n + 1][1]), p3 = pack(weights[n + 1][2], weights[n + 1][3]);
#pragma unroll
      for (int d = 0; d < OWN / 8; d += 2) {
        const Eight m = transposed_matrices(&v[n * 8 + lane % 16][first + d * 8 + lane / 16 * 8]);
        mma(values[d], p0, p1, p2, p3, m.pairs[0], m.pairs[1]);
        mma(values[d + 1], p0, p1, p2, p3, m.pairs[2], m.pairs[3]);
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_CORE) KERNEL(
    const bf16* queries, const bf16* rotated_queries, const float* sinks, const Arrays* states, const bf16* qkv,
    const Row* table, float* partials, bf16* out, int sequences, int longest, int mutual) {
  let_next_kernel_start();
  const int kv_head = blockIdx.y, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  Split split(table, sequences, gridDim.x);
  const int sequence = __popc(__ballot_sync(~0u, lane < sequences && split.first_part <= blockIdx.x)) - 1;
  split.choose(sequence);
  const int past = split.row.past, length = split.row.length, part = blockIdx.x - split.first_part;
  // Later rows see more keys, so they start first.
  const int first_row = (gridDim.z - 1 - blockIdx.z) * ROWS, rows = min(ROWS, length * GROUP - first_row);
  if (part >= split.parts || rows <= 0) return wait_for_inputs();

  const auto token_of = [&](int row) { return (first_row + min(row, rows - 1)) / GROUP; };
  const auto head_of = [&](int row) { return kv_head * GROUP + (first_row + min(row, rows - 1)) % GROUP; };
  const auto first_seen = [&](int row) { return WINDOW ? past + token_of(row) + 1 - WINDOW : 0; };
  const auto last_seen = [&](int row) { return past + (WINDOW && mutual ? length - 1 : token_of(row)); };
  const int start = max(part * split.span, first_seen(0) / KEYS * KEYS);
  const int stop = min((part + 1) * split.span, last_seen(rows - 1) + 1);

  DYNAMIC_SHARED(Tile, shared);
  const auto stored = [&](int kind) { return Stored(states, sequences, sequence, kind, size_t(kv_head) * split.row.capacity); };
  Tiles tiles{shared, stored(KEY), stored(VALUE), stop};
  const bool early = start + KEYS <= past;
  if (early) tiles.request(start);
  const int own_row = warp / TEAM * 16 + lane / 4, own_column = warp % TEAM * OWN, own_rotated = warp % TEAM * OWN_ROTATED;
  const bool busy = warp / TEAM * 16 < rows;
  Softmax softmax;
#pragma unroll
  for (int r = 0; r < 2; r++)
    if (sinks && part == 0) softmax.peak[r] = sinks[head_of(own_row + 8 * r)] * LOG2_E, softmax.total[r] = lane % 4 == 0;
  wait_for_inputs();
  if (!early) tiles.request(start);

  const auto query_of = [&](int row) { return size_t(split.row.first + token_of(row)) * HEADS + head_of(row); };
  const size_t upper = query_of(own_row), lower = query_of(own_row + 8);
  const Queries<OWN> own(queries + upper * HEAD + own_column, queries + lower * HEAD + own_column);
  const Queries<OWN_ROTATED> rotated(rotated_queries + upper * ROTATED + own_rotated, rotated_queries + lower * ROTATED + own_rotated);
#pragma unroll 1
  for (int at = start; at < stop; at += KEYS) {
    const Tile& tile = tiles.take(at);
    Scores scores = {};
    if (busy) own.score(scores, tile.keys, own_column), rotated.score(scores, tile.values, own_rotated);
    if constexpr (TEAM > 1) add_up_in_teams(scores);
    if (!busy) continue;
    const int own_key = at + lane % 4 * 2;
#pragma unroll
    for (int r = 0; r < 2; r++) softmax.weigh(scores, r, first_seen(own_row + 8 * r) - own_key, last_seen(own_row + 8 * r) - own_key);
    if constexpr (ROTATED) softmax.add(scores, tile.keys, own_column);
    else softmax.add(scores, tile.values, own_column);
  }

#pragma unroll
  for (int r = 0; r < 2; r++) {
    const int row = own_row + 8 * r, column = own_column + lane % 4 * 2;
    const float total = sum_of_lanes<4>(softmax.total[r]), factor = __fdividef(1, total);
    if (row >= rows) continue;
    float* partial = partials + partial_at(blockIdx.x, longest, token_of(row), head_of(row));
#pragma unroll
    for (int d = 0; d < OWN / 8; d++) {
      const float a = softmax.values[d][2 * r], b = softmax.values[d][2 * r + 1];
      if (split.parts > 1) *reinterpret_cast<float2*>(partial + d * 8 + column) = {a, b};
      else store_result(qkv, out, split.row.first + token_of(row), head_of(row), d * 8 + column, a * factor, b * factor);
    }
    if (split.parts > 1 && column == 0) partial[HEAD] = softmax.peak[r], partial[HEAD + 1] = total;
  }
}
