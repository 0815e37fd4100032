/* A matrix times a vector, or a vector times a matrix. Memory bounds both, so STREAMS rows are read at once.

   A sum that is in one part is taken in the order of any other fused loop's, so that a tile's values have the same bits
   whichever kernel computes them. The includer defines KERNEL, NAME(x), T, LANES, BLOCK, ROWS_IN_A_BLOCK and WIDTH. */

#define V NAME(vector)
#define STREAMS 8
#define EACH(i, count) _Pragma("GCC unroll 8") for (int i = 0; i < count; i++)
typedef T V __attribute__((vector_size(LANES * sizeof(T))));
AD_PARTIAL_ACCESS(NAME(load), NAME(store), T, V)

AD_INLINE T NAME(total)(V sums) {
  T lanes[LANES];
  __builtin_memcpy(lanes, &sums, sizeof sums);
  _Pragma("GCC unroll 4") for (int gap = LANES / 2; gap; gap /= 2) EACH(l, gap) lanes[l] += lanes[l + gap];
  return lanes[0];
}

/* Each stream goes through a stretch of rows of its own. One that runs out repeats the last row. */
static void NAME(along)(T *y, int64_t y_step, const T *a, int64_t stride, const T *x, int64_t height, int64_t length) {
  const int64_t stretch = (height + STREAMS - 1) / STREAMS;
  for (int64_t row = 0; row < stretch; row++) {
    const T *rows[STREAMS];
    double totals[STREAMS] = {0};
    EACH(i, STREAMS) rows[i] = a + ad_min(row + i * stretch, height - 1) * stride;
    for (int64_t j = 0; j < length;) {
      const int64_t end = ad_min(j + BLOCK, length);
      V sums[STREAMS];
      EACH(i, STREAMS) sums[i] = (V){0};
      for (; j + LANES <= end; j += LANES) {
        const V factor = NAME(load)(x + j, LANES);
        EACH(i, STREAMS) sums[i] += NAME(load)(rows[i] + j, LANES) * factor;
      }
      if (j < end) EACH(i, STREAMS) sums[i] += NAME(load)(rows[i] + j, end - j) * NAME(load)(x + j, end - j);
      EACH(i, STREAMS) totals[i] += NAME(total)(sums[i]);
      j = end;
    }
    EACH(i, STREAMS) y[ad_min(row + i * stretch, height - 1) * y_step] = totals[i];
  }
}

/* `count` is a constant. */
AD_INLINE void NAME(add_rows)(V *sums, const T *a, int64_t stride, const T *x, int64_t x_step, int count, int64_t width) {
  T factors[STREAMS];
  EACH(i, count) factors[i] = x[i * x_step];
  for (; width >= LANES; width -= LANES, a += LANES) {
    V sum = *sums;
    EACH(i, count) sum += NAME(load)(a + i * stride, LANES) * factors[i];
    *sums++ = sum;
  }
  for (int i = 0; width && i < count; i++) *sums += NAME(load)(a + i * stride, width) * x[i * x_step];
}

static void NAME(across)(double *restrict totals, const T *a, int64_t stride, const T *x, int64_t x_step, int64_t height, int64_t width) {
  union { V vectors[WIDTH / LANES]; T lanes[WIDTH]; } sums;
  _Pragma("omp simd") for (int64_t j = 0; j < width; j++) totals[j] = 0;
  for (int64_t row = 0; row < height;) {
    const int64_t end = ad_min(row + ROWS_IN_A_BLOCK, height);
    for (int64_t j = 0; j * LANES < width; j++) sums.vectors[j] = (V){0};
    for (; row + STREAMS <= end; row += STREAMS) NAME(add_rows)(sums.vectors, a + row * stride, stride, x + row * x_step, x_step, STREAMS, width);
    for (; row < end; row++) NAME(add_rows)(sums.vectors, a + row * stride, stride, x + row * x_step, x_step, 1, width);
    _Pragma("omp simd") for (int64_t j = 0; j < width; j++) totals[j] += sums.lanes[j];
  }
}

/* The results are split into `shares`. A sum over the rows may be split into `parts` too, which go to a workspace. */
AD_KERNEL(KERNEL) {
  const int64_t along = n[0], height = n[1], length = n[2], stride = n[3], x_step = n[4], y_step = n[5], parts = n[6], shares = n[7];
  const T *const a = (T *)p[0], *const x = (T *)p[1];
  T *const y = (T *)p[2];
  double *const workspace = (double *)p[3];
  if (first < 0) {
    for (int64_t part = 1; part < parts; part++)
      _Pragma("omp simd") for (int64_t j = 0; j < length; j++) workspace[j] += workspace[part * length + j];
    for (int64_t j = 0; j < length; j++) y[j * y_step] = workspace[j];
    return;
  }
  for (int64_t task = first; task < last; task++) {
    const int64_t part = task / shares, share = task % shares, vectors = (length + LANES - 1) / LANES;
    if (along) {
      const int64_t top = ad_split(height, share, shares), bottom = ad_split(height, share + 1, shares);
      NAME(along)(y + top * y_step, y_step, a + top * stride, stride, x, bottom - top, length);
      continue;
    }
    const int64_t top = ad_split(height, part, parts), bottom = ad_split(height, part + 1, parts);
    const int64_t right = ad_min(ad_split(vectors, share + 1, shares) * LANES, length);
    for (int64_t left = ad_split(vectors, share, shares) * LANES; left < right; left += WIDTH) {
      const int64_t width = ad_min(right - left, WIDTH);
      double *const totals = parts > 1 ? workspace + part * length + left : (double *)scratch;
      NAME(across)(totals, a + top * stride + left, stride, x + top * x_step, x_step, bottom - top, width);
      for (int64_t j = 0; parts == 1 && j < width; j++) y[(left + j) * y_step] = totals[j];
    }
  }
}

#undef V
#undef STREAMS
#undef EACH
