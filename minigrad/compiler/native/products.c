/* The matrix product that every generated loop calls. It is built once, after vector.h.

   The right operand is packed into panels a few vectors wide, so that it is read in order. A tile
   of the result, 6 rows of one panel, stays in registers along the whole inner dimension.
   A matrix's strides are called `down`, between rows, and `across`, between columns. */

#if defined(__AVX512F__) || defined(__aarch64__)
#define VECTORS 4 /* 32 registers */
#else
#define VECTORS 2
#endif
#define PANEL (VECTORS * LANES)
#define DEPTH 512 /* how much of the inner dimension to take at a time, to stay in the cache */

Pack pack;
Product product;

static count whole_vectors(count columns) { return (columns + LANES - 1) / LANES * LANES; }

/* Copy rows into panels that have room for `capacity` rows. Spare lanes get zeros. */
void pack(count rows, count columns, const real *from, count down, count across, real *to,
          count capacity, count first_row) {
    for (count j = 0; j < columns; j += PANEL) {
        count used = MIN(PANEL, columns - j), width = whole_vectors(used);
        for (count k = 0; k < rows; k++) {
            const real *source = from + k * down + j * across;
            real *row = to + j * capacity + (first_row + k) * width;
            count i = 0;
            if (across == 1)
                for (; i + LANES <= used; i += LANES) store(row + i, load(source + i, LANES), LANES);
            for (; i < used; i++) row[i] = source[i * across];
            for (; i < width; i++) row[i] = 0;
        }
    }
}

/* One tile of the result. A single row has too few independent sums to keep the processor busy, so
   it splits each of them several `ways`. */
INLINE void tile(const int rows, const int vectors, count depth, const real *a, count down,
                 count across, const real *b, const real *ahead, real *c, count c_down, int add) {
    const int width = vectors * LANES, ways = rows > 1 ? 1 : vectors > 2 ? 2 : 4;
    vec sum[6][VECTORS];
    UNROLL for (int r = 0; r < rows * ways; r++)
        UNROLL for (int v = 0; v < vectors; v++) sum[r][v] = splat(0);
    count k = 0;
    for (; ways > 1 && k + ways <= depth; k += ways, a += ways * across, b += ways * width)
        UNROLL for (int w = 0; w < ways; w++)
            UNROLL for (int v = 0; v < vectors; v++)
                sum[w][v] += splat(a[w * across]) * load(b + w * width + v * LANES, LANES);
    _Pragma("GCC unroll 4") for (; k < depth; k++, a += across, b += width) {
        vec right[VECTORS];
        if (rows > 1) __builtin_prefetch(ahead + k * LANES, 0, 2);
        UNROLL for (int v = 0; v < vectors; v++) right[v] = load(b + v * LANES, LANES);
        UNROLL for (int r = 0; r < rows; r++) {
            vec left = splat(a[r * down]);
            UNROLL for (int v = 0; v < vectors; v++) sum[r][v] += left * right[v];
        }
    }
    UNROLL for (int w = 1; w < ways; w++)
        UNROLL for (int v = 0; v < vectors; v++) sum[0][v] += sum[w][v];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++) {
            real *to = c + r * c_down + v * LANES;
            store(to, add ? sum[r][v] + load(to, LANES) : sum[r][v], LANES);
        }
}

/* Each size of tile is code of its own, with every loop over registers unrolled. */
#define TILE(r, v) \
    if (v <= VECTORS && rows == r && vectors == v) \
        tile(r, MIN(v, VECTORS), depth, a, down, across, b, ahead, c, c_down, add);
#define TILES(r) TILE(r, 1) TILE(r, 2) TILE(r, 3) TILE(r, 4)

static __attribute__((noinline)) void any_tile(int rows, int vectors, count depth, const real *a,
        count down, count across, const real *b, const real *ahead, real *c, count c_down,
        int add) {
    TILES(6) TILES(4) TILES(1)
}

/* A tile whose width is not whole vectors is computed in a wider buffer, and then copied. */
static void ragged_tile(int rows, count columns, count depth, const real *a, count down,
        count across, const real *b, real *c, count c_down, int add) {
    real room[6 * PANEL];
    any_tile(rows, whole_vectors(columns) / LANES, depth, a, down, across, b, b, room, PANEL, 0);
    for (int r = 0; r < rows; r++, c += c_down)
        for (count j = 0; j < columns; j++) c[j] = (add ? c[j] : 0) + room[r * PANEL + j];
}

/* c = a b, or c += a b. */
void product(count rows, count columns, count depth, const real *a, count down, count across,
             const real *packed, count capacity, real *c, count c_down, int add) {
    /* Few rows pass over one panel at a time. Many rows take several, to read `a` less often. */
    count band = rows > 64 ? 8 * PANEL : PANEL;
    for (count k = 0; k < depth; k += DEPTH)
        for (count start = 0; start < columns; start += band)
            for (count r = 0, taken; r < rows; r += taken) {
                count left = rows - r;
                taken = left >= 6 && left != 8 ? 6 : left >= 4 ? 4 : 1;
                for (count j = start; j < MIN(start + band, columns); j += PANEL) {
                    count used = MIN(PANEL, columns - j), width = whole_vectors(used);
                    count part = MIN(DEPTH, depth - k), turn = r / 6;
                    const real *from = a + r * down + k * across;
                    const real *b = packed + j * capacity + k * width, *ahead = b;
                    real *to = c + r * c_down + j;
                    /* A large weight comes from slow memory, so the first tiles to pass over this
                       panel each prefetch a share of the next. A prefetch cannot fault. */
                    if (band == PANEL && turn < VECTORS && j + PANEL < columns)
                        ahead += PANEL * capacity + turn * part * LANES;
                    if (used < width)
                        ragged_tile(taken, used, part, from, down, across, b, to, c_down, add || k);
                    else
                        any_tile(taken, width / LANES, part, from, down, across, b, ahead, to,
                                 c_down, add || k);
                }
            }
}
