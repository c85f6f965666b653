// After a drafted step, moves the inputs of its right tokens into a convolution's state, which keeps TAPS - 1 of them.
// A thread takes a channel (x) of a row of the table (y).
#include <recurrence.cuh>

constexpr int KEPT = TAPS - 1;

extern "C" __global__ void KERNEL(const bf16* logged, const Row* table, const Recurrent* states) {
  let_next_kernel_start();
  const int channel = blockIdx.x * blockDim.x + threadIdx.x;
  if (channel >= CHANNELS) return;
  const Row row = table[blockIdx.y];
  bf16* kept = states[blockIdx.y].inputs + channel;
  // Oldest first, so that none is overwritten before it has moved.
  for (int at = 0, token = row.length - KEPT; at < KEPT; at++, token++)
    kept[at * CHANNELS] = token < 0 ? kept[(KEPT + token) * CHANNELS] : logged[size_t(row.first + token) * CHANNELS + channel];
}
