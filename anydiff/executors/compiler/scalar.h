/* The operations on one float from which `functions.h` builds its scalar versions. They have no branches or calls, so
   that loops over them vectorise. The includer defines AD_INLINE, AD_FMA and AD_INFINITY. */

#define AD(name) TYPED(name)
#define REAL ELEMENT
#define MASK SIGNED
#define BITS UNSIGNED
#define ALL(x) (x)
#define EACH(function, x) LIBRARY(function)(x)
#define EACH_PAIR(function, x, y) LIBRARY(function)(x, y)

AD_INLINE BITS AD(bits)(REAL x) { union { REAL f; BITS u; } v; v.f = x; return v.u; }
AD_INLINE REAL AD(real)(BITS x) { union { REAL f; BITS u; } v; v.u = x; return v.f; }
AD_INLINE REAL AD(fma)(REAL a, REAL b, REAL c) { return AD_FMA(LIBRARY(fma), a, b, c); }
AD_INLINE REAL AD(select)(MASK condition, REAL a, REAL b) { return condition ? a : b; }
AD_INLINE int AD(any)(MASK condition) { return condition != 0; }
AD_INLINE REAL AD(at_least)(REAL x, REAL low) { return x < low ? low : x; }
AD_INLINE REAL AD(at_most)(REAL x, REAL high) { return x > high ? high : x; }
AD_INLINE REAL AD(abs)(REAL x) { return LIBRARY(fabs)(x); }
AD_INLINE REAL AD(copysign)(REAL x, REAL sign) { return LIBRARY(copysign)(x, sign); }
AD_INLINE REAL AD(sqrt)(REAL x) { return LIBRARY(sqrt)(x); }
