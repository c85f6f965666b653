// Where arrays lie on the GPU. Asking MLX on the host would move them to managed memory.
// EACH_ARRAY(F) is F(0) F(1) ..., once for each of them.

#define PARAMETER(i) const void* array##i,
#define STORE(i) out[i] = array##i;

extern "C" __global__ void KERNEL(EACH_ARRAY(PARAMETER) const void** out) { EACH_ARRAY(STORE) }
