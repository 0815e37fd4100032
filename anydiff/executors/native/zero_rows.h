/* Leaving rows of zeros out of a contraction, for contraction.h, which follows. The gradient of a padded token, or of
   one that a loss ignores, is such a row. The result is the same to the last bit, NaN included. */

#define V NAME(vector)
typedef T V __attribute__((vector_size(LANES * sizeof(T))));
AD_PARTIAL_ACCESS(NAME(load), NAME(store), T, V)

AD_INLINE int NAME(is_zero)(const T *x, int64_t length) {
  typedef uint64_t Words __attribute__((vector_size(sizeof(V))));
  uint64_t found = x[0] != 0;
  for (int64_t i = 0; i < length && !found; i += LANES) {
    const Words differs = (Words)(NAME(load)(x + i, ad_min(length - i, LANES)) != 0);
    _Pragma("GCC unroll 8") for (int w = 0; w < (int)sizeof(V) / 8; w++) found |= differs[w];
  }
  return !found;
}

AD_INLINE int NAME(is_finite)(const T *x, int64_t length) {
  V trace = {0};
  for (int64_t i = 0; i < length; i += LANES) trace += NAME(load)(x + i, ad_min(length - i, LANES)) * 0;
  return NAME(is_zero)((const T *)&trace, LANES);
}

/* Lists the rows to compute, and returns their number. The first row of zeros is among them, and stands for the rest,
   whose places in C end the second list. The place of that first row then follows the first list. */
static __attribute__((noinline)) int64_t NAME(rows_needed)(int64_t *a_kept, int64_t *c_kept, const T *a, const int64_t *a_rows, const int64_t *c_rows,
                                                            int64_t height, int64_t depth) {
  int64_t count = 0, left_out = 0, first = -1;
  for (int64_t m = 0; m < height; m++) {
    const int is_zero = NAME(is_zero)(a + a_rows[m], depth);
    if (is_zero && first >= 0) c_kept[height - ++left_out] = c_rows[m];
    else a_kept[count] = a_rows[m], c_kept[count++] = c_rows[m], first = is_zero ? m : first;
  }
  if (left_out) a_kept[count] = c_rows[first];
  return count;
}

/* Leaves out the values of k whose products are all zero, if there are enough of them. What is left of the panels of
   `block` goes to `copy`, which may be the same. Returns whether it did so. */
static __attribute__((noinline)) int NAME(drop_inner)(ad_panel *panel, int64_t *kept, T *copy, const T *block, int64_t gap, const T *a, int64_t height,
                                                       int64_t width, int64_t columns) {
  const int64_t depth = panel->depth;
  int64_t count = 0;
  for (int64_t k = 0; k < depth; k++) {
    const T *const column = a + panel->a_inner[k], *row = block + k * width;
    const int is_in_a = NAME(is_zero)(column, height);
    int adds_nothing = 1;
    for (int64_t left = columns; left > 0 && adds_nothing; left -= width, row += gap)
      adds_nothing = is_in_a ? NAME(is_finite)(row, ad_min(left, width)) : NAME(is_zero)(row, ad_min(left, width));
    if (!adds_nothing || !(is_in_a || NAME(is_finite)(column, height))) kept[count++] = k;
  }
  if (count > depth - depth / 16 - 1) return 0;
  for (int64_t i = 0; i * width < columns; i++)
    for (int64_t k = 0; k < count; k++)
      for (int64_t j = 0; j < width; j += LANES) *(V *)(copy + (i * depth + k) * width + j) = *(const V *)(block + i * gap + kept[k] * width + j);
  for (int64_t k = 0; k < count; k++) kept[k] = panel->a_inner[kept[k]];
  panel->a_inner = kept, panel->depth = count;
  return 1;
}
