/* Factorising and solving, for matrices so small that returning to Python would cost more than the work.

   A routine does one item of a batch, in float64 in the thread's scratch memory. It returns 0 for anything unusual,
   such as a matrix that is singular or not finite. The op's own kernel then does the whole batch, and so decides what
   happens. The includer defines SCRATCH_BYTES, MAX_ARRAYS and the flags. */

typedef struct {
  char *at;
  int64_t down, across; /* strides, in elements */
} ad_matrix;

typedef struct {
  ad_matrix arrays[MAX_ARRAYS]; /* the operands, and then the results */
  int64_t itemsize, flags, rows, columns, width; /* `width` counts the columns of a second operand */
  const int64_t *lapack;                         /* the addresses of the routines that it calls */
  double *work;
  const char *factored; /* the matrix whose factors are in `work` */
} ad_job;

/* The pointers are the arrays, a table of each one's items, and the flag of failure. */
static void ad_each_item(int (*routine)(ad_job *), char *const *p, const int64_t *n, int64_t first, int64_t last, char *scratch) {
  const int64_t count = n[0], *strides = n + 6;
  ad_job job = {.itemsize = n[1], .flags = n[2], .rows = n[3], .columns = n[4], .width = n[5]};
  job.lapack = strides + 2 * count, job.work = (double *)scratch;
  for (int64_t item = first; item < last; item++) {
    for (int64_t a = 0; a < count; a++) job.arrays[a] = (ad_matrix){p[a] + ((int64_t *)p[count + a])[item], strides[2 * a], strides[2 * a + 1]};
    if (!routine(&job)) return __atomic_store_n(p[2 * count], 1, __ATOMIC_RELAXED);
  }
}

AD_INLINE ad_matrix ad_transposed(ad_matrix m) { return (ad_matrix){m.at, m.across, m.down}; }

/* Copies a matrix into rows that are `gap` apart. Returns whether it is finite. */
AD_INLINE int ad_get(const ad_job *job, double *restrict to, int64_t gap, ad_matrix m, int64_t rows, int64_t columns) {
  int finite = 1;
  for (int64_t i = 0; i < rows; i++)
    for (int64_t j = 0, at = i * m.down; j < columns; j++, at += m.across) {
      const double x = to[i * gap + j] = job->itemsize == 4 ? ((float *)m.at)[at] : ((double *)m.at)[at];
      finite &= x - x == 0;
    }
  return finite;
}

AD_INLINE void ad_put(const ad_job *job, ad_matrix m, const double *restrict from, int64_t gap, int64_t rows, int64_t columns) {
  for (int64_t i = 0; i < rows; i++)
    for (int64_t j = 0, at = i * m.down; j < columns; j++, at += m.across) {
      if (job->itemsize == 4) ((float *)m.at)[at] = from[i * gap + j];
      else ((double *)m.at)[at] = from[i * gap + j];
    }
}

/* Rows are padded to whole quads, so that short ones need no loop for a remainder. */
typedef double ad_quad __attribute__((vector_size(32), aligned(8), may_alias));
AD_INLINE int64_t ad_gap(int64_t columns) { return (columns + 3) & -4; }

/* The first operand, or its transpose, with zeros in the padding. */
AD_INLINE int ad_get_first(const ad_job *job, int transposed) {
  const int64_t gap = ad_gap(job->columns);
  for (int64_t i = 1; i <= job->rows; i++) *(ad_quad *)(job->work + i * gap - 4) = (ad_quad){0};
  return ad_get(job, job->work, gap, transposed ? ad_transposed(job->arrays[0]) : job->arrays[0], job->rows, job->columns);
}

AD_INLINE int64_t *ad_order(const ad_job *job) { return (int64_t *)(job->work + job->rows * ad_gap(job->columns)); }
AD_INLINE double *ad_spare(const ad_job *job) { return (double *)(ad_order(job) + job->rows); }

/* Whether a pivot is 0 can depend on rounding, and then NumPy's answer is the one that counts. */
AD_INLINE int ad_is_clear_pivot(double pivot, double *largest) {
  *largest = pivot > *largest ? pivot : *largest;
  return pivot > 1e-12 * *largest && pivot < 1e280;
}

/* LU with partial pivoting. Row i of the factors is for row `ad_order(job)[i]`. Returns the permutation's sign, or 0. */
static int ad_factor(ad_job *job) {
  const int64_t rows = job->rows, gap = ad_gap(job->columns);
  int64_t *const order = ad_order(job);
  double *const a = job->work;
  int sign = 1;
  double scale = 1e-280;
  if (!ad_get_first(job, 0)) return 0;
  for (int64_t i = 0; i < rows; i++) order[i] = i;
  for (int64_t k = 0; k < ad_min(rows, job->columns); k++) {
    double *const row = a + k * gap, largest = fabs(row[k]);
    int64_t best = k;
    for (int64_t i = k + 1; i < rows; i++)
      if (fabs(a[i * gap + k]) > largest) largest = fabs(a[i * gap + k]), best = i;
    if (!ad_is_clear_pivot(largest, &scale)) return 0;
    if (best != k) {
      const int64_t was = order[k];
      order[k] = order[best], order[best] = was, sign = -sign;
      for (ad_quad *x = (ad_quad *)row, *y = (ad_quad *)(a + best * gap), t; x < (ad_quad *)(row + gap); x++, y++) t = *x, *x = *y, *y = t;
    }
    /* The quad that holds column k changes only to the right of it. */
    const int64_t start = k & -4, lane = k & 3;
    const ad_quad first = {0, lane < 1 ? row[start + 1] : 0, lane < 2 ? row[start + 2] : 0, lane < 3 ? row[start + 3] : 0};
    for (double *other = row + gap; other < a + rows * gap; other += gap) {
      const double factor = other[k] / row[k];
      *(ad_quad *)(other + start) -= factor * first;
      other[k] = factor;
      for (int64_t j = start + 4; j < gap; j += 4) *(ad_quad *)(other + j) -= factor * *(ad_quad *)(row + j);
    }
  }
  return sign;
}

/* Solves with a triangle of the first operand, in place on `b`, whose rows are `width` apart. */
AD_INLINE void ad_substitute(const ad_job *job, double *b, int64_t width, int lower, int unit) {
  const int64_t size = job->rows, gap = ad_gap(size);
  for (int64_t step = 0; step < size; step++) {
    const int64_t k = lower ? step : size - 1 - step, first = lower ? k + 1 : 0, end = lower ? size : k;
    const double *const column = job->work + k;
    if (width == 1) {
      const double x = unit ? b[k] : (b[k] /= column[k * gap]);
      for (int64_t i = first; i < end; i++) b[i] -= column[i * gap] * x;
    }
    for (int64_t j = 0; j + 4 <= width; j += 4) {
      ad_quad *const own = (ad_quad *)(b + k * width + j), x = unit ? *own : (*own /= column[k * gap]);
      for (int64_t i = first; i < end; i++) *(ad_quad *)(b + i * width + j) -= column[i * gap] * x;
    }
  }
}

/* For some columns at a time: of the second operand or, if there is none, of the identity. */
AD_INLINE int ad_solutions(ad_job *job, int has_second, int is_triangle) {
  const int64_t size = job->rows, all = has_second ? job->width : size;
  double *const b = ad_spare(job);
  for (int64_t first = 0; first < all; first += 16) {
    const int64_t count = ad_min(all - first, 16), width = count == 1 ? 1 : ad_gap(count);
    ad_matrix from = job->arrays[1], to = job->arrays[1 + has_second];
    for (int64_t i = 0; i < size; i++) {
      const int64_t row = is_triangle ? i : ad_order(job)[i];
      from.at = job->arrays[1].at + (row * from.down + first * from.across) * job->itemsize;
      for (int64_t j = has_second * count; j < width; j++) b[i * width + j] = !has_second && row == first + j;
      if (has_second && !ad_get(job, b + i * width, 0, from, 1, count)) return 0;
    }
    if (is_triangle) ad_substitute(job, b, width, job->flags & LOWER, job->flags & UNIT);
    else ad_substitute(job, b, width, 1, 1), ad_substitute(job, b, width, 0, 0);
    to.at += first * to.across * job->itemsize;
    ad_put(job, to, b, width, size, count);
  }
  return 1;
}

AD_INLINE int ad_inv(ad_job *job) { return ad_factor(job) && ad_solutions(job, 0, 0); }

AD_INLINE int ad_solve(ad_job *job) {
  if (job->factored != job->arrays[0].at && !ad_factor(job)) return 0;
  job->factored = job->arrays[0].at;
  return ad_solutions(job, 1, 0);
}

AD_INLINE int ad_triangular_solve(ad_job *job) {
  if (job->factored != job->arrays[0].at && !ad_get_first(job, job->flags & TRANSPOSED)) return 0;
  job->factored = job->arrays[0].at;
  for (int64_t i = 0; i < job->rows && !(job->flags & UNIT); i++)
    if (job->work[i * ad_gap(job->rows) + i] == 0) return 0;
  return ad_solutions(job, 1, 1);
}

AD_INLINE int ad_det(ad_job *job) {
  double product = ad_factor(job);
  for (int64_t i = 0; i < job->rows && fabs(product) > 1e-300; i++) product *= job->work[i * ad_gap(job->rows) + i];
  ad_put(job, job->arrays[1], &product, 0, 1, 1);
  return fabs(product) > 1e-300 && fabs(product) < 1e300;
}

AD_INLINE int ad_slogdet(ad_job *job) {
  double sign = ad_factor(job), sum = 0;
  for (int64_t i = 0; i < job->rows && sign; i++) {
    const double pivot = job->work[i * ad_gap(job->rows) + i];
    sign = pivot < 0 ? -sign : sign, sum += log(fabs(pivot));
  }
  ad_put(job, job->arrays[1], &sign, 0, 1, 1), ad_put(job, job->arrays[2], &sum, 0, 1, 1);
  return sign != 0;
}

AD_INLINE int ad_lu(ad_job *job) {
  const int64_t rows = job->rows, columns = job->columns, inner = ad_min(rows, columns), gap = ad_gap(columns);
  const double *const a = job->work;
  double *const out = ad_spare(job);
  if (!ad_factor(job)) return 0;
  for (int64_t i = 0; i < rows * rows; i++) out[i] = ad_order(job)[i % rows] == i / rows;
  ad_put(job, job->arrays[1], out, rows, rows, rows);
  for (int64_t i = 0; i < rows * gap; i++) out[i] = i % gap < i / gap ? a[i] : i % gap == i / gap;
  ad_put(job, job->arrays[2], out, gap, rows, inner);
  for (int64_t i = 0; i < inner * gap; i++) out[i] = i % gap < i / gap ? 0 : a[i];
  ad_put(job, job->arrays[3], out, gap, inner, columns);
  return 1;
}

/* The upper factor is made, since its rows are contiguous. */
AD_INLINE int ad_cholesky(ad_job *job) {
  const int64_t size = job->rows, gap = ad_gap(size);
  double *const a = job->work;
  double scale = 1e-280;
  if (!ad_get_first(job, job->flags & LOWER)) return 0;
  for (int64_t k = 0; k < size; k++) {
    double *const row = a + k * gap;
    if (!ad_is_clear_pivot(row[k], &scale)) return 0;
    const double root = sqrt(row[k]);
    for (int64_t j = k & -4; j < gap; j += 4) *(ad_quad *)(row + j) /= root;
    for (int64_t j = 0; j <= k; j++) row[j] = j < k ? 0 : root;
    for (int64_t i = k + 1; i < size; i++)
      for (int64_t j = i & -4; j < gap; j += 4) *(ad_quad *)(a + i * gap + j) -= row[i] * *(ad_quad *)(row + j);
  }
  ad_put(job, job->flags & LOWER ? ad_transposed(job->arrays[1]) : job->arrays[1], a, gap, size, size);
  return 1;
}

/* These call LAPACK, so that they choose as NumPy does where the answer is not unique. Its matrices are by columns. */

#define AD_LAPACK(number, ...) (((void (*)(AD_POINTERS_##number))(intptr_t)job->lapack[number == 9])(__VA_ARGS__), !info)
#define AD_POINTERS_8 void *, void *, void *, void *, void *, void *, void *, void *
#define AD_POINTERS_9 AD_POINTERS_8, void *
#define AD_POINTERS_11 AD_POINTERS_9, void *, void *
#define AD_POINTERS_14 AD_POINTERS_11, void *, void *, void *

AD_INLINE int ad_room(const ad_job *job, const double *from) { return (int)(SCRATCH_BYTES / 8 - (from - job->work)); }

/* Makes a vector's leading element positive, as `ops/spectra.py` defines it. Returns the factor. */
static double ad_turn(double *vector, int64_t length) {
  double largest = 0;
  int64_t leading = 0;
  for (int64_t i = 0; i < length; i++) largest = fmax(largest, fabs(vector[i]));
  while (fabs(vector[leading]) < NEAR_TIE * largest) leading++;
  const double sign = vector[leading] < 0 ? -1 : 1;
  for (int64_t i = 0; i < length; i++) vector[i] *= sign;
  return sign;
}

AD_INLINE int ad_eigh(ad_job *job) {
  int size = (int)job->rows, integers = 3 + 5 * size, info;
  double *const a = job->work, *const w = a + size * size, *const marks = w + size, *const work = marks + integers;
  int room = ad_room(job, work);
  if (!ad_get(job, a, size, job->flags & LOWER ? ad_transposed(job->arrays[0]) : job->arrays[0], size, size)) return 0;
  if (!AD_LAPACK(11, "V", "L", &size, a, &size, w, work, &room, marks, &integers, &info)) return 0;
  for (int64_t j = 0; j < size; j++) ad_turn(a + j * size, size);
  ad_put(job, job->arrays[1], w, 0, 1, size), ad_put(job, ad_transposed(job->arrays[2]), a, size, size, size);
  return 1;
}

AD_INLINE int ad_svd(ad_job *job, int has_vectors) {
  int rows = (int)job->rows, columns = (int)job->columns, inner = (int)ad_min(rows, columns), info;
  double *const a = job->work, *const u = a + rows * columns, *const vh = u + rows * inner, *const s = vh + inner * columns;
  double *const marks = s + inner, *const work = marks + 4 * inner;
  int room = ad_room(job, work);
  if (!ad_get(job, a, rows, ad_transposed(job->arrays[0]), columns, rows)) return 0;
  if (!AD_LAPACK(14, has_vectors ? "S" : "N", &rows, &columns, a, &rows, s, u, &rows, vh, &inner, work, &room, marks, &info)) return 0;
  ad_put(job, job->arrays[1 + has_vectors], s, 0, 1, inner);
  if (!has_vectors) return 1;
  for (int64_t k = 0; k < inner; k++) {
    const double sign = ad_turn(u + k * rows, rows);
    for (int64_t j = 0; j < columns; j++) vh[j * inner + k] *= sign;
  }
  ad_put(job, ad_transposed(job->arrays[1]), u, rows, inner, rows), ad_put(job, ad_transposed(job->arrays[3]), vh, inner, columns, inner);
  return 1;
}

AD_INLINE int ad_reduced_svd(ad_job *job) { return ad_svd(job, 1); }
AD_INLINE int ad_singular_values(ad_job *job) { return ad_svd(job, 0); }

AD_INLINE int ad_reduced_qr(ad_job *job) {
  int rows = (int)job->rows, columns = (int)job->columns, inner = (int)ad_min(rows, columns), info;
  double *const a = job->work, *const scales = a + rows * columns, *const work = scales + inner;
  int room = ad_room(job, work);
  if (!ad_get(job, a, rows, ad_transposed(job->arrays[0]), columns, rows)) return 0;
  if (!AD_LAPACK(8, &rows, &columns, a, &rows, scales, work, &room, &info)) return 0;
  for (int64_t i = 0; i < inner * columns; i++) work[i] = i % columns < i / columns ? 0 : a[i % columns * rows + i / columns];
  ad_put(job, job->arrays[2], work, columns, inner, columns);
  if (!AD_LAPACK(9, &rows, &inner, &inner, a, &rows, scales, work, &room, &info)) return 0;
  ad_put(job, ad_transposed(job->arrays[1]), a, rows, inner, rows);
  return 1;
}
