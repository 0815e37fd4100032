/* What triangles.h and lu.h share. They follow this file, and end by undefining its macros.

   An item is a row of panels in the workspace, each WIDTH columns of whole blocks of rows: first those of the matrix,
   and then those of the right-hand sides. Threads take panels in order, so one that waits does so for work that has
   begun. As in routines.h, anything unusual sets the flag, and the op's own kernel does the batch. The includer defines
   KERNEL, NAME(x), STORED, T, LANES, VECTORS and DEPTH. */

#define V NAME(vector)
#define WIDTH (VECTORS * LANES)
#define EACH(i, count) _Pragma("GCC unroll 4") for (int i = 0; i < count; i++)
typedef T V __attribute__((vector_size(LANES * sizeof(T))));

/* The pointers to the flag and the counters: see TRY in runtime.c. */
static int NAME(wait)(int64_t *progress, int64_t panels) {
  while (__atomic_load_n(progress + 2, __ATOMIC_ACQUIRE) < panels && !__atomic_load_n((char *)progress, __ATOMIC_RELAXED)) ad_yield();
  return !__atomic_load_n((char *)progress, __ATOMIC_RELAXED);
}

/* Ends a thread's turn, after those before it. Returns whether the work goes on. */
static int NAME(end_turn)(int64_t *progress, int64_t turn, int is_usual) {
  if (!is_usual) __atomic_store_n((char *)progress, 1, __ATOMIC_RELAXED);
  if (!NAME(wait)(progress, turn)) return 0;
  __atomic_store_n(progress + 2, turn + 1, __ATOMIC_RELEASE);
  return 1;
}

/* Copies `columns` of a matrix, times `sign`, into a panel of zeros: of column j, the first `rows + j * slope`. */
static int NAME(get)(T *restrict panel, const STORED *from, int64_t down, int64_t across, int64_t rows, int64_t slope, int64_t columns, T sign) {
  T trace = 0;
  if (across == 1 || across == -1) {
    for (int64_t k = 0; k < rows + slope * (columns - 1); k++) {
      if (slope || k + 8 < rows) __builtin_prefetch(from + (k + 8) * down), __builtin_prefetch(from + (k + 8) * down + (columns - 1) * across);
      for (int64_t j = k < rows ? 0 : k - rows + 1; j < columns; j++) panel[k * WIDTH + j] = sign * from[k * down + j * across];
    }
  } else {
    for (int64_t k0 = 0; k0 < rows + slope * columns; k0 += 64)
      for (int64_t j = 0; j < columns; j++)
        for (int64_t k = k0; k < ad_min(k0 + 64, rows + j * slope); k++) panel[k * WIDTH + j] = sign * from[k * down + j * across];
  }
  V traces = {0};
  for (V *v = (V *)panel; v < (V *)(panel + (rows + slope * (columns - 1)) * WIDTH); v++) traces += *v - *v;
  for (int l = 0; l < LANES; l++) trace += traces[l];
  return trace == 0;
}

static int NAME(put)(STORED *to, const T *restrict panel, int64_t down, int64_t across, int64_t rows, int64_t columns) {
  int finite = 1;
  if (across == 1) {
    for (int64_t k = 0; k < rows; k++)
      for (int64_t j = 0; j < columns; j++) to[k * down + j] = panel[k * WIDTH + j], finite &= to[k * down + j] - to[k * down + j] == 0;
    return finite;
  }
  for (int64_t k0 = 0; k0 < rows; k0 += 64)
    for (int64_t j = 0; j < columns; j++)
      for (int64_t k = k0; k < ad_min(k0 + 64, rows); k++) {
        const STORED x = to[k * down + j * across] = panel[k * WIDTH + j];
        finite &= x - x == 0;
      }
  return finite;
}
