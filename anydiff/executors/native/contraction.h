/* C = A B over tables of offsets: element (m, k) of A is at a_rows[m] + a_inner[k], and so on. A matrix product, a
   convolution and its adjoints differ only in their tables.

   B is read in panels of a few vectors, which microkernel.h multiplies. Unless B can be read where it lies, a block
   of it at a time is packed. With no rows, that is all that is done, into the array that is given as C.

   The includer defines KERNEL, NAME(x), T, LANES, BLOCK_ROWS, MAX_VECTORS, MAX_PREFETCHES, and what AD_TRANSPOSE
   needs. In the scratch memory, a block of B takes up to MAX_BLOCK_BYTES. One of A follows, up to PACKED_DEPTH deep.
   The lists of zero_rows.h, for up to MAX_LISTED rows, are at its end. */

/* One vector's worth of columns, for `depth` values of k. `along` says that the columns lie side by side,
   and `across[i]` that the i-th LANES values of k do, or the last LANES if fewer are left.
   A column is given no value but its own, since other threads may be reading weights that are packed again. */
static __attribute__((noinline)) void NAME(pack)(V *restrict panel, int64_t vectors, const T *restrict b, const int64_t *columns,
                                                  int64_t count, int along, const int64_t *inner, const uint8_t *across, int64_t depth) {
  if (along) {
    for (int64_t k = 0; k < depth; k++) panel[k * vectors] = NAME(load)(b + columns[0] + inner[k], count);
    return;
  }
  for (int64_t k = 0; k < depth; k += LANES) {
    if (depth >= LANES && across[k / LANES]) {
      k = ad_min(k, depth - LANES); /* the last square overlaps the one before */
      V rows[LANES];
      _Pragma("GCC unroll 16") for (int j = 0; j < LANES; j++) rows[j] = NAME(load)(b + columns[j < count ? j : 0] + inner[k], LANES);
      AD_TRANSPOSE(rows);
      _Pragma("GCC unroll 16") for (int j = 0; j < LANES; j++) panel[(k + j) * vectors] = rows[j];
    } else {
      const int64_t end = ad_min(k + LANES, depth);
      for (int64_t i = k; i < end && count < LANES; i++) NAME(store)((T *)(panel + i * vectors) + count, (V){0}, LANES - count);
      for (int64_t j = 0; j < count; j++) {
        const T *column = b + columns[j];
        T *lane = (T *)(panel + k * vectors) + j;
        for (int64_t i = k; i < end; i++, lane += vectors * LANES) *lane = column[inner[i]];
      }
    }
  }
}

/* The same for all of k, if values of it that are `gap` apart lie close together, as the taps of a filter do. */
static __attribute__((noinline)) void NAME(pack_taps)(V *restrict panel, int64_t vectors, const T *restrict b, const int64_t *columns, int64_t count,
                                                       const int64_t *inner, int64_t depth, int64_t gap) {
  for (int64_t k = 0; k < gap; k++)
    for (int64_t first = k, end; first < depth; first = end) {
      int64_t span = 1;
      for (end = first + gap; end < depth && inner[end] - inner[first] >= span && inner[end] - inner[first] < LANES; end += gap)
        span = inner[end] - inner[first] + 1;
      V rows[LANES];
      _Pragma("GCC unroll 16") for (int j = 0; j < LANES; j++) rows[j] = NAME(load)(b + columns[j < count ? j : 0] + inner[first], span);
      AD_TRANSPOSE(rows);
      for (int64_t i = first; i < end; i += gap) panel[i * vectors] = rows[inner[i] - inner[first]];
    }
}

/* Columns 0 to `width`, as panels that begin `gap` elements apart. */
static __attribute__((noinline)) void NAME(pack_block)(T *panels, int64_t gap, int64_t vectors, const T *b, const int64_t *columns,
                                                        const uint8_t *along, int64_t width, const int64_t *inner,
                                                        const uint8_t *across, int64_t depth) {
  int64_t whole = 0; /* panels of side-by-side columns, which are copied a row of B at a time */
  while ((whole + 1) * LANES <= width && along[whole]) whole++;
  whole = whole < vectors ? 0 : whole / vectors;
  for (int64_t k = 0; k < depth && whole; k++)
    for (int64_t i = 0; i < whole; i++) {
      V *row = (V *)(panels + i * gap) + k * vectors;
      for (int64_t v = 0; v < vectors; v++) row[v] = NAME(load)(b + inner[k] + columns[(i * vectors + v) * LANES], LANES);
    }
  for (int64_t i = whole, v = whole * vectors; v * LANES < width; i++)
    for (int64_t j = 0; j < vectors && v * LANES < width; j++, v++)
      NAME(pack)((V *)(panels + i * gap) + j, vectors, b, columns + v * LANES, ad_min(width - v * LANES, LANES), along[v], inner, across, depth);
}

/* For a panel whose columns do not lie side by side in C. Where its rows do, the results are transposed in squares. */
static __attribute__((noinline)) void NAME(scatter)(void (*microkernel)(const ad_panel *), const ad_panel *panel, int64_t width) {
  enum { WIDTH = MAX_VECTORS * LANES };
  _Alignas(64) T block[BLOCK_ROWS * WIDTH];
  int64_t block_rows[BLOCK_ROWS], block_columns[WIDTH];
  uint8_t across[MAX_VECTORS];
  for (int i = 0; i < BLOCK_ROWS; i++) block_rows[i] = i * WIDTH;
  for (int j = 0; j < WIDTH; j++) block_columns[j] = j, across[j / LANES] = 1;
  ad_panel some = *panel;
  some.c = block, some.c_rows = block_rows, some.c_columns = block_columns, some.adds = 0, some.last_lanes = LANES;
  for (int64_t m = 0; m < panel->height; m += LANES) {
    if (m % BLOCK_ROWS == 0) some.a_rows = panel->a_rows + m, some.height = ad_min(panel->height - m, BLOCK_ROWS), microkernel(&some);
    const T *results = block + m % BLOCK_ROWS * WIDTH;
    const int64_t *rows = panel->c_rows + m, count = ad_min(panel->height - m, LANES);
    int along = count > 2;
    for (int64_t i = 1; i < count; i++) along &= rows[i] == rows[0] + i;
    V columns[WIDTH];
    if (along) NAME(pack)(columns, 1, results, block_rows, count, 0, block_columns, across, (width + LANES - 1) / LANES * LANES);
    for (int64_t j = 0; j < width; j++) {
      T *c = (T *)panel->c + panel->c_columns[j];
      if (along) NAME(store)(c + rows[0], panel->adds ? NAME(load)(c + rows[0], count) + columns[j] : columns[j], count);
      else for (int64_t i = 0; i < count; i++) c[rows[i]] = panel->adds ? c[rows[i]] + results[i * WIDTH + j] : results[i * WIDTH + j];
    }
  }
}

/* Copies the panel's block of A, whose rows lie side by side, and has it read the copy. That is in strips of whole
   microtiles, so that each microtile goes through memory in order. */
static __attribute__((noinline)) void NAME(pack_rows)(ad_panel *panel, T *restrict copy, const int64_t *rows, const int64_t *steps, int64_t strip,
                                                       const T *a, const int64_t *inner) {
  const int64_t depth = panel->depth, height = panel->height;
  int64_t from[BLOCK_ROWS], to[BLOCK_ROWS], count = 0, whole = 0; /* the vectors of one k, and those that end inside the block */
  for (int64_t top = 0; top < height; top += strip)
    for (int64_t i = top; i < ad_min(top + strip, height); i += LANES) from[count] = i, to[count++] = rows[i], whole += i + LANES <= height;
  for (int64_t first = 0; first < depth; first += 8) {
    const int64_t end = ad_min(first + 8, depth);
    for (int64_t k = first; k < end; k++) __builtin_prefetch(a + inner[k] + 2 * height - 1, 0, 2); /* the next block's: each k is in a page of its own */
    for (int64_t v = 0; v < whole; v++)
      for (int64_t k = first; k < end; k++) NAME(store)(copy + to[v] + steps[k], NAME(load)(a + from[v] + inner[k], LANES), LANES);
    for (int64_t v = whole; v < count; v++)
      for (int64_t k = first; k < end; k++) NAME(store)(copy + to[v] + steps[k], NAME(load)(a + from[v] + inner[k], height - from[v]), LANES);
  }
  panel->a = copy, panel->a_rows = rows, panel->a_inner = steps;
}

AD_KERNEL(KERNEL) {
  const int64_t *microkernels = n; /* for a panel of 1 vector, of 2, and so on */
  n += MAX_VECTORS;
  const int64_t batches = n[0], M = n[1], N = n[2], K = n[3], row_parts = n[4], column_parts = n[5], inner_parts = n[6];
  const int64_t block_height = n[7], block_width = n[8], block_depth = n[9], rows = n[10], vectors = n[11];
  /* If B lies in panels, `b_gap` is the distance between them, and `b_step` that between their rows. */
  const int64_t b_gap = n[12], b_step = n[13], looks_ahead = n[14], adds = n[15], packs_a = n[16], b_by_table = n[17];
  const int64_t b_in_place = n[18], skips_rows = n[19], skips_inner = n[20], tap_gap = n[21], width = vectors * LANES, panels = (N + width - 1) / width;
  const int64_t *a_batch = (int64_t *)p[4], *a_rows = (int64_t *)p[5], *a_inner = (int64_t *)p[6];
  const int64_t *b_batch = (int64_t *)p[7], *b_inner = (int64_t *)p[8], *b_columns = (int64_t *)p[9];
  const uint8_t *b_across = (uint8_t *)p[10], *b_along = (uint8_t *)p[11];
  /* Tasks write where p[3] and the tables from p[12] say. With parts of k, that is a workspace, and C's own
     tables follow. */
  char *const *tables = p + (first < 0 ? 16 : 12);
  const int64_t *c_batch = (int64_t *)tables[0], *c_rows = (int64_t *)tables[1], *c_columns = (int64_t *)tables[2];
  const uint8_t *c_along = (uint8_t *)tables[3];
  T *const packed_a = (T *)(scratch + MAX_BLOCK_BYTES);
  int64_t packed_rows[BLOCK_ROWS], packed_steps[PACKED_DEPTH];
  /* A vector may reach into the next k, which is written after it, and at the end of a strip into a gap. */
  const int strip = rows > LANES ? rows : LANES / (int)rows * rows, step = rows > LANES ? (strip + LANES - 1) / LANES * LANES : strip;
  for (int i = 0; packs_a && i < BLOCK_ROWS; i++) packed_rows[i] = i / strip * (PACKED_DEPTH + 3) * step + i % strip;
  for (int64_t k = 0; packs_a && k < ad_min(block_depth, K); k++) packed_steps[k] = k * step;
  /* A last vector that is not whole would reach past the end of B, so its panel is always packed. */
  const int64_t packed_from = b_in_place && N % LANES ? (panels - 1) * width : N;
  /* The last pointers are the ranges to prefetch, and the last sizes their lengths and each microtile's share. */
  const int64_t prefetch_count = n[22];
  ad_prefetch prefetches[MAX_PREFETCHES];
  for (int64_t i = 0; i < prefetch_count; i++) {
    const intptr_t start = (intptr_t)p[n[23] + i];
    prefetches[i] = (ad_prefetch){start, start + n[24 + 2 * i], n[25 + 2 * i]};
  }
  int64_t *const a_kept = (int64_t *)(scratch + SCRATCH_BYTES) - 2 * MAX_LISTED, *const c_kept = a_kept + MAX_LISTED;
  const int64_t part_size = batches * M * panels * width;

  for (int64_t row = 0; first < 0 && row < batches * M; row++) {
    T *c = (T *)p[2] + c_batch[row / M] + c_rows[row % M];
    for (int64_t j = 0; j < N; j += LANES) {
      const T *partial = (T *)p[3] + row * panels * width + j;
      const int64_t count = ad_min(N - j, LANES);
      V sum = NAME(load)(partial, count);
      for (int64_t part = 1; part < inner_parts; part++) sum += NAME(load)(partial + part * part_size, count);
      if (c_along[j / LANES]) NAME(store)(c + c_columns[j], adds ? NAME(load)(c + c_columns[j], count) + sum : sum, count);
      else for (int64_t l = 0; l < count; l++) c[c_columns[j + l]] = adds ? c[c_columns[j + l]] + sum[l] : sum[l];
    }
  }
  const int64_t microtiles = (M + rows - 1) / rows, steps = (K + LANES - 1) / LANES;
  for (int64_t task = first; first >= 0 && task < last; task++) {
    int64_t batch = task, part = 0, m0 = 0, m1 = M, n0 = 0, n1 = N, k0 = 0, k1 = K;
    if (column_parts * row_parts * inner_parts > 1) { /* these divisions take longer than a small item of a batch */
      const int64_t column_part = task % column_parts, row_part = task / column_parts % row_parts;
      batch = task / (column_parts * row_parts) % batches, part = task / (column_parts * row_parts * batches);
      m0 = ad_split(microtiles, row_part, row_parts) * rows, m1 = ad_min(ad_split(microtiles, row_part + 1, row_parts) * rows, M);
      n0 = ad_split(panels, column_part, column_parts) * width, n1 = ad_min(ad_split(panels, column_part + 1, column_parts) * width, N);
      k0 = ad_split(steps, part, inner_parts) * LANES, k1 = ad_min(ad_split(steps, part + 1, inner_parts) * LANES, K);
    }
    const T *b = (T *)p[1] + b_batch[batch];
    ad_panel panel = {.a = (T *)p[0] + a_batch[batch], .c = (T *)p[3] + c_batch[batch] + part * part_size};
    panel.prefetches = prefetches, panel.prefetches_end = prefetches + prefetch_count;
    for (int64_t j = n0; tap_gap && j < n1; j += LANES)
      NAME(pack_taps)((V *)((T *)panel.c + j / width * width * K) + j % width / LANES, vectors, b, b_columns + j, ad_min(n1 - j, LANES), b_inner, K, tap_gap);
    if (tap_gap) continue;
    const int64_t *own_a = a_rows + m0, *own_c = c_rows + m0;
    int64_t height = m1 - m0;
    if (skips_rows && height <= MAX_LISTED) {
      height = NAME(rows_needed)(a_kept, c_kept, (const T *)panel.a + k0, own_a, own_c, height, k1 - k0);
      own_a = a_kept, own_c = c_kept;
    }
    for (int64_t left = n0; left < n1; left += block_width) {
      const int64_t right = ad_min(left + block_width, n1);
      for (int64_t k = k0; k < k1; k += block_depth) {
        panel.depth = ad_min(block_depth, k1 - k), panel.a_inner = a_inner + k, panel.b_inner = b_inner + k;
        panel.adds = k > k0 || (adds && inner_parts == 1);
        int64_t gap = b_gap ? b_gap : M ? panel.depth * width : K * width;
        T *block = b_gap ? (T *)b + (left ? left / width : 0) * gap + k * b_step : M ? (T *)scratch : (T *)panel.c + left * K + k * width;
        if (!b_gap && !b_by_table)
          NAME(pack_block)(block, gap, vectors, b, b_columns + left, b_along + left / LANES, right - left, b_inner + k, b_across + k / LANES, panel.depth);
        if (right > packed_from)
          NAME(pack_block)((T *)scratch, 0, vectors, b, b_columns + packed_from, b_along + packed_from / LANES, N - packed_from, b_inner + k, b_across + k / LANES, panel.depth);
        const int64_t dense_gap = panel.depth * width;
        if (skips_inner && NAME(drop_inner)(&panel, a_kept, (T *)scratch, block, gap, (T *)p[0] + a_batch[batch] + *own_a, height, width, right - left))
          block = (T *)scratch, gap = dense_gap;
        const int64_t *const own_inner = panel.a_inner;
        panel.ahead = (const char *)(block + looks_ahead * panel.depth * width), panel.ahead_step = 64 * looks_ahead;
        for (int64_t m = 0; m < height; m += block_height) {
          panel.a_rows = own_a + m, panel.c_rows = own_c + m, panel.height = ad_min(block_height, height - m);
          panel.b = block, panel.b_step = b_gap ? b_step : width;
          if (packs_a) NAME(pack_rows)(&panel, packed_a, packed_rows, packed_steps, strip, (T *)p[0] + a_batch[batch] + own_a[m], own_inner);
          for (int64_t j = left; j < right; j += width, panel.b = (const T *)panel.b + gap) {
            const int64_t columns = ad_min(right - j, width);
            void (*multiply)(const ad_panel *) = (void (*)(const ad_panel *))(intptr_t)microkernels[(columns - 1) / LANES];
            if (b_by_table) panel.b = b + b_columns[j];
            if (j == packed_from) panel.b = scratch, panel.b_step = width;
            int along = 1;
            for (int64_t v = j / LANES; v * LANES < j + columns; v++) along &= c_along[v];
            panel.c_columns = c_columns + j, panel.last_lanes = (columns - 1) % LANES + 1;
            if (along) multiply(&panel);
            else NAME(scatter)(multiply, &panel, columns);
          }
        }
      }
    }
    for (int64_t m = height; m < m1 - m0 && n0 < n1; m++) {
      T *const c = (T *)panel.c + c_columns[n0];
      __builtin_memcpy(c + c_kept[m], c + a_kept[height], (n1 - n0) * sizeof(T));
    }
  }
}

#undef V
