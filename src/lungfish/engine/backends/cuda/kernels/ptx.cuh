// Every instruction that is written in assembly. It stands in for CUDA's headers, which take seconds to compile and may
// not be installed.

inline Pair pack(float first, float second) {
  Pair pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

inline Pair multiply_add(Pair a, Pair b, Pair c) {
  Pair result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// (bits & mask) | set. Given two constants, the compiler would make two instructions of it.
inline unsigned mask_and_set(unsigned bits, unsigned mask, unsigned set) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(set));
  return bits;
}

inline float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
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

// Four 8 x 8 matrices from shared memory, in `mma`'s layout. Each lane names one of their 32 rows.
#define MATRICES(name, modifier)                                                            \
  inline Eight name(const bf16* row) {                                                      \
    Eight m;                                                                                \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0,%1,%2,%3}, [%4];" \
                 : "=r"(m.pairs[0]), "=r"(m.pairs[1]), "=r"(m.pairs[2]), "=r"(m.pairs[3])   \
                 : "r"(unsigned(__cvta_generic_to_shared(row))) : "memory");                \
    return m;                                                                               \
  }
MATRICES(matrices, "")
MATRICES(transposed_matrices, ".trans")

// For what is read once: it goes past the L1 cache, and leaves that to the activations.
inline Eight load_once(const void* from) {
  Eight v;
  asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.pairs[0]), "=r"(v.pairs[1]), "=r"(v.pairs[2]), "=r"(v.pairs[3]) : "l"(from));
  return v;
}

inline void prefetch(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

// Starts copying sixteen bytes into shared memory, or else zeros.
inline void copy_soon(void* to, const void* from, bool real = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(unsigned(__cvta_generic_to_shared(to))), "l"(from),
               "r"(real ? 16 : 0) : "memory");
}

inline void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// From Hopper on, a kernel in a graph starts while the one before still runs. Every thread must call `wait_for_inputs`,
// and until then may read only weights, the step's table and state that earlier steps wrote.
inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

inline void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

#define DYNAMIC_SHARED(type, name) extern __shared__ __align__(16) type name[]
