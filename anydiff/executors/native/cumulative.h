/* A cumulative sum or product along the middle one of three dims. A task has up to WIDTH lines, which lie side by side.
   The includer also defines KERNEL, the types STORED and ACCUMULATOR, IDENTITY and COMBINED(a, b). */

AD_KERNEL(KERNEL) {
  const int64_t length = n[0], inner = n[1], down = n[3], across = n[4], blocks = (inner + WIDTH - 1) / WIDTH;
  int64_t outer = first / blocks, left = first % blocks * WIDTH; /* a division for each task would outlast a short line */
  for (int64_t task = first; task < last; task++, left += WIDTH) {
    if (left >= inner) left = 0, outer++;
    const int64_t lines = ad_min(inner - left, WIDTH);
    const STORED *x = (STORED *)p[0] + outer * n[2] + left * across;
    STORED *y = (STORED *)p[1] + outer * length * inner + left;
    if (lines < 4 || across != 1) {
      for (int64_t k = 0; k < lines; k++) {
        ACCUMULATOR total = IDENTITY;
        for (int64_t j = 0; j < length; j++) y[j * inner + k] = total = COMBINED(total, x[j * down + k * across]);
      }
      continue;
    }
    ACCUMULATOR totals[WIDTH];
    for (int64_t k = 0; k < lines; k++) totals[k] = IDENTITY;
    for (int64_t j = 0; j < length; j++, x += down, y += inner)
      _Pragma("omp simd") for (int64_t k = 0; k < lines; k++) y[k] = totals[k] = COMBINED(totals[k], x[k]);
  }
}
