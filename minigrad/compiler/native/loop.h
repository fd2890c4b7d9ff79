/* What a generated loop needs besides arithmetic on vectors. It is included after vector.h. */

/* The start of a NumPy array object, as NumPy's binary interface fixes it. Reading the address and
   strides here is several times as fast as asking for them in Python. */
typedef struct { char header[OBJECT_HEADER]; void *data; int ndim; count *shape, *strides; } Array;

/* A long step's `run` has thousands of pointers, and optimising it would take minutes. It only makes
   calls, so it can do without. What it calls is not INLINE, so that it stays optimised. */
#ifdef __clang__
#define UNOPTIMISED __attribute__((optnone, noinline))
#else
#define UNOPTIMISED __attribute__((optimize("O0")))
#endif

/* An array's stride in elements. It is 0 along an axis of length 1, which is thus broadcast. */
#define STRIDE(type, array, axis) stride(array, axis, sizeof(type))
static inline count stride(const Array *array, int axis, count bytes) {
    return array->shape[axis] > 1 ? array->strides[axis] / bytes : 0;
}

/* The slot for step t. A state's array has a slot for each step, or else two that take turns. */
static inline count turn(const Array *array, count t) { return array->shape[0] > 2 ? t : t & 1; }

/* A size, rounded up to whole vectors on any processor. */
static inline count padded(count size) { return (size + 15) / 16 * 16; }

/* A stride for rows. A multiple of a large power of two would crowd them into one cache set. */
static inline count spaced(count size) { return padded(size) % 128 ? padded(size) : padded(size) + 16; }

/* Cut an aligned array from `work`, after the fault's record. The stack could be too small. */
#define RESERVE(type, size) \
    (type *)(((__UINTPTR_TYPE__)fault + 127) / 64 * 64 + used); used += padded(size) * sizeof(type)

/* How many rows go through time together. Their values should stay in the cache, but a matrix
   product needs several rows, and the more the larger its weights are. */
#define CACHE (1 << 18) /* bytes */
#define MOST_ROWS 64
INLINE count rows_together(count rows, count row_size, count weight_size) {
    count fitting = MAX(CACHE / (count)sizeof(real), 2 * weight_size) / (row_size + 1);
    return MIN(rows, MAX(weight_size ? 6 : 1, MIN(MOST_ROWS, fitting)));
}

/* After a fault the loop runs on, with harmless values. Only the first fault is reported. */
enum { OUT_OF_RANGE = 1, NEGATIVE_POWER, BAD_WEIGHTS, TOO_FEW_WEIGHTS };

INLINE count note_fault(count *fault, count kind, count value, count size) {
    if (!fault[0]) fault[0] = kind, fault[1] = value, fault[2] = size;
    return 0;
}

INLINE count position(count index, count size, count *fault) {
    if (index < -size || index >= size) return note_fault(fault, OUT_OF_RANGE, index, size);
    return index < 0 ? index + size : index;
}

INLINE integer in_range(integer id, integer size, count *fault) {
    return id < 0 || id >= size ? note_fault(fault, OUT_OF_RANGE, id, size) : id;
}

/* For a float that no integer can hold, NumPy gives what the processor does. This matches x86. */
INLINE integer to_integer(vec x) {
    if (x[0] >= (real)0x1p63 && x[0] < (real)0x1p64) return (__UINT64_TYPE__)x[0];
    return x[0] >= (real)-0x1p63 && x[0] < (real)0x1p63 ? (count)x[0] : -__INT64_MAX__ - 1;
}

INLINE integer integer_remainder(integer a, integer b) { return b ? (a % b + b) % b : 0; }

/* C's division rounds towards 0, and Python's // downwards. */
INLINE integer integer_floor_divide(integer a, integer b) {
    return b ? (a - integer_remainder(a, b)) / b : 0;
}

INLINE integer integer_power(integer base, integer exponent, count *fault) {
    if (exponent < 0) return note_fault(fault, NEGATIVE_POWER, exponent, 0);
    integer result = 1;
    for (; exponent; exponent /= 2, base *= base) result *= exponent % 2 ? base : 1;
    return result;
}

/* One of the classes that `multinomial` draws from. Its value starts as its weight. */
typedef struct { double value; count position; } Class;

void qsort(void *items, __SIZE_TYPE__ number, __SIZE_TYPE__ size, int (*)(const void *, const void *));

static inline int largest_first(const void *first, const void *second) {
    const Class *a = first, *b = second;
    if (a->value != b->value) return a->value < b->value ? 1 : -1;
    return a->position > b->position ? 1 : -1;
}

static inline double as_double(count bits) { return (union { count i; double x; }){bits}.x; }

/* One row of `_multinomial` in autograd/creation.py. It rounds in the same way, so that it picks
   the same classes. */
static inline count multinomial(Class *classes, count size, count samples, count distinct,
                                const count *bits, count *drawn, count *fault) {
    for (count k = 0; k < samples; k++) drawn[k] = 0;
    double peak = 0, total = 0;
    count positive = 0;
    for (count i = 0; i < size; i++) {
        double weight = classes[i].value;
        if (!(weight >= 0 && weight < __builtin_inf())) return note_fault(fault, BAD_WEIGHTS, 0, 0);
        peak = MAX(peak, weight);
        positive += weight > 0;
    }
    if (positive < distinct) return note_fault(fault, TOO_FEW_WEIGHTS, distinct, 0);

    if (distinct > 1) {
        for (count i = 0; i < size; i++) {
            double noise = -__builtin_log(-__builtin_log(as_double(bits[i])));
            classes[i].value = __builtin_log(classes[i].value) + noise;
        }
        qsort(classes, size, sizeof(Class), largest_first);
        for (count k = 0; k < samples; k++) drawn[k] = classes[k].position;
        return 0;
    }
    for (count i = 0; i < size; i++) classes[i].value = total += classes[i].value / peak;
    for (count k = 0; k < samples; k++)
        for (count high = size - 1; drawn[k] < high;) { /* This is a binary search. */
            count middle = (drawn[k] + high) / 2;
            if (classes[middle].value / total > as_double(bits[k])) high = middle;
            else drawn[k] = middle + 1;
        }
    return 0;
}

/* Adding a small term to a large sum rounds the term's digits away. So terms are added to a partial
   sum, which is folded into a total after about this many of them. */
#define TERMS 64
#define TERMS_IN_MEMORY 256 /* a fold costs more there than in a register */

/* The digits that do not fit in the total stay in the partial sum, as in Kahan's summation. */
INLINE void fold(vec *total, vec *partial) {
    vec sum = *total + *partial, rest = *partial - (sum - *total);
    *partial = PICK(v_abs(rest) < (real)__builtin_inf(), rest, splat(0));
    *total = sum;
}

/* A long sum in a register. Call `tally` after each term, and add `total` at the end. */
typedef struct { vec total; count terms; } Sum;

INLINE void tally(Sum *sum, vec *partial) {
    if (__builtin_expect(++sum->terms % TERMS == 0, 0)) fold(&sum->total, partial);
}

/* An array of long sums. Most never have to be folded, so the first fold allocates the totals.
   If there is no memory for those, the partial sums just go on growing. */
typedef struct { real *totals; count terms; } Sums;

void *calloc(__SIZE_TYPE__ items, __SIZE_TYPE__ size);
void free(void *memory);

static __attribute__((noinline, unused)) real *fold_all(real *totals, real *partials, count size) {
    if (!totals) totals = calloc(size, sizeof(real));
    if (totals) ALONG(i, size,
        vec total = load(totals + i, m), partial = load(partials + i, m);
        fold(&total, &partial);
        store(totals + i, total, m);
        store(partials + i, partial, m);
    )
    return totals;
}

/* The `terms` are counted over the whole array, so folding is always a small part of the work. */
static inline void tally_all(Sums *sums, real *partials, count size, count terms) {
    sums->terms += terms;
    if (sums->terms >= TERMS_IN_MEMORY * size)
        *sums = (Sums){fold_all(sums->totals, partials, size), 0};
}

/* Write the complete sums over the partial ones, and free the totals. */
static inline void finish_all(Sums *sums, real *partials, count size) {
    if (sums->totals) {
        fold_all(sums->totals, partials, size);
        __builtin_memcpy(partials, sums->totals, size * sizeof(real));
        free(sums->totals);
    }
    *sums = (Sums){0};
}

/* c = a b, or c += a b, where `b` lies transposed. For a row or two, packing it would take longer. */
static __attribute__((noinline, unused)) void unpacked_product(count rows, count columns,
        count depth, const real *a, count down, const real *b, count b_across, real *c,
        count c_down, int add) {
    for (count r = 0; r < rows; r++, a += down, c += c_down)
        for (count j = 0; j < columns; j++) {
            vec total = splat(0), sum = splat(0);
            for (count start = 0; start < depth; start += TERMS * LANES) {
                const real *left = a + start, *right = b + j * b_across + start;
                count part = MIN(TERMS * LANES, depth - start);
                if (start) fold(&total, &sum);
                ALONG_UNROLLED(k, part, sum += load(left + k, m) * load(right + k, m);)
            }
            sum += total;
            ACROSS(sum, sum + other)
            c[j] = (add ? c[j] : 0) + sum[0];
        }
}

/* Copy a row whose elements are `stride` apart, as those of a transposed matrix are. */
static inline void copy(real *to, const real *from, count size, count stride) {
    if (stride == 1) __builtin_memcpy(to, from, size * sizeof(real));
    else for (count i = 0; i < size; i++) to[i] = from[i * stride];
}
