/* The functions that ops' expressions call. Plain C without branches or calls where it matters, so that
   loops over them vectorise. The includer defines AD_INLINE, AD_FMA and AD_INFINITY.

   The polynomials are least-squares fits at Chebyshev points. Tests hold each function to 3 ulps. */

AD_INLINE uint32_t ad_bits(float x) { union { float f; uint32_t u; } v; v.f = x; return v.u; }
AD_INLINE float ad_float(uint32_t x) { union { float f; uint32_t u; } v; v.u = x; return v.f; }
AD_INLINE float ad_power_of_two(int32_t n) { return ad_float((uint32_t)(n + 127) << 23); }

/* Writes x as n ln 2 + r, and returns expm1(r). */
AD_INLINE float ad_exp_split(float x, int32_t *n) {
  const float shifter = 12582912.0f; /* adding it rounds to an integer, found in the low bits */
  float shifted = AD_FMA(x, 1.44269504f, shifter), k = shifted - shifter;
  float r = AD_FMA(k, 2.12194440e-4f, AD_FMA(k, -0.693359375f, x));
  float p = AD_FMA(0.000198993192f, r, 0.00139336765f);
  p = AD_FMA(p, r, 0.00833329838f);
  p = AD_FMA(p, r, 0.041666463f);
  p = AD_FMA(p, r, 0.166666672f);
  p = AD_FMA(p, r, 0.5f);
  *n = (int32_t)(ad_bits(shifted) - ad_bits(shifter));
  return AD_FMA(r * r, p, r);
}

/* Keeps NaN. */
AD_INLINE float ad_clamp(float x, float low, float high) {
  x = x < low ? low : x;
  return x > high ? high : x;
}

AD_INLINE float ad_expf(float x) {
  int32_t n;
  float p = ad_exp_split(ad_clamp(x, -104.0f, 89.0f), &n);
  /* Two factors, since 2^n itself may be out of range. */
  return (p + 1.0f) * ad_power_of_two(n >> 1) * ad_power_of_two(n - (n >> 1));
}

AD_INLINE float ad_expm1f(float x) {
  int32_t n;
  float p = ad_exp_split(ad_clamp(x, -20.0f, 89.0f), &n), half = ad_power_of_two(n - 1);
  float far = 2.0f * AD_FMA(half, p, half - 0.5f);
  return copysignf(n == 0 ? p : far, x);
}

AD_INLINE float ad_tanhf(float x) {
  int32_t n;
  float twice = 2.0f * fabsf(x), p = ad_exp_split(twice > 20.0f ? 20.0f : twice, &n);
  float scale = ad_power_of_two(n), t = AD_FMA(scale, p, scale - 1.0f);
  return copysignf(t / (t + 2.0f), x);
}

/* log(x) + extra, for a positive, finite x. */
AD_INLINE float ad_log_plus(float x, float extra) {
  int32_t tiny = x < 1.17549435e-38f;
  uint32_t bits = ad_bits(x * (tiny ? 8388608.0f : 1.0f));
  int32_t exponent = (int32_t)(bits - 0x3f3504f3u) >> 23; /* leaves a factor from sqrt(1/2) to sqrt(2) */
  float f = ad_float(bits - ((uint32_t)exponent << 23)) - 1.0f, k = (float)(exponent - (tiny ? 23 : 0));
  float p = AD_FMA(0.0715135932f, f, -0.115730077f);
  p = AD_FMA(p, f, 0.116617613f);
  p = AD_FMA(p, f, -0.124108292f);
  p = AD_FMA(p, f, 0.14249891f);
  p = AD_FMA(p, f, -0.166684881f);
  p = AD_FMA(p, f, 0.200007096f);
  p = AD_FMA(p, f, -0.249999896f);
  p = AD_FMA(p, f, 0.333333313f);
  p = AD_FMA(p, f, -0.5f);
  return AD_FMA(k, 0.693359375f, f + AD_FMA(f * f, p, AD_FMA(k, -2.12194440e-4f, extra)));
}

AD_INLINE float ad_log_or_limit(float x, float value) {
  float limit = x < 0.0f ? ad_float(0x7fc00000u) : x;
  limit = x == 0.0f ? -AD_INFINITY : limit;
  return (x > 0.0f) & (x < AD_INFINITY) ? value : limit;
}

AD_INLINE float ad_logf(float x) { return ad_log_or_limit(x, ad_log_plus(x, 0.0f)); }

AD_INLINE float ad_log1pf(float x) {
  float u = 1.0f + x; /* what this sum rounds away is added back to first order */
  return copysignf(ad_log_or_limit(u, ad_log_plus(u, (x - (u - 1.0f)) / u)), x);
}

AD_INLINE float ad_erff(float x) {
  float a = fabsf(x), s = a * a, t = (a > 4.0f ? 4.0f : a) - 1.0f;
  float near = AD_FMA(7.88249672e-05f, s, -0.000801885501f);
  near = AD_FMA(near, s, 0.00518931216f);
  near = AD_FMA(near, s, -0.0268543288f);
  near = AD_FMA(near, s, 0.112835974f);
  near = AD_FMA(near, s, -0.37612626f);
  near = AD_FMA(near, s, 0.128379166f);
  float log_rest = AD_FMA(-1.95856737e-05f, t, 0.000278634543f); /* log(erfc(1 + t)) */
  log_rest = AD_FMA(log_rest, t, -0.00199137093f);
  log_rest = AD_FMA(log_rest, t, 0.0100285383f);
  log_rest = AD_FMA(log_rest, t, -0.0415560901f);
  log_rest = AD_FMA(log_rest, t, -0.843108416f);
  log_rest = AD_FMA(log_rest, t, -2.63896751f);
  log_rest = AD_FMA(log_rest, t, -1.84960556f);
  int32_t n;
  float p = ad_exp_split(log_rest, &n), far = 1.0f - (p + 1.0f) * ad_power_of_two(n);
  return copysignf(a < 1.0f ? AD_FMA(near, a, a) : far, x);
}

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
