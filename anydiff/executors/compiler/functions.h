/* Transcendental functions of float32. They are included once for scalars and once for vectors, so both give
   the same bits. The includer defines AD(name), which names that version of a function, the types AD_FLOAT,
   AD_INT and AD_BITS, and AD_ALL(x), which puts a number in every lane.

   The polynomials are least-squares fits at Chebyshev points. Tests hold each function to 3 ulps. */

#define FMA(a, b, c) AD(ad_fma)(AD_ALL(a), AD_ALL(b), AD_ALL(c))
#define SELECT(condition, a, b) AD(ad_select)(condition, AD_ALL(a), AD_ALL(b))
#define AT_MOST(x, high) AD(ad_at_most)(x, AD_ALL(high)) /* these two keep NaN */
#define CLAMP(x, low, high) AT_MOST(AD(ad_at_least)(x, AD_ALL(low)), high)
#define SHIFTER 12582912.0f /* adding it rounds to an integer, found in the low bits */

/* 2^n, given n + SHIFTER. */
AD_INLINE AD_FLOAT AD(ad_power_of_two)(AD_FLOAT shifted) { return AD(ad_float)((AD(ad_bits)(shifted) + 127) << 23); }

/* x 2^n, where 2^n itself may be out of range. */
AD_INLINE AD_FLOAT AD(ad_scaled)(AD_FLOAT x, AD_FLOAT shifted) {
#ifdef AD_SCALE
  return AD_SCALE(x, shifted - SHIFTER);
#else
  AD_BITS n = AD(ad_bits)(shifted), half = n >> 1;
  return x * AD(ad_float)((half + 127) << 23) * AD(ad_float)((n - half + 127) << 23);
#endif
}

/* Writes x as n ln 2 + r, and returns expm1(r). */
AD_INLINE AD_FLOAT AD(ad_exp_split)(AD_FLOAT x, AD_FLOAT *shifted) {
  *shifted = FMA(x, 1.44269504f, SHIFTER);
  AD_FLOAT n = *shifted - SHIFTER, r = FMA(n, 2.12194440e-4f, FMA(n, -0.693359375f, x));
  AD_FLOAT p = FMA(0.000198993192f, r, 0.00139336765f);
  p = FMA(p, r, 0.00833329838f);
  p = FMA(p, r, 0.041666463f);
  p = FMA(p, r, 0.166666672f);
  p = FMA(p, r, 0.5f);
  return FMA(r * r, p, r);
}

AD_INLINE AD_FLOAT AD(ad_expf)(AD_FLOAT x) {
  AD_FLOAT shifted, p = AD(ad_exp_split)(CLAMP(x, -104.0f, 89.0f), &shifted);
  return AD(ad_scaled)(p + 1.0f, shifted);
}

AD_INLINE AD_FLOAT AD(ad_expm1f)(AD_FLOAT x) {
  AD_FLOAT shifted, p = AD(ad_exp_split)(CLAMP(x, -20.0f, 89.0f), &shifted), half = AD(ad_power_of_two)(shifted - 1.0f);
  return AD(copysignf)(SELECT(shifted == SHIFTER, p, 2.0f * FMA(half, p, half - 0.5f)), x);
}

AD_INLINE AD_FLOAT AD(ad_tanhf)(AD_FLOAT x) {
  AD_FLOAT shifted, p = AD(ad_exp_split)(AT_MOST(2.0f * AD(fabsf)(x), 20.0f), &shifted);
  AD_FLOAT scale = AD(ad_power_of_two)(shifted), t = FMA(scale, p, scale - 1.0f);
  return AD(copysignf)(t / (t + 2.0f), x);
}

/* log(x) + extra, or its limit where x is not positive and finite. */
AD_INLINE AD_FLOAT AD(ad_log_plus)(AD_FLOAT x, AD_FLOAT extra) {
  AD_INT tiny = x < 1.17549435e-38f, bits = (AD_INT)AD(ad_bits)(AD(fabsf)(x) * SELECT(tiny, 8388608.0f, 1.0f));
  AD_INT exponent = (bits - 0x3f3504f3) >> 23; /* leaves a factor from sqrt(1/2) to sqrt(2) */
  AD_FLOAT f = AD(ad_float)((AD_BITS)(bits - exponent * 8388608)) - 1.0f;
  AD_FLOAT k = AD(ad_converted)(exponent) - SELECT(tiny, 23.0f, 0.0f), p = FMA(0.0715135932f, f, -0.115730077f);
  p = FMA(p, f, 0.116617613f);
  p = FMA(p, f, -0.124108292f);
  p = FMA(p, f, 0.14249891f);
  p = FMA(p, f, -0.166684881f);
  p = FMA(p, f, 0.200007096f);
  p = FMA(p, f, -0.249999896f);
  p = FMA(p, f, 0.333333313f);
  p = FMA(p, f, -0.5f);
  AD_FLOAT value = FMA(k, 0.693359375f, f + FMA(f * f, p, FMA(k, -2.12194440e-4f, extra)));
  AD_FLOAT limit = SELECT(x == 0.0f, -AD_INFINITY, SELECT(x < 0.0f, ad_float(0x7fc00000u), x));
  return SELECT((x > 0.0f) & (x < AD_INFINITY), value, limit);
}

AD_INLINE AD_FLOAT AD(ad_logf)(AD_FLOAT x) { return AD(ad_log_plus)(x, AD_ALL(0.0f)); }

AD_INLINE AD_FLOAT AD(ad_log1pf)(AD_FLOAT x) {
  AD_FLOAT u = 1.0f + x; /* what this sum rounds away is added back to first order */
  return AD(copysignf)(AD(ad_log_plus)(u, (x - (u - 1.0f)) / u), x);
}

AD_INLINE AD_FLOAT AD(ad_erff)(AD_FLOAT x) {
  AD_FLOAT a = AD(fabsf)(x), s = a * a, t = AT_MOST(a, 4.0f) - 1.0f;
  AD_FLOAT near = FMA(7.88249672e-05f, s, -0.000801885501f);
  near = FMA(near, s, 0.00518931216f);
  near = FMA(near, s, -0.0268543288f);
  near = FMA(near, s, 0.112835974f);
  near = FMA(near, s, -0.37612626f);
  near = FMA(near, s, 0.128379166f);
  AD_FLOAT log_rest = FMA(-1.95856737e-05f, t, 0.000278634543f); /* log(erfc(1 + t)) */
  log_rest = FMA(log_rest, t, -0.00199137093f);
  log_rest = FMA(log_rest, t, 0.0100285383f);
  log_rest = FMA(log_rest, t, -0.0415560901f);
  log_rest = FMA(log_rest, t, -0.843108416f);
  log_rest = FMA(log_rest, t, -2.63896751f);
  log_rest = FMA(log_rest, t, -1.84960556f);
  AD_FLOAT shifted, p = AD(ad_exp_split)(log_rest, &shifted), far = 1.0f - (p + 1.0f) * AD(ad_power_of_two)(shifted);
  return AD(copysignf)(SELECT(a < 1.0f, FMA(near, a, a), far), x);
}

#undef FMA
#undef SELECT
#undef AT_MOST
#undef CLAMP
#undef SHIFTER
#undef AD
#undef AD_FLOAT
#undef AD_INT
#undef AD_BITS
#undef AD_ALL
