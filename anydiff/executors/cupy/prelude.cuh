/* What every generated module starts from. NVRTC has no standard headers. */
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
#define AD_FMA fmaf
#define AD_KERNEL extern "C" __global__ void __launch_bounds__(256)
