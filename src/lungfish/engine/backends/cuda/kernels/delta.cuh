// What a gated delta layer's three kernels share. It has KEY_HEADS and VALUE_HEADS heads, all of one SIZE.
// A row of its input is the convolution's channels (queries, keys, values), the output's gates, the strengths and the
// steps. A row of `mixed` is those channels after the convolution, and then a Gates for each value head.
#pragma once
#include <prelude.cuh>

constexpr int CHANNELS = (2 * KEY_HEADS + VALUE_HEADS) * SIZE;
constexpr int MIXED_WIDTH = CHANNELS + 4 * VALUE_HEADS;
constexpr int EACH = SIZE / 32;  // Of a head's features, for a lane of the warp that takes it.

struct alignas(16) Gates {
  float decay, strength, unused[2];
};
