/* The microkernel: one panel of a contraction, in microtiles of ROWS rows and VECTORS vectors that stay in
   registers. A is read in place, an element at a time. The includer defines KERNEL, NAME(x), T, LANES, ROWS,
   VECTORS, and B_BY_TABLE if B's rows are not evenly spaced. */

#define V NAME(vector)
#ifdef __clang__ /* given a number, clang 14 unrolls before it knows `max_rows`, and then leaves the sums in memory */
#define EACH(i, count) _Pragma("clang loop unroll(full)") for (int i = 0; i < count; i++)
#else
#define EACH(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < count; i++)
#endif
typedef T V __attribute__((vector_size(LANES * sizeof(T))));
AD_PARTIAL_ACCESS(NAME(load), NAME(store), T, V)

/* `max_rows` is a constant. Rows from `height` on repeat the first, and are not stored. */
AD_INLINE const char *NAME(microtile)(const ad_panel *p, int64_t first, int64_t height, int max_rows, const char *ahead) {
  const T *rows[ROWS], *b = p->b;
  V sums[ROWS][VECTORS];
  for (ad_prefetch *prefetch = p->prefetches; prefetch < p->prefetches_end; prefetch++) {
    intptr_t line = prefetch->next;
    for (const intptr_t end = ad_min(line + prefetch->each, prefetch->end); line < end; line += 64) __builtin_prefetch((void *)line, 0, 2);
    prefetch->next = line;
  }
  EACH(i, max_rows) {
    rows[i] = (const T *)p->a + p->a_rows[first + (i < height ? i : 0)];
    __asm__("" : "+r"(rows[i])); /* or the compiler takes the sum apart again, and runs out of registers */
    EACH(j, VECTORS) sums[i][j] = (V){0};
  }
  const int64_t *const end = p->a_inner + p->depth, b_step = p->b_step, ahead_step = p->ahead_step;
  const int64_t *const b_end = B_BY_TABLE ? p->b_inner + p->depth : 0;
  for (int64_t k = -p->depth; k; k++, b += B_BY_TABLE ? 0 : b_step) {
    const int64_t at = end[k];
    const T *const b_row = B_BY_TABLE ? b + b_end[k] : b;
    V columns[VECTORS];
    EACH(j, VECTORS) {
      columns[j] = NAME(load)(b_row + j * LANES, LANES);
      AD_IN_REGISTER(columns[j]); /* or gcc loads it again for each row, when registers are as few as AVX2's */
    }
    if (VECTORS > 3 && !B_BY_TABLE) __builtin_prefetch(ahead, 0, 2), ahead += ahead_step; /* taller microtiles have no register for it */
    EACH(i, max_rows) {
      T element = rows[i][at];
      EACH(j, VECTORS) sums[i][j] += element * columns[j];
    }
  }
  const int64_t last_lanes = p->last_lanes, adds = p->adds, *c_rows = p->c_rows + first;
  T *starts[VECTORS];
  EACH(j, VECTORS) starts[j] = (T *)p->c + p->c_columns[j * LANES];
  EACH(i, max_rows) if (i < height) {
    int64_t row = c_rows[i];
    if (adds) EACH(j, VECTORS) sums[i][j] += NAME(load)(starts[j] + row, j < VECTORS - 1 ? LANES : last_lanes);
    EACH(j, VECTORS) NAME(store)(starts[j] + row, sums[i][j], j < VECTORS - 1 ? LANES : last_lanes);
  }
  return ahead;
}

void KERNEL(const ad_panel *p) {
  enum { FEW = (ROWS + 1) / 3 };
  const char *ahead = p->ahead;
  int64_t first = 0;
  for (; p->height - first > 2 * FEW; first += ROWS) ahead = NAME(microtile)(p, first, p->height - first, ROWS, ahead);
  if (p->height - first > FEW) NAME(microtile)(p, first, p->height - first, 2 * FEW, ahead);
  else if (p->height > first) NAME(microtile)(p, first, p->height - first, FEW, ahead);
}

#undef V
#undef EACH
