/* The parts of a reduction that are the same in every kernel, and slow to compile into each. The includer defines
   NAME(x), the types STORED, PARTIAL (for a block's results) and ACCUMULATOR, IDENTITY and COMBINED(a, b). */

#define SHARED static __attribute__((noinline, unused))

SHARED ACCUMULATOR *NAME(begin)(const ad_pass *pass, int64_t reduction) {
  ACCUMULATOR *acc = (ACCUMULATOR *)(pass->accumulators + reduction * pass->reduction_gap);
  const int64_t count = pass->rows ? pass->count : 0;
  _Pragma("omp simd") for (int64_t j = 0; j < count; j++) acc[j] = IDENTITY;
  return acc;
}

SHARED void NAME(flush)(ACCUMULATOR *acc, const PARTIAL *partial, int64_t length) {
  _Pragma("omp simd") for (int64_t j = 0; j < length; j++) acc[j] = COMBINED(acc[j], partial[j]);
}

/* Combines the parts' accumulators into the first's, and stores those in an array. */
SHARED void NAME(end)(const ad_pass *pass, ACCUMULATOR *acc, int64_t array) {
  const int64_t count = pass->count, stride = pass->result_strides[array] / (int64_t)sizeof(STORED);
  if (!pass->parts) return;
  for (int64_t n = 1; n < pass->parts; n++) {
    const ACCUMULATOR *part = (ACCUMULATOR *)((char *)acc + 8 * n * pass->part_gap);
    _Pragma("omp simd") for (int64_t j = 0; j < count; j++) acc[j] = COMBINED(acc[j], part[j]);
  }
  STORED *result = (STORED *)pass->at[array];
  if (stride == 1) {
    _Pragma("omp simd") for (int64_t j = 0; j < count; j++) result[j] = acc[j];
  } else {
    for (int64_t j = 0; j < count; j++) result[j * stride] = acc[j];
  }
}

/* In a fixed order of 16 lanes. */
SHARED PARTIAL NAME(reduce)(const PARTIAL *partial, int64_t length) {
  PARTIAL rest = IDENTITY, lane[16];
  int64_t j = 0;
  if (length >= 16) {
    _Pragma("omp simd") for (int l = 0; l < 16; l++) lane[l] = partial[l];
    for (j = 16; j + 16 <= length; j += 16)
      _Pragma("omp simd") for (int l = 0; l < 16; l++) lane[l] = COMBINED(lane[l], partial[j + l]);
    _Pragma("omp simd") for (int l = 0; l < 8; l++) lane[l] = COMBINED(lane[l], lane[l + 8]);
    _Pragma("omp simd") for (int l = 0; l < 4; l++) lane[l] = COMBINED(lane[l], lane[l + 4]);
    lane[0] = COMBINED(lane[0], lane[2]), lane[1] = COMBINED(lane[1], lane[3]);
    rest = COMBINED(lane[0], lane[1]);
  }
  for (; j < length; j++) rest = COMBINED(rest, partial[j]);
  return rest;
}

#undef SHARED
