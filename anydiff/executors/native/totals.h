/* The parts of a reduction that are the same in every kernel, and slow to compile into each. The includer defines
   NAME(x), the types STORED, SOME (for a block's results) and TOTAL, UNIT and COMBINED(a, b). */

#define SHARED static __attribute__((noinline, unused))

SHARED void NAME(begin)(TOTAL *total, int64_t length) {
  _Pragma("omp simd") for (int64_t j = 0; j < length; j++) total[j] = UNIT;
}

SHARED void NAME(flush)(TOTAL *total, const SOME *some, int64_t length) {
  _Pragma("omp simd") for (int64_t j = 0; j < length; j++) total[j] = COMBINED(total[j], some[j]);
}

/* Combines `parts` rows of totals, `gap` apart, into the first, and stores that. */
SHARED void NAME(store)(STORED *result, int64_t stride, TOTAL *total, int64_t length, int64_t parts, int64_t gap) {
  for (const TOTAL *part = total + gap; --parts; part += gap)
    _Pragma("omp simd") for (int64_t j = 0; j < length; j++) total[j] = COMBINED(total[j], part[j]);
  for (int64_t j = 0; j < length; j++) result[j * stride] = total[j];
}

/* In a fixed order of 16 lanes. */
SHARED SOME NAME(reduce)(const SOME *some, int64_t length) {
  SOME rest = UNIT, lane[16];
  int64_t j = 0;
  if (length >= 16) {
    _Pragma("omp simd") for (int l = 0; l < 16; l++) lane[l] = some[l];
    for (j = 16; j + 16 <= length; j += 16)
      _Pragma("omp simd") for (int l = 0; l < 16; l++) lane[l] = COMBINED(lane[l], some[j + l]);
    _Pragma("omp simd") for (int l = 0; l < 8; l++) lane[l] = COMBINED(lane[l], lane[l + 8]);
    _Pragma("omp simd") for (int l = 0; l < 4; l++) lane[l] = COMBINED(lane[l], lane[l + 4]);
    lane[0] = COMBINED(lane[0], lane[2]), lane[1] = COMBINED(lane[1], lane[3]);
    rest = COMBINED(lane[0], lane[1]);
  }
  for (; j < length; j++) rest = COMBINED(rest, some[j]);
  return rest;
}

#undef SHARED
