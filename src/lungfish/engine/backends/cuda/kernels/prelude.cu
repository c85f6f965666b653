// Put before every kernel. It stands in for CUDA's headers, which take seconds to compile and may not be installed.

using bf16 = unsigned short;
using Pair = unsigned;  // Two bf16, the first in the low half.

// Sixteen bytes, the widest load a thread can make.
struct alignas(16) Eight {
  Pair pairs[4];

  float operator[](int i) const { return __uint_as_float(i % 2 ? pairs[i / 2] & 0xffff0000 : pairs[i / 2] << 16); }
};

inline Eight& eight(bf16* at) { return *reinterpret_cast<Eight*>(at); }
inline Eight eight(const bf16* at) { return *reinterpret_cast<const Eight*>(at); }

inline float widen(bf16 value) { return __uint_as_float(unsigned(value) << 16); }

inline Pair pack(float first, float second) {
  Pair pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

inline Eight pack(const float (&v)[8]) {
  return {pack(v[0], v[1]), pack(v[2], v[3]), pack(v[4], v[5]), pack(v[6], v[7])};
}

inline Pair multiply_add(Pair a, Pair b, Pair c) {
  Pair result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// One warp adds a (16 x 16) times b (16 x 8) to c (16 x 8). With g = lane / 4 and t = lane % 4, a lane holds
//   of a: a0 and a2 in row g, a1 and a3 in row g + 8; a0 and a1 at depth 2t, a2 and a3 at depth 2t + 8;
//   of b: column g, at those two depths;
//   of c: columns 2t and 2t + 1, first of row g and then of row g + 8.
inline void mma(float (&c)[4], Pair a0, Pair a1, Pair a2, Pair a3, Pair b0, Pair b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

inline float swiglu(float gate, float up) { return __fdividef(gate, 1 + __expf(-gate)) * up; }

#ifdef LAYERS
// All that changes from step to step. Its keys are attended to in parts of `span`, numbered from `first_part`.
struct alignas(16) Sequence {
  int first_part, span, offset, capacity;
  struct { bf16 *keys, *values; } layers[LAYERS];  // Each is (KV heads, capacity, head size).
};
#endif
