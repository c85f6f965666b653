// Ends a recurrent layer, with its gates and its norm. A warp takes the features that are normed together (y) of a token (x).
#include <recurrence.cuh>

constexpr int NORMED = DELTA ? VALUE_SIZE : VALUE_WIDTH / KEY_HEADS, EACH = NORMED / 32;

extern "C" __global__ void KERNEL(const float* read, const bf16* input, const float* mixed, const float* skips,
                                  const float* gains, bf16* out, int stride) {
  let_next_kernel_start();
  const size_t token = blockIdx.x;
  const int first = blockIdx.y * NORMED + threadIdx.x;
  float own_gains[EACH], own_skips[EACH], values[EACH], squares = 0;
#pragma unroll
  for (int i = 0; i < EACH; i++) {
    own_gains[i] = gains[(DELTA ? threadIdx.x : first) + 32 * i];
    own_skips[i] = DELTA ? 0 : skips[(first + 32 * i) / VALUE_SIZE];
  }
  wait_for_inputs();
#pragma unroll
  for (int i = 0; i < EACH; i++) {
    const int column = first + 32 * i;
    const float skipped = DELTA ? 0 : own_skips[i] * mixed[token * MIXED_WIDTH + VALUES_AT + column];
    const float value = read[token * VALUE_WIDTH + column] + skipped;
    values[i] = value * silu(widen(input[token * stride + GATES_AT + column]));
    squares += DELTA ? value * value : values[i] * values[i];
  }
  const float factor = rsqrtf(sum_of_lanes(squares) / NORMED + float(EPSILON));
#pragma unroll
  for (int i = 0; i < EACH; i++) out[token * VALUE_WIDTH + first + 32 * i] = narrow(values[i] * factor * own_gains[i]);
}
