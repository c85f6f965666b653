// Causal attention for `length` new tokens in each of several sequences, over each sequence's own KV buffers.
// From the fused QKV projection it normalises (if QK_NORM) and rotates queries and keys, appends keys and values to
// the buffers in place, and attends. Every length is data, so no new one compiles anything.
//
// A row is one query head of one token. A block takes one KV head (y), a tile of the rows that share it (z), and a
// part of one sequence's keys, `span` long (x). The last of a sequence's parts to finish merges their results.

constexpr int THREADS = 128;
constexpr int TILE = 64;  // Of rows, 16 a warp; and of keys.
constexpr int GROUP = HEADS / KV_HEADS;
constexpr int QKV_WIDTH = (HEADS + 2 * KV_HEADS) * HEAD;
constexpr int PITCH = HEAD + 8;          // Staggers rows over the banks of shared memory.
constexpr int LANES = HEAD / 16;         // That rotate one head together.
constexpr int PARTIAL_WIDTH = HEAD + 4;  // A row's weighted values, its peak score, its total weight, and padding.
constexpr int APPEND = 1, ATTEND = 2;    // The bits of `stages`.
constexpr float LOG2_SCALE = SCALE * 1.4426950409;  // Scores are exponents of 2, which the GPU raises in one step.
constexpr float NO_SCORE = -1e30f;       // Finite, so that a part with no visible key merges as weight 0.

using Tile = bf16[TILE][PITCH];

inline void rotate(const bf16* from, bf16* to, const bf16* gains, const float* frequencies, int position) {
  const int front = threadIdx.x % LANES * 8, back = front + HEAD / 2;
  const Eight a = eight(from + front), b = eight(from + back);
  const Eight a_gain = QK_NORM ? eight(gains + front) : Eight{}, b_gain = QK_NORM ? eight(gains + back) : Eight{};
  float squares = 0;
#pragma unroll
  for (int i = 0; i < 8; i++) squares += a[i] * a[i] + b[i] * b[i];
  const unsigned peers = ((1u << LANES) - 1) << threadIdx.x % 32 / LANES * LANES;
#pragma unroll
  for (int lane = 1; QK_NORM && lane < LANES; lane *= 2) squares += __shfl_xor_sync(peers, squares, lane);
  const float factor = rsqrtf(squares / HEAD + float(EPSILON));

  float first[8], second[8];
#pragma unroll
  for (int i = 0; i < 8; i++) {
    const float x = QK_NORM ? a[i] * factor * a_gain[i] : a[i], y = QK_NORM ? b[i] * factor * b_gain[i] : b[i];
    // The fast sine is only accurate near zero. Whole turns come off in two steps, as a float cannot hold 2 pi.
    const float angle = __fmul_rn(position, frequencies[front + i]), turns = rintf(angle * 0.15915494f);
    float sine, cosine;
    __sincosf(fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, angle)), &sine, &cosine);
    first[i] = x * cosine - y * sine, second[i] = x * sine + y * cosine;
  }
  eight(to + front) = pack(first), eight(to + back) = pack(second);
}

// Starts copying TILE positions into shared memory. Those from `stop` on become zero, whatever the buffer holds.
inline void fetch(Tile& to, const bf16* from, int start, int stop) {
  const int column = threadIdx.x % (HEAD / 8) * 8;
#pragma unroll
  for (int pass = 0; pass < TILE; pass += THREADS * 8 / HEAD) {
    const int row = pass + threadIdx.x / (HEAD / 8);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(unsigned(__cvta_generic_to_shared(&to[row][column]))),
                 "l"(from + min(start + row, stop - 1) * HEAD + column), "r"(start + row < stop ? 16 : 0) : "memory");
  }
}

// Four 8 x 8 matrices in `mma`'s layout. Each lane names one of their 32 rows.
#define MATRICES(name, modifier)                                                            \
  inline Eight name(const bf16* row) {                                                      \
    Eight m;                                                                                \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0,%1,%2,%3}, [%4];" \
                 : "=r"(m.pairs[0]), "=r"(m.pairs[1]), "=r"(m.pairs[2]), "=r"(m.pairs[3])   \
                 : "r"(unsigned(__cvta_generic_to_shared(row))) : "memory");                \
    return m;                                                                               \
  }
MATRICES(matrices, "")
MATRICES(transposed_matrices, ".trans")

inline float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The running softmax of one warp's 16 rows. A lane has a share of two of them: 0 is row lane / 4, and 1 is 8 further.
struct Softmax {
  float values[HEAD / 8][4] = {};
  float peak[2] = {NO_SCORE, NO_SCORE}, total[2] = {};

  // Takes in a tile of keys, of which row r may see those up to `last_visible[r]`.
  void add(const Eight (&queries)[HEAD / 16], const Tile& k, const Tile& v, const int (&last_visible)[2]) {
    const int lane = threadIdx.x % 32;
    float scores[TILE / 8][4] = {};
#pragma unroll
    for (int d = 0; d < HEAD / 16; d += 2) {
#pragma unroll
      for (int n = 0; n < TILE / 8; n++) {
        const Eight keys = matrices(&k[n * 8 + lane % 8][d * 16 + lane / 8 * 8]);
        const Pair *q = queries[d].pairs, *r = queries[d + 1].pairs;
        mma(scores[n], q[0], q[1], q[2], q[3], keys.pairs[0], keys.pairs[1]);
        mma(scores[n], r[0], r[1], r[2], r[3], keys.pairs[2], keys.pairs[3]);
      }
    }
#pragma unroll
    for (int r = 0; r < 2; r++) weigh(scores, r, last_visible[r] - lane % 4 * 2);
#pragma unroll
    for (int n = 0; n < TILE / 8; n += 2) {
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

  // Turns row r's scores into weights, and brings what was summed before to the same peak.
  void weigh(float (&scores)[TILE / 8][4], int r, int last_visible) {
    float top = NO_SCORE;
#pragma unroll
    for (int i = 0; i < TILE / 4; i++) {
      float& score = scores[i / 2][2 * r + i % 2];
      if (i / 2 * 8 + i % 2 > last_visible) score = __int_as_float(0xff800000);  // Minus infinity.
      top = fmaxf(top, score);
    }
    top = fmaxf(top, __shfl_xor_sync(~0u, top, 1));
    top = fmaxf(fmaxf(top, __shfl_xor_sync(~0u, top, 2)) * LOG2_SCALE, peak[r]);
    const float fade = power_of_two(peak[r] - top);
    peak[r] = top, total[r] *= fade;
#pragma unroll
    for (int i = 0; i < TILE / 4; i++) {
      float& score = scores[i / 2][2 * r + i % 2];
      total[r] += score = power_of_two(score * LOG2_SCALE - top);
    }
#pragma unroll
    for (int i = 0; i < HEAD / 4; i++) values[i / 2][2 * r + i % 2] *= fade;
  }
};

// Four columns of one row, from its share in each of `parts` partial results.
inline uint2 merge(const float* row, int column, int parts) {
  float peak = NO_SCORE, total = 0;
  float4 sum = {};
#pragma unroll 8
  for (int part = 0; part < parts; part++, row += TILE * PARTIAL_WIDTH) {
    const float4 v = __ldcg(reinterpret_cast<const float4*>(row + column));
    const float2 stats = __ldcg(reinterpret_cast<const float2*>(row + HEAD));
    const float top = fmaxf(peak, stats.x), fade = power_of_two(peak - top), gain = power_of_two(stats.x - top);
    sum = {sum.x * fade + v.x * gain, sum.y * fade + v.y * gain, sum.z * fade + v.z * gain, sum.w * fade + v.w * gain};
    peak = top, total = total * fade + stats.y * gain;
  }
  const float factor = __fdividef(1, total);
  return {pack(sum.x * factor, sum.y * factor), pack(sum.z * factor, sum.w * factor)};
}

// `after` is not read: it makes MLX run this launch after the one that gave it. `arrivals` is zero before and after.
extern "C" __global__ void __launch_bounds__(THREADS, 3) KERNEL(
    const bf16* qkv, const bf16* after, const bf16* query_gains, const bf16* key_gains, const float* frequencies,
    const Sequence* table, float* partials, int* arrivals, bf16* out, int stages, int layer, int sequences, int length) {
  const int kv_head = blockIdx.y, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  // Each lane reads one entry, and the one whose sequence owns this part hands it to the others.
  const Sequence& entry = table[min(lane, sequences - 1)];
  const int sequence = __popc(__ballot_sync(~0u, lane < sequences && entry.first_part <= blockIdx.x)) - 1;
  const auto chosen = [&](auto field) { return __shfl_sync(~0u, field, sequence); };
  const int first_part = chosen(entry.first_part), span = chosen(entry.span);
  const int offset = chosen(entry.offset), capacity = chosen(entry.capacity);
  bf16* keys = reinterpret_cast<bf16*>(chosen(reinterpret_cast<unsigned long long>(entry.layers[layer].keys)));
  bf16* values = reinterpret_cast<bf16*>(chosen(reinterpret_cast<unsigned long long>(entry.layers[layer].values)));
  const int start = (blockIdx.x - first_part) * span, end = min(start + span, offset + length);
  if (start >= end) return;
  keys += size_t(kv_head) * capacity * HEAD, values += size_t(kv_head) * capacity * HEAD;
  qkv += size_t(sequence) * length * QKV_WIDTH, out += size_t(sequence) * length * HEADS * HEAD;

  // With one tile of rows, the only block to read a position is the one that appends it, so one launch does both.
  if (stages & APPEND) {
    const int first = max(start, offset) + (blockIdx.z * THREADS + threadIdx.x) / LANES;
#pragma unroll 1
    for (int position = first; position < end; position += gridDim.z * THREADS / LANES) {
      const bf16* key = qkv + size_t(position - offset) * QKV_WIDTH + (HEADS + kv_head) * HEAD;
      const int column = threadIdx.x % LANES * 16;
      const Eight front = eight(key + KV_HEADS * HEAD + column), back = eight(key + KV_HEADS * HEAD + column + 8);
      rotate(key, keys + position * HEAD, key_gains, frequencies, position);
      eight(values + position * HEAD + column) = front, eight(values + position * HEAD + column + 8) = back;
    }
    if (!(stages & ATTEND)) return;
    __syncthreads();
  }

  // Later rows see more keys, so they start first.
  const int first_row = (gridDim.z - 1 - blockIdx.z) * TILE, rows = min(TILE, length * GROUP - first_row);
  const auto token_of = [&](int row) { return (first_row + row) / GROUP; };
  const auto head_of = [&](int row) { return kv_head * GROUP + (first_row + row) % GROUP; };
  const auto output_of = [&](int row) { return out + (size_t(token_of(row)) * HEADS + head_of(row)) * HEAD; };
  const int stop = min(end, offset + token_of(rows - 1) + 1);

  extern __shared__ __align__(16) Tile tiles[];  // Keys and values, twice: one pair is read while the other arrives.
  if (start < stop) fetch(tiles[0], keys, start, stop), fetch(tiles[1], values, start, stop);
#pragma unroll 1
  for (int row = threadIdx.x / LANES; row < rows; row += THREADS / LANES) {
    const bf16* query = qkv + size_t(token_of(row)) * QKV_WIDTH + head_of(row) * HEAD;
    rotate(query, tiles[2][row], query_gains, frequencies, offset + token_of(row));
  }
  __syncthreads();
  Eight queries[HEAD / 16];
#pragma unroll
  for (int d = 0; d < HEAD / 16; d++) queries[d] = matrices(&tiles[2][warp * 16 + lane % 16][d * 16 + lane / 16 * 8]);

  Softmax softmax;
  const int own_row = warp * 16 + lane / 4;
#pragma unroll 1
  for (int at = start, now = 0; at < stop; at += TILE, now ^= 2) {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
    if (at + TILE < stop) fetch(tiles[now ^ 2], keys, at + TILE, stop), fetch(tiles[now ^ 3], values, at + TILE, stop);
    const int last_visible[2] = {offset + token_of(own_row) - at, offset + token_of(own_row + 8) - at};
    if (warp * 16 < rows) softmax.add(queries, tiles[now], tiles[now + 1], last_visible);
  }

  const int parts = (offset + length + span - 1) / span;
  const size_t first_slot = (blockIdx.z * KV_HEADS + kv_head) * gridDim.x + first_part;
  partials += first_slot * TILE * PARTIAL_WIDTH;
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const int row = own_row + 8 * r, column = lane % 4 * 2;
    float total = softmax.total[r] + __shfl_xor_sync(~0u, softmax.total[r], 1);
    total += __shfl_xor_sync(~0u, total, 2);
    if (row >= rows) continue;
    const float factor = __fdividef(1, total);
    float* partial = partials + ((blockIdx.x - first_part) * TILE + row) * PARTIAL_WIDTH;
#pragma unroll
    for (int d = 0; d < HEAD / 8; d++) {
      const float a = softmax.values[d][2 * r], b = softmax.values[d][2 * r + 1];
      if (parts == 1) *reinterpret_cast<Pair*>(output_of(row) + d * 8 + column) = pack(a * factor, b * factor);
      else *reinterpret_cast<float2*>(partial + d * 8 + column) = {a, b};
    }
    if (parts > 1 && column == 0) partial[HEAD] = softmax.peak[r], partial[HEAD + 1] = total;
  }
  if (parts == 1) return;

  __threadfence();
  __syncthreads();
  if (!__syncthreads_or(threadIdx.x == 0 && atomicAdd(arrivals + first_slot, 1) == parts - 1)) return;
  __threadfence();
  if (threadIdx.x == 0) arrivals[first_slot] = 0;
#pragma unroll 1
  for (int item = threadIdx.x * 4; item < rows * HEAD; item += THREADS * 4) {
    const int row = item / HEAD, column = item % HEAD;
    *reinterpret_cast<uint2*>(output_of(row) + column) = merge(partials + row * PARTIAL_WIDTH, column, parts);
  }
}
