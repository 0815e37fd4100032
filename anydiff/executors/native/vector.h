/* The CPU's widest vector of one kind of float, and the operations from which `functions.h` builds its vector versions:
   AVX-512, AVX2 or NEON. A condition is a vector of 0 and -1. Builtins stand in for <immintrin.h> and <arm_neon.h>,
   which take longer to compile than most kernels do. */

#define LANES (AD_VECTOR_BYTES / ELEMENT_BYTES)
#if LANES == 16
#define LANE_NUMBERS 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
#elif LANES == 8
#define LANE_NUMBERS 0, 1, 2, 3, 4, 5, 6, 7
#elif LANES == 4
#define LANE_NUMBERS 0, 1, 2, 3
#else
#define LANE_NUMBERS 0, 1
#endif

#define AD(name) TYPED(vector_##name)
#define REAL AD(type)
#define MASK AD(mask)
#define BITS AD(words)
#define ALL(x) ((x) - (REAL){0})
#define EACH(function, x) AD(each)(LIBRARY(function), x)
#define EACH_PAIR(function, x, y) AD(each_pair)(LIBRARY(function), x, y)
#define BY_LANE(value) ({ REAL each = {0}; _Pragma("GCC unroll 16") for (int l = 0; l < LANES; l++) each[l] = value; each; })
#define SIGN ((UNSIGNED)1 << (8 * ELEMENT_BYTES - 1))

typedef ELEMENT REAL __attribute__((vector_size(AD_VECTOR_BYTES)));
typedef SIGNED MASK __attribute__((vector_size(AD_VECTOR_BYTES)));
typedef UNSIGNED BITS __attribute__((vector_size(AD_VECTOR_BYTES)));
typedef int8_t AD(bytes) __attribute__((vector_size(LANES)));

AD_INLINE REAL AD(all)(ELEMENT x) { return ALL(x); }
AD_INLINE MASK AD(all_bools)(int32_t x) { return (MASK){0} - x; }
AD_INLINE BITS AD(bits)(REAL x) { return (BITS)x; }
AD_INLINE REAL AD(real)(BITS x) { return (REAL)x; }
AD_INLINE REAL AD(select)(MASK c, REAL a, REAL b) { return (REAL)((c & (MASK)a) | (~c & (MASK)b)); }
AD_INLINE REAL AD(abs)(REAL x) { return (REAL)((BITS)x & ~SIGN); }
AD_INLINE REAL AD(copysign)(REAL x, REAL sign) { return (REAL)((BITS)AD(abs)(x) | ((BITS)sign & SIGN)); }
AD_INLINE MASK AD(all_integers)(SIGNED x) { return (MASK){0} + x; }
AD_INLINE MASK AD(positions)(int64_t first) { return (MASK){LANE_NUMBERS} + (SIGNED)first; }
AD_INLINE MASK AD(first_lanes)(int64_t count) { return (MASK){LANE_NUMBERS} < (SIGNED)count; }

/* Each lane swapped with the one `gap` away. */
AD_INLINE REAL AD(swapped)(REAL x, int gap) {
#ifdef __clang__
  return BY_LANE(x[l ^ gap]);
#else
  return __builtin_shuffle(x, (MASK){LANE_NUMBERS} ^ gap);
#endif
}

AD_INLINE int AD(any)(MASK condition) {
  typedef uint64_t Words __attribute__((vector_size(AD_VECTOR_BYTES)));
  uint64_t found = 0;
  _Pragma("GCC unroll 8") for (int i = 0; i < AD_VECTOR_BYTES / 8; i++) found |= ((Words)condition)[i];
  return found != 0;
}

static __attribute__((noinline, unused)) REAL AD(each)(ELEMENT (*function)(ELEMENT), REAL x) { return BY_LANE(function(x[l])); }

static __attribute__((noinline, unused)) REAL AD(each_pair)(ELEMENT (*function)(ELEMENT, ELEMENT), REAL x, REAL y) {
  return BY_LANE(function(x[l], y[l]));
}

#ifdef __aarch64__
#if ELEMENT_BYTES == 4
#define IN_LANES(operand) "%" #operand ".4s"
#else
#define IN_LANES(operand) "%" #operand ".2d"
#endif
#define INSTRUCTION(name, a, b) ({ REAL result; __asm__("f" name " " IN_LANES(0) "," IN_LANES(1) "," IN_LANES(2) : "=w"(result) : "w"(a), "w"(b)); result; })
AD_INLINE REAL AD(sqrt)(REAL x) { __asm__("fsqrt " IN_LANES(0) "," IN_LANES(0) : "+w"(x)); return x; }
AD_INLINE REAL AD(fma)(REAL a, REAL b, REAL c) { __asm__("fmla " IN_LANES(0) "," IN_LANES(1) "," IN_LANES(2) : "+w"(c) : "w"(a), "w"(b)); return c; }
#else
#if ELEMENT_BYTES == 4
#define PACKED "ps"
#define WORD "d"
#define FMA_512 __builtin_ia32_vfmaddps512_mask
#define FMA_256 __builtin_ia32_vfmaddps256
#else
#define PACKED "pd"
#define WORD "q"
#define FMA_512 __builtin_ia32_vfmaddpd512_mask
#define FMA_256 __builtin_ia32_vfmaddpd256
#endif
#define INSTRUCTION(name, a, b) ({ REAL result; __asm__("v" name PACKED " %1, %2, %0" : "=v"(result) : "v"(a), "v"(b)); result; })
#if AD_VECTOR_BYTES == 64
#define SCALE(x, n) INSTRUCTION("scalef", n, x)
#endif
AD_INLINE REAL AD(sqrt)(REAL x) { __asm__("vsqrt" PACKED " %0, %0" : "+v"(x)); return x; }

AD_INLINE REAL AD(fma)(REAL a, REAL b, REAL c) {
#if AD_HAS(__builtin_elementwise_fma)
  return __builtin_elementwise_fma(a, b, c);
#elif AD_VECTOR_BYTES == 64 && AD_HAS(__builtin_ia32_vfmaddps512_mask)
  return FMA_512(a, b, c, -1, 4);
#elif AD_VECTOR_BYTES == 32 && AD_HAS(__builtin_ia32_vfmaddps256)
  return FMA_256(a, b, c);
#else
  return BY_LANE(LIBRARY(fma)(a[l], b[l], c[l]));
#endif
}
#endif

/* Where x is NaN, so is the result. */
AD_INLINE REAL AD(at_least)(REAL x, REAL low) { return INSTRUCTION("max", x, low); }
AD_INLINE REAL AD(at_most)(REAL x, REAL high) { return INSTRUCTION("min", x, high); }

AD_PARTIAL_ACCESS(AD(load), AD(store), ELEMENT, REAL)

AD_INLINE MASK AD(load_bools)(const uint8_t *from, int64_t count) {
  AD(bytes) bytes = {0};
  if (count == LANES) __builtin_memcpy(&bytes, from, LANES);
  else for (int l = 0; l < count; l++) bytes[l] = from[l];
#if defined(__x86_64__) && !defined(__clang__) /* gcc would widen them one at a time */
  MASK wide;
  __asm__("vpmovzxb" WORD " %1, %0" : "=v"(wide) : "m"(*(count == LANES ? (const uint8_t(*)[LANES])from : (const uint8_t(*)[LANES]) & bytes)));
  return wide != 0;
#else
  return __builtin_convertvector(bytes, MASK) != 0;
#endif
}

AD_INLINE void AD(store_bools)(uint8_t *to, MASK condition, int64_t count) {
#if AD_VECTOR_BYTES == 32 /* gcc would narrow them one at a time. Here each lane's bit is spread to a byte */
  uint64_t bits;
  __asm__("vmovmsk" PACKED " %1, %k0" : "=r"(bits) : "x"(condition));
  bits = ((bits * 0x0101010101010101 & 0x8040201008040201) + 0x7f7f7f7f7f7f7f7f) >> 7 & 0x0101010101010101;
  AD(bytes) bytes;
  __builtin_memcpy(&bytes, &bits, LANES);
#else
  AD(bytes) bytes = __builtin_convertvector(-condition, AD(bytes));
#endif
  if (count == LANES) __builtin_memcpy(to, &bytes, LANES);
  else for (int l = 0; l < count; l++) to[l] = bytes[l];
}
