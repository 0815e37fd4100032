/* Makes a plan's bytecode for one set of sizes: see formulas.py. The includer defines the names of the formulas.

   `program` has four counts, and then the formulas, the template, and the (position, register) of each of the
   template's gaps. `registers` begins with the sizes, and the bytecode is written after the last of them.
   Returns 0 if the sizes fail a guard. */
int64_t AD_THIS_KERNEL(const int64_t *program, int64_t *registers) {
  const int64_t *formula = program + 4, *template = formula + 3 * program[1], *patch = template + program[2];
  int64_t *next = registers + program[0];
  for (; formula < template; formula += 3, next++) {
    if (formula[0] == NUMBER) {
      *next = formula[1];
      continue;
    }
    const int64_t a = registers[formula[1]], b = registers[formula[2]];
    switch (formula[0]) {
      case SUM: *next = a + b; break;
      case PRODUCT: *next = a * b; break;
      /* A divisor that is not positive fails a later guard, so any result will do. */
      case FLOORDIV: *next = ad_floor_divide_int(a, b); break;
      case MOD: *next = ad_mod_int(a, b); break;
      case MIN: *next = a < b ? a : b; break;
      case MAX: *next = a > b ? a : b; break;
      case SCALED: *next = (int64_t)floor((double)a * (union { int64_t bits; double factor; }){b}.factor); break;
      default:
        if (formula[0] == NONNEGATIVE ? a < 0 : formula[0] == ZERO ? a != 0 : a == 0) return 0;
    }
  }
  __builtin_memcpy(next, template, program[2] * sizeof *template);
  for (int64_t left = program[3]; left; left--, patch += 2) next[patch[0]] = registers[patch[1]];
  return 1;
}
