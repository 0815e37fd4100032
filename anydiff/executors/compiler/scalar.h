/* The functions that ops' expressions call, and the scalar operations from which `functions.h` builds more. Plain C
   without branches or calls where it matters, so that loops over them vectorise. The includer defines AD_INLINE,
   AD_FMA and AD_INFINITY. */

#define AD(name) name
#define AD_FLOAT float
#define AD_INT int32_t
#define AD_BITS uint32_t
#define AD_ALL(x) (x)

AD_INLINE uint32_t ad_bits(float x) { union { float f; uint32_t u; } v; v.f = x; return v.u; }
AD_INLINE float ad_float(uint32_t x) { union { float f; uint32_t u; } v; v.u = x; return v.f; }
AD_INLINE float ad_converted(int32_t n) { return (float)n; }
AD_INLINE float ad_fma(float a, float b, float c) { return AD_FMA(a, b, c); }
AD_INLINE float ad_select(int32_t condition, float a, float b) { return condition ? a : b; }
AD_INLINE float ad_at_least(float x, float low) { return x < low ? low : x; }
AD_INLINE float ad_at_most(float x, float high) { return x > high ? high : x; }

#define ad_exp exp
#define ad_expm1 expm1
#define ad_log log
#define ad_log1p log1p
#define ad_tanh tanh
#define ad_erf erf

/* Division that rounds toward minus infinity, with NumPy's results at zeros and infinities. */
#define AD_FLOORED(T, f) \
  AD_INLINE T ad_mod##f(T a, T b) { \
    T rest = fmod##f(a, b); \
    return rest == 0 ? copysign##f((T)0, b) : (rest < 0) != (b < 0) ? rest + b : rest; \
  } \
  AD_INLINE T ad_floor_divide##f(T a, T b) { \
    T rest = fmod##f(a, b), whole = rint##f((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0)); \
    return b == 0 ? a / b : whole == 0 ? copysign##f((T)0, a / b) : whole; \
  }
AD_FLOORED(float, f)
AD_FLOORED(double, )

/* A divisor of -1 is set apart because the lowest integer divided by it traps. */
AD_INLINE int64_t ad_floor_divide_int(int64_t a, int64_t b) {
  if (b == 0 || b == -1) return (int64_t)((uint64_t)a * (uint64_t)b);
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

AD_INLINE int64_t ad_mod_int(int64_t a, int64_t b) {
  int64_t rest = b == 0 || b == -1 ? 0 : a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

AD_INLINE uint64_t ad_power_uint(uint64_t base, uint64_t exponent) {
  uint64_t result = 1;
  for (; exponent; exponent >>= 1, base *= base) result *= exponent & 1 ? base : 1;
  return result;
}

AD_INLINE int64_t ad_power_int(int64_t base, int64_t exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  return (int64_t)ad_power_uint((uint64_t)base, (uint64_t)(exponent < 0 ? exponent & 1 : exponent));
}

AD_INLINE float ad_from_bfloat16(uint16_t x) { return ad_float((uint32_t)x << 16); }

AD_INLINE uint16_t ad_to_bfloat16(float x) {
  uint32_t bits = ad_bits(x);
  return (uint16_t)(x != x ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16);
}

AD_INLINE float ad_from_float16(uint16_t x) {
  uint32_t rest = x & 0x7fffu, rebased = (rest << 13) + (rest >= 0x7c00u ? 224u << 23 : 112u << 23);
  float size = rest < 0x400u ? (float)(int32_t)rest * 5.9604644775390625e-8f : ad_float(rebased);
  return ad_float(ad_bits(size) | (uint32_t)(x & 0x8000u) << 16);
}

AD_INLINE uint16_t ad_to_float16(float x) {
  uint32_t bits = ad_bits(x), rest = bits & 0x7fffffffu;
  uint32_t normal = (rest - (112u << 23) + 0xfffu + (rest >> 13 & 1)) >> 13;
  uint32_t subnormal = ad_bits(ad_float(rest) + 0.5f) - ad_bits(0.5f); /* the addition does the rounding */
  uint32_t size = rest < 113u << 23 ? subnormal : normal;
  size = rest >= 143u << 23 ? 0x7c00u : size;
  return (uint16_t)((rest > 0x7f800000u ? 0x7e00u : size) | (bits >> 16 & 0x8000u));
}

#define AD_MIX(shift) low += high; high = (high << shift | high >> (32 - shift)) ^ low;
#define AD_FOUR_ROUNDS(a, b, c, d, first, second, done) \
  AD_MIX(a) AD_MIX(b) AD_MIX(c) AD_MIX(d) low += first; high += second + done;

AD_INLINE uint64_t ad_threefry(uint64_t key, uint64_t counter) {
  uint32_t k0 = (uint32_t)key, k1 = (uint32_t)(key >> 32), k2 = k0 ^ k1 ^ 0x1bd11bdau;
  uint32_t low = (uint32_t)counter + k0, high = (uint32_t)(counter >> 32) + k1;
  AD_FOUR_ROUNDS(13, 15, 26, 6, k1, k2, 1)
  AD_FOUR_ROUNDS(17, 29, 16, 24, k2, k0, 2)
  AD_FOUR_ROUNDS(13, 15, 26, 6, k0, k1, 3)
  AD_FOUR_ROUNDS(17, 29, 16, 24, k1, k2, 4)
  AD_FOUR_ROUNDS(13, 15, 26, 6, k2, k0, 5)
  return low | (uint64_t)high << 32;
}
