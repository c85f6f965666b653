// What every kernel starts with. Names in capitals that a kernel does not define are macros that its launch gives it.
#pragma once

using bf16 = unsigned short;
using Pair = unsigned;  // Two bf16, the first in the low half.

// Sixteen bytes, the widest load a thread can make.
struct alignas(16) Eight {
  Pair pairs[4];

  float operator[](int i) const { return __uint_as_float(i % 2 ? pairs[i / 2] & 0xffff0000 : pairs[i / 2] << 16); }
};

#include <ptx.cuh>

inline Eight& eight(bf16* at) { return *reinterpret_cast<Eight*>(at); }
inline Eight eight(const bf16* at) { return *reinterpret_cast<const Eight*>(at); }

inline float widen(bf16 value) { return __uint_as_float(unsigned(value) << 16); }
inline bf16 narrow(float value) { return pack(value, 0); }

inline Eight pack(const float (&v)[8]) {
  return {pack(v[0], v[1]), pack(v[2], v[3]), pack(v[4], v[5]), pack(v[6], v[7])};
}

// MLX passes a kernel no pointer but an array's, so any other comes in halves.
inline unsigned* at_address(unsigned low, unsigned high) { return reinterpret_cast<unsigned*>(size_t(high) << 32 | low); }

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

inline float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }
inline float silu(float x) { return x * sigmoid(x); }

// Over each run of LANES lanes.
template <int LANES = 32>
inline float sum_of_lanes(float value, unsigned peers = ~0u) {
#pragma unroll
  for (int lane = 1; lane < LANES; lane *= 2) value += __shfl_xor_sync(peers, value, lane);
  return value;
}

// One sequence's entry in the step's table. Lengths and addresses are data, so that no new one compiles anything.
struct alignas(16) Row {
  int first, length;  // Among the step's tokens.
  int past, capacity;  // In its KV buffers. A window's hold only the latest tokens.
};

// Two arrays of a sequence's state. The next two of that sequence follow those of all the others.
struct alignas(16) Arrays {
  void* addresses[2];
};
// The same, for a recurrent layer.
struct alignas(16) Recurrent {
  bf16* inputs;     // The convolution's last few, (taps - 1, channels).
  float* matrices;  // (value heads, value size, key size)
};
