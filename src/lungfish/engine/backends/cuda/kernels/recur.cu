// A layer's recurrence. The rows of a head's matrix are independent, so each stays in registers for the whole chunk.
// A block takes 32 rows (x) of one value head (y) of a sequence (z). Eight lanes share two rows.
// A `drafted` step leaves the matrices as they were. Its replay has no `out`.
#include <recurrence.cuh>

constexpr int THREADS = 128, ROWS = 32, TOKENS = 16;  // That many tokens' inputs arrive while the last are used.
constexpr int EACH = KEY_SIZE / 32;

struct Token {
  float4 query[KEY_SIZE / 4], key[KEY_SIZE / 4];
  float2 values[ROWS / 2];
  Gates gates;
};
constexpr int PIECES = sizeof(Token) / 16;

inline float dot(const float4 (&a)[EACH], const float4 (&b)[EACH]) {
  float4 sum = {};
#pragma unroll
  for (int i = 0; i < EACH; i++)
    sum.x += a[i].x * b[i].x, sum.y += a[i].y * b[i].y, sum.z += a[i].z * b[i].z, sum.w += a[i].w * b[i].w;
  return sum_of_lanes<8>((sum.x + sum.y) + (sum.z + sum.w));
}

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL(const float* mixed, const Row* table,
                                                             const Recurrent* states, float* out, int drafted) {
  let_next_kernel_start();
  const Row row = table[blockIdx.z];
  const int head = blockIdx.y, key_head = head / (VALUE_HEADS / KEY_HEADS), lane = threadIdx.x % 8;
  const int pair = threadIdx.x / 8, first_value = head * VALUE_SIZE + blockIdx.x * ROWS;
  float4* stored = reinterpret_cast<float4*>(states[blockIdx.z].matrices + (first_value + 2 * pair) * KEY_SIZE) + lane;
  float4 matrix[2][EACH];
#pragma unroll
  for (int i = 0; i < 2 * EACH; i++) matrix[i / EACH][i % EACH] = stored[8 * i];
  wait_for_inputs();

  // A thread copies the same piece of every token.
  __shared__ Token staged[2][TOKENS];
  const int at = threadIdx.x * 4;
  const int column = at < KEY_SIZE              ? QUERIES_AT + key_head * KEY_SIZE + at
                     : at < 2 * KEY_SIZE        ? KEYS_AT + key_head * KEY_SIZE + at - KEY_SIZE
                     : at < 2 * KEY_SIZE + ROWS ? VALUES_AT + first_value + at - 2 * KEY_SIZE
                                                : CHANNELS + 4 * head;
  const auto stage = [&](int start) {
    if (threadIdx.x >= PIECES) return;
    for (int token = start; token < min(start + TOKENS, row.length); token++)
      copy_soon(reinterpret_cast<float*>(&staged[start / TOKENS % 2][token - start]) + at,
                mixed + size_t(row.first + token) * MIXED_WIDTH + column);
  };
  stage(0);

#pragma unroll 1
  for (int start = 0; start < row.length; start += TOKENS) {
    wait_for_copies();
    __syncthreads();
    stage(start + TOKENS);
    const int count = min(TOKENS, row.length - start);
#pragma unroll 4
    for (int n = 0; n < count; n++) {
      const Token& token = staged[start / TOKENS % 2][n];
      const float decay = token.gates.decay, wanted[2] = {token.values[pair].x, token.values[pair].y};
      float4 key[EACH], query[EACH];
#pragma unroll
      for (int i = 0; i < EACH; i++) key[i] = token.key[8 * i + lane], query[i] = token.query[8 * i + lane];
      const float recalled[2] = {DELTA ? dot(matrix[0], key) : 0, DELTA ? dot(matrix[1], key) : 0};
#pragma unroll
      for (int i = 0; i < 2 * EACH; i++) {
        const float correction = (wanted[i / EACH] - decay * recalled[i / EACH]) * token.gates.strength;
        const float4 k = key[i % EACH];
        float4& m = matrix[i / EACH][i % EACH];
        m = {m.x * decay + k.x * correction, m.y * decay + k.y * correction, m.z * decay + k.z * correction,
             m.w * decay + k.w * correction};
      }
      const float2 read = {dot(matrix[0], query), dot(matrix[1], query)};
      if (lane == 0 && out) reinterpret_cast<float2*>(out + size_t(row.first + start + n) * VALUE_WIDTH + first_value)[pair] = read;
    }
  }
  if (drafted) return;
#pragma unroll
  for (int i = 0; i < 2 * EACH; i++) stored[8 * i] = matrix[i / EACH][i % EACH];
}
