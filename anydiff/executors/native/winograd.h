/* 3x3 convolutions by Winograd's F(2x2, 3x3). A tile is 2x2 outputs, and the 4x4 inputs that they see. Transformed,
   tiles and filters are 16 points each, and a convolution is one matrix product for each point: 16 multiplies for 36.

   The transforms rely on terms that cancel. So an infinity would become NaN, a masked tap would let rounding through,
   and a gradient that is exactly 0 would be noise, which Adam scales up to whole steps. In those cases the sums are
   taken plainly: by the contraction itself if the flag is set (see TRY in runtime.c), or here if they are few.

   The includer defines KERNEL, NAME(x), T, LANES, MAX_VECTORS, MAX_TILES, MAX_CHANNELS, EPSILON, and one of FILTERS,
   OUTPUTS and GRADIENT as 1. */

#define V NAME(vector)
#define EACH(i, count) _Pragma("GCC unroll 4") for (int i = 0; i < count; i++)
typedef T V __attribute__((vector_size(LANES * sizeof(T))));
typedef int32_t NAME(words) __attribute__((vector_size(sizeof(V))));
AD_PARTIAL_ACCESS(NAME(load), NAME(store), T, V)

/* Of the lanes in which a comparison holds, or a sum of comparisons. */
AD_INLINE int NAME(count)(NAME(words) masks) {
  int total = 0;
  _Pragma("omp simd reduction(+ : total)") for (int i = 0; i < (int)sizeof(V) / 4; i++) total -= masks[i];
  return total / (int)(sizeof(T) / 4);
}

#if FILTERS

/* Writes (panel, point, channel, column). The pointers are the filters, the result, and the table of channels. */
AD_KERNEL(KERNEL) {
  const int64_t channels = n[0], columns = n[1], width = n[2], shares = n[3], down = n[4], right = n[5], across = n[6];
  for (int64_t task = first; task < last; task++) {
    const int64_t left = task / shares * width, end = ad_split(channels, task % shares + 1, shares);
    for (int64_t c = ad_split(channels, task % shares, shares); c < end; c++)
      for (int64_t j = 0; j < width && left + j < columns; j += LANES) {
        V g[3][3], t[4][3];
        for (int l = 0; l < LANES; l++) {
          const T *from = (T *)p[0] + ((int64_t *)p[2])[c] + ad_min(left + j + l, columns - 1) * across;
          EACH(y, 3) EACH(x, 3) ((T *)&g[y][x])[l] = from[y * down + x * right];
        }
        NAME(words) masks = {0};
        EACH(y, 3) EACH(x, 3) masks += (NAME(words))(g[y][x] == 0);
        const int zeros = NAME(count)(masks);
        if (zeros >= LANES && zeros < 9 * LANES) g[1][1] += (T)NAN; /* a mask, which the outputs then report */
#define SPREAD(u0, u1, u2, u3, g0, g1, g2) u0 = g0, u1 = (g0 + g2 + g1) / 2, u2 = (g0 + g2 - g1) / 2, u3 = g2
        EACH(x, 3) SPREAD(t[0][x], t[1][x], t[2][x], t[3][x], g[0][x], g[1][x], g[2][x]);
        const int64_t gap = channels * width / LANES;
        V *to = (V *)((T *)p[1] + 16 * left * channels + c * width + j);
        EACH(y, 4) SPREAD(to[4 * y * gap], to[(4 * y + 1) * gap], to[(4 * y + 2) * gap], to[(4 * y + 3) * gap], t[y][0], t[y][1], t[y][2]);
#undef SPREAD
      }
  }
}

#else

typedef struct {
  const T *x;
  T *y;
  int is_high, is_wide; /* whether it has a second row, and a second column */
} NAME(tile);

/* The first sizes, after the microkernels. `channels` are the input's, and `filters` the output's. */
typedef struct {
  int64_t items, height, width, x_down, x_right, y_down, y_right, channels, filters;
} NAME(shape);

/* The first pointers are the input, the output, their tables of items, and the input's table of channels. */
AD_INLINE void NAME(find_tiles)(NAME(tile) *tiles, char *const *p, const NAME(shape) *s, int64_t first, int64_t count) {
  const int64_t high = (s->height + 1) / 2, wide = (s->width + 1) / 2;
  int64_t item = first / (high * wide), row = first / wide % high * 2, column = first % wide * 2;
  for (int64_t i = 0; i < count; i++) {
    tiles[i].x = (T *)p[0] + ((int64_t *)p[2])[item] + row * s->x_down + column * s->x_right;
    tiles[i].y = (T *)p[1] + ((int64_t *)p[3])[item] + row * s->y_down + column * s->y_right;
    tiles[i].is_high = row + 1 < s->height, tiles[i].is_wide = column + 1 < s->width;
    if ((column += 2) >= s->width && (column = 0, row += 2) >= s->height) row = 0, item++;
  }
}

/* Writes (point, tile, channel), with points `gap` vectors apart and tiles `pitch`. */
static __attribute__((noinline)) void NAME(transform_inputs)(V *restrict to, int64_t gap, int64_t pitch, const NAME(tile) *tiles, int64_t count,
                                                              const NAME(shape) *s, const int64_t *channels, int64_t depth) {
  for (int64_t i = 0; i < count; i++, to += pitch) {
    const int64_t rows[] = {0, s->x_down, 2 * s->x_down, (2 + tiles[i].is_high) * s->x_down};
    const int64_t columns[] = {0, s->x_right, 2 * s->x_right, (2 + tiles[i].is_wide) * s->x_right};
    for (int64_t c = 0; c < depth; c += LANES) {
      const int64_t lanes = ad_min(depth - c, LANES);
      V d[4], t[4][4], *point = to + c / LANES;
      EACH(y, 4) {
        EACH(x, 4) d[x] = NAME(load)(tiles[i].x + channels[c] + rows[y] + columns[x], lanes);
        t[y][0] = d[0] - d[2], t[y][1] = d[1] + d[2], t[y][2] = d[2] - d[1], t[y][3] = d[1] - d[3];
      }
      EACH(y, 4) EACH(x, 4) *point = y == 0 ? t[0][x] - t[2][x] : y == 1 ? t[1][x] + t[2][x] : y == 2 ? t[2][x] - t[1][x] : t[1][x] - t[3][x], point += gap;
    }
  }
}

AD_INLINE void NAME(multiply)(const int64_t *microkernels, const ad_panel *panel, int64_t columns) {
  ((void (*)(const ad_panel *))(intptr_t)microkernels[(columns - 1) / LANES])(panel);
}

/* `traces` is a sum of x - x, which is 0 unless an x was not finite. */
AD_INLINE void NAME(report)(char *flag, V traces) {
  for (int l = 0; l < LANES; l++)
    if (traces[l] != 0) __atomic_store_n(flag, 1, __ATOMIC_RELAXED);
}

#endif
#if OUTPUTS

static __attribute__((noinline)) V NAME(transform_outputs)(const V *from, int64_t gap, int64_t pitch, const NAME(tile) *tiles, int64_t count,
                                                            const NAME(shape) *s, int64_t left, int64_t columns, int adds) {
  V traces = {0};
  for (int64_t i = 0; i < count; i++, from += pitch)
    for (int64_t j = 0; j < columns; j += LANES) {
      const int64_t lanes = ad_min(columns - j, LANES);
      const V *point = from + j / LANES;
      V m[4], t[4][2];
      EACH(y, 4) {
        EACH(x, 4) m[x] = *point, point += gap;
        t[y][0] = m[0] + m[1] + m[2], t[y][1] = m[1] - m[2] - m[3];
      }
      EACH(y, 2) EACH(x, 2) if (y <= tiles[i].is_high && x <= tiles[i].is_wide) {
        T *to = tiles[i].y + y * s->y_down + x * s->y_right + left + j;
        V sum = y ? t[1][x] - t[2][x] - t[3][x] : t[0][x] + t[1][x] + t[2][x];
        if (adds) sum += NAME(load)(to, lanes);
        NAME(store)(to, sum, lanes), traces += sum - sum;
      }
    }
  return traces;
}

/* The last pointers are the transformed filters and the flag. */
AD_KERNEL(KERNEL) {
  const NAME(shape) *const s = (const NAME(shape) *)(n + MAX_VECTORS);
  const int64_t *const own = (const int64_t *)(s + 1), tile_parts = own[0], column_parts = own[1], most = own[2], depth = own[3], rows = own[4], width = own[5];
  const int64_t all = s->items * ((s->height + 1) / 2) * ((s->width + 1) / 2), microtiles = (all + rows - 1) / rows, panels = (s->filters + width - 1) / width;
  /* A vector more between the points, or they would all fall in the same sets of the cache. */
  const int64_t input_gap = most * depth / LANES | 1, output_gap = most * width / LANES | 1;
  V *const inputs = (V *)scratch, *const outputs = inputs + 16 * input_gap, traces = {0};
  int64_t ones[MAX_CHANNELS], input_rows[MAX_TILES], output_rows[MAX_TILES];
  NAME(tile) tiles[MAX_TILES];
  for (int i = 0; i < MAX_CHANNELS; i++) ones[i] = i;
  for (int i = 0; i < most; i++) input_rows[i] = i * depth, output_rows[i] = i * width;
  ad_panel panel = {.a_rows = input_rows, .a_inner = ones, .c_rows = output_rows, .c_columns = ones, .b_step = width, .last_lanes = LANES};
  for (int64_t task = first; task < last; task++) {
    const int64_t start = ad_split(microtiles, task / column_parts, tile_parts), share = ad_split(microtiles, task / column_parts + 1, tile_parts) - start;
    const int64_t blocks = (share * rows + most - 1) / most;
    for (int64_t block = 0; block < blocks && !__atomic_load_n(p[6], __ATOMIC_RELAXED); block++) {
      const int64_t tile = (start + ad_split(share, block, blocks)) * rows;
      panel.height = ad_min((start + ad_split(share, block + 1, blocks)) * rows, all) - tile;
      NAME(find_tiles)(tiles, p, s, tile, panel.height);
      for (int64_t c = 0; c < s->channels; c += depth) {
        panel.depth = ad_min(s->channels - c, depth);
        NAME(transform_inputs)(inputs, input_gap, depth / LANES, tiles, panel.height, s, (int64_t *)p[4] + c, panel.depth);
        for (int64_t j = ad_split(panels, task % column_parts, column_parts); j < ad_split(panels, task % column_parts + 1, column_parts); j++) {
          const int64_t columns = ad_min(s->filters - j * width, width);
          for (int point = 0; point < 16; point++) {
            panel.a = inputs + point * input_gap, panel.c = outputs + point * output_gap;
            panel.b = (T *)p[5] + ((16 * j + point) * s->channels + c) * width;
            panel.ahead = (const char *)((T *)panel.b + s->channels * width), panel.ahead_step = 64 * own[6];
            NAME(multiply)(n, &panel, columns);
          }
          traces += NAME(transform_outputs)(outputs, output_gap, width / LANES, tiles, panel.height, s, j * width, columns, c > 0);
        }
      }
      NAME(report)(p[6], traces);
    }
  }
}

#elif GRADIENT

/* The adjoint of the outputs' transform. */
static __attribute__((noinline)) void NAME(transform_gradients)(V *restrict to, int64_t gap, int64_t pitch, const NAME(tile) *tiles, int64_t count,
                                                                 const NAME(shape) *s, int64_t left, int64_t columns) {
  for (int64_t i = 0; i < count; i++, to += pitch)
    for (int64_t j = 0; j < columns; j += LANES) {
      V d[2], t[2][4], *point = to + j / LANES;
      EACH(y, 2) {
        EACH(x, 2) {
          const int is_inside = y <= tiles[i].is_high && x <= tiles[i].is_wide;
          d[x] = is_inside ? NAME(load)(tiles[i].y + y * s->y_down + x * s->y_right + left + j, ad_min(columns - j, LANES)) : (V){0};
        }
        t[y][0] = d[0], t[y][1] = d[0] + d[1], t[y][2] = d[0] - d[1], t[y][3] = -d[1];
      }
      EACH(y, 4) EACH(x, 4) *point = y == 0 ? t[0][x] : y == 1 ? t[0][x] + t[1][x] : y == 2 ? t[0][x] - t[1][x] : -t[1][x], point += gap;
    }
}

/* One tap's gradient over some tiles, for one channel and some filters or else for one filter and some channels. */
static __attribute__((noinline)) V NAME(plain_sum)(char *const *p, const NAME(shape) *s, int64_t first, int64_t count, int64_t x_offset,
                                                    int64_t y_offset, int channels_are_columns, int64_t lanes) {
  NAME(tile) tiles[MAX_TILES];
  V total = {0};
  for (int64_t done = 0; done < count; done += MAX_TILES) {
    V sum = {0};
    NAME(find_tiles)(tiles, p, s, first + done, ad_min(count - done, MAX_TILES));
    for (const NAME(tile) *tile = tiles; tile < tiles + ad_min(count - done, MAX_TILES); tile++)
      for (int row = 0; row <= tile->is_high; row++)
        for (int column = 0; column <= tile->is_wide; column++) {
          const T *x = tile->x + x_offset + row * s->x_down + column * s->x_right, *y = tile->y + y_offset + row * s->y_down + column * s->y_right;
          sum += NAME(load)(channels_are_columns ? x : y, lanes) * *(channels_are_columns ? y : x);
        }
    total += sum;
  }
  return total;
}

AD_INLINE V NAME(size)(V x) { return (V)((NAME(words))x & ~(NAME(words))-(V){0}); }

/* The filters' gradient, a block of rows and columns at a time. Its columns are whichever of the channels and the
   filters lie side by side. The last pointers are the gradient, its tables of rows and columns, the workspace for
   parts of the sum, and the flag. */
AD_KERNEL(KERNEL) {
  const NAME(shape) *const s = (const NAME(shape) *)(n + MAX_VECTORS);
  const int64_t *const own = (const int64_t *)(s + 1), parts = own[0], high = own[1], wide = own[2], most = own[3], width = own[4];
  const int64_t channels_are_columns = own[5], down = own[6], right = own[7], *rows = (int64_t *)p[6], *columns = (int64_t *)p[7];
  const int64_t M = channels_are_columns ? s->filters : s->channels, N = channels_are_columns ? s->channels : s->filters;
  const int64_t all = s->items * ((s->height + 1) / 2) * ((s->width + 1) / 2), row_blocks = (M + high - 1) / high, column_blocks = (N + wide - 1) / wide;
  for (int64_t row = 0; first < 0 && row < 9 * M; row++)
    for (int64_t j = 0; j < N; j += LANES) {
      V sum = {0};
      for (int64_t part = 0; part < parts; part++) sum += NAME(load)((T *)p[8] + (part * 9 * M + row) * N + j, ad_min(N - j, LANES));
      NAME(store)((T *)p[5] + rows[row / 9] + row % 9 / 3 * down + row % 3 * right + columns[j], sum, ad_min(N - j, LANES));
    }
  const int64_t gaps[] = {most * high / LANES | 1, most * wide / LANES | 1}, pitches[] = {high / LANES, wide / LANES}, sum_gap = high * wide / LANES | 1;
  V *const operands[] = {(V *)scratch, (V *)scratch + 16 * gaps[0]}, *const sums = operands[1] + 16 * gaps[1], traces = {0};
  int64_t ones[MAX_CHANNELS], steps[MAX_TILES], sum_rows[MAX_CHANNELS];
  NAME(tile) tiles[MAX_TILES];
  for (int i = 0; i < MAX_CHANNELS; i++) ones[i] = i, sum_rows[i] = i * wide;
  for (int i = 0; i < most; i++) steps[i] = i * high;
  ad_panel panel = {.a_rows = ones, .a_inner = steps, .c_rows = sum_rows, .c_columns = ones, .b_step = wide, .last_lanes = LANES};
  for (int64_t task = first; first >= 0 && task < last; task++) {
    const int64_t part = task / (row_blocks * column_blocks), starts[] = {task / column_blocks % row_blocks * high, task % column_blocks * wide};
    const int64_t counts[] = {ad_min(M - starts[0], high), ad_min(N - starts[1], wide)}, x = channels_are_columns, y = !x;
    const int64_t start = ad_split(all, part, parts), share = ad_split(all, part + 1, parts) - start, blocks = (share + most - 1) / most;
    for (int64_t block = 0; block < blocks; block++) {
      panel.height = counts[0], panel.depth = ad_split(share, block + 1, blocks) - ad_split(share, block, blocks), panel.adds = block > 0;
      NAME(find_tiles)(tiles, p, s, start + ad_split(share, block, blocks), panel.depth);
      NAME(transform_inputs)(operands[x], gaps[x], pitches[x], tiles, panel.depth, s, (int64_t *)p[4] + starts[x], counts[x]);
      NAME(transform_gradients)(operands[y], gaps[y], pitches[y], tiles, panel.depth, s, starts[y], counts[y]);
      for (int point = 0; point < 16; point++)
        for (int64_t j = 0; j < counts[1]; j += width) {
          panel.a = operands[0] + point * gaps[0], panel.b = operands[1] + point * gaps[1] + j / LANES, panel.c = sums + point * sum_gap + j / LANES;
          panel.ahead = panel.b;
          NAME(multiply)(n, &panel, ad_min(counts[1] - j, width));
        }
    }
    int64_t spare = counts[0] * counts[1] / 128; /* plain sums, beyond which the contraction would be quicker */
    for (int64_t i = 0; i < counts[0]; i++)
      for (int64_t j = 0; j < counts[1]; j += LANES) {
        const int64_t at[] = {starts[0] + i, starts[1] + j}, lanes = ad_min(counts[1] - j, LANES);
        const V *point = sums + (i * wide + j) / LANES;
        V u[4], t[4][3], g[3][3], noise = {0};
#define GATHER(g0, g1, g2, u0, u1, u2, u3) g0 = u0 + (u1 + u2) / 2, g1 = (u1 - u2) / 2, g2 = (u1 + u2) / 2 + u3
        EACH(row, 4) {
          EACH(column, 4) u[column] = *point, point += sum_gap, noise += NAME(size)(u[column]) * (T)(2 * EPSILON);
          GATHER(t[row][0], t[row][1], t[row][2], u[0], u[1], u[2], u[3]);
        }
        EACH(column, 3) GATHER(g[0][column], g[1][column], g[2][column], t[0][column], t[1][column], t[2][column], t[3][column]);
#undef GATHER
        for (int tap = 0; tap < 9; tap++) {
          V sum = g[tap / 3][tap % 3];
          if (NAME(count)((NAME(words))(NAME(size)(sum) < noise))) {
            if (spare-- < 0) return __atomic_store_n(p[9], 1, __ATOMIC_RELAXED);
            sum = NAME(plain_sum)(p, s, start, share, ((int64_t *)p[4])[at[x]] + tap / 3 * s->x_down + tap % 3 * s->x_right, at[y], x, lanes);
          }
          T *to = parts > 1 ? (T *)p[8] + ((part * M + at[0]) * 9 + tap) * N + at[1] : (T *)p[5] + rows[at[0]] + tap / 3 * down + tap % 3 * right + columns[at[1]];
          NAME(store)(to, sum, lanes), traces += sum - sum;
        }
      }
  }
  NAME(report)(p[9], traces);
}

#endif
#undef V
#undef EACH
