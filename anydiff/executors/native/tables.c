/* Fills the tables that tables.py describes. A description is where the table goes in `memory`, and then either
   0, a rank and each dim's size and stride, or the lanes, and the place and length of a table of offsets. */
int64_t AD_THIS_KERNEL(const int64_t *description, int64_t *memory) {
  while (description[0] >= 0) {
    const int64_t lanes = description[1];
    if (lanes) {
      const int64_t *offsets = memory + description[2], length = description[3];
      uint8_t *flag = (uint8_t *)(memory + description[0]);
      for (int64_t first = 0; first < length; first += lanes, flag++) {
        const int64_t end = ad_min(first + lanes, length);
        int64_t gaps = 0;
        for (int64_t i = end > lanes ? end - lanes + 1 : 1; i < end; i++) gaps |= offsets[i] - offsets[i - 1] - 1;
        *flag = !gaps;
      }
      description += 4;
      continue;
    }
    int64_t *table = memory + description[0], length = 1;
    table[0] = 0;
    for (int64_t dim = description[2] - 1; dim >= 0; dim--) {
      const int64_t size = description[3 + 2 * dim], stride = description[4 + 2 * dim];
      if (length == 1) {
        _Pragma("omp simd") for (int64_t i = 0; i < size; i++) table[i] = i * stride;
      } else {
        for (int64_t i = 1; i < size; i++)
          _Pragma("omp simd") for (int64_t j = 0; j < length; j++) table[i * length + j] = table[j] + i * stride;
      }
      length *= size;
    }
    description += 3 + 2 * description[2];
  }
  return 0;
}
