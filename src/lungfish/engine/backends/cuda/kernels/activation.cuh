// An MLP's ACTIVATION, by its number in `Activation`, or 0 for none.
#pragma once
#include <prelude.cuh>

constexpr int SILU = 1, GELU = 2, CLAMPED = 3, SQUARED_RELU = 4;
constexpr bool GATED = ACTIVATION && ACTIVATION != SQUARED_RELU;

inline float activate(float gate, float up) {
  if (ACTIVATION == SILU) return silu(gate) * up;
  if (ACTIVATION == GELU) return gate * sigmoid(1.5957691f * (gate + 0.044715f * gate * gate * gate)) * up;
  if (ACTIVATION == CLAMPED) return fminf(gate, 7) * sigmoid(1.702f * fminf(gate, 7)) * (fminf(fmaxf(up, -7), 7) + 1);
  return ACTIVATION == SQUARED_RELU ? fmaxf(up, 0) * up : up;
}
