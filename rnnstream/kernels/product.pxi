# Matrix products on packed weights.
#
# Every output is the sum of its terms from first to last, whichever tile computes it. That is why
# a row's bits do not depend on the batch around it.

cdef enum:
    TALL = 6  # rows of the tallest tile
    SUMS = REGISTERS * 3 // 4  # registers that a tile may fill with sums
    WIDE = 12  # strips of the widest tile
    BLOCK = 96  # rows that share one pass over the weights


cdef struct Tile:
    Rows a, start, out
    const char* w
    Py_ssize_t strip_stride, depth
    Py_ssize_t last  # lanes in the last strip
    const real* column_scales
    const real* row_scales


cdef void pack(const Packed* w, Rows source, Py_ssize_t item_stride) noexcept nogil:
    cdef Py_ssize_t first, strip, k, i, n
    cdef real* target
    cdef const char* column
    # A band of rows at a time, so that a transposed source is read in whole cache lines.
    for first in range(0, w.depth, 16):
        for strip in range((w.width + LANES - 1) // LANES):
            n = min(<Py_ssize_t>LANES, w.width - strip * LANES)
            target = <real*>(w.data + strip * w.stride)
            for k in range(first, min(first + 16, w.depth)):
                column = source.data + k * source.stride + strip * LANES * item_stride
                if item_stride == sizeof(real):
                    store(target + k * LANES, get(<const real*>column, n))
                else:
                    store(target + k * LANES, splat(0))
                    for i in range(n):
                        target[k * LANES + i] = (<const real*>(column + i * item_stride))[0]


cdef inline void tile(const Tile* t, const int rows, const int strips, const bint int16) noexcept nogil:
    """out = start + a @ w in registers. The last three arguments are constants wherever this is inlined."""
    cdef vec sums[SUMS]
    cdef vec factor, w
    cdef int r, j
    cdef Py_ssize_t k, n, last = t.last, strip_stride = t.strip_stride
    cdef Rows a = t.a, start = t.start, out = t.out
    cdef const char* weights = t.w
    if rows * strips > SUMS:
        return
    for j in range(rows * strips):
        sums[j] = splat(0)
    for k in range(t.depth):
        for r in range(rows):
            factor = splat_pair(row_of(a, r) + k) if int16 else splat(row_of(a, r)[k])
            for j in range(strips):
                w = load(<const real*>(weights + j * strip_stride) + k * LANES)
                if int16:
                    sums[r * strips + j] = dot_pairs(factor, w, sums[r * strips + j])
                else:
                    sums[r * strips + j] = muladd(factor, w, sums[r * strips + j])
    for r in range(rows):
        for j in range(strips):
            n = last if j == strips - 1 else LANES
            w = sums[r * strips + j]
            if int16:
                w = to_real(as_bits(w)) * get(t.column_scales + j * LANES, n) * splat(t.row_scales[r])
            if start.data:
                w = w + get(row_of(start, r) + j * LANES, n)
            put(row_of(out, r) + j * LANES, w, n)


cdef inline void tile_of_height(const Tile* t, const int rows, int strips, const bint int16) noexcept nogil:
    if strips == 4:
        tile(t, rows, 4, int16)
    elif strips == 3:
        tile(t, rows, 3, int16)
    elif strips == 2:
        tile(t, rows, 2, int16)
    else:
        tile(t, rows, 1, int16)


cdef inline void tile_of_one_row(const Tile* t, int strips, const bint int16) noexcept nogil:
    if strips <= 4:
        tile_of_height(t, 1, strips, int16)
    elif strips == 5:
        tile(t, 1, 5, int16)
    elif strips == 6:
        tile(t, 1, 6, int16)
    elif strips == 7:
        tile(t, 1, 7, int16)
    elif strips == 8:
        tile(t, 1, 8, int16)
    elif strips == 9:
        tile(t, 1, 9, int16)
    elif strips == 10:
        tile(t, 1, 10, int16)
    elif strips == 11:
        tile(t, 1, 11, int16)
    else:
        tile(t, 1, 12, int16)


cdef inline void tile_of_shape(const Tile* t, int rows, int strips, const bint int16) noexcept nogil:
    if rows == 6:
        tile_of_height(t, 6, strips, int16)
    elif rows == 5:
        tile_of_height(t, 5, strips, int16)
    elif rows == 4:
        tile_of_height(t, 4, strips, int16)
    elif rows == 3:
        tile_of_height(t, 3, strips, int16)
    else:
        tile_of_height(t, 2, strips, int16)


cdef inline void aim(
    Tile* t, const Packed* w, Rows start, Rows out, Py_ssize_t strip, Py_ssize_t strips
) noexcept nogil:
    cdef Py_ssize_t offset = strip * LANES * sizeof(real)
    t.w, t.strip_stride = w.data + strip * w.stride, w.stride
    t.depth, t.last = w.depth, w.width - (strip + strips - 1) * LANES
    t.start = rows_at(start.data + offset if start.data else NULL, start.stride)
    t.out = rows_at(out.data + offset, out.stride)
    t.column_scales = <const real*>(w.scales + offset) if w.scales else NULL


cdef inline void multiply_row(
    const Packed* w, Rows a, const real* scales, Rows start, Rows out, bint backwards, const bint int16
) noexcept nogil:
    cdef Py_ssize_t strips, left = (w.width + LANES - 1) // LANES, done = 0
    cdef Tile t
    t.a, t.row_scales = a, scales
    while left:
        # Eight sums hide the latency of a multiply-add, so avoid leaving a narrow tile for last.
        strips = left if left <= WIDE else 8
        left -= strips
        aim(&t, w, start, out, left if backwards else done, strips)
        tile_of_one_row(&t, strips, int16)
        done += strips


cdef inline void multiply_block(
    const Packed* w, Rows a, const real* scales, Py_ssize_t count, Rows start, Rows out, bint backwards,
    const bint int16
) noexcept nogil:
    cdef Py_ssize_t strips, row, rows, left = (w.width + LANES - 1) // LANES, done = 0
    cdef Py_ssize_t widest = min(4, SUMS // min(count, <Py_ssize_t>TALL))
    cdef Tile t
    while left:
        strips = min(left, widest) if left != widest + 1 else (left + 1) // 2
        left -= strips
        row = 0
        while row < count:
            rows = count - row
            if rows > TALL:
                rows = TALL if rows >= 2 * TALL else (rows + 1) // 2
            t.a, t.row_scales = from_row(a, row), scales + row if int16 else NULL
            aim(&t, w, from_row(start, row), from_row(out, row), left if backwards else done, strips)
            tile_of_shape(&t, rows, strips, int16)
            row += rows
        done += strips


cdef real quantise(const real* x, Py_ssize_t depth, int16_t* target) noexcept nogil:
    """Round a row to int16 and return its scale, which is NaN if the row is not finite.

    The rounded row's norm stays under 2^15.5, as do the weight columns', so no sum passes 2^31.
    """
    cdef Py_ssize_t k
    cdef vec v, peak = splat(0), squares = splat(0)
    for k from 0 <= k < depth by LANES:
        peak = at_least(peak, magnitude(get(x + k, depth - k)))
    cdef double largest = min(max(across(peak, True), 1e-30), 4e37)
    cdef vec shrink = splat(1 / largest)
    for k from 0 <= k < depth by LANES:
        v = get(x + k, depth - k) * shrink
        squares = muladd(v, v, squares)
    cdef double norm = sqrt(across(squares, False))
    if not norm < INFINITY:
        return NAN
    cdef double peak_size = max(across(peak, True) / largest, 1.0)
    cdef double gain = min(32767 / peak_size, (46300 - 0.5 * sqrt(depth)) / max(norm, 1.0)) / largest
    for k from 0 <= k < depth by LANES:
        store_shorts(target + k, nearest(get(x + k, depth - k) * splat(gain)))
    return 1 / gain


cdef void float_row(const Packed* w, Rows a, Rows start, Rows out, bint backwards) noexcept nogil:
    multiply_row(w, a, NULL, start, out, backwards, False)


cdef void float_block(const Packed* w, Rows a, Py_ssize_t count, Rows start, Rows out, bint backwards) noexcept nogil:
    multiply_block(w, a, NULL, count, start, out, backwards, False)


cdef void int16_block(
    const Packed* w, Rows a, Py_ssize_t count, Rows start, Rows out, bint backwards, char* spare
) noexcept nogil:
    cdef real scales[BLOCK]
    cdef Py_ssize_t row
    cdef Rows rounded = rows_at(spare, (w.depth + LANES - 1) // LANES * LANES * sizeof(int16_t))
    cdef Packed pairs = w[0]
    pairs.depth = (w.depth + 1) // 2
    for row in range(count):
        scales[row] = quantise(row_of(a, row), w.depth, <int16_t*>row_of(rounded, row))
    if count == 1:
        multiply_row(&pairs, rounded, scales, start, out, backwards, True)
    else:
        multiply_block(&pairs, rounded, scales, count, start, out, backwards, True)


cdef void product(
    const Packed* w, Rows a, Py_ssize_t count, Rows start, Rows out, bint backwards, char* spare
) noexcept nogil:
    """out = start + a @ w. `start` may be absent, or `out` itself. Only int16 uses `spare`.

    Callers alternate `backwards`, so that each pass begins with the weights still in cache.
    """
    cdef Py_ssize_t rows
    while count > 0:
        rows = min(count, <Py_ssize_t>BLOCK)
        if not DOUBLE and w.scales:
            int16_block(w, a, rows, start, out, backwards, spare)
        elif rows == 1:
            float_row(w, a, start, out, backwards)
        else:
            float_block(w, a, rows, start, out, backwards)
        a, start, out = from_row(a, rows), from_row(start, rows), from_row(out, rows)
        count -= rows


cdef double multiply_adds(Py_ssize_t rounds) noexcept nogil:
    """Independent multiply-adds in registers: the yardstick for the benchmark's share of peak."""
    cdef vec sums[WIDE]
    cdef vec factor = splat(1.0 / rounds)
    cdef int j
    for j in range(WIDE):
        sums[j] = splat(j)
    for _ in range(rounds):
        for j in range(WIDE):
            sums[j] = muladd(sums[j], factor, factor)
    for j in range(WIDE):
        factor = factor + sums[j]
    # Depending on the sums keeps the compiler from dropping the loop.
    return rounds * WIDE * LANES if lane(factor, 0) > 0 else 0
