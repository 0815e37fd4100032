/* `fast_dft` of a batch, with one row in each lane of a vector: Stockham's algorithm, in any small radices. A real
   transform of even length is a complex one of half that. For a large prime factor, or a result that is not finite, it
   sets the flag, and the op's own kernel does the batch. The includer defines KERNEL, NAME(x), T, LANES, MAX_RADIX,
   and what AD_TRANSPOSE needs. */

#define V NAME(vector)
#define C NAME(complex)
#define EACH_LANE _Pragma("GCC unroll 16") for (int l = 0; l < LANES; l++)
typedef T V __attribute__((vector_size(LANES * sizeof(T))));
typedef struct {
  V re, im;
} C;

AD_INLINE C NAME(sum)(C a, C b) { return (C){a.re + b.re, a.im + b.im}; }
AD_INLINE C NAME(difference)(C a, C b) { return (C){a.re - b.re, a.im - b.im}; }
AD_INLINE C NAME(turned)(C a, const T *w) { return (C){a.re * w[0] - a.im * w[1], a.re * w[1] + a.im * w[0]}; }

/* `roots` has the powers of exp(-2 pi i / length), every `gap`-th element. Returns where the result is, or null. */
static C *NAME(transform)(C *x, C *y, int64_t length, const T *roots, int64_t gap) {
  for (int64_t s = 1, radix = 4; s < length; s *= radix) {
    while (length / s % radix && radix <= MAX_RADIX) radix = radix == 4 ? 2 : radix + 1 + (radix > 2);
    if (radix > MAX_RADIX) return 0;
    const int64_t apart = length / radix;
    for (int64_t j = 0; j < apart; j += s)
      for (int64_t q = 0; q < s; q++) {
        const C *const a = x + j + q;
        C *const b = y + radix * j + q;
        if (radix == 4) {
          const C even = NAME(sum)(a[0], a[2 * apart]), odd = NAME(sum)(a[apart], a[3 * apart]);
          const C u = NAME(difference)(a[0], a[2 * apart]), v = NAME(difference)(a[apart], a[3 * apart]);
          b[0] = NAME(sum)(even, odd);
          b[s] = NAME(turned)((C){u.re + v.im, u.im - v.re}, roots + j * gap);
          b[2 * s] = NAME(turned)(NAME(difference)(even, odd), roots + 2 * j * gap);
          b[3 * s] = NAME(turned)((C){u.re - v.im, u.im + v.re}, roots + 3 * j * gap);
        } else if (radix == 2) {
          b[0] = NAME(sum)(a[0], a[apart]), b[s] = NAME(turned)(NAME(difference)(a[0], a[apart]), roots + j * gap);
        } else {
          /* Terms r and radix - r have conjugate roots, and so do results t and radix - t. */
          C sums[MAX_RADIX / 2 + 1], differences[MAX_RADIX / 2 + 1], total = a[0];
          for (int64_t r = 1; 2 * r < radix; r++) {
            const C u = a[r * apart], v = a[(radix - r) * apart];
            sums[r] = NAME(sum)(u, v), differences[r] = NAME(difference)(u, v), total = NAME(sum)(total, sums[r]);
          }
          b[0] = total;
          for (int64_t t = 1; 2 * t < radix; t++) {
            C even = a[0], odd = {{0}};
            for (int64_t r = 1, power = t; 2 * r < radix; r++, power += power + t < radix ? t : t - radix) {
              const T *const w = roots + power * apart * gap;
              even.re += sums[r].re * w[0], even.im += sums[r].im * w[0];
              odd.re -= differences[r].im * w[1], odd.im += differences[r].re * w[1];
            }
            b[t * s] = NAME(turned)(NAME(sum)(even, odd), roots + t * j * gap);
            b[(radix - t) * s] = NAME(turned)(NAME(difference)(even, odd), roots + (radix - t) * j * gap);
          }
        }
      }
    C *const was = x;
    x = y, y = was;
  }
  return x;
}

/* Between the spectrum of the reals and that of their pairs, in place on `half + 1` values. */
static void NAME(untangle)(C *x, int64_t half, const T *roots, int is_inverse) {
  const T scale = is_inverse ? 1 : 0.5, sign = is_inverse ? -1 : 1;
  for (int64_t k = 0; k <= half / 2; k++) {
    const C a = x[k], b = x[half - k], even = {scale * (a.re + b.re), scale * (a.im - b.im)};
    const T root[] = {sign * roots[2 * k], roots[2 * k + 1]};
    const C odd = NAME(turned)((C){scale * (a.im + b.im), scale * (b.re - a.re)}, root);
    x[k] = NAME(sum)(even, odd), x[half - k] = (C){even.re - odd.re, odd.im - even.im};
  }
}

AD_INLINE void NAME(conjugate)(C *x, int64_t count) {
  for (int64_t k = 0; k < count; k++) x[k].im = -x[k].im;
}

/* Into every `gap`-th vector, `count` elements of each lane's row. */
static void NAME(get)(V *restrict to, int64_t gap, const T *const *rows, int64_t offset, int64_t stride, int64_t count) {
  int64_t k = 0, side_by_side = 1;
  for (int l = 0; l < LANES; l++) side_by_side &= rows[l] == rows[0] + l;
  for (; side_by_side && k < count; k++) __builtin_memcpy(to + k * gap, rows[0] + offset + k * stride, sizeof(V));
  for (V square[LANES]; stride == 1 && k + LANES <= count; k += LANES) {
    EACH_LANE __builtin_memcpy(square + l, rows[l] + offset + k, sizeof(V));
    AD_TRANSPOSE(square);
    EACH_LANE to[(k + l) * gap] = square[l];
  }
  for (; k < count; k++) EACH_LANE((T *)(to + k * gap))[l] = rows[l][offset + k * stride];
}

static void NAME(put)(T *restrict to, const V *from, int64_t gap, int64_t rows, int64_t count) {
  int64_t k = 0;
  for (V square[LANES]; rows == LANES && k + LANES <= count; k += LANES) {
    EACH_LANE square[l] = from[(k + l) * gap];
    AD_TRANSPOSE(square);
    EACH_LANE __builtin_memcpy(to + l * count + k, square + l, sizeof(V));
  }
  for (; k < count; k++)
    for (int l = 0; l < rows; l++) to[l * count + k] = from[k * gap][l];
}

/* The pointers are the rows, the results, the workspace, a table of the rows, and the progress (see TRY in runtime.c). */
AD_KERNEL(KERNEL) {
  const int64_t rows = n[0], length = n[1], is_inverse = n[2], is_real = n[3], down = n[4], across = n[5], task_bytes = n[6];
  const int64_t is_paired = is_real && length % 2 == 0, size = length >> is_paired, bins = is_real ? length / 2 + 1 : length;
  const int64_t reads_reals = is_real && !is_inverse, writes_reals = is_real && is_inverse, written = writes_reals ? length : 2 * bins;
  if (first < 0) return;
  C *const x = (C *)(p[2] + first * task_bytes), *const y = x + size + 1;
  T *const roots = (T *)(y + size + 1);
  for (int64_t k = 0; k <= length / 2; k++) {
    const double angle = 6.283185307179586 * k / length;
    roots[2 * k] = roots[2 * (length - k)] = cos(angle), roots[2 * k + 1] = -(roots[2 * (length - k) + 1] = sin(angle));
  }
  for (int64_t row; (row = __atomic_fetch_add((int64_t *)p[4] + 1, LANES, __ATOMIC_RELAXED)) < rows;) {
    const int64_t count = ad_min(rows - row, LANES), spread = reads_reals && !is_paired ? 2 : 1;
    if (spread > 1) __builtin_memset(x, 0, (size + 1) * sizeof(C));
    const T *from[LANES];
    for (int l = 0; l < LANES; l++) from[l] = (T *)p[0] + ((int64_t *)p[3])[row + (l < count ? l : 0)];
    if (reads_reals) NAME(get)((V *)x, spread, from, 0, down, length);
    else if (down == 2 && across == 1) NAME(get)((V *)x, 1, from, 0, 1, 2 * bins);
    else NAME(get)((V *)x, 2, from, 0, down, bins), NAME(get)((V *)x + 1, 2, from, across, down, bins);
    if (writes_reals) x[0].im = (V){0};
    if (writes_reals && is_paired) x[size].im = (V){0}, NAME(untangle)(x, size, roots, 1);
    for (int64_t k = bins; writes_reals && k < size && !is_paired; k++) x[k] = (C){x[size - k].re, -x[size - k].im};
    if (is_inverse) NAME(conjugate)(x, size);
    C *const found = NAME(transform)(x, y, size, roots, 2 << is_paired);
    if (!found) return __atomic_store_n(p[4], 1, __ATOMIC_RELAXED);
    if (is_inverse) NAME(conjugate)(found, size);
    if (reads_reals && is_paired) found[size] = found[0], NAME(untangle)(found, size, roots, 0);
    if (reads_reals) found[0].im = (V){0};
    if (reads_reals && is_paired) found[size].im = (V){0};
    const int64_t step = writes_reals && !is_paired ? 2 : 1;
    V trace = {0};
    for (int64_t k = 0; k < written; k++) trace += ((V *)found)[k * step] - ((V *)found)[k * step];
    for (int64_t l = 0; l < count; l++)
      if (trace[l] != 0) return __atomic_store_n(p[4], 1, __ATOMIC_RELAXED);
    NAME(put)((T *)p[1] + row * written, (V *)found, step, count, written);
  }
}

#undef V
#undef C
#undef EACH_LANE
