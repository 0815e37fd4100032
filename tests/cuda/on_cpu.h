/* Lets CUDA source run on the CPU. Blocks run one after another. In a kernel with barriers each thread is a
   fiber, which runs until its next barrier, so a thread that needed to wait for another is seen not to have. */
#include <math.h>
#include <string.h>

struct Index { unsigned x; };
extern "C" {
extern Index threadIdx, blockIdx, gridDim;
void __syncthreads();
void run_grid(void (*thread)(const long long *), const long long *words, int blocks, int threads, int fibers, int backward);
}

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static

static inline float __int_as_float(int bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}
