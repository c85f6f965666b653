// Writes one sequence's entry in the table that attend.cu reads. EACH_LAYER(F) is F(0) F(1) ..., once for each layer.

#define PARAMETERS(i) bf16 *keys##i, bf16 *values##i,
#define STORE(i) entry.layers[i] = {keys##i, values##i};

extern "C" __global__ void KERNEL(Sequence* table, EACH_LAYER(PARAMETERS) void* unused_result,
                                  int index, int first_part, int span, int offset, int capacity) {
  Sequence& entry = table[index];
  entry.first_part = first_part, entry.span = span, entry.offset = offset, entry.capacity = capacity;
  EACH_LAYER(STORE)
}
