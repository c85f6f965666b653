// Finds the last right token in each row of a checked step, as the host will, and has a drafter go on from there.
// A block takes a row. The drafter's later passes have `passes` tables, each `stride` bytes after the one before.
#include <prelude.cuh>

extern "C" __global__ void KERNEL(const unsigned* inputs, const unsigned* drawn, const Row* table, const bf16* hidden,
                                  Row* later_table, int* later_positions, int* lasts, unsigned* last_tokens,
                                  bf16* last_hidden, int passes, int stride) {
  wait_for_inputs();
  const int number = blockIdx.x;
  const Row row = table[number];
  int right = 0;
  while (right + 1 < row.length && drawn[row.first + right] == inputs[row.first + right + 1]) right++;
  const int last = row.first + right;
  for (int column = 8 * threadIdx.x; column < WIDTH; column += 8 * blockDim.x)
    eight(last_hidden + number * WIDTH + column) = eight(hidden + last * WIDTH + column);
  if (threadIdx.x == 0) lasts[number] = last, last_tokens[number] = drawn[last];
  if (const int pass = threadIdx.x; pass < passes) {
    later_table[pass * stride / sizeof(Row) + number].past += right;
    for (int axis = 0; axis < 3; axis++) later_positions[pass * stride / sizeof(int) + 3 * number + axis] += right;
  }
}
