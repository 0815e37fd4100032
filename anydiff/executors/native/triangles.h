/* Cholesky factors and triangular solves of large matrices, on the contractions' microkernel and our own threads.

   The first panels are those of an upper triangle U. A panel is solved against the transpose of U, a block of rows at
   a time. A panel of a Cholesky factor is such a solve too, with the panels before it. */

/* The panel holds negated values from row `first` on, since the microkernel can only add. */
static void NAME(add_products)(void (*multiply)(const ad_panel *), T *panel, const T *triangle, int64_t first) {
  int64_t steps[DEPTH > WIDTH ? DEPTH : WIDTH], ones[WIDTH];
  for (int i = 0; i < (int)(sizeof steps / sizeof *steps); i++) steps[i] = i * WIDTH;
  for (int i = 0; i < WIDTH; i++) ones[i] = i;
  ad_panel p = {.c = panel + first * WIDTH, .a_rows = ones, .a_inner = steps, .c_rows = steps, .c_columns = ones};
  p.height = p.b_step = WIDTH, p.last_lanes = LANES, p.adds = 1;
  for (int64_t k = 0; k < first; k += DEPTH) {
    p.a = triangle + k * WIDTH, p.ahead = (const char *)(p.b = panel + k * WIDTH), p.depth = ad_min(DEPTH, first - k);
    multiply(&p);
  }
}

/* Row i of a block: what is left of it after the rows above, with the right sign again. */
AD_INLINE void NAME(eliminate)(V *row, const T *block, const T *diagonal, int64_t i) {
  EACH(v, VECTORS) row[v] = -((const V *)block)[i * VECTORS + v];
  for (int64_t k = 0; k < i; k++) EACH(v, VECTORS) row[v] -= diagonal[k * WIDTH + i] * ((const V *)block)[k * VECTORS + v];
}

static void NAME(substitute)(T *block, const T *diagonal) {
  for (int64_t i = 0; i < WIDTH; i++) {
    V row[VECTORS];
    NAME(eliminate)(row, block, diagonal, i);
    EACH(v, VECTORS) ((V *)block)[i * VECTORS + v] = row[v] / diagonal[i * WIDTH + i];
  }
}

/* Whether a pivot is positive can depend on rounding, and then NumPy's answer is the one that counts. */
static int NAME(factor)(T *block, int64_t columns, const T *scales) {
  for (int64_t i = 0; i < columns; i++) {
    V row[VECTORS];
    NAME(eliminate)(row, block, block, i);
    const T pivot = row[i / LANES][i % LANES];
    if (!(pivot > 1e-12 * scales[i] && pivot > 1e-280 && pivot < 1e280)) return 0;
    for (int64_t j = 0; j < WIDTH; j++) block[i * WIDTH + j] = j < i ? 0 : row[j / LANES][j % LANES] / sqrt(pivot);
  }
  return 1;
}

/* The pointers are the triangle, the right-hand sides, the result, the workspace, a table of each array's items, and
   the progress. The sizes are the microkernel, those below, and each array's offset and strides. */
AD_KERNEL(KERNEL) {
  void (*const multiply)(const ad_panel *) = (void (*)(const ad_panel *))(intptr_t)n[0];
  const int64_t items = n[1], size = n[2], sides = n[3], factors = n[4], is_unit = n[5], *a = n + 6, *b = n + 9, *y = n + 12;
  const int64_t blocks = (size + WIDTH - 1) / WIDTH, panels = blocks + (sides + WIDTH - 1) / WIDTH, length = blocks * WIDTH * WIDTH;
  int64_t *const progress = (int64_t *)p[7];
  for (int64_t turn; first >= 0 && (turn = __atomic_fetch_add(progress + 1, 1, __ATOMIC_RELAXED)) < items * panels;) {
    const int64_t item = turn / panels, number = turn % panels, start = turn - number, is_side = number >= blocks;
    const int64_t left = (number - is_side * blocks) * WIDTH, columns = ad_min((is_side ? sides : size) - left, WIDTH);
    T *const all = (T *)p[3] + item % 2 * panels * length, *const panel = all + number * length, *const own = panel + left * WIDTH;
    if (!NAME(wait)(progress, start - panels)) return; /* for the item that had this half of the workspace */
    __builtin_memset(panel, 0, length * sizeof(T));
    const int64_t *const at = is_side ? b : a;
    const STORED *const from = (STORED *)p[is_side] + ((int64_t *)p[4 + is_side])[item] + at[0] + left * at[2];
    int is_usual = NAME(get)(panel, from, at[1], at[2], is_side ? size : left + 1 - is_unit, !is_side, columns, is_side || factors ? -1 : 1);
    T scales[WIDTH];
    for (int64_t j = 0; j < WIDTH && !is_side; j++) {
      if (!factors && (is_unit || j >= columns)) own[j * WIDTH + j] = 1;
      scales[j] = -own[j * WIDTH + j], is_usual &= factors || scales[j] != 0;
    }
    for (int64_t block = 0; is_usual && block < (is_side ? blocks : factors * number); block++) {
      if (!NAME(wait)(progress, start + block + 1)) return;
      NAME(add_products)(multiply, panel, all + block * length, block * WIDTH);
      NAME(substitute)(panel + block * WIDTH * WIDTH, all + block * length + block * WIDTH * WIDTH);
    }
    if (is_usual && factors) NAME(add_products)(multiply, panel, panel, left), is_usual = NAME(factor)(own, columns, scales);
    STORED *const to = (STORED *)p[2] + ((int64_t *)p[6])[item] + y[0] + left * y[2];
    if (is_usual && (is_side || factors)) is_usual = NAME(put)(to, panel, y[1], y[2], size, columns);
    if (!NAME(end_turn)(progress, turn, is_usual)) return;
  }
}

#undef V
#undef WIDTH
#undef EACH
