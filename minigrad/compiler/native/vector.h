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
#define LOG_TERMS 4
#define SMALLEST __FLT_MIN__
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
#define LOG_TERMS 10
#define SMALLEST __DBL_MIN__
#define LN2_HIGH 6.93147180369123816490e-01
#define LN2_LOW 1.90821492927058770002e-10
#endif

typedef __INT64_TYPE__ count;
typedef __int128 integer; /* holds the value of any integer dtype */
typedef real vec __attribute__((vector_size(BYTES)));
typedef real unaligned __attribute__((vector_size(BYTES), aligned(sizeof(real)), may_alias));
typedef word bits __attribute__((vector_size(BYTES)));

#define LANES ((int)(BYTES / sizeof(real)))
#define SIGN ((word)1 << (BITS - 1))
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define EACH_LANE UNROLL for (int lane = 0; lane < LANES; lane++)

/* With AVX2, some things have an instruction that compilers do not find by themselves. */
#if defined(__AVX2__) && BYTES == 32 && BITS == 32
#define AVX2(name) __builtin_ia32_##name##ps256
typedef int mask __attribute__((vector_size(32)));
#elif defined(__AVX2__) && BYTES == 32
#define AVX2(name) __builtin_ia32_##name##pd256
typedef long long mask __attribute__((vector_size(32)));
#endif

/* Run the body for each vector along an axis. `i` is the position of the vector's first element,
   and `m` is how many of its lanes are valid. */
#define ALONG(...) ALONG_WITH(, __VA_ARGS__)
#define ALONG_UNROLLED(...) ALONG_WITH(_Pragma("GCC unroll 4"), __VA_ARGS__)
#define ALONG_WITH(hint, i, size, ...) { \
    count i = 0; \
    hint for (; i + LANES <= size; i += LANES) { const int m = LANES; __VA_ARGS__ } \
    if ((size) % LANES) { const int m = (size) % LANES; __VA_ARGS__ } }

/* What products.c provides. */
typedef void Pack(count rows, count columns, const real *from, count down, count across,
                  real *to, count capacity, count first_row);
typedef void Product(count rows, count columns, count depth, const real *a, count down,
                     count across, const real *packed, count capacity, real *c, count c_down,
                     int add);

INLINE vec splat(real x) { return x - (vec){0}; }

INLINE real first_lane(vec x) { return x[0]; }

INLINE vec lane_numbers(void) {
    vec x;
    EACH_LANE x[lane] = lane;
    return x;
}

/* These four touch `m` numbers, and no memory beyond them. */
INLINE vec load_apart(const real *from, count stride, int m) {
    vec x = {0};
    EACH_LANE if (lane < m) x[lane] = from[lane * stride];
    return x;
}

INLINE void store_apart(real *to, count stride, vec x, int m) {
    EACH_LANE if (lane < m) to[lane * stride] = x[lane];
}

INLINE vec load(const real *from, int m) {
    if (m == LANES) return *(const unaligned *)from;
#ifdef AVX2
    if (!__builtin_constant_p(m) || m > 4)
        return AVX2(maskload)((const vec *)from, (mask)(lane_numbers() < splat(m)));
#endif
    return load_apart(from, 1, m);
}

INLINE void store(real *to, vec x, int m) {
    if (m == LANES) *(unaligned *)to = x;
    else if (__builtin_constant_p(m)) __builtin_memcpy(to, &x, m * sizeof(real));
#ifdef AVX2
    else AVX2(maskstore)((vec *)to, (mask)(lane_numbers() < splat(m)), x);
#else
    else store_apart(to, 1, x, m);
#endif
}

/* This keeps the compiler from fusing a multiplication with the addition that follows. So a value
   has the same bits in whichever loop it is computed, and the same as in NumPy. */
INLINE vec rounded(vec x) {
#if defined(__x86_64__)
    __asm__("" : "+v"(x));
#elif defined(__aarch64__)
    __asm__("" : "+w"(x));
#else
    __asm__("" : "+m"(x));
#endif
    return x;
}

/* Booleans are held as 0 and 1. */
#define PICK(test, a, b) pick((bits)(test), a, b)
#define TRUTH(test) (vec)((bits)(test) & (bits)splat(1))

#ifdef AVX2
INLINE vec pick(bits test, vec a, vec b) { return AVX2(blendv)(b, a, (vec)test); }
INLINE int all(bits test) { return AVX2(movmsk)((vec)test) == (1 << LANES) - 1; }
INLINE vec at_least(vec x, vec bound) { return AVX2(max)(bound, x); } /* `x` if either is NaN */
INLINE vec at_most(vec x, vec bound) { return AVX2(min)(bound, x); }
#else
INLINE vec pick(bits test, vec a, vec b) { return (vec)((test & (bits)a) | (~test & (bits)b)); }
INLINE int all(bits test) { word found = 1; EACH_LANE found &= test[lane]; return found; }
INLINE vec at_least(vec x, vec bound) { return PICK(bound > x, bound, x); }
INLINE vec at_most(vec x, vec bound) { return PICK(bound < x, bound, x); }
#endif

INLINE vec v_abs(vec x) { return (vec)((bits)x & ~SIGN); }
INLINE vec v_maximum(vec a, vec b) { return PICK(a != a, a, at_least(b, a)); } /* NaN wins */
INLINE vec v_minimum(vec a, vec b) { return PICK(a != a, a, at_most(b, a)); }
INLINE vec v_sign(vec x) { return PICK(x > 0, splat(1), PICK(x < 0, splat(-1), x)); }

INLINE vec v_sqrt(vec x) {
#if defined(AVX2) && !defined(__clang__) /* Clang finds the instruction, and 22 has no builtin. */
    return AVX2(sqrt)(x);
#else
    EACH_LANE x[lane] = OF_C(sqrt)(x[lane]);
    return x;
#endif
}

/* `x` with all but its first `m` lanes replaced: they lie past the end of the axis. */
INLINE vec first_lanes(vec x, int m, vec otherwise) {
    return m == LANES ? x : PICK(lane_numbers() < splat(m), x, otherwise);
}

/* Combine all the lanes of `x`, by an expression in `x` and `other`. */
#define ACROSS(x, combined) \
    UNROLL for (int apart = LANES / 2; apart; apart /= 2) { \
        vec other; \
        EACH_LANE other[lane] = x[lane ^ apart]; \
        x = combined; \
    }

INLINE vec as_float32(vec x) {
    if (BITS == 64) {
        typedef float narrow __attribute__((vector_size(LANES * sizeof(float))));
        volatile narrow held = __builtin_convertvector(x, narrow); /* gcc 12 would skip both casts */
        x = __builtin_convertvector(held, vec);
    }
    return x;
}

/* Round to 10 bits of fraction, by adding and subtracting a number so large that the rest is
   lost. */
INLINE vec as_float16(vec x) {
    vec size = v_abs(x), power = (vec)((bits)at_least(size, splat(0x1p-14)) >> MANTISSA << MANTISSA);
    vec large = rounded(power * (real)((word)1 << (MANTISSA - 10)));
    size = PICK(size >= 65520, splat(__builtin_inf()), (size + large) - large);
    return (vec)((bits)size | ((bits)x & SIGN));
}

/* Adding this leaves a number's nearest integer in the low bits of the sum. */
#define ROUNDER ((real)1.5 * (real)((word)1 << MANTISSA))

/* With x = n ln 2 + r and |r| <= ln 2 / 2: set n + ROUNDER, and return exp(r) - 1 by its Taylor
   series. The terms go in pairs, which the processor can work on side by side. */
INLINE vec reduced_expm1(vec x, vec *n) {
    static const double inverse_factorial[] = {
        1, 1, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320, 1. / 362880,
        1. / 3628800, 1. / 39916800, 1. / 479001600, 1. / 6227020800};
    #define PAIR(k) ((real)inverse_factorial[k] + (real)inverse_factorial[k + 1] * r)
    *n = x * (real)1.4426950408889634 + ROUNDER;
    vec nearest = *n - ROUNDER, r = (x - nearest * LN2_HIGH) - nearest * LN2_LOW;
    vec square = r * r, series = PAIR(EXP_TERMS - 1);
    UNROLL for (int k = EXP_TERMS - 3; k > 1; k -= 2) series = series * square + PAIR(k);
    return r + square * series;
}

/* 2^n is applied as two factors, so that the result underflows and overflows correctly. */
INLINE vec v_exp(vec x) {
    vec n, e = reduced_expm1(at_most(at_least(x, splat(-EXP_LIMIT)), splat(EXP_LIMIT)), &n);
    bits both = (bits)n + 2 * BIAS, half = both >> 1 << MANTISSA;
    return (e * (vec)half + (vec)half) * (vec)((both << MANTISSA) - half);
}

/* e / (e + 2) with e = exp(2|x|) - 1, which keeps its digits for tiny x. */
INLINE vec v_tanh(vec x) {
    vec n, size = at_most(v_abs(x), splat(20)), fraction = reduced_expm1(size + size, &n);
    vec scale = (vec)(((bits)n + BIAS) << MANTISSA), e = scale * fraction + (scale - 1);
    return (vec)((bits)(e / (e + 2)) | ((bits)x & SIGN));
}

INLINE vec v_sigmoid(vec x) {
    vec e = v_exp(-v_abs(x));
    return PICK(x < 0, e, splat(1)) / (1 + e);
}

/* With x = f 2^n and f near 1, log f = 2 (s + s^3 / 3 + s^5 / 5 + ...) for s = (f - 1) / (f + 1). */
INLINE vec v_log(vec x) {
    bits is_tiny = (bits)(x < SMALLEST), root_half = (bits)splat(0.70710678118654752);
    bits moved = (bits)pick(is_tiny, x * (real)0x1p60, x) + ((bits)splat(1) - root_half);
    vec n = (vec)((moved >> MANTISSA) + (bits)splat(ROUNDER)) - (ROUNDER + BIAS);
    n -= pick(is_tiny, splat(60), splat(0));
    vec excess = (vec)((moved & (((word)1 << MANTISSA) - 1)) + root_half) - 1;
    vec s = excess / (2 + excess), square = s * s, series = splat((real)2 / (2 * LOG_TERMS + 1));
    UNROLL for (int k = LOG_TERMS - 1; k; k--) series = series * square + (real)2 / (2 * k + 1);
    vec y = n * LN2_HIGH + (excess - (s * (excess - square * series) - n * LN2_LOW));
    vec unusual = PICK(x == 0, splat(-__builtin_inf()), PICK(x < 0, splat(__builtin_nan("")), x));
    return PICK((x > 0) & (x < (real)__builtin_inf()), y, unusual);
}

/* The second term puts back what rounding 1 + x took away. */
INLINE vec v_log1p(vec x) {
    vec u = 1 + x, y = v_log(u);
    return PICK(u == 1, x, PICK((u > 0) & (u < (real)1e18), y + (x - (u - 1)) / u, y));
}

INLINE vec v_softplus(vec x) { return v_maximum(x, splat(0)) + v_log1p(rounded(v_exp(-v_abs(x)))); }

/* The rarer functions go lane by lane through the C library. */
#define LIBM(name, x) \
    ({ vec lanes = x; for (int lane = 0; lane < m; lane++) lanes[lane] = OF_C(name)(lanes[lane]); lanes; })

/* sin(x + turns π), for 0 or half a turn. With x + turns π = n π + r, that is ±sin r. Only float32
   goes this way, because doubles can find its r to the last bit. */
INLINE vec shifted_sin(vec x, double turns) {
    typedef double wide __attribute__((vector_size(LANES * sizeof(double))));
    wide exact = __builtin_convertvector(x, wide);
    wide n = (exact * 0.31830988618379067 + turns + 0x1.8p52) - 0x1.8p52, back = n - turns;
    vec r = __builtin_convertvector((exact - back * 0x1.921fb544p1) - back * 0x1.0b4611a626331p-33, vec);
    vec square = r * r, series = splat(1);
    UNROLL for (int k = 12; k; k -= 2) series = 1 - series * (square * ((real)1 / (k * (k + 1))));
    bits is_odd = (bits)(__builtin_convertvector(n, vec) + ROUNDER) << (BITS - 1);
    return (vec)((bits)(r * series) ^ is_odd);
}

/* sin or cos. The C library does float64, and the float32 lanes that are huge or not finite. */
#define WAVE(name, x, turns) ({ \
    bits is_near = (bits)(v_abs(x) < (real)1e5); \
    vec y = BITS == 64 ? LIBM(name, x) : shifted_sin(x, turns); \
    BITS == 64 || all(is_near) ? y : pick(is_near, y, LIBM(name, x)); })

/* C's fmod has the sign of the dividend, and Python's % that of the divisor. */
INLINE vec v_remainder(vec rest, vec divisor, int m) {
    for (int i = 0; i < m; i++) rest[i] = OF_C(fmod)(rest[i], divisor[i]);
    return PICK(rest == 0, (vec)((bits)divisor & SIGN),
                PICK((rest < 0) != (divisor < 0), rest + divisor, rest));
}

/* As in NumPy, it agrees with the remainder: 1 // 0.1 is 9, although 1 / 0.1 rounds to 10. */
INLINE vec v_floor_divide(vec a, vec b, int m) {
    for (int i = 0; i < m; i++) {
        real rest = OF_C(fmod)(a[i], b[i]);
        real quotient = (a[i] - rest) / b[i] - (rest != 0 && (rest < 0) != (b[i] < 0));
        real below = OF_C(floor)(quotient);
        real nearest = OF_C(copysign)(below + (quotient - below > 0.5), a[i] / b[i]);
        a[i] = b[i] == 0 ? a[i] / b[i] : nearest;
    }
    return a;
}

INLINE vec v_power(vec a, vec b, int m) {
    for (int i = 0; i < m; i++)
        a[i] = b[i] == 2 ? a[i] * a[i] : b[i] == 1 ? a[i] : OF_C(pow)(a[i], b[i]);
    return a;
}
