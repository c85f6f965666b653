// A layer's KV. A token has a key and a value of HEAD features in each of KV_HEADS heads: bfloat16, or else quantised to
// KV_BITS in groups of KV_GROUP. For latent attention the key is the latent, and in place of a value it has the ROTATED
// features that lengthen that key.
#pragma once
#include <prelude.cuh>

constexpr int KEY = 0, VALUE = 1;
constexpr bool QUANTISED = KV_BITS < 16;
constexpr int size_of(int kind) { return kind == VALUE && ROTATED ? ROTATED : HEAD; }

// The keys or the values of one head, from some token on.
struct Stored {
  unsigned* words;
  bf16 *scales, *minima;

  // Tokens are counted through the heads.
  Stored(const Arrays* states, int sequences, int sequence, int kind, size_t token) {
    const auto array = [&](int number) { return states[number / 2 * sequences + sequence].addresses[number % 2]; };
    words = static_cast<unsigned*>(array(QUANTISED ? 3 * kind : kind)) + token * (size_of(kind) * KV_BITS / 32);
    if (!QUANTISED) return;
    scales = static_cast<bf16*>(array(3 * kind + 1)) + token * (HEAD / KV_GROUP);
    minima = static_cast<bf16*>(array(3 * kind + 2)) + token * (HEAD / KV_GROUP);
  }
};
