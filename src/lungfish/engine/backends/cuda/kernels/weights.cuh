// Reads weights as the checkpoint has them: bfloat16, MLX's affine quantisation, or if FLOATS, MXFP4. A row is DEPTH long.
#pragma once
#include <codes.cuh>

struct Matrix {
  const unsigned* words;
  const bf16 *scales, *minima, *bias;
};
// MLX passes a kernel its arrays one by one.
#define MATRIX_PARAMETERS(m) const unsigned *m##_words, const bf16 *m##_scales, const bf16 *m##_minima, const bf16 *m##_bias
#define MATRIX(m) Matrix{m##_words, m##_scales, m##_minima, m##_bias}

// MXFP4 has a byte for each group in place of `scales`, and no minima.
inline unsigned exponent_of(const Matrix& m, size_t group) { return reinterpret_cast<const unsigned char*>(m.scales)[group]; }

// Four lanes share a strip of one row, in four parts of eight weights each. A sum may be taken in any order, so a
// lane takes whichever weights are adjacent in memory, SPAN at a time, and gives `mma` the inputs to match.
constexpr int STRIP = 128;
constexpr int STRIPS = ceil_div(DEPTH, STRIP);

constexpr int span_of(int bits) { return bits == 8 || bits == 16 ? 128 / bits : 32; }

template <int SPAN>
inline int depth_in_strip(int part, int lane) {
  return part * 8 / SPAN * 4 * SPAN + lane % 4 * SPAN + part * 8 % SPAN;
}

template <int WIDTH, int GROUP_SIZE, bool ARE_FLOATS, int SPAN>
struct Strip {
  static constexpr int PIECES = 32 / SPAN, WORDS = SPAN * WIDTH / 32;
  unsigned words[WIDTH];
  bf16 scales[PIECES], minima[PIECES];

  // What lies past the end of the row is zero.
  void load(const Matrix& m, size_t row, int strip) {
#pragma unroll
    for (int piece = 0; piece < PIECES; piece++) {
      const int depth = strip * STRIP + depth_in_strip<SPAN>(piece * SPAN / 8, threadIdx.x);
      const bool inside = depth < DEPTH;
      const unsigned* from = m.words + row * (DEPTH * WIDTH / 32) + depth * WIDTH / 32;
      unsigned* to = words + piece * WORDS;
      if constexpr (WORDS == 4) {
        const Eight loaded = inside ? load_once(from) : Eight{};
#pragma unroll
        for (int i = 0; i < 4; i++) to[i] = loaded.pairs[i];
      } else {
#pragma unroll
        for (int i = 0; i < WORDS; i++) to[i] = inside ? from[i] : 0;
      }
      if constexpr (WIDTH < 16) {
        const size_t group = row * (DEPTH / GROUP_SIZE) + depth / GROUP_SIZE;
        if constexpr (ARE_FLOATS) scales[piece] = inside ? exponent_of(m, group) : 0;
        else scales[piece] = inside ? m.scales[group] : 0, minima[piece] = inside ? m.minima[group] : 0;
      }
    }
  }

  Eight part(int i) const {
    if constexpr (WIDTH == 16) {
      return {words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]};
    } else if constexpr (ARE_FLOATS) {
      return expand_floats(words[i], scales[i * 8 / SPAN]);
    } else {
      const int word = i * WIDTH / 4, shift = i * WIDTH % 4 * 8;
      const unsigned long long next = shift + 8 * WIDTH > 32 ? words[word + 1] : 0;
      return expand<WIDTH>((next << 32 | words[word]) >> shift, scales[i * 8 / SPAN], minima[i * 8 / SPAN]);
    }
  }
};
