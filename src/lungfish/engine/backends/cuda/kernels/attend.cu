// Causal attention for the new tokens of several sequences, over each sequence's own KV buffers. From the projections
// it normalises (if QK_NORM) and rotates queries and keys, appends keys and values in place, and attends.
//
// A row is one query head of one token. A block takes a part of one sequence's keys (x), KEYS at a time, one KV head
// (y), and a tile of the rows that share it (z). If the sequence has other parts, merge.cu finishes the result.
#include <attention.cuh>

constexpr int THREADS = 128;
constexpr int TILE = 64;  // Of rows, 16 a warp.
constexpr int GROUP = HEADS / KV_HEADS;
constexpr int PITCH = HEAD + 8;        // Staggers rows over the banks of shared memory.
constexpr int LANES = HEAD / 16;       // How many rotate one head together.
constexpr int APPEND = 1, ATTEND = 2;  // The bits of `stages`.
constexpr float LOG2_SCALE = SCALE * 1.4426950409;  // Scores are exponents of 2, which the GPU raises in one step.

using Tile = bf16[KEYS][PITCH];

struct Position {
  int time, row, column;  // They differ only in an image.

  int of(int pair) const {
    return pair % 3 == 1 && pair < 3 * ROW_PAIRS ? row : pair % 3 == 2 && pair < 3 * COLUMN_PAIRS ? column : time;
  }
};

// The first ROTARY features are rotated, and multiplied by GAIN.
inline void rotate(const bf16* from, bf16* to, const float* gains, const float* frequencies, Position position) {
  const int lane = threadIdx.x % LANES;
  const bool turning = ROTARY == HEAD || lane * 16 < ROTARY;
  const int front = turning ? lane * 8 : lane * 16, back = front + (turning ? ROTARY / 2 : 8);
  const Eight a = eight(from + front), b = eight(from + back);
  float squares = 0;
#pragma unroll
  for (int i = 0; i < 8; i++) squares += a[i] * a[i] + b[i] * b[i];
  if (QK_NORM) squares = sum_of_lanes<LANES>(squares, ((1u << LANES) - 1) << threadIdx.x % 32 / LANES * LANES);
  const float factor = rsqrtf(squares / HEAD + float(EPSILON));

  float first[8], second[8];
#pragma unroll
  for (int i = 0; i < 8; i++) {
    const float x = QK_NORM ? a[i] * factor * gains[front + i] : a[i], y = QK_NORM ? b[i] * factor * gains[back + i] : b[i];
    // The fast sine is only accurate near zero. Whole turns come off in two steps, as a float cannot hold 2 pi.
    const float angle = turning ? __fmul_rn(position.of(front + i), frequencies[front + i]) : 0;
    const float turns = rintf(angle * 0.15915494f);
    float sine, cosine;
    __sincosf(fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, angle)), &sine, &cosine);
    const float gain = turning ? float(GAIN) : 1;
    first[i] = gain * (x * cosine - y * sine), second[i] = gain * (x * sine + y * cosine);
  }
  eight(to + front) = pack(first), eight(to + back) = pack(second);
}

// Starts copying KEYS positions into shared memory. Those from `stop` on become zero, whatever the buffer holds.
inline void fetch(Tile& to, const bf16* from, int start, int stop) {
  const int column = threadIdx.x % (HEAD / 8) * 8;
#pragma unroll
  for (int pass = 0; pass < KEYS; pass += THREADS * 8 / HEAD) {
    const int row = pass + threadIdx.x / (HEAD / 8);
    copy_soon(&to[row][column], from + min(start + row, stop - 1) * HEAD + column, start + row < stop);
  }
}

// The running softmax of one warp's 16 rows. A lane has a share of two of them: 0 is row lane / 4, and 1 is 8 further.
struct Softmax {
  float values[HEAD / 8][4] = {};
  float peak[2] = {NO_SCORE, NO_SCORE}, total[2] = {};

  // Takes in a tile of keys, of which row r may see those up to `last_visible[r]`.
  void add(const Eight (&queries)[HEAD / 16], const Tile& k, const Tile& v, const int (&last_visible)[2]) {
    const int lane = threadIdx.x % 32;
    float scores[KEYS / 8][4] = {};
#pragma unroll
    for (int d = 0; d < HEAD / 16; d += 2) {
#pragma unroll
      for (int n = 0; n < KEYS / 8; n++) {
        const Eight keys = matrices(&k[n * 8 + lane % 8][d * 16 + lane / 8 * 8]);
        const Pair *q = queries[d].pairs, *r = queries[d + 1].pairs;
        mma(scores[n], q[0], q[1], q[2], q[3], keys.pairs[0], keys.pairs[1]);
        mma(scores[n], r[0], r[1], r[2], r[3], keys.pairs[2], keys.pairs[3]);
      }
    }
#pragma unroll
    for (int r = 0; r < 2; r++) weigh(scores, r, last_visible[r] - lane % 4 * 2);
#pragma unroll
    for (int n = 0; n < KEYS / 8; n += 2) {
      const Pair p0 = pack(scores[n][0], scores[n][1]), p1 = pack(scores[n][2], scores[n][3]);
      const Pair p2 = pack(scores[n + 1][0], scores[n + 1][1]), p3 = pack(scores[n + 1][2], scores[n + 1][3]);
#pragma unroll
      for (int d = 0; d < HEAD / 8; d += 2) {
        const Eight m = transposed_matrices(&v[n * 8 + lane % 16][d * 8 + lane / 16 * 8]);
        mma(values[d], p0, p1, p2, p3, m.pairs[0], m.pairs[1]);
        mma(values[d + 1], p0, p1, p2, p3, m.pairs[2], m.pairs[3]);
      }
    }
  }

  // Turns row r's scores into weights, and rescales the earlier sums to the new maximum.
  void weigh(float (&scores)[KEYS / 8][4], int r, int last_visible) {
    float top = NO_SCORE;
#pragma unroll
    for (int i = 0; i < KEYS / 4; i++) {
      float& score = scores[i / 2][2 * r + i % 2];
      if (i / 2 * 8 + i % 2 > last_visible) score = __int_as_float(0xff800000);  // Minus infinity.
      top = fmaxf(top, score);
    }
    top = fmaxf(top, __shfl_xor_sync(~0u, top, 1));
    top = fmaxf(fmaxf(top, __shfl_xor_sync(~0u, top, 2)) * LOG2_SCALE, peak[r]);
    const float fade = power_of_two(peak[r] - top);
    peak[r] = top, total[r] *= fade;
#pragma unroll
    for (int i = 0; i < KEYS / 4; i++) {
      float& score = scores[i / 2][2 * r + i % 2];
      total[r] += score = power_of_two(score * LOG2_SCALE - top);
    }
#pragma unroll
    for (int i = 0; i < HEAD / 4; i++) values[i / 2][2 * r + i % 2] *= fade;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_CORE) KERNEL(
    const bf16* qkv, const float* query_gains, const float* key_gains, const float* frequencies, const Row* table,
    const KV* states, const Position* positions, float* partials, bf16* out, int stages, int sequences, int longest) {
  let_next_kernel_start();
  const int kv_head = blockIdx.y, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  Split split(table, sequences, gridDim.x);
  const int sequence = __popc(__ballot_sync(~0u, lane < sequences && split.first_part <= blockIdx.x)) - 1;
  split.choose(sequence);
  const int past = split.row.past, length = split.row.length;
  const int start = (blockIdx.x - split.first_part) * split.span, end = min(start + split.span, past + length);
  if (start >= end) return wait_for_inputs();
  bf16* keys = states[sequence].keys + size_t(kv_head) * split.row.capacity * HEAD;
  bf16* values = states[sequence].values + size_t(kv_head) * split.row.capacity * HEAD;
  const bf16* own_qkv = qkv + size_t(split.row.first) * QKV_WIDTH;
  positions += split.row.first;

  // Later rows see more keys, so they start first.
  const int first_row = (gridDim.z - 1 - blockIdx.z) * TILE, rows = min(TILE, length * GROUP - first_row);
  const auto token_of = [&](int row) { return (first_row + row) / GROUP; };
  const auto head_of = [&](int row) { return kv_head * GROUP + (first_row + row) % GROUP; };
  const bool attends = stages & ATTEND && rows > 0;
  const int stop = min(end, past + token_of(rows - 1) + 1);

  DYNAMIC_SHARED(Tile, tiles);  // Keys and values, twice: one pair is read while the other arrives.
  const bool early = attends && start + KEYS <= past;
  if (early) fetch(tiles[0], keys, start, stop), fetch(tiles[1], values, start, stop);
  if (threadIdx.x * 32 < ROTARY / 2) prefetch(frequencies + threadIdx.x * 32);
  if (QK_NORM && threadIdx.x * 32 < HEAD) prefetch(query_gains + threadIdx.x * 32), prefetch(key_gains + threadIdx.x * 32);
  wait_for_inputs();

  // With one tile of rows, the only block to read a position is the one that appends it, so one launch does both.
  if (stages & APPEND) {
    const int first = max(start, past) + (blockIdx.z * THREADS + threadIdx.x) / LANES;
#pragma unroll 1
    for (int at = first; at < end; at += gridDim.z * THREADS / LANES) {
      const bf16* key = own_qkv + size_t(at - past) * QKV_WIDTH + HEADS * QUERY_STEP + kv_head * HEAD;
      const int column = threadIdx.x % LANES * 16;
      const Eight front = eight(key + KV_HEADS * HEAD + column), back = eight(key + KV_HEADS * HEAD + column + 8);
      rotate(key, keys + at * HEAD, key_gains, frequencies, positions[at - past]);
      eight(values + at * HEAD + column) = front, eight(values + at * HEAD + column + 8) = back;
    }
    __syncthreads();
  }
  if (!attends) return;

  if (!early && start < stop) fetch(tiles[0], keys, start, stop), fetch(tiles[1], values, start, stop);
  bf16* rotated = &tiles[2][0][0];  // The second pair has room for the queries until the loop needs it.
#pragma unroll 1
  for (int row = threadIdx.x / LANES; row < rows; row += THREADS / LANES) {
    const bf16* query = own_qkv + size_t(token_of(row)) * QKV_WIDTH + head_of(row) * QUERY_STEP;
    rotate(query, rotated + row * PITCH, query_gains, frequencies, positions[token_of(row)]);
  }
  __syncthreads();
  Eight queries[HEAD / 16];
#pragma unroll
  for (int d = 0; d < HEAD / 16; d++) queries[d] = matrices(rotated + (warp * 16 + lane % 16) * PITCH + d * 16 + lane / 16 * 8);

  Softmax softmax;
  const int own_row = warp * 16 + lane / 4;
#pragma unroll 1
  for (int at = start, now = 0; at < stop; at += KEYS, now ^= 2) {
    wait_for_copies();
    __syncthreads();
    if (at + KEYS < stop) fetch(tiles[now ^ 2], keys, at + KEYS, stop), fetch(tiles[now ^ 3], values, at + KEYS, stop);
    const int last_visible[2] = {past + token_of(own_row) - at, past + token_of(own_row + 8) - at};
    if (warp * 16 < rows) softmax.add(queries, tiles[now], tiles[now + 1], last_visible);
  }

#pragma unroll
  for (int r = 0; r < 2; r++) {
    const int row = own_row + 8 * r, column = lane % 4 * 2;
    const float total = sum_of_lanes<4>(softmax.total[r]), factor = __fdividef(1, total);
    if (row >= rows) continue;
    float* partial = partials + partial_at(blockIdx.x, longest, token_of(row), head_of(row));
#pragma unroll
    for (int d = 0; d < HEAD / 8; d++) {
      const float a = softmax.values[d][2 * r], b = softmax.values[d][2 * r + 1];
      if (split.parts > 1) *reinterpret_cast<float2*>(partial + d * 8 + column) = {a, b};
      else store_result(qkv, out, split.row.first + token_of(row), head_of(row), d * 8 + column, a * factor, b * factor);
    }
    if (split.parts > 1 && column == 0) partial[HEAD] = softmax.peak[r], partial[HEAD + 1] = total;
  }
}
