// What the kernels of a recurrent layer share: a gated DELTA layer, or else a state space. recurrence.py in
// architecture/ says what each computes. A row of `mixed` is the channels after the convolution, and then a Gates for
// each value head.
#pragma once
#include <prelude.cuh>

constexpr int KEY_WIDTH = KEY_HEADS * KEY_SIZE, VALUE_WIDTH = VALUE_HEADS * VALUE_SIZE;
constexpr int CHANNELS = 2 * KEY_WIDTH + VALUE_WIDTH, MIXED_WIDTH = CHANNELS + 4 * VALUE_HEADS;
// Among the channels.
constexpr int QUERIES_AT = DELTA ? 0 : VALUE_WIDTH + KEY_WIDTH, KEYS_AT = DELTA ? KEY_WIDTH : VALUE_WIDTH;
constexpr int VALUES_AT = DELTA ? 2 * KEY_WIDTH : 0;
// In a row of the layer's input. Only a gated delta layer has strengths.
constexpr int CHANNELS_AT = DELTA ? 0 : VALUE_WIDTH, GATES_AT = DELTA ? CHANNELS : 0;
constexpr int STRENGTHS_AT = CHANNELS + VALUE_WIDTH, STEPS_AT = STRENGTHS_AT + (DELTA ? VALUE_HEADS : 0);

struct alignas(16) Gates {
  float decay, strength, unused[2];
};
