/* Arithmetic on vectors, in the extensions that gcc and clang share.
   BITS is 32 or 64. Nothing here changes the floating-point mode or assumes finite values. */

#if defined(__AVX512F__)
#define BYTES 64
#elif defined(__AVX__)
#define BYTES 32
#else
#define BYTES 16
#endif

#if BITS == 32
typedef float real;
typedef __UINT32_TYPE__ word;
#define OF_C(name) __builtin_##name##f
#define MANTISSA 23
#define BIAS 127
#define EXP_LIMIT 110.0f /* past this, exp is 0 or infinity */
#define EXP_TERMS 7
#define LN2_HIGH 0.693359375f
#define LN2_LOW -2.12194440e-4f
#else
typedef double real;
typedef __UINT64_TYPE__ word;
#define OF_C(name) __builtin_##name
#define MANTISSA 52
#define BIAS 1023
#define EXP_LIMIT 760.0
#define EXP_TERMS 13
#define LN2_HIGH 6.93147180369123816490e-01
#define LN2_LOW 1.90821492927058770002e-10
#endif

typedef __INT64_TYPE__ count;
typedef real vec __attribute__((vector_size(BYTES)));
typedef real unaligned __attribute__((vector_size(BYTES), aligned(sizeof(real)), may_alias));
typedef word bits __attribute__((vector_size(BYTES)));

#define LANES ((int)(BYTES / sizeof(real)))
#define SIGN ((word)1 << (BITS - 1))
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))

#define EACH_ROW for (count r = 0; r < rows; r++)

/* The body, for each vector of a row: `j` is its first column, and `m` its number of columns. */
#define ALONG(width, ...) { \
    count j = 0; \
    for (; j + LANES <= width; j += LANES) { const int m = LANES; __VA_ARGS__ } \
    if (width % LANES) { const int m = width % LANES; __VA_ARGS__ } }

/* What products.c provides. */
typedef void Pack(count rows, count columns, const real *from, count down, count across,
                  real *to, count capacity, count first_row);
typedef void Product(count rows, count columns, count depth, const real *a, count down,
                     count across, const real *packed, count capacity, real *c, count c_down,
                     int add);

/* The start of a NumPy array object, as NumPy's binary interface fixes it. Reading the address and
   strides here is several times as fast as asking for them in Python. */
typedef struct { char header[OBJECT_HEADER]; real *data; int ndim; count *shape, *strides; } Array;

/* In numbers, and 0 along an axis that is to be repeated. */
INLINE count stride(const Array *array, int axis) {
    return array->shape[axis] > 1 ? array->strides[axis] / (count)sizeof(real) : 0;
}

#define ALIGNED(pointer) (real *)(((__UINTPTR_TYPE__)(pointer) + 63) / 64 * 64)

INLINE vec splat(real x) { return x - (vec){0}; }

INLINE vec load(const real *from, int m) {
    if (m == LANES) return *(const unaligned *)from;
    vec x = {0};
    __builtin_memcpy(&x, from, m * sizeof(real));
    return x;
}

INLINE void store(real *to, vec x, int m) {
    if (m == LANES) *(unaligned *)to = x;
    else __builtin_memcpy(to, &x, m * sizeof(real));
}

/* Booleans are held as 0 and 1. */
#define PICK(test, a, b) pick((bits)(test), a, b)
#define TRUTH(test) PICK(test, splat(1), splat(0))
INLINE vec pick(bits test, vec a, vec b) { return (vec)((test & (bits)a) | (~test & (bits)b)); }

INLINE vec v_abs(vec x) { return (vec)((bits)x & ~SIGN); }
INLINE vec v_add(vec a, vec b) { return a + b; }
INLINE vec v_maximum(vec a, vec b) { return PICK((a > b) | (a != a), a, b); } /* NaN wins */
INLINE vec v_minimum(vec a, vec b) { return PICK((a < b) | (a != a), a, b); }
INLINE vec v_sign(vec x) { return PICK(x > 0, splat(1), PICK(x < 0, splat(-1), x)); }

/* `x` with all but its first `m` lanes replaced: they lie past the end of the row. */
INLINE vec first_lanes(vec x, int m, real otherwise) {
    vec lane;
    UNROLL for (int i = 0; i < LANES; i++) lane[i] = i;
    return m == LANES ? x : PICK(lane < splat(m), x, splat(otherwise));
}

INLINE real reduce_add(vec x) {
    real lane[LANES];
    store(lane, x, LANES);
    UNROLL for (int half = LANES / 2; half; half /= 2)
        UNROLL for (int i = 0; i < half; i++) lane[i] += lane[i + half];
    return lane[0];
}

INLINE real reduce_maximum(vec x) {
    real best = x[0];
    for (int i = 1; i < LANES; i++) best = best > x[i] || best != best ? best : x[i];
    return best;
}

INLINE real reduce_minimum(vec x) { return -reduce_maximum(-x); }

/* Adding this leaves a number's nearest integer in the low bits of the sum. */
#define ROUNDER ((real)1.5 * (real)((word)1 << MANTISSA))

INLINE vec two_to_the(vec n) { return (vec)(((bits)(n + ROUNDER) + BIAS) << MANTISSA); }

/* With x = n ln 2 + r and |r| <= ln 2 / 2: set n, and return exp(r) - 1 by its Taylor series. */
INLINE vec reduced_expm1(vec x, vec *n) {
    static const double inverse_factorial[] = {
        1, 1, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320, 1. / 362880,
        1. / 3628800, 1. / 39916800, 1. / 479001600, 1. / 6227020800};
    *n = (x * (real)1.4426950408889634 + ROUNDER) - ROUNDER;
    vec r = (x - *n * LN2_HIGH) - *n * LN2_LOW;
    vec series = splat((real)inverse_factorial[EXP_TERMS]);
    UNROLL for (int k = EXP_TERMS - 1; k > 1; k--) series = series * r + (real)inverse_factorial[k];
    return r + r * r * series;
}

INLINE vec v_exp(vec x) {
    vec n, limited = PICK(x > EXP_LIMIT, splat(EXP_LIMIT), PICK(x < -EXP_LIMIT, splat(-EXP_LIMIT), x));
    vec fraction = 1 + reduced_expm1(limited, &n);
    vec half = (n * (real)0.5 + ROUNDER) - ROUNDER; /* in two factors, to under- and overflow right */
    return fraction * two_to_the(half) * two_to_the(n - half);
}

/* e / (e + 2) with e = exp(2|x|) - 1, which keeps its digits for tiny x. */
INLINE vec v_tanh(vec x) {
    vec n, size = v_abs(x);
    vec fraction = reduced_expm1(2 * PICK(size > 20, splat(20), size), &n);
    vec scale = two_to_the(n), e = scale * fraction + (scale - 1);
    return (vec)((bits)(e / (e + 2)) | ((bits)x & SIGN));
}

INLINE vec v_sigmoid(vec x) {
    vec e = v_exp(-v_abs(x));
    return PICK(x < 0, e, splat(1)) / (1 + e);
}

/* The rarer functions go lane by lane through the C library. */
#define LIBM(name, x) \
    ({ vec lanes = x; for (int i = 0; i < m; i++) lanes[i] = OF_C(name)(lanes[i]); lanes; })

INLINE vec v_softplus(vec x, int m) {
    return v_maximum(x, splat(0)) + LIBM(log1p, v_exp(-v_abs(x)));
}

INLINE vec v_power(vec a, vec b, int m) {
    for (int i = 0; i < m; i++)
        a[i] = b[i] == 2 ? a[i] * a[i] : b[i] == 1 ? a[i] : OF_C(pow)(a[i], b[i]);
    return a;
}
