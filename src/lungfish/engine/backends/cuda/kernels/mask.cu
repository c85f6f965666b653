// Rules out the logits whose bits are clear. Logits are float32 if WIDE, and otherwise bfloat16. A row's bits are
// `words` long, in the host's pinned memory, so a block fetches a word for each thread (x) of a row (y) all at once.
#include <prelude.cuh>

constexpr int THREADS = 128;
#if WIDE
using Logit = unsigned;
#else
using Logit = bf16;
#endif
constexpr Logit NEVER = WIDE ? 0xff800000 : 0xff80;  // Minus infinity.

extern "C" __global__ void KERNEL(const Logit* logits, Logit* out, int vocabulary, int words, unsigned low, unsigned high) {
  __shared__ unsigned bits[THREADS];
  const int first = blockIdx.x * THREADS, word = first + threadIdx.x;
  if (word < words) bits[threadIdx.x] = at_address(low, high)[blockIdx.y * words + word];
  __syncthreads();
  const size_t row = size_t(blockIdx.y) * vocabulary;
  for (int own = threadIdx.x, token = 32 * first + own; own < 32 * THREADS && token < vocabulary; own += THREADS, token += THREADS)
    out[row + token] = bits[own / 32] >> own % 32 & 1 ? logits[row + token] : NEVER;
}
