/* Runs the tasks of any fused loop, by handing passes over its rows to the kernel that was generated for it.

   The outer dims are in two tables: the groups (not reduced) and the runs (reduced). For each dim, from the
   innermost, a table has its size, then each array's stride, and then how far each array moves when this dim
   advances and those inside it start again. All are in bytes. A dim of size 0 ends it. The includer defines KERNEL,
   BLOCK, MAX_DIMS and MAX_POINTERS. */

/* Sets the pass's addresses to the `position`-th element of a table's dims, counted from `origin`. */
static void ad_locate(ad_pass *pass, intptr_t *at, const intptr_t *origin, const int64_t *table, int64_t position) {
  const int64_t arrays = pass->arrays;
  pass->at = at, pass->table = table;
  for (int64_t a = 0; a < arrays; a++) at[a] = origin[a];
  for (int64_t *index = pass->indices;; index++, table += 2 * arrays + 1) {
    *index = position;
    if (!table[0]) return;
    if (position < table[0]) position = 0;
    else *index = position % table[0], position /= table[0];
    for (int64_t a = 0; a < arrays && *index; a++) at[a] += *index * table[1 + a];
  }
}

AD_KERNEL(KERNEL) {
  void (*const kernel)(ad_pass *) = (void (*)(ad_pass *))(intptr_t)n[0];
  const int64_t arrays = n[1], reductions = n[2], along = n[3], parts = n[4], shares = n[5], groups = n[6], runs = n[7];
  const int64_t length = n[8], last_length = n[9], apart = n[10], period = n[11], *inner_strides = n + 15;
  const int64_t *group_table = n + n[12], *run_table = n + n[13], width = along ? 1 : period ? period : length;
  const int64_t together = apart == groups ? 1 : groups / apart; /* groups that one task must take */
  int64_t indices[MAX_DIMS];
  intptr_t group[MAX_POINTERS], run[MAX_POINTERS];
  ad_pass pass = {.arrays = arrays, .indices = indices, .open = n + n[14], .length = length, .last_length = last_length};
  pass.accumulators = scratch, pass.reduction_gap = 8 * (parts > 1 ? parts * groups * width : BLOCK), pass.part_gap = groups * width;
  for (int64_t task = first < 0 ? -1 : first; task < last; task++) { /* -1 combines the parts */
    const int64_t part = task < 0 ? 0 : task / shares, share = task < 0 ? 0 : task % shares;
    const int64_t end = ad_split(apart, share + 1, shares) * together, first_run = ad_split(runs, part, parts);
    for (int64_t g = ad_split(apart, share, shares) * together; g < end;) {
      ad_locate(&pass, group, (const intptr_t *)p, group_table, g);
      if (!reductions || (along && runs == 1)) { /* each row is a group */
        pass.count = pass.rows = reductions ? ad_min(ad_min(end - g, group_table[0] - indices[0]), BLOCK) : end - g;
        pass.acc_step = pass.parts = 1, pass.result_strides = group_table + 1;
        g += pass.rows;
      } else {
        if (!along && !period) pass.length = pass.last_length = indices[0] + 1 == group_table[0] ? last_length : length;
        if (parts > 1) pass.accumulators = p[arrays] + 8 * (part * groups + g) * width;
        ad_locate(&pass, run, group, run_table, first_run);
        pass.count = along || period ? width : pass.length, pass.rows = task < 0 ? 0 : ad_split(runs, part + 1, parts) - first_run;
        pass.parts = task < 0 || parts == 1 ? parts : 0, pass.result_strides = inner_strides;
        g++;
      }
      kernel(&pass);
    }
  }
}
