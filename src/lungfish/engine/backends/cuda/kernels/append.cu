// From a step's projections, makes its queries and appends its keys and values. A head passes an RMS norm if it has
// gains, and the first ROTARY features of a query or a key are rotated.
//
// A row of `qkv` is HEADS queries, each followed by its gate if GATED, then the keys, and the values from VALUES_AT on.
// A layer that reads another's KV has queries alone, and APPENDS nothing.
#include <append.cuh>

constexpr int QUERY_STEP = (GATED ? 2 : 1) * HEAD;

// As MLX quantises: a group's largest magnitude is exact, and so is zero.
inline void quantise(const Stored& to, int run, Pair pair) {
  constexpr int LANES = KV_GROUP / 2, PER_WORD = 16 / KV_BITS;
  constexpr float LAST = (1 << KV_BITS) - 1;
  const int lane = threadIdx.x % 32;
  const float a = widen(pair), b = widen(pair >> 16);
  float low = fminf(a, b), high = fmaxf(a, b);
#pragma unroll
  for (int other = 1; other < LANES; other *= 2)
    low = fminf(low, __shfl_xor_sync(~0u, low, other)), high = fmaxf(high, __shfl_xor_sync(~0u, high, other));
  const bool from_low = fabsf(low) > fabsf(high);
  const float rough = (from_low ? 1 : -1) * fmaxf((high - low) / LAST, 1e-7f), edge = from_low ? low : high;
  const float steps = rintf(edge / rough), scale = steps ? edge / steps : rough, minimum = steps ? edge : 0;
  const auto code = [&](float x) { return unsigned(fminf(fmaxf(rintf((x - minimum) / scale), 0), LAST)); };
  unsigned word = (code(a) | code(b) << KV_BITS) << lane % PER_WORD * 2 * KV_BITS;
#pragma unroll
  for (int other = 1; other < PER_WORD; other *= 2) word |= __shfl_xor_sync(~0u, word, other);
  if (lane % PER_WORD == 0) to.words[(32 * run + lane) / PER_WORD] = word;
  const int group = (32 * run + lane) / LANES;
  if (lane % LANES == 0) to.scales[group] = narrow(scale), to.minima[group] = narrow(minimum);
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) KERNEL(
    const bf16* qkv, const float* query_gains, const float* key_gains, const float* value_gains,
    const float* frequencies, const Row* table, const Arrays* states, const Position* positions, Pair* queries,
    int stride, int sequences) {
  let_next_kernel_start();
  const int head = blockIdx.y * WARPS + threadIdx.x / 32, lane = threadIdx.x % 32;
  if (head >= HEADS + (APPENDS ? 2 * KV_HEADS : 0)) return wait_for_inputs();
  const bool is_query = head < HEADS, is_value = head >= HEADS + KV_HEADS;
  const int kv_head = is_query ? 0 : (head - HEADS) % KV_HEADS;
  const int column = is_query ? head * QUERY_STEP : (is_value ? VALUES_AT : HEADS * QUERY_STEP) + kv_head * HEAD;
  const bf16* from = qkv + size_t(blockIdx.x) * stride + column;
  const float* gains = is_query ? query_gains : is_value ? value_gains : key_gains;
  const Stored to = place_of(table, states, sequences, is_value, kv_head);
  const Position position = positions[blockIdx.x];
  if (lane * 32 < ROTARY / 2) prefetch(frequencies + lane * 32);
  if (gains && lane * 32 < HEAD) prefetch(gains + lane * 32);
  wait_for_inputs();

  const float factor = gains ? norm_factor(from) : 1;
  const auto normed = [&](int at) {
    const float2 x = two(from + at);
    return gains ? float2{x.x * factor * gains[at], x.y * factor * gains[at + 1]} : x;
  };
  Pair results[RUNS];
#pragma unroll
  for (int run = 0; run < RUNS; run++) {
    const int at = 64 * run + 2 * lane;
    float2 x = normed(at);
    if (!is_value && at < ROTARY) {
      const bool front = at < ROTARY / 2;
      const int pair = front ? at : at - ROTARY / 2;
      const float2 other = normed(front ? at + ROTARY / 2 : pair);
      x = {rotated(x.x, front ? other.x : -other.x, position.of(pair), frequencies[pair]),
           rotated(x.y, front ? other.y : -other.y, position.of(pair + 1), frequencies[pair + 1])};
    }
    results[run] = pack(x.x, x.y);
  }
  Pair* out = is_query ? queries + (size_t(blockIdx.x) * HEADS + head) * (HEAD / 2) : to.words;
#pragma unroll
  for (int run = 0; run < RUNS; run++) {
    if (QUANTISED && !is_query) quantise(to, run, results[run]);
    else out[32 * run + lane] = results[run];
  }
}
