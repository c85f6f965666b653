// As much of CUDA as the kernels use, on the host. Blocks run one after another, and a block's threads take turns.
#pragma once
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <utility>

#define __global__
#define __launch_bounds__(...)
#define __shared__ static
#define alignas(bytes)  // On the CPU, MLX's arrays are aligned to only eight bytes.

struct int2 { int x, y; };
struct float2 { float x, y; };
struct float4 { float x, y, z, w; };
struct Index { unsigned x, y, z; };
static Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

struct Meeting {
  unsigned lanes, arrived, round;
  uint64_t given[2][32][3];  // By the round's parity, since one lane may be at the next before another has read.
};

struct Thread {
  jmp_buf place;
  const unsigned* awaited;
  unsigned awaited_round;
  bool created, waiting, done;
};

constexpr int MOST_THREADS = 1024, STACK = 1 << 16, MEETINGS = 16;
static Thread threads[MOST_THREADS];
static Meeting meetings[MOST_THREADS / 32][MEETINGS];
static jmp_buf scheduler;
static unsigned barrier_round, at_barrier;
static void (*body)();
__attribute__((aligned(16))) static char stacks[MOST_THREADS][STACK], dynamic_shared[1 << 17];

inline void give_way() {
  if (!_setjmp(threads[threadIdx.x].place)) _longjmp(scheduler, 1);
}

inline void wait_for_next(const unsigned& round) {
  Thread& self = threads[threadIdx.x];
  self.awaited = &round, self.awaited_round = round, self.waiting = true;
  give_way();
}

// Gives what each of these lanes has passed.
inline auto exchange(unsigned lanes, uint64_t a, uint64_t b = 0, uint64_t c = 0) -> const uint64_t (*)[3] {
  Meeting* m = meetings[threadIdx.x / 32];
  while (m->lanes && m->lanes != lanes) m++;
  m->lanes = lanes;
  auto* given = m->given[m->round % 2];
  uint64_t* own = given[threadIdx.x % 32];
  own[0] = a, own[1] = b, own[2] = c;
  m->arrived |= 1u << threadIdx.x % 32;
  if (m->arrived == lanes) m->arrived = 0, m->round++;
  else wait_for_next(m->round);
  return given;
}

// A thread serves every block, since creating one takes two system calls.
inline void start() {
  for (;;) {
    body();
    threads[threadIdx.x].done = true;
    give_way();
  }
}

// False if the thread cannot go on just now.
__attribute__((noinline)) inline bool resume(unsigned number) {
  Thread& thread = threads[number];
  if (thread.done || (thread.waiting && *thread.awaited == thread.awaited_round)) return false;
  threadIdx = {number, 0, 0};
  if (_setjmp(scheduler)) return true;
  if (thread.created) _longjmp(thread.place, 1);
  thread.created = true;
  static ucontext_t fresh;
  getcontext(&fresh);
  fresh.uc_stack = {stacks[number], 0, STACK};
  makecontext(&fresh, start, 0);
  return setcontext(&fresh);
}

// False on a deadlock.
inline bool run_block() {
  for (unsigned i = 0; i < blockDim.x; i++) {
    threads[i].created &= threads[i].done;  // A deadlock leaves some in the middle of the kernel.
    threads[i].waiting = threads[i].done = false;
  }
  for (;;) {
    unsigned alive = 0;
    for (unsigned warp = 0; warp < blockDim.x; warp += 32)
      for (bool moved = true; std::exchange(moved, false);)
        for (unsigned i = warp; i < warp + 32 && i < blockDim.x; i++) moved |= resume(i);
    for (unsigned i = 0; i < blockDim.x; i++) alive += !threads[i].done;
    if (!alive || std::exchange(at_barrier, 0) != alive) return !alive;
    barrier_round++;
  }
}

template <class... Parameters, size_t... I>
void call(void (*kernel)(Parameters...), const uint64_t* values, std::index_sequence<I...>) {
  kernel((Parameters)values[I]...);
}

// `shape` is the blocks, the threads and the bytes of shared memory. Gives 0, or else what went wrong.
template <class... Parameters>
int launch(void (*kernel)(Parameters...), const uint64_t* values, int count, const unsigned* shape) {
  if (count != sizeof...(Parameters)) return 1;
  static decltype(kernel) function;
  static const uint64_t* arguments;
  function = kernel, arguments = values;
  body = [] { call(function, arguments, std::index_sequence_for<Parameters...>{}); };
  gridDim = {shape[0], shape[1], shape[2]}, blockDim = {shape[3], 1, 1};
  for (unsigned block = 0; block < gridDim.x * gridDim.y * gridDim.z; block++) {
    blockIdx = {block % gridDim.x, block / gridDim.x % gridDim.y, block / gridDim.x / gridDim.y};
    memset(dynamic_shared, 0xff, shape[4]);  // Not numbers.
    if (!run_block()) return 2;
  }
  return 0;
}

template <class To, class From>
To bits_as(From from) {
  To to = {};
  memcpy(&to, &from, sizeof to < sizeof from ? sizeof to : sizeof from);
  return to;
}

}  // namespace emulator

inline void __syncthreads() { emulator::at_barrier++, emulator::wait_for_next(emulator::barrier_round); }

inline int __syncthreads_count(bool vote) {
  static int counts[2];
  const unsigned round = emulator::barrier_round;
  if (!emulator::at_barrier) counts[round % 2] = 0;
  counts[round % 2] += vote;
  __syncthreads();
  return counts[round % 2];
}

template <class T>
T __shfl_sync(unsigned lanes, T value, int from) {
  return emulator::bits_as<T>(emulator::exchange(lanes, emulator::bits_as<uint64_t>(value))[from & 31][0]);
}
template <class T>
T __shfl_xor_sync(unsigned lanes, T value, int flipped) { return __shfl_sync(lanes, value, threadIdx.x ^ flipped); }
template <class T>
T __shfl_up_sync(unsigned lanes, T value, unsigned by) {
  return __shfl_sync(lanes, value, threadIdx.x % 32 < by ? threadIdx.x : threadIdx.x - by);
}

template <class T, class Combine>
T reduce(unsigned lanes, T value, Combine combine) {
  const auto* given = emulator::exchange(lanes, value);
  T total = given[0][0];
  for (int lane = 1; lane < 32; lane++) total = combine(total, T(given[lane][0]));
  return total;
}
inline int __reduce_add_sync(unsigned lanes, int value) { return reduce(lanes, value, [](int a, int b) { return a + b; }); }
inline unsigned __reduce_max_sync(unsigned lanes, unsigned value) {
  return reduce(lanes, value, [](unsigned a, unsigned b) { return a > b ? a : b; });
}
inline unsigned __ballot_sync(unsigned lanes, bool vote) {
  return reduce(lanes, unsigned(vote) << threadIdx.x % 32, [](unsigned a, unsigned b) { return a | b; });
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned result = 0;
  for (int i = 0; i < 4; i++) result |= ((uint64_t(high) << 32 | low) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

using std::max, std::min;
template <class T>
T __ldg(const T* at) { return *at; }
inline int atomicAdd(int* at, int amount) { return std::exchange(*at, *at + amount); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline float __uint_as_float(unsigned bits) { return emulator::bits_as<float>(bits); }
inline unsigned __float_as_uint(float value) { return emulator::bits_as<unsigned>(value); }
inline float __int_as_float(int bits) { return emulator::bits_as<float>(bits); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
#define __expf expf
#define __sincosf sincosf
