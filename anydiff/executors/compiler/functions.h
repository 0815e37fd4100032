/* The functions of floats that expressions call. They are included for each precision, once for scalars and once for
   vectors, so both give the same bits. Tests hold each to a few ulps.

   expressions.py defines the precision's numbers and polynomials. The header before this one defines AD(name), which
   names this version of a function; the types REAL, MASK and BITS; ALL(x), which puts a number in every lane; and
   EACH and EACH_PAIR, which call the C library on every lane. */

#define K(x) ((ELEMENT)(x))
#define FMA(a, b, c) AD(fma)(ALL(a), ALL(b), ALL(c))
#define SELECT(condition, a, b) AD(select)(condition, ALL(a), ALL(b))
#define AT_MOST(x, high) AD(at_most)(x, ALL(high)) /* these two keep NaN */
#define CLAMP(x, low, high) AT_MOST(AD(at_least)(x, ALL(low)), high)
#define UNIT K(1ull << FRACTION_BITS) /* from here up, every number is whole */
#define SHIFTER (K(1.5) * UNIT)       /* adding it rounds to an integer, found in the low bits */
#define HALF_PI K(1.5707963267948966)
#define INFINITE K(AD_INFINITY)
#define NOT_A_NUMBER K(ad_real_float32(0x7fc00000u))
#define OF_ONE(name) AD_INLINE REAL AD(name)(REAL x)
#define OF_TWO(name) AD_INLINE REAL AD(name)(REAL x, REAL y)

OF_ONE(erfc) { return EACH(erfc, x); }

OF_ONE(rint) { return SELECT(AD(abs)(x) < UNIT, AD(copysign)(AD(abs)(x) + UNIT - UNIT, x), x); }
OF_ONE(floor) { return SELECT(AD(rint)(x) > x, AD(rint)(x) - K(1), AD(rint)(x)); }
OF_ONE(ceil) { return -AD(floor)(-x); }
OF_ONE(trunc) { return AD(copysign)(AD(floor)(AD(abs)(x)), x); }

/* Division that rounds toward minus infinity, with NumPy's results at zeros and infinities. */
OF_TWO(mod) {
  REAL rest = EACH_PAIR(fmod, x, y);
  return SELECT(rest == K(0), AD(copysign)(rest, y), SELECT((rest < K(0)) ^ (y < K(0)), rest + y, rest));
}

OF_TWO(floor_divide) {
  REAL rest = EACH_PAIR(fmod, x, y);
  REAL whole = AD(rint)((x - rest) / y) - SELECT((rest != K(0)) & ((rest < K(0)) ^ (y < K(0))), K(1), K(0));
  return SELECT(y == K(0), x / y, SELECT(whole == K(0), AD(copysign)(whole, x / y), whole));
}

/* 2^n, given n + SHIFTER. */
OF_ONE(power_of_two) { return AD(real)((AD(bits)(x) + BIAS) << FRACTION_BITS); }

/* x 2^n, where 2^n itself may be out of range. */
AD_INLINE REAL AD(scaled)(REAL x, REAL shifted) {
#ifdef SCALE
  return SCALE(x, shifted - SHIFTER);
#else
  BITS n = AD(bits)(shifted), half = n >> 1;
  return x * AD(real)((half + BIAS) << FRACTION_BITS) * AD(real)((n - half + BIAS) << FRACTION_BITS);
#endif
}

/* Writes x as n ln 2 + r, and returns expm1(r). */
AD_INLINE REAL AD(exp_split)(REAL x, REAL *shifted) {
  *shifted = FMA(x, LOG2_E, SHIFTER);
  REAL n = *shifted - SHIFTER, r = FMA(n, -LN2_LOW, FMA(n, -LN2_HIGH, x));
  return FMA(r * r, EXP(r), r);
}

OF_ONE(exp) {
  REAL shifted, p = AD(exp_split)(CLAMP(x, EXP_LOWEST, EXP_HIGHEST), &shifted);
  /* Underflowing to 0 takes Intel's CPUs 200 cycles, and a masked softmax would do so for each hidden score. */
  return AD(scaled)(SELECT(x < EXP_LOWEST, K(0), p + K(1)), shifted);
}

OF_ONE(expm1) {
  REAL shifted, p = AD(exp_split)(CLAMP(x, -SATURATED, EXP_HIGHEST - K(1)), &shifted);
  REAL half = AD(power_of_two)(shifted - K(1));
  return AD(copysign)(SELECT(shifted == SHIFTER, p, K(2) * FMA(half, p, half - K(0.5))), x);
}

OF_ONE(tanh) {
  REAL shifted, p = AD(exp_split)(AT_MOST(K(2) * AD(abs)(x), SATURATED), &shifted);
  REAL scale = AD(power_of_two)(shifted), t = FMA(scale, p, scale - K(1));
  return AD(copysign)(t / (t + K(2)), x);
}

OF_ONE(cosh) {
  REAL shifted, p = AD(exp_split)(AT_MOST(AD(abs)(x), EXP_HIGHEST), &shifted), half = AD(scaled)(p + K(1), shifted - K(1));
  return half + K(0.25) / half;
}

OF_ONE(sinh) {
  REAL shifted, p = AD(exp_split)(AT_MOST(AD(abs)(x), EXP_HIGHEST), &shifted), half = AD(scaled)(p + K(1), shifted - K(1));
  REAL scale = AD(power_of_two)(shifted), t = FMA(scale, p, scale - K(1));
  return AD(copysign)(SELECT(AD(abs)(x) < SATURATED, FMA(K(0.5), t, K(0.5) * (t / (t + K(1)))), half), x);
}

/* Writes |x| as 2^k (1 + f), with 1 + f from the root of a half to that of 2, and returns f. */
AD_INLINE REAL AD(log_split)(REAL x, REAL *k) {
  const MASK tiny = AD(abs)(x) < SMALLEST_NORMAL;
  const BITS root = AD(bits)(ALL(K(0.7071067811865476)));
  const BITS bits = AD(bits)(AD(abs)(x) * SELECT(tiny, UNIT, K(1))) + (AD(bits)(ALL(K(1))) - root);
  *k = AD(real)(bits >> FRACTION_BITS | AD(bits)(ALL(UNIT))) - SELECT(tiny, UNIT + K(BIAS + FRACTION_BITS), UNIT + K(BIAS));
  return AD(real)(bits - (bits >> FRACTION_BITS << FRACTION_BITS) + root) - K(1);
}

/* A logarithm of x, or its limit where x is not positive and finite. */
AD_INLINE REAL AD(log_or_limit)(REAL x, REAL usual) {
  return SELECT((x > K(0)) & (x < INFINITE), usual, SELECT(x == K(0), -INFINITE, SELECT(x < K(0), NOT_A_NUMBER, x)));
}

/* log(x) + extra. */
AD_INLINE REAL AD(log_plus)(REAL x, REAL extra) {
  REAL k, f = AD(log_split)(x, &k);
#if ELEMENT_BYTES == 4
  REAL small = FMA(f * f, LOG(f), FMA(k, LN2_LOW, extra));
#else /* log(1 + f) is 2 atanh(s) */
  REAL s = f / (f + K(2)), z = s * s, half_square = K(0.5) * f * f;
  REAL small = FMA(s, FMA(z, LOG(z), half_square), FMA(k, LN2_LOW, extra)) - half_square;
#endif
  return AD(log_or_limit)(x, FMA(k, LN2_HIGH, f + small));
}

OF_ONE(log) { return AD(log_plus)(x, ALL(K(0))); }

OF_ONE(log1p) {
  REAL u = K(1) + x; /* what this sum rounds away is added back to first order */
  return AD(copysign)(AD(log_plus)(u, (x - (u - K(1))) / u), x);
}

#ifdef AD_VECTOR_BYTES /* then FMA rounds once, and gives what a product rounds away */
#define ROUNDED_AWAY(larger, smaller) ((smaller) - (((larger) + (smaller)) - (larger))) /* by their sum */

/* log |x| in twice the precision, as the result plus `*low`: pow multiplies its error. log(1 + f) is 2 atanh(s). */
AD_INLINE REAL AD(log_in_parts)(REAL x, REAL *low) {
  REAL k, f = AD(log_split)(x, &k), s = f / (f + K(2)), z = s * s, cube = z * s, second = cube * TWO_THIRDS;
  REAL s_low = FMA(-s, ROUNDED_AWAY(K(2), f), FMA(-s, f + K(2), f)), cube_low = FMA(FMA(s, s, -z), s, FMA(z, s, -cube));
  REAL rest = FMA(cube, FMA(z, ATANH(z), TWO_THIRDS_LOW), FMA(cube_low, TWO_THIRDS, FMA(cube, TWO_THIRDS, -second)));
  REAL both = (s + s) + second, whole = k * LN2_HIGH, high = whole + both;
  rest = FMA(k, LN2_LOW, FMA(s_low, FMA(z, K(1) - s + z, K(1) - s), rest) + ROUNDED_AWAY(s + s, second) + ROUNDED_AWAY(whole, both));
  *low = ROUNDED_AWAY(high, rest);
  return high + rest;
}

/* These three are within about an ulp, and exact where the result is a small whole number. */
#define LOG_IN_BASE(name, scale, scale_low) OF_ONE(name) { \
    REAL low, high = AD(log_in_parts)(x, &low); \
    return AD(log_or_limit)(x, FMA(high, scale, FMA(high, scale_low, low * scale))); \
  }
LOG_IN_BASE(log2, LOG2_E, LOG2_E_LOW)
LOG_IN_BASE(log10, LOG10_E, LOG10_E_LOW)

OF_TWO(pow) {
  REAL low, a = AD(abs)(x), high = AD(log_or_limit)(a, AD(log_in_parts)(x, &low)), u = y * high;
  REAL u_low = SELECT(AD(abs)(u) < -EXP_LOWEST, FMA(y, low, FMA(y, high, -u)), K(0)), v = CLAMP(u, EXP_LOWEST, EXP_HIGHEST);
  REAL shifted = FMA(v, LOG2_E, SHIFTER), r_high = FMA(shifted - SHIFTER, -LN2_HIGH, v), r_low = FMA(shifted - SHIFTER, -LN2_LOW, u_low);
  REAL r = r_high + r_low, lost = ROUNDED_AWAY(r_high, r_low);
  REAL digits = (K(1) + r) + (ROUNDED_AWAY(K(1), r) + FMA(r * r, EXP(r), FMA(lost, r, lost)));
  REAL size = SELECT((a == K(1)) & (y == y), K(1), AD(scaled)(SELECT(u < EXP_LOWEST, K(0), digits), shifted));
  const MASK is_whole = AD(rint)(y) == y, is_odd = is_whole & (AD(rint)(K(0.5) * y) != K(0.5) * y);
  REAL signed_ = SELECT(is_odd, AD(copysign)(size, x), SELECT((x < K(0)) & (a < INFINITE), SELECT(is_whole, size, NOT_A_NUMBER), size));
  return SELECT((y == K(0)) | (x == K(1)), K(1), signed_);
}
#else
OF_ONE(log2) { return EACH(log2, x); }
OF_ONE(log10) { return EACH(log10, x); }
OF_TWO(pow) { return EACH_PAIR(pow, x, y); }
#endif

/* log1p(usual), or log(2 x) where x is too large to square. */
AD_INLINE REAL AD(log1p_unless_huge)(REAL x, REAL usual) {
  return AD(log1p)(SELECT(x > K(1e18), x, usual)) + SELECT(x > K(1e18), K(0.6931471805599453), K(0));
}

OF_ONE(asinh) {
  REAL a = AD(abs)(x);
  return AD(copysign)(AD(log1p_unless_huge)(a, FMA(a, a / (K(1) + AD(sqrt)(FMA(a, a, K(1)))), a)), x);
}

OF_ONE(acosh) {
  REAL t = x - K(1);
  return SELECT(x < K(1), NOT_A_NUMBER, AD(log1p_unless_huge)(x, t + AD(sqrt)(FMA(t, t, t + t))));
}

OF_ONE(atanh) {
  REAL a = AD(abs)(x);
  return AD(copysign)(K(0.5) * AD(log1p)((a + a) / (K(1) - a)), x);
}

OF_ONE(erf) {
  REAL a = AD(abs)(x), s = a * a, t = AT_MOST(a, ERF_SATURATED) - K(1);
  REAL shifted, p = AD(exp_split)(LOG_ERFC(t), &shifted), far = K(1) - (p + K(1)) * AD(power_of_two)(shifted);
  return AD(copysign)(SELECT(a < K(1), FMA(ERF(s), a, a), far), x);
}

/* sin(a + quarters pi / 2), for a from 0 to MAX_ANGLE. */
AD_INLINE REAL AD(turned)(REAL a, int quarters) {
  REAL shifted = FMA(a, K(0.6366197723675814), SHIFTER), n = shifted - SHIFTER;
  REAL r = FMA(n, -HALF_PI_3, FMA(n, -HALF_PI_2, FMA(n, -HALF_PI_1, FMA(n, -HALF_PI_0, a)))), z = r * r;
  REAL sine = FMA(r * z, SIN(z), r), cosine = FMA(z, FMA(z, COS(z), K(-0.5)), K(1));
  BITS quadrant = AD(bits)(shifted) + quarters;
  return AD(real)(AD(bits)(SELECT((quadrant & 1) == 0, sine, cosine)) ^ quadrant >> 1 << (8 * ELEMENT_BYTES - 1));
}

/* Larger angles need more digits of pi, which the C library has. */
#define UNLESS(is_unusual, usual, unusual) (AD(any)(is_unusual) ? SELECT(is_unusual, unusual, usual) : (usual))
#define PERIODIC(name, usual) OF_ONE(name) { REAL a = AD(abs)(x), y = usual; return UNLESS(a > MAX_ANGLE, y, EACH(name, x)); }
PERIODIC(sin, AD(turned)(a, 0) * AD(copysign)(ALL(K(1)), x))
PERIODIC(cos, AD(turned)(a, 1))
PERIODIC(tan, AD(turned)(a, 0) / AD(turned)(a, 1) * AD(copysign)(ALL(K(1)), x))

/* asin(|x|) up to 1/2, and acos(|x|) / 2 above, as `*first` plus the result. */
AD_INLINE REAL AD(arc)(REAL x, REAL *first) {
  REAL a = AD(abs)(x), z = SELECT(a > K(0.5), FMA(a, K(-0.5), K(0.5)), a * a);
  *first = SELECT(a > K(0.5), AD(sqrt)(z), a);
  return *first * z * ASIN(z);
}

OF_ONE(asin) {
  REAL first, rest = AD(arc)(x, &first);
  return AD(copysign)(SELECT(AD(abs)(x) > K(0.5), FMA(first, K(-2), HALF_PI) + FMA(rest, K(-2), HALF_PI_LOW), first + rest), x);
}

OF_ONE(acos) {
  REAL first, rest = AD(arc)(x, &first), angle = AD(copysign)(first + rest, x);
  return SELECT(x > K(0.5), K(2) * angle, SELECT(x < K(-0.5), K(2), K(1)) * (HALF_PI + (HALF_PI_LOW + SELECT(x < K(-0.5), angle, -angle))));
}

/* atan(rise / run) for those that are not negative, from the nearest of the angles 0, pi / 4 and pi / 2. */
AD_INLINE REAL AD(slope)(REAL rise, REAL run) {
  const MASK is_flat = rise + rise <= run, is_steep = rise > run + run;
  REAL t = SELECT(is_flat, rise, SELECT(is_steep, -run, rise - run)) / SELECT(is_flat, run, SELECT(is_steep, rise, rise + run));
  REAL z = t * t, quarters = SELECT(is_flat, K(0), SELECT(is_steep, K(1), K(0.5)));
  return FMA(quarters, HALF_PI, t + FMA(t * z, ATAN(z), quarters * HALF_PI_LOW));
}

OF_ONE(atan) { return AD(copysign)(AD(slope)(AD(abs)(x), ALL(K(1))), x); }

OF_TWO(atan2) {
  REAL angle = AD(slope)(AD(abs)(x), AD(abs)(y)), size = AD(abs)(x) + AD(abs)(y);
  angle = AD(copysign)(SELECT(y < K(0), K(2) * HALF_PI + (K(2) * HALF_PI_LOW - angle), angle), x);
  return UNLESS((size == K(0)) | (size + size == INFINITE), angle, EACH_PAIR(atan2, x, y));
}

OF_TWO(hypot) {
  REAL size = AD(abs)(x) + AD(abs)(y);
  const MASK is_unusual = (size > K(1e18)) | ((size < K(1e-12)) & (size > K(0))) | (size != size);
  REAL a = SELECT(is_unusual, K(0), x), b = SELECT(is_unusual, K(0), y); /* subnormal squares are slow */
  return UNLESS(is_unusual, AD(sqrt)(FMA(a, a, b * b)), EACH_PAIR(hypot, x, y));
}

/* Stirling's series from 8.25 up. Below, the recurrence leads to lgamma(2 + t), with t from -0.75 to 0.25. */
OF_ONE(lgamma) {
  const MASK is_large = x >= K(8.25);
  REAL t = SELECT(x < K(0.25), x, SELECT(x < K(1.25), x - K(1), x - K(2))), product = SELECT(x < K(0.25), FMA(x, x, x), K(1));
  _Pragma("GCC unroll 6") for (int step = 0; step < 6; step++) {
    const MASK goes_on = (t >= K(0.25)) & (x < K(8.25));
    product *= SELECT(goes_on, t + K(1), K(1)), t -= SELECT(goes_on, K(1), K(0));
  }
  REAL logarithm = AD(log)(SELECT(is_large | ((x >= K(0.25)) & (x < K(1.25))), x, product));
  REAL inverse = K(1) / CLAMP(x, K(1), K(1e15)), z = inverse * inverse, u = SELECT(is_large, K(0), t);
  REAL large = FMA(x - K(0.5), logarithm - K(1), FMA(inverse, STIRLING(z), K(0.41893853320467274)));
  REAL usual = SELECT(is_large, large, FMA(u, LGAMMA(u), SELECT(x < K(1.25), -logarithm, logarithm)));
  return UNLESS(x < K(0), usual, EACH(lgamma, x));
}
