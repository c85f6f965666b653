// Turns the codes of MLX's quantisations into bfloat16, eight at a time. They come lowest first.
#pragma once
#include <prelude.cuh>

// Two of a word's nibbles, each at the bottom of a half, with the bits of `set`.
inline Pair nibbles(unsigned word, int pair, unsigned set) {
  return mask_and_set(__byte_perm(word, word >> 4, 0x0400 + pair * 0x0101), 0x000f000f, set);
}

template <int WIDTH>
inline Eight expand(unsigned long long codes, bf16 scale, bf16 minimum) {
  if constexpr (WIDTH == 4) {
    // A nibble n in the mantissa of 128 is 128 + n, which spares a conversion.
    constexpr Pair PLUS_128 = 0x43004300, MINUS_128 = 0xc300c300, ONE = 0x3f803f80;
    Eight values;
#pragma unroll
    for (int i = 0; i < 4; i++)
      values.pairs[i] = multiply_add(multiply_add(nibbles(codes, i, PLUS_128), ONE, MINUS_128), scale * 0x10001u, minimum * 0x10001u);
    return values;
  } else {
    // Likewise in the mantissa of 2^23.
    constexpr unsigned LARGE = 0x4b000000;
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const unsigned raised = WIDTH == 8 ? __byte_perm(codes >> i / 4 * 32, LARGE, 0x7650 + i % 4)
                                         : mask_and_set(codes >> i * WIDTH, (1 << WIDTH) - 1, LARGE);
      values[i] = (__uint_as_float(raised) - __uint_as_float(LARGE)) * widen(scale) + widen(minimum);
    }
    return pack(values);
  }
}

// MXFP4. A code is a sign, two bits of exponent and one of mantissa. In their places in a bfloat16 they give the
// value over 2^126. One multiplication moves both the sign and the rest there.
inline Eight expand_floats(unsigned codes, unsigned exponent) {
  constexpr Pair TWO_TO_126 = 0x7e807e80;
  Eight values;
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const Pair tiny = nibbles(codes, i, 0) * (1 << 6 | 1 << 12) & 0x81c081c0;
    values.pairs[i] = multiply_add(multiply_add(tiny, TWO_TO_126, 0), exponent * 0x800080u, 0);
  }
  return values;
}
