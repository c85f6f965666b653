// Where an array lies on the GPU. Asking MLX on the host would move it to managed memory.

extern "C" __global__ void KERNEL(const void* array, const void** out) { *out = array; }
