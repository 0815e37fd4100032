/* Lets CUDA source run on the CPU. Blocks run one after another. Each thread is a fiber, which runs until its next
   barrier, so a thread that needed to wait for another is seen not to have. */
#define _GLIBCXX_INCLUDE_NEXT_C_HEADERS /* C++'s own math.h takes longer to read than most kernels do to compile */
#include <math.h>
#include <string.h>

struct Index { unsigned x; };
extern "C" {
extern Index threadIdx, blockIdx, gridDim;
void __syncthreads();
void *__cvta_global_to_generic(long long address);
void *assume_aligned(const void *address, int bytes);
}

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads, blocks)
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume_aligned assume_aligned

static inline float __int_as_float(int bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

static inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
static inline void __threadfence() {}

static inline unsigned atomicInc(unsigned *counter, unsigned last) {
  const unsigned old = *counter;
  *counter = old >= last ? 0 : old + 1;
  return old;
}
