/* Vectors of float32 on x86, and the steps from which `functions.h` builds its vector versions. A condition is a
   vector of 0 and -1. Builtins stand in for <immintrin.h>, which takes longer to compile than most kernels do. */

#ifdef __AVX512F__
#define AD_LANES 16
#define AD_LANE_NUMBERS 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
#else
#define AD_LANES 8
#define AD_LANE_NUMBERS 0, 1, 2, 3, 4, 5, 6, 7
#endif

typedef float ad_reals __attribute__((vector_size(4 * AD_LANES)));
typedef int32_t ad_wholes __attribute__((vector_size(4 * AD_LANES)));
typedef uint32_t ad_words __attribute__((vector_size(4 * AD_LANES)));
typedef int8_t ad_bytes __attribute__((vector_size(AD_LANES)));

#define AD(name) name##_v
#define AD_REAL ad_reals
#define AD_WHOLE ad_wholes
#define AD_BITS ad_words
#define ad_all(x) ((x) - (ad_reals){0})
#define AD_ALL ad_all

AD_INLINE ad_words ad_bits_v(ad_reals x) { return (ad_words)x; }
AD_INLINE ad_reals ad_float_v(ad_words x) { return (ad_reals)x; }
AD_INLINE ad_reals ad_converted_v(ad_wholes n) { return __builtin_convertvector(n, ad_reals); }
AD_INLINE ad_reals ad_select_v(ad_wholes c, ad_reals a, ad_reals b) { return (ad_reals)((c & (ad_wholes)a) | (~c & (ad_wholes)b)); }
AD_INLINE ad_reals fabsf_v(ad_reals x) { return (ad_reals)((ad_words)x & 0x7fffffffu); }
AD_INLINE ad_reals copysignf_v(ad_reals x, ad_reals sign) { return (ad_reals)((ad_words)fabsf_v(x) | ((ad_words)sign & 0x80000000u)); }
AD_INLINE ad_wholes ad_first_lanes(int64_t count) { return (ad_wholes){AD_LANE_NUMBERS} < (int32_t)count; }

#define AD_EACH_LANE(x, value) ({ ad_reals each = x; _Pragma("GCC unroll 16") for (int l = 0; l < AD_LANES; l++) each[l] = value; each; })

AD_INLINE ad_reals ad_fma_v(ad_reals a, ad_reals b, ad_reals c) {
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
#define AD_INSTRUCTION(name, a, b) ({ ad_reals result; __asm__(name " %1, %2, %0" : "=v"(result) : "v"(a), "v"(b)); result; })
AD_INLINE ad_reals ad_at_least_v(ad_reals x, ad_reals low) { return AD_INSTRUCTION("vmaxps", x, low); }
AD_INLINE ad_reals ad_at_most_v(ad_reals x, ad_reals high) { return AD_INSTRUCTION("vminps", x, high); }
AD_INLINE ad_reals sqrtf_v(ad_reals x) { __asm__("vsqrtps %0, %0" : "+v"(x)); return x; }
#if AD_LANES == 16
#define AD_SCALE(x, n) AD_INSTRUCTION("vscalefps", n, x)
#endif

/* Each lane swapped with the one `gap` away. */
#ifdef __clang__
#define ad_swapped(x, gap) AD_EACH_LANE(x, (x)[l ^ gap])
#else
#define ad_swapped(x, gap) __builtin_shuffle(x, (ad_wholes){AD_LANE_NUMBERS} ^ gap)
#endif

AD_PARTIAL_ACCESS(ad_load, ad_store, float, ad_reals)

AD_INLINE ad_wholes ad_load_bools(const uint8_t *from, int64_t count) {
  ad_bytes bytes = {0};
  if (count == AD_LANES) __builtin_memcpy(&bytes, from, AD_LANES);
  else for (int l = 0; l < count; l++) bytes[l] = from[l];
  return __builtin_convertvector(bytes, ad_wholes) != 0;
}

AD_INLINE void ad_store_bools(uint8_t *to, ad_wholes condition, int64_t count) {
  ad_bytes bytes = __builtin_convertvector(-condition, ad_bytes);
  if (count == AD_LANES) __builtin_memcpy(to, &bytes, AD_LANES);
  else for (int l = 0; l < count; l++) to[l] = bytes[l];
}
