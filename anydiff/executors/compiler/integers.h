/* The functions of integers that expressions call, and the conversions of narrow floats. */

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

AD_INLINE float ad_from_bfloat16(uint16_t x) { return ad_real_float32((uint32_t)x << 16); }

AD_INLINE uint16_t ad_to_bfloat16(float x) {
  uint32_t bits = ad_bits_float32(x);
  return (uint16_t)(x != x ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16);
}

AD_INLINE float ad_from_float16(uint16_t x) {
  uint32_t rest = x & 0x7fffu, rebased = (rest << 13) + (rest >= 0x7c00u ? 224u << 23 : 112u << 23);
  float size = rest < 0x400u ? (float)(int32_t)rest * 5.9604644775390625e-8f : ad_real_float32(rebased);
  return ad_real_float32(ad_bits_float32(size) | (uint32_t)(x & 0x8000u) << 16);
}

AD_INLINE uint16_t ad_to_float16(float x) {
  uint32_t bits = ad_bits_float32(x), rest = bits & 0x7fffffffu;
  uint32_t normal = (rest - (112u << 23) + 0xfffu + (rest >> 13 & 1)) >> 13;
  uint32_t subnormal = ad_bits_float32(ad_real_float32(rest) + 0.5f) - ad_bits_float32(0.5f); /* the addition does the rounding */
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
