/* Vectors of float32 on x86, and the operations from which `functions.h` builds its vector versions. A condition is
   a vector of 0 and -1. Builtins stand in for <immintrin.h>, which takes longer to compile than most kernels do. */

#ifdef __AVX512F__
#define AD_LANES 16
#define AD_LANE_NUMBERS 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
#else
#define AD_LANES 8
#define AD_LANE_NUMBERS 0, 1, 2, 3, 4, 5, 6, 7
#endif

typedef float ad_floats __attribute__((vector_size(4 * AD_LANES)));
typedef int32_t ad_ints __attribute__((vector_size(4 * AD_LANES)));
typedef uint32_t ad_words __attribute__((vector_size(4 * AD_LANES)));
typedef int8_t ad_bytes __attribute__((vector_size(AD_LANES)));

#define AD(name) name##_v
#define AD_FLOAT ad_floats
#define AD_INT ad_ints
#define AD_BITS ad_words
#define ad_all(x) ((x) - (ad_floats){0})
#define AD_ALL ad_all

AD_INLINE ad_words ad_bits_v(ad_floats x) { return (ad_words)x; }
AD_INLINE ad_floats ad_float_v(ad_words x) { return (ad_floats)x; }
AD_INLINE ad_floats ad_converted_v(ad_ints n) { return __builtin_convertvector(n, ad_floats); }
AD_INLINE ad_floats ad_select_v(ad_ints c, ad_floats a, ad_floats b) { return (ad_floats)((c & (ad_ints)a) | (~c & (ad_ints)b)); }
AD_INLINE ad_floats fabsf_v(ad_floats x) { return (ad_floats)((ad_words)x & 0x7fffffffu); }
AD_INLINE ad_floats copysignf_v(ad_floats x, ad_floats sign) { return (ad_floats)((ad_words)fabsf_v(x) | ((ad_words)sign & 0x80000000u)); }
AD_INLINE ad_ints ad_first_lanes(int64_t count) { return (ad_ints){AD_LANE_NUMBERS} < (int32_t)count; }

#define AD_EACH_LANE(x, value) ({ ad_floats each = x; _Pragma("GCC unroll 16") for (int l = 0; l < AD_LANES; l++) each[l] = value; each; })

AD_INLINE ad_floats ad_fma_v(ad_floats a, ad_floats b, ad_floats c) {
#if AD_HAS(__builtin_elementwise_fma)
  return __builtin_elementwise_fma(a, b, c);
#elif AD_LANES == 16 && AD_HAS(__builtin_ia32_vfmaddps512_mask)
  return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4);
#elif AD_LANES == 8 && AD_HAS(__builtin_ia32_vfmaddps256)
  return __builtin_ia32_vfmaddps256(a, b, c);
#else
  return AD_EACH_LANE(a, __builtin_fmaf(a[l], b[l], c[l]));
#endif
}

/* If either operand is NaN, these instructions give the first that is named here. */
#define AD_ASM(name, a, b) ({ ad_floats result; __asm__(name " %1, %2, %0" : "=v"(result) : "v"(a), "v"(b)); result; })
AD_INLINE ad_floats ad_at_least_v(ad_floats x, ad_floats low) { return AD_ASM("vmaxps", x, low); }
AD_INLINE ad_floats ad_at_most_v(ad_floats x, ad_floats high) { return AD_ASM("vminps", x, high); }
AD_INLINE ad_floats sqrtf_v(ad_floats x) { __asm__("vsqrtps %0, %0" : "+v"(x)); return x; }
#if AD_LANES == 16
#define AD_SCALE(x, n) AD_ASM("vscalefps", n, x)
#endif

/* Each lane swapped with the one `gap` away. */
#ifdef __clang__
#define ad_swapped(x, gap) AD_EACH_LANE(x, (x)[l ^ gap])
#else
#define ad_swapped(x, gap) __builtin_shuffle(x, (ad_ints){AD_LANE_NUMBERS} ^ gap)
#endif

AD_PARTIAL_ACCESS(ad_load, ad_store, float, ad_floats)

AD_INLINE ad_ints ad_load_bools(const uint8_t *from, int64_t count) {
  ad_bytes bytes = {0};
  if (count == AD_LANES) __builtin_memcpy(&bytes, from, AD_LANES);
  else for (int l = 0; l < count; l++) bytes[l] = from[l];
  return __builtin_convertvector(bytes, ad_ints) != 0;
}

AD_INLINE void ad_store_bools(uint8_t *to, ad_ints condition, int64_t count) {
  ad_bytes bytes = __builtin_convertvector(-condition, ad_bytes);
  if (count == AD_LANES) __builtin_memcpy(to, &bytes, AD_LANES);
  else for (int l = 0; l < count; l++) to[l] = bytes[l];
}
