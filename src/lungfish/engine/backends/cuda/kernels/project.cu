// A linear layer for a few tokens, at the speed of reading its weights once, with its neighbours folded in:
//   NORM      RMS-normalise the input first
//   BIAS      add the layer's bias
//   GATED     the weights are a gate's rows and then an up projection's; give their SwiGLU
//   RESIDUAL  add the residual stream last
// BITS is 16, or 4 or 8 for MLX's affine quantisation in groups of GROUP. A block multiplies 16 rows of weights by
// TILES tiles of 8 tokens. Its WARPS warps share out the DEPTH.
//
// A sum does not care for its order, so a lane gives `mma` whichever weights and inputs are adjacent in memory.

constexpr int PER_LOAD = 128 / BITS;  // Weights in one lane's load.
constexpr int STRIP = 4 * PER_LOAD;   // The depth that one warp's load covers.
constexpr int COLUMNS_PER_BLOCK = GATED ? 8 : 16;

struct Weights {
  Eight raw = {};
  bf16 scale = 0, zero = 0;

  // Weights are read once, so they go past the L1 cache and leave it to the inputs.
  void load(const char* weights, const bf16* scales, const bf16* zeros, size_t index) {
    asm("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4];"
        : "=r"(raw.pairs[0]), "=r"(raw.pairs[1]), "=r"(raw.pairs[2]), "=r"(raw.pairs[3])
        : "l"(weights + index * BITS / 8));
    if (BITS < 16) scale = scales[index / GROUP], zero = zeros[index / GROUP];
  }

  // Weights 2i and 2i + 1 of the load.
  Pair pair(int i) const {
    if (BITS == 16) return raw.pairs[i];
    if (BITS == 8) {
      const unsigned bytes = raw.pairs[i / 2] >> i % 2 * 16;
      return pack((bytes & 255) * widen(scale) + widen(zero), (bytes >> 8 & 255) * widen(scale) + widen(zero));
    }
    // A nibble n in the mantissa of 128 is 128 + n, which spares a conversion.
    constexpr Pair PLUS_128 = 0x43004300, MINUS_128 = 0xc300c300, ONE = 0x3f803f80;
    const unsigned word = raw.pairs[i / 4];
    const Pair raised = __byte_perm(word, word >> 4, 0x0400 + i % 4 * 0x0101) & 0x000f000f | PLUS_128;
    return multiply_add(multiply_add(raised, ONE, MINUS_128), scale * 0x10001u, zero * 0x10001u);
  }
};

extern "C" __global__ void __launch_bounds__(WARPS * 32) KERNEL(
    const bf16* __restrict__ x, const bf16* __restrict__ residual, const char* __restrict__ weights,
    const bf16* __restrict__ scales, const bf16* __restrict__ zeros, const bf16* __restrict__ bias,
    const bf16* __restrict__ gains, bf16* __restrict__ out, int tokens, int columns) {
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int first_token = blockIdx.x * TILES * 8, first_column = blockIdx.y * COLUMNS_PER_BLOCK;
  const size_t upper_row = min(first_column + g, columns - 1);
  const size_t lower_row = GATED ? upper_row + columns : min(first_column + g + 8, columns - 1);

  float sums[TILES][4] = {}, squares[TILES][4] = {};
#pragma unroll 1
  for (int start = warp * STRIP; start < DEPTH; start += WARPS * STRIP) {
    const int first = start + t * PER_LOAD;
    const bool inside = DEPTH % STRIP == 0 || first < DEPTH;
    Weights upper, lower;
    if (inside) {
      upper.load(weights, scales, zeros, upper_row * DEPTH + first);
      lower.load(weights, scales, zeros, lower_row * DEPTH + first);
    }
#pragma unroll
    for (int part = 0; part < PER_LOAD / 8; part++) {
      const int k = first + part * 8;
      const Eight gain = NORM && inside ? eight(gains + k) : Eight{};
#pragma unroll
      for (int tile = 0; tile < TILES; tile++) {
        const int token = first_token + tile * 8 + g;
        const Eight input = token < tokens && inside ? eight(x + token * DEPTH + k) : Eight{};
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
          Pair b0 = input.pairs[i], b1 = input.pairs[i + 1];
          if (NORM) {
            // The diagonal of the inputs times themselves is each token's sum of squares.
            mma(squares[tile], b0, 0, b1, 0, b0, b1);
            b0 = multiply_add(b0, gain.pairs[i], 0), b1 = multiply_add(b1, gain.pairs[i + 1], 0);
          }
          const int p = part * 4 + i;
          mma(sums[tile], upper.pair(p), lower.pair(p), upper.pair(p + 1), lower.pair(p + 1), b0, b1);
        }
      }
    }
  }

  constexpr int SQUARES = 16;  // After a token's 16 sums.
  __shared__ float shares[WARPS][TILES * 8][17];
#pragma unroll
  for (int tile = 0; tile < TILES; tile++) {
#pragma unroll
    for (int i = 0; i < 4; i++) shares[warp][tile * 8 + 2 * t + i % 2][g + i / 2 * 8] = sums[tile][i];
    if (NORM && t == g / 2) shares[warp][tile * 8 + g][SQUARES] = g % 2 ? squares[tile][1] : squares[tile][0];
  }
  __syncthreads();

#pragma unroll 1
  for (int item = threadIdx.x; item < TILES * 8 * COLUMNS_PER_BLOCK; item += WARPS * 32) {
    const int slot = item / COLUMNS_PER_BLOCK, row = item % COLUMNS_PER_BLOCK;
    const int token = first_token + slot, column = first_column + row;
    if (token >= tokens || column >= columns) continue;
    const auto total = [&](int of) {
      float sum = 0;
#pragma unroll
      for (int w = 0; w < WARPS; w++) sum += shares[w][slot][of];
      return sum;
    };
    const size_t at = size_t(token) * columns + column;
    const float factor = NORM ? rsqrtf(total(SQUARES) / DEPTH + float(EPSILON)) : 1;
    float value = total(row) * factor + (BIAS ? widen(bias[column]) : 0);
    if (GATED) value = swiglu(value, total(row + 8) * factor + (BIAS ? widen(bias[columns + column]) : 0));
    if (RESIDUAL) value += widen(residual[at]);
    out[at] = pack(value, 0);
  }
}
