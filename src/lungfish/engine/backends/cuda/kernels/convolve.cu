// A recurrent layer's causal convolution of TAPS taps, with SiLU, and its gates. A step is from LEAST_STEP to MOST_STEP.
// A warp takes VALUE_SIZE channels (x) for SPAN tokens (y) of a sequence (z). Only the first span reads the state, and
// updates it. A drafted step leaves the state as it is, and lists its tokens' inputs in `logged` for shift.cu.
#include <recurrence.cuh>

constexpr int KEPT = TAPS - 1, EACH = VALUE_SIZE / 32;
static_assert(KEPT <= SPAN);

extern "C" __global__ void __launch_bounds__(32) KERNEL(
    const bf16* input, const float* taps, const float* biases, const float* log_rates, const float* step_bias,
    const Row* table, const Recurrent* states, bf16* logged, float* mixed, int stride) {
  let_next_kernel_start();
  const Row row = table[blockIdx.z];
  const int head = blockIdx.x, value_head = head - VALUES_AT / VALUE_SIZE, start = blockIdx.y * SPAN;
  const bool has_values = value_head >= 0 && value_head < VALUE_HEADS;
  const int channel = head * VALUE_SIZE + threadIdx.x;  // The lane's first. Its others follow 32 apart.
  if (start >= row.length) return wait_for_inputs();
  input += size_t(row.first) * stride, mixed += size_t(row.first) * MIXED_WIDTH;
  bf16* kept = states[blockIdx.z].inputs;
  const auto input_at = [&](int token, int i) {
    return (token < 0 ? kept + (KEPT + token) * CHANNELS : input + size_t(token) * stride + CHANNELS_AT)[channel + 32 * i];
  };

  float weights[TAPS][EACH], own_biases[EACH];
  bf16 window[KEPT + SPAN][EACH];
#pragma unroll
  for (int i = 0; i < EACH; i++) {
    own_biases[i] = DELTA ? 0 : biases[channel + 32 * i];
#pragma unroll
    for (int tap = 0; tap < TAPS; tap++) weights[tap][i] = taps[(channel + 32 * i) * TAPS + tap];
#pragma unroll
    for (int at = 0; at < KEPT; at++) window[at][i] = start == 0 ? input_at(at - KEPT, i) : 0;
  }
  const float rate = has_values ? expf(log_rates[value_head]) : 0, bias = has_values ? step_bias[value_head] : 0;
  wait_for_inputs();
#pragma unroll
  for (int at = 0; at < KEPT + SPAN; at++) {
    const int token = start + at - KEPT;
#pragma unroll
    for (int i = 0; i < EACH; i++)
      if (token >= 0) window[at][i] = token < row.length ? input_at(token, i) : 0;
  }
  if (const int token = start + threadIdx.x; has_values && threadIdx.x < SPAN && token < row.length) {
    const bf16* own = input + size_t(token) * stride + value_head;
    const float raw = widen(own[STEPS_AT]) + bias, softplus = fmaxf(raw, 0) + log1pf(expf(-fabsf(raw)));
    const float step = fminf(fmaxf(softplus, LEAST_STEP), MOST_STEP);
    Gates* gates = reinterpret_cast<Gates*>(mixed + size_t(token) * MIXED_WIDTH + CHANNELS);
    gates[value_head] = {expf(-rate * step), DELTA ? sigmoid(widen(own[STRENGTHS_AT])) : step};
  }

#pragma unroll
  for (int at = 0; at < SPAN; at++) {
    if (start + at >= row.length) break;
    float results[EACH], squares = 0;
#pragma unroll
    for (int i = 0; i < EACH; i++) {
      float sum = own_biases[i];
#pragma unroll
      for (int tap = 0; tap < TAPS; tap++) sum += weights[tap][i] * widen(window[at + tap][i]);
      if (logged) logged[size_t(row.first + start + at) * CHANNELS + channel + 32 * i] = window[KEPT + at][i];
      results[i] = silu(sum), squares += results[i] * results[i];
    }
    // A gated delta layer scales its keys to length 1, and its queries to 1 / sqrt(KEY_SIZE).
    const float factor = !DELTA || has_values ? 1 : rsqrtf((sum_of_lanes(squares) + 1e-6f) * (head < KEY_HEADS ? KEY_SIZE : 1));
#pragma unroll
    for (int i = 0; i < EACH; i++) mixed[size_t(start + at) * MIXED_WIDTH + channel + 32 * i] = results[i] * factor;
  }

  if (start || logged) return;
  bf16 last[KEPT][EACH];
#pragma unroll
  for (int at = 0; at < KEPT * EACH; at++) last[at / EACH][at % EACH] = input_at(row.length - KEPT + at / EACH, at % EACH);
#pragma unroll
  for (int at = 0; at < KEPT * EACH; at++) kept[at / EACH * CHANNELS + channel + at % EACH * 32] = last[at / EACH][at % EACH];
}
