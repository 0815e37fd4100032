/* Solutions, inverses and determinants of large matrices, by LU with partial pivoting.

   A panel goes through the row swaps and eliminations of each panel before it, and is then factored itself. Later swaps
   leave it alone, so other threads may read it from then on. Multipliers and right-hand sides are held negated, since
   the microkernel can only add. */

enum { NAME(SOLVE), NAME(INV), NAME(DET), NAME(SLOGDET) };

typedef struct {
  double largest, sign, log; /* of the pivots so far */
  int64_t swaps[WIDTH];
} NAME(pivots);

/* Adds to the panel's rows from `low` to `high` the product of those rows of `factor` and its own block at `at`. */
static void NAME(update)(void (*multiply)(const ad_panel *), T *panel, const T *factor, int64_t at, int64_t low, int64_t high) {
  enum { ROWS = 96 };
  int64_t rows[ROWS], ones[WIDTH];
  for (int i = 0; i < ROWS; i++) rows[i] = i * WIDTH;
  for (int i = 0; i < WIDTH; i++) ones[i] = i;
  ad_panel p = {.b = panel + at * WIDTH, .a_rows = rows, .a_inner = ones, .c_rows = rows, .c_columns = ones};
  p.depth = p.b_step = WIDTH, p.last_lanes = LANES, p.adds = 1, p.ahead = (const char *)p.b;
  for (; low < high; low += ROWS) p.a = factor + low * WIDTH, p.c = panel + low * WIDTH, p.height = ad_min(ROWS, high - low), multiply(&p);
}

AD_INLINE void NAME(swap)(T *panel, int64_t i, int64_t j) {
  V *const x = (V *)(panel + i * WIDTH), *const y = (V *)(panel + j * WIDTH), was;
  EACH(v, VECTORS) was = x[v], x[v] = y[v], y[v] = was;
}

/* Solves with a diagonal block's unit lower triangle, or with its upper one, which also restores the sign. */
AD_INLINE void NAME(substitute)(T *block, const T *diagonal, int is_upper) {
  for (int64_t step = 0; step < WIDTH; step++) {
    const int64_t i = is_upper ? WIDTH - 1 - step : step;
    V row[VECTORS];
    EACH(v, VECTORS) row[v] = ((V *)block)[i * VECTORS + v];
    for (int64_t k = is_upper ? i + 1 : 0; k < (is_upper ? WIDTH : i); k++)
      EACH(v, VECTORS) row[v] += diagonal[i * WIDTH + k] * ((V *)block)[k * VECTORS + v];
    EACH(v, VECTORS) ((V *)block)[i * VECTORS + v] = is_upper ? -row[v] / diagonal[i * WIDTH + i] : row[v];
  }
}

/* From row `first` to row `size`. Whether a pivot is 0 can depend on rounding, and then NumPy's answer is the one that counts. */
static int NAME(factor)(T *panel, int64_t first, int64_t size, NAME(pivots) *pivots) {
  for (int64_t j = 0; j < WIDTH; j++) {
    const int64_t k = first + j;
    T *const row = panel + k * WIDTH, largest = fabs(row[j]);
    pivots->swaps[j] = k;
    if (k >= size) {
      row[j] = 1;
      continue;
    }
    for (int64_t i = k + 1; i < size; i++)
      if (fabs(panel[i * WIDTH + j]) > largest) largest = fabs(panel[i * WIDTH + j]), pivots->swaps[j] = i;
    pivots->largest = fmax(pivots->largest, largest), pivots->log += log(largest);
    if (!(largest > 1e-12 * pivots->largest && largest < 1e280)) return 0;
    NAME(swap)(panel, k, pivots->swaps[j]);
    if ((pivots->swaps[j] != k) != (row[j] < 0)) pivots->sign = -pivots->sign;
    V right[VECTORS] = {0};
    for (int64_t l = j + 1; l < WIDTH; l++) right[l / LANES][l % LANES] = row[l];
    for (T *other = row + WIDTH; other < panel + size * WIDTH; other += WIDTH) {
      const T multiplier = -other[j] / row[j];
      EACH(v, VECTORS) ((V *)other)[v] += multiplier * right[v];
      other[j] = multiplier;
    }
  }
  return 1;
}

/* The pointers are those of triangles.h, but a determinant has its sign in place of the right-hand sides. The sizes
   are the microkernel, those below, and each array's strides. */
AD_KERNEL(KERNEL) {
  void (*const multiply)(const ad_panel *) = (void (*)(const ad_panel *))(intptr_t)n[0];
  const int64_t items = n[1], size = n[2], sides = n[3], kind = n[4], *a = n + 5, *b = n + 7, *y = n + 9;
  const int64_t blocks = (size + WIDTH - 1) / WIDTH, panels = blocks + (sides + WIDTH - 1) / WIDTH, length = (blocks * WIDTH + 2) * WIDTH;
  int64_t *const progress = (int64_t *)p[7];
  for (int64_t turn; first >= 0 && (turn = __atomic_fetch_add(progress + 1, 1, __ATOMIC_RELAXED)) < items * panels;) {
    const int64_t item = turn / panels, number = turn % panels, start = turn - number, is_side = number >= blocks;
    const int64_t left = (number - is_side * blocks) * WIDTH, columns = ad_min((is_side ? sides : size) - left, WIDTH);
    T *const all = (T *)p[3] + item % 2 * panels * length, *const panel = all + number * length;
#define PIVOTS(block) ((NAME(pivots) *)(all + ((block) + 1) * length - 2 * WIDTH)) /* in two more rows of its panel */
    if (!NAME(wait)(progress, start - panels)) return; /* for the item that had this half of the workspace */
    __builtin_memset(panel, 0, length * sizeof(T));
    const int64_t *const at = is_side ? b : a;
    int is_usual = 1;
    if (is_side && kind == NAME(INV))
      for (int64_t j = 0; j < columns; j++) panel[(left + j) * WIDTH + j] = -1;
    else
      is_usual = NAME(get)(panel, (STORED *)p[is_side] + ((int64_t *)p[4 + is_side])[item] + left * at[1], at[0], at[1], size, 0, columns, is_side ? -1 : 1);
    for (int64_t block = 0; is_usual && block < ad_min(number, blocks); block++) {
      if (!NAME(wait)(progress, start + block + 1)) return;
      for (int64_t j = 0; j < WIDTH; j++) NAME(swap)(panel, block * WIDTH + j, PIVOTS(block)->swaps[j]);
      NAME(substitute)(panel + block * WIDTH * WIDTH, all + block * length + block * WIDTH * WIDTH, 0);
      NAME(update)(multiply, panel, all + block * length, block * WIDTH, (block + 1) * WIDTH, size);
    }
    for (int64_t block = blocks - 1; is_usual && is_side && block >= 0; block--) {
      NAME(substitute)(panel + block * WIDTH * WIDTH, all + block * length + block * WIDTH * WIDTH, 1);
      NAME(update)(multiply, panel, all + block * length, block * WIDTH, 0, block * WIDTH);
    }
    STORED *const to = (STORED *)p[2] + ((int64_t *)p[6])[item];
    if (is_usual && is_side) is_usual = NAME(put)(to + left * y[1], panel, y[0], y[1], size, columns);
    if (is_usual && !is_side) {
      NAME(pivots) *const own = PIVOTS(number);
      *own = number ? *PIVOTS(number - 1) : (NAME(pivots)){1e-280, 1, 0};
      is_usual = NAME(factor)(panel, left, size, own);
      if (number == blocks - 1 && kind == NAME(DET)) *to = own->sign * exp(own->log);
      if (number == blocks - 1 && kind == NAME(SLOGDET)) *to = own->log, ((STORED *)p[1])[((int64_t *)p[5])[item]] = own->sign;
    }
    if (!NAME(end_turn)(progress, turn, is_usual)) return;
  }
}

#undef PIVOTS
#undef V
#undef WIDTH
#undef EACH
