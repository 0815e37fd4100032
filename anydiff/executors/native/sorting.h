/* `stable_order` of rows, through signed keys whose order is that of the elements. The includer defines KERNEL,
   NAME(x), the keys' type T, LANES, STORED, and KEY_OF(x). */

#define V NAME(vector)
#define ENTRY NAME(entry)
#define MAX_COUNTED (16 * LANES)
#define DIGIT(key, place) ((uint8_t)(((uint64_t)(key) ^ 1ull << (8 * sizeof(T) - 1)) >> 8 * (place)))
typedef T V __attribute__((vector_size(LANES * sizeof(T))));
typedef struct {
  T key, index;
} ENTRY;

/* For a short row: an entry's place is the number of those that come before it, which takes no branch to find. */
static __attribute__((noinline)) void NAME(by_counting)(const ENTRY *from, ENTRY *to, int64_t length) {
  for (int64_t first = 0; first < length; first += LANES) {
    const int64_t count = ad_min(length - first, LANES);
    V keys = {0}, lanes = {0}, places = {0};
    _Pragma("GCC unroll 16") for (int l = 0; l < LANES; l++) keys[l] = from[first + l].key, lanes[l] = l;
    for (int64_t j = 0; j < first; j++) places -= from[j].key <= keys;
    for (T l = 0; l < count; l++) places -= (from[first + l].key < keys) | ((from[first + l].key == keys) & (l < lanes));
    for (int64_t j = first + count; j < length; j++) places -= from[j].key < keys;
    for (int64_t l = 0; l < count; l++) to[places[l]] = from[first + l];
  }
}

/* A radix sort in place, by the four bytes from `lowest`. Keys that tie in those are then sorted by the rest. */
static __attribute__((noinline)) void NAME(by_bytes)(ENTRY *entries, ENTRY *spare, int64_t length, int lowest) {
  ENTRY *from = entries, *to = spare;
  if (length <= MAX_COUNTED) return NAME(by_counting)(from, to, length), (void)__builtin_memcpy(from, to, length * sizeof *to);
  uint32_t counts[4][256] = {{0}};
  for (int64_t i = 0; i < length; i++)
    _Pragma("GCC unroll 4") for (int place = 0; place < 4; place++) counts[place][DIGIT(from[i].key, lowest + place)]++;
  for (int place = lowest; place < lowest + 4; place++) {
    uint32_t *const next = counts[place - lowest];
    if (next[DIGIT(from->key, place)] == length) continue;
    for (uint32_t digit = 0, total = 0, count; digit < 256; digit++) count = next[digit], next[digit] = total, total += count;
    for (int64_t i = 0; i < length; i++) {
      const ENTRY entry = from[i];
      to[next[DIGIT(entry.key, place)]++] = entry;
    }
    ENTRY *const was = from;
    from = to, to = was;
  }
  if (from != entries) __builtin_memcpy(entries, from, length * sizeof *from);
  for (int64_t first = 0, end = 1; lowest && first < length; first = end++) {
    while (end < length && (entries[end].key ^ entries[first].key) >> 8 * lowest == 0) end++;
    if (end - first > 1) NAME(by_bytes)(entries + first, spare, end - first, 0);
  }
}

/* Returns whichever of the two arrays holds the result. */
AD_INLINE const ENTRY *NAME(sorted)(ENTRY *entries, ENTRY *spare, int64_t length) {
  if (length <= MAX_COUNTED) return NAME(by_counting)(entries, spare, length), spare;
  return NAME(by_bytes)(entries, spare, length, sizeof(T) - 4), entries;
}

/* A key that at least `wanted` do not exceed, and seldom many more: the `wanted`-th of the minima of twice as many groups. */
static T NAME(bound)(const T *keys, int64_t length, int64_t wanted, ENTRY *entries, ENTRY *spare) {
  const int64_t groups = ad_min((2 * wanted + LANES - 1) / LANES * LANES, length);
  T *const minima = __builtin_memcpy(spare, keys, groups * sizeof(T));
  for (int64_t first = groups; first < length; first += groups) {
    const int64_t count = ad_min(length - first, groups);
    _Pragma("omp simd") for (int64_t j = 0; j < count; j++) minima[j] = keys[first + j] < minima[j] ? keys[first + j] : minima[j];
  }
  for (int64_t j = 0; j < groups; j++) entries[j].key = minima[j];
  return NAME(sorted)(entries, spare, groups)[wanted - 1].key;
}

/* The pointers are the rows, the results, a table of each, and the workspace. Unless `wanted` is 0, only so many of
   the first results need be written, or of the last if it is negative. */
AD_KERNEL(KERNEL) {
  const int64_t rows = n[0], length = n[1], wanted = n[2], stride = n[3], result_stride = n[4], tasks = n[5], task_bytes = n[6];
  const T flip = -(wanted < 0);
  if (first < 0) return;
  ENTRY *const entries = (ENTRY *)(p[4] + first * task_bytes), *const spare = entries + length + LANES;
  T *const keys = (T *)(spare + length);
  for (int64_t row = ad_split(rows, first, tasks), end_row = ad_split(rows, last, tasks); row < end_row; row++) {
    const STORED *const x = (STORED *)p[0] + ((int64_t *)p[2])[row];
    if (stride == 1) {
      _Pragma("omp simd") for (int64_t i = 0; i < length; i++) keys[i] = KEY_OF(x[i]) ^ flip;
    } else {
      for (int64_t i = 0; i < length; i++) keys[i] = KEY_OF(x[i * stride]) ^ flip;
    }
    const T bound = wanted ? NAME(bound)(keys, length, wanted < 0 ? -wanted : wanted, entries, spare) : 0;
    int64_t count = 0;
    for (int64_t start = 0; start < length; start += 32) {
      const int64_t end = ad_min(start + 32, length);
      T has_some = !wanted;
      _Pragma("omp simd reduction(| : has_some)") for (int64_t i = start; i < end; i++) has_some |= keys[i] <= bound;
      for (int64_t i = start; has_some && i < end; i++) entries[count] = (ENTRY){keys[i] ^ flip, i}, count += !wanted | (keys[i] <= bound);
    }
    const ENTRY *const found = NAME(sorted)(entries, spare, count);
    int64_t *const y = (int64_t *)p[1] + ((int64_t *)p[3])[row] + (wanted < 0 ? length - count : 0) * result_stride;
    for (int64_t i = 0; i < count; i++) y[i * result_stride] = found[i].index;
  }
}

#undef V
#undef ENTRY
#undef MAX_COUNTED
#undef DIGIT
