/* The parts of a reduction that are the same in every kernel, and slow to compile into each. The includer defines
   NAME(x), the types STORED, SOME (for a block's results) and TOTAL, UNIT and COMBINED(a, b). */

#define SHARED static __attribute__((noinline, unused))

SHARED TOTAL *NAME(begin)(const ad_pass *pass, int64_t fold) {
  TOTAL *total = (TOTAL *)(pass->totals + fold * pass->fold_gap);
  const int64_t count = pass->rows ? pass->count : 0;
  _Pragma("omp simd") for (int64_t j = 0; j < count; j++) total[j] = UNIT;
  return total;
}

SHARED void NAME(flush)(TOTAL *total, const SOME *some, int64_t length) {
  _Pragma("omp simd") for (int64_t j = 0; j < length; j++) total[j] = COMBINED(total[j], some[j]);
}

/* Combines the parts' totals into the first's, and stores those in an array. */
SHARED void NAME(end)(const ad_pass *pass, TOTAL *total, int64_t array) {
  const int64_t count = pass->count, stride = pass->result_strides[array] / (int64_t)sizeof(STORED);
  if (!pass->parts) return;
  for (int64_t n = 1; n < pass->parts; n++) {
    const TOTAL *part = (TOTAL *)((char *)total + 8 * n * pass->part_gap);
    _Pragma("omp simd") for (int64_t j = 0; j < count; j++) total[j] = COMBINED(total[j], part[j]);
  }
  STORED *result = (STORED *)pass->at[array];
  if (stride == 1) {
    _Pragma("omp simd") for (int64_t j = 0; j < count; j++) result[j] = total[j];
  } else {
    for (int64_t j = 0; j < count; j++) result[j * stride] = total[j];
  }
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
