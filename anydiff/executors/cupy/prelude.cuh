/* What every generated kernel starts from. NVRTC has no standard headers. */
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned int uint32_t;
typedef unsigned long long uint64_t;

#define AD_INLINE static __device__ __forceinline__
#define AD_INFINITY __int_as_float(0x7f800000)
#define AD_FMA(function, a, b, c) function(a, b, c)
#define AD_THREADS 256
#define AD_SUBKERNEL AD_INLINE void
#define AD_KERNEL extern "C" __global__ void __launch_bounds__(AD_THREADS, 2)
#define AD_UNROLL _Pragma("unroll")

/* A kernel's one argument. Marked so, it can be indexed where it lies, and is not copied for each thread. */
template <int COUNT> struct ad_words { int64_t at[COUNT]; };
#if __CUDA_ARCH__ >= 700
#define AD_ARGUMENT const __grid_constant__
#else
#define AD_ARGUMENT const
#endif

template <class T> AD_INLINE T *ad_pointer(int64_t word) { return (T *)__cvta_global_to_generic(word); }

template <class T> AD_INLINE T ad_constant(int64_t word) {
  union { int64_t word; T value; } bits = {word};
  return bits.value;
}

/* Four neighbouring elements, moved by one vectorised load or store. */
template <class T> struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) ad_vector { T at[4]; };
template <class T> AD_INLINE ad_vector<T> &ad_vector_at(T *first) {
  return *(ad_vector<T> *)__builtin_assume_aligned(first, alignof(ad_vector<T>));
}

/* Division by a multiplication and a shift (Granlund and Montgomery, 1994), both of which are in `magic`. */
AD_INLINE int32_t ad_quotient(int32_t n, int64_t divisor, int64_t magic) {
  return (__umulhi(n, (uint32_t)magic) + n) >> (int32_t)(magic >> 32);
}
AD_INLINE int64_t ad_quotient(int64_t n, int64_t divisor, int64_t magic) { return n / divisor; }

/* True in the last block to come here, which then sees all that the others wrote. The ticket wraps back to 0. */
AD_INLINE bool ad_is_last(uint32_t *ticket) {
  __shared__ bool is_last;
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();
    is_last = atomicInc(ticket, gridDim.x - 1) == gridDim.x - 1;
    __threadfence();
  }
  __syncthreads();
  return is_last;
}

/* How many of the sorted keys from `low` to `high` are less than `key`. */
template <class I> AD_INLINE I ad_count_below(const int64_t *keys, I low, I high, int64_t key) {
  const I first = low;
  while (low < high) {
    const I middle = low + (high - low) / 2;
    if (keys[middle] < key) low = middle + 1;
    else high = middle;
  }
  return low - first;
}
