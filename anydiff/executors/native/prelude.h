/* What every generated kernel starts from. */
#include <math.h>
#include <stdint.h>

#define AD_INLINE static inline __attribute__((always_inline))
#define AD_INFINITY __builtin_inff()
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
#define AD_FMA(function, a, b, c) function(a, b, c)
#else
#define AD_FMA(function, a, b, c) ((a) * (b) + (c))
#endif

#if defined(__AVX512F__) && defined(__FMA__)
#define AD_VECTOR_BYTES 64
#elif defined(__AVX2__) && defined(__FMA__)
#define AD_VECTOR_BYTES 32
#elif defined(__aarch64__) && defined(__ARM_NEON)
#define AD_VECTOR_BYTES 16
#endif

#if defined(AD_VECTOR_BYTES) && defined(__x86_64__)
#define AD_IN_REGISTER(vector) __asm__("" : "+v"(vector))
#else
#define AD_IN_REGISTER(vector)
#endif

/* A kernel does tasks `first` to `last` of its work, on the arrays `p` with the sizes `n`. If its tasks
   leave partial results, it is then called once more, with `first` negative, to combine them. */
#define AD_KERNEL(name) void name(char *const *p, const int64_t *n, int64_t first, int64_t last, char *scratch)

AD_INLINE int64_t ad_min(int64_t a, int64_t b) { return a < b ? a : b; }

/* Where part `index` begins when `count` items are split into `parts`. */
AD_INLINE int64_t ad_split(int64_t count, int64_t index, int64_t parts) { return count * index / parts; }

#ifdef __has_builtin
#define AD_HAS(builtin) __has_builtin(builtin)
#else
#define AD_HAS(builtin) 0
#endif

/* Defines `load` and `store` for the first `count` lanes of the CPU's widest vector V, whose elements are T.
   The lanes that are not loaded are 0. */
#if defined(__AVX512F__) && AD_HAS(__builtin_ia32_loadups512_mask) && AD_HAS(__builtin_ia32_storeups512_mask)
typedef float ad_widest __attribute__((vector_size(64)));
#define AD_MASK(T, count) ((1u << (count) * (sizeof(T) / 4)) - 1)
#define AD_LOAD_SOME(v, T, from, count) v = (__typeof__(v))__builtin_ia32_loadups512_mask((const float *)from, (ad_widest){0}, AD_MASK(T, count))
#define AD_STORE_SOME(v, T, to, count) __builtin_ia32_storeups512_mask((float *)to, (ad_widest)v, AD_MASK(T, count))
#define AD_IS_WHOLE(lanes, count) (__builtin_constant_p(count) && count == lanes)
#else
#if defined(__AVX__) && !defined(__AVX512F__) && AD_HAS(__builtin_ia32_maskloadps256) && AD_HAS(__builtin_ia32_maskstoreps256)
typedef float ad_widest __attribute__((vector_size(32)));
typedef int32_t ad_mask __attribute__((vector_size(32)));
#define AD_MASK(T, count) ((ad_mask){0, 1, 2, 3, 4, 5, 6, 7} < (int32_t)((count) * (sizeof(T) / 4)))
#define AD_LOAD_SOME(v, T, from, count) v = (__typeof__(v))__builtin_ia32_maskloadps256((const ad_widest *)from, AD_MASK(T, count))
#define AD_STORE_SOME(v, T, to, count) __builtin_ia32_maskstoreps256((ad_widest *)to, AD_MASK(T, count), (ad_widest)v)
#else
#define AD_LOAD_SOME(v, T, from, count) for (int l = 0; l < count; l++) v[l] = from[l]
#define AD_STORE_SOME(v, T, to, count) for (int l = 0; l < count; l++) to[l] = v[l]
#endif
#define AD_IS_WHOLE(lanes, count) __builtin_expect(count == lanes, 1)
#endif

#define AD_PARTIAL_ACCESS(load, store, T, V) \
  AD_INLINE V load(const T *from, int64_t count) { \
    V v = {0}; \
    if (AD_IS_WHOLE(sizeof v / sizeof(T), count)) __builtin_memcpy(&v, from, sizeof v); \
    else AD_LOAD_SOME(v, T, from, count); \
    return v; \
  } \
  AD_INLINE void store(T *to, V v, int64_t count) { \
    if (AD_IS_WHOLE(sizeof v / sizeof(T), count)) __builtin_memcpy(to, &v, sizeof v); \
    else AD_STORE_SOME(v, T, to, count); \
  }

/* A range to prefetch, `each` bytes before each microtile: see prefetching.py. */
typedef struct {
  intptr_t next, end, each;
} ad_prefetch;

/* Some rows of one panel of a contraction: see contraction.h. */
typedef struct {
  const void *a, *b;
  void *c;
  const int64_t *a_rows, *a_inner, *b_inner, *c_rows, *c_columns;
  int64_t height, depth, b_step, last_lanes, adds;
  const char *ahead; /* fetched into the cache meanwhile, `ahead_step` bytes for each k */
  int64_t ahead_step;
  ad_prefetch *prefetches, *prefetches_end;
} ad_panel;

/* Some rows of a fused loop: see fused_loop.h. */
typedef struct {
  const intptr_t *at;          /* each array's address in the first row */
  const int64_t *table, *open; /* the dims that the rows go through, and the strides that the code leaves open */
  int64_t *indices;            /* of the first row, along those dims */
  int64_t arrays, rows;
  int64_t length, last_length; /* of a row, and of the last along the innermost of those dims */
  /* Each reduction has `count` accumulators, `reduction_gap` bytes after those of the one before. A row that is
     reduced goes to the accumulator `acc_step` after the last row's. At the end, `parts` such sets are combined and
     stored, unless it is 0. */
  char *accumulators;
  int64_t count, reduction_gap, acc_step, parts, part_gap;
  const int64_t *result_strides;
} ad_pass;

/* How far each array moves to the next row. `left` counts down the innermost dim. */
AD_INLINE const int64_t *ad_next_row(ad_pass *pass, const int64_t *table, int64_t arrays, int64_t *left) {
  if (__builtin_expect(!--*left, 0)) {
    int64_t *index = pass->indices;
    *left = table[0];
    do *index++ = 0, table += 2 * arrays + 1;
    while (++*index == table[0]);
  }
  return table + 1 + arrays;
}
