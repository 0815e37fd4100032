/* A triangular solve with one right-hand side for each task. The triangle is read once, where it lies. The arguments
   are those of triangles.h, less the microkernel. The includer defines KERNEL, NAME(x), T and LANES. */

#define V NAME(vector)
typedef T V __attribute__((vector_size(LANES * sizeof(T))));
AD_PARTIAL_ACCESS(NAME(load), NAME(store), T, V)

AD_KERNEL(KERNEL) {
  const int64_t size = n[1], sides = n[2], is_unit = n[4], *a = n + 5, *b = n + 8, *y = n + 11;
  /* The solution runs through the scratch memory in the direction in which the triangle's elements lie side by side. */
  const int is_by_sums = a[1] == 1 || a[1] == -1;
  const int64_t step = a[is_by_sums ? 1 : 2];
  T *const x = (T *)scratch + (step < 0) * (size - 1), trace = 0;
  for (int64_t task = first; task < last; task++) {
    const int64_t item = task / sides, side = task % sides;
    const T *const triangle = (T *)p[0] + ((int64_t *)p[4])[item] + a[0], *const given = (T *)p[1] + ((int64_t *)p[5])[item] + b[0] + side * b[2];
    for (int64_t j = 0; j < size; j++) x[j * step] = given[j * b[1]];
    for (int64_t j = 0; j < size; j++) {
      const T *const line = triangle + j * a[is_by_sums ? 2 : 1], pivot = is_unit ? 1 : line[j * step];
      const int64_t from = is_by_sums ? 0 : j + 1, count = is_by_sums ? j : size - from, low = step > 0 ? from : 1 - from - count;
      V sum = {0};
      for (int64_t k = 0; is_by_sums && k < count; k += LANES)
        sum += NAME(load)(line + low + k, ad_min(count - k, LANES)) * NAME(load)(x + low + k, ad_min(count - k, LANES));
      for (int half = LANES / 2; is_by_sums && half; half /= 2)
        for (int l = 0; l < half; l++) sum[l] += sum[l + half];
      const T found = x[j * step] = (x[j * step] - sum[0]) / pivot;
      for (int64_t k = 0; !is_by_sums && k < count; k += LANES) {
        const int64_t lanes = ad_min(count - k, LANES);
        NAME(store)(x + low + k, NAME(load)(x + low + k, lanes) - found * NAME(load)(line + low + k, lanes), lanes);
      }
      ((T *)p[2] + ((int64_t *)p[6])[item] + y[0] + side * y[2])[j * y[1]] = found;
      trace += (found - found) + (pivot - pivot);
    }
  }
  if (trace != 0) __atomic_store_n(p[7], 1, __ATOMIC_RELAXED);
}

#undef V
