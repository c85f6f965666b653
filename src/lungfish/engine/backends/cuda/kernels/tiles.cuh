// Brings KV into shared memory for attend.cu, KEYS tokens at a time.
#pragma once
#include <codes.cuh>
#include <kv.cuh>

constexpr int THREADS = 128;

// The padding staggers rows over the banks.
struct alignas(16) Tile {
  bf16 keys[KEYS][HEAD + 8], values[KEYS][size_of(VALUE) + 8];
};

// Quantised keys or values, as they are stored.
struct alignas(16) Codes {
  unsigned words[KEYS * HEAD * KV_BITS / 32];
  bf16 scales[KEYS * HEAD / KV_GROUP], minima[KEYS * HEAD / KV_GROUP];
};
static_assert(!QUANTISED || 2 * sizeof(Codes) <= sizeof(Tile));

template <int PITCH>
inline void fetch(bf16 (&to)[KEYS][PITCH], const Stored& from, int start, int stop) {
  constexpr int SIZE = PITCH - 8;
  const int column = threadIdx.x % (SIZE / 8) * 8;
#pragma unroll
  for (int pass = 0; pass < KEYS; pass += THREADS * 8 / SIZE) {
    const int row = pass + threadIdx.x / (SIZE / 8);
    copy_soon(&to[row][column], from.words + (min(start + row, stop - 1) * SIZE + column) / 2, start + row < stop);
  }
}

template <class T, int COUNT>
inline void fetch_run(T (&to)[COUNT], const T* from, int start) {
  constexpr int EACH = 16 / sizeof(T);
#pragma unroll
  for (int pass = 0; pass < COUNT; pass += THREADS * EACH)
    if (const int at = pass + threadIdx.x * EACH; at < COUNT) copy_soon(to + at, from + start * (COUNT / KEYS) + at);
}

// Buffers hold whole tiles, so this stays inside them.
inline void fetch(Codes& to, const Stored& from, int start) {
  fetch_run(to.words, from.words, start), fetch_run(to.scales, from.scales, start), fetch_run(to.minima, from.minima, start);
}

template <int PITCH>
inline void unpack(bf16 (&to)[KEYS][PITCH], const Codes& from, int count) {
#pragma unroll
  for (int pass = 0; pass < KEYS * HEAD; pass += THREADS * 8) {
    const int at = pass + threadIdx.x * 8, word = at * KV_BITS / 32;
    const auto codes = KV_BITS == 8 ? *reinterpret_cast<const unsigned long long*>(from.words + word) : from.words[word];
    const bool real = at / HEAD < count;
    eight(&to[at / HEAD][at % HEAD]) = expand<KV_BITS>(codes, real ? from.scales[at / KV_GROUP] : 0, real ? from.minima[at / KV_GROUP] : 0);
  }
}

// One tile is read while the next arrives. Tokens from `stop` on become zero, whatever the buffers hold.
struct Tiles {
  Tile* both;  // Codes arrive in the second, and are unpacked into the first.
  Stored keys, values;
  int stop, arriving = QUANTISED;

  void request(int start) {
    if (start >= stop) return;
    Tile& to = both[arriving];
    if constexpr (QUANTISED) fetch(codes()[KEY], keys, start), fetch(codes()[VALUE], values, start);
    else fetch(to.keys, keys, start, stop), fetch(to.values, values, start, stop);
  }

  // All the block's threads call it, for the tile that was requested last.
  const Tile& take(int start) {
    wait_for_copies();
    __syncthreads();
    if constexpr (QUANTISED) {
      unpack(both->keys, codes()[KEY], stop - start), unpack(both->values, codes()[VALUE], stop - start);
      __syncthreads();
    } else {
      arriving ^= 1;
    }
    request(start + KEYS);
    return both[arriving ^ 1];
  }

  Codes* codes() const { return reinterpret_cast<Codes*>(both + 1); }
};
