// The kernels' ptx.cuh, without assembly.

inline float half_of(Pair pair, int which) { return __uint_as_float(which ? pair & 0xffff0000 : pair << 16); }

inline Pair pack(float first, float second) {
  const auto rounded = [](float value) {
    const unsigned bits = emulator::bits_as<unsigned>(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return rounded(first) | rounded(second) << 16;
}

inline Pair multiply_add(Pair a, Pair b, Pair c) {
  return pack(half_of(a, 0) * half_of(b, 0) + half_of(c, 0), half_of(a, 1) * half_of(b, 1) + half_of(c, 1));
}

inline unsigned mask_and_set(unsigned bits, unsigned mask, unsigned set) { return (bits & mask) | set; }
inline float power_of_two(float x) { return exp2f(x); }

__attribute__((noinline)) inline void mma(float (&c)[4], Pair a0, Pair a1, Pair a2, Pair a3, Pair b0, Pair b1) {
  const auto* given = emulator::exchange(~0u, a0 | uint64_t(a2) << 32, a1 | uint64_t(a3) << 32, b0 | uint64_t(b1) << 32);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; i++)
    for (int holder = 0; holder < 4; holder++) {
      const uint64_t a = given[4 * g + holder][i / 2], b = given[4 * (2 * t + i % 2) + holder][2];
      for (int k = 0; k < 64; k += 16) c[i] += half_of(a >> k, 0) * half_of(b >> k, 0);
    }
}

__attribute__((noinline)) inline Eight load_matrices(const bf16* row, bool transposed) {
  if (uint64_t(row) % 16) abort();
  const auto* given = emulator::exchange(~0u, uint64_t(row));
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  Eight result;
  for (int m = 0; m < 4; m++) {
    const auto at = [&](int r, int c) { return Pair(((const bf16*)given[8 * m + (transposed ? c : r)][0])[transposed ? r : c]); };
    result.pairs[m] = at(g, 2 * t) | at(g, 2 * t + 1) << 16;
  }
  emulator::exchange(~0u, 0);  // No lane may change the rows until all have read them.
  return result;
}
inline Eight matrices(const bf16* row) { return load_matrices(row, false); }
inline Eight transposed_matrices(const bf16* row) { return load_matrices(row, true); }

inline Eight load_once(const void* from) { return *static_cast<const Eight*>(from); }
inline void copy_soon(void* to, const void* from, bool real = true) { *static_cast<Eight*>(to) = real ? load_once(from) : Eight{}; }

inline void prefetch(const void*) {}
inline void wait_for_copies() {}
inline void let_next_kernel_start() {}
inline void wait_for_inputs() {}

#define DYNAMIC_SHARED(type, name) type* name = reinterpret_cast<type*>(emulator::dynamic_shared)
