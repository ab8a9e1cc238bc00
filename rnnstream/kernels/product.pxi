# Matrix products on packed weights.
#
# Every output is the sum of its terms from first to last, whichever tile computes it. That is why
# a row's bits do not depend on the batch around it. A strip is a column of vectors.

cdef enum:
    TALL = 6  # rows of the tallest tile
    SUMS = REGISTERS * 3 // 4  # registers that a tile may fill with sums
    PANEL = SUMS // TALL  # strips in a panel; only the last panel may have fewer
    WIDE = 12  # strips of the widest tile
    BLOCK = 96  # rows that share one pass over the weights
    NEAR = 96 * 1024  # bytes of weights that come mostly from the first-level cache
    FAR = 512 * 1024  # and of those that a batch pushes out of the second-level cache
    AHEAD = 1024  # bytes to prefetch by


cdef struct RowScale:
    real scale
    int32_t start  # of the row's integer sums, which cancels the weights' BYTE_OFFSET


cdef struct Tile:
    Rows a, start, out
    const real* w
    bint distant
    Py_ssize_t depth
    Py_ssize_t last  # lanes in the last strip
    const real* column_scales
    const RowScale* row_scales


cdef inline Py_ssize_t strips_of(const Packed* w) noexcept nogil:
    return <size_t>(w.width + LANES - 1) // LANES


cdef inline Py_ssize_t place_of(Py_ssize_t strip, Py_ssize_t k, Py_ssize_t strips, Py_ssize_t depth) noexcept nogil:
    """Where row k of a strip lies, in a matrix of `strips` strips."""
    cdef Py_ssize_t first = strip - strip % PANEL
    return (first * depth + k * min(<Py_ssize_t>PANEL, strips - first) + strip - first) * LANES


cdef inline void transpose(vec* square) noexcept nogil:
    cdef int level, i, run
    cdef vec upper, lower
    for level in range(4):
        run = 1 << level
        for i in range(LANES):
            if run < LANES and not i & run:
                upper, lower = square[i], square[i + run]
                square[i] = pick(lanes_with(run), swap_lanes(lower, run), upper)
                square[i + run] = pick(lanes_with(run), lower, swap_lanes(upper, run))


cdef void pack_columns(const Packed* w, Rows columns) noexcept nogil:
    """Pack a matrix whose columns are contiguous, as PyTorch's are, and ours are on the way back."""
    cdef Py_ssize_t strip, k, i, n, strips = strips_of(w), depth = w.depth
    cdef vec square[LANES]
    for strip in range(strips):
        n = w.width - strip * LANES
        for k from 0 <= k < depth by LANES:
            for i in range(LANES):
                square[i] = get(row_of(columns, strip * LANES + i) + k, depth - k) if i < n else splat(0)
            transpose(square)
            for i in range(LANES):
                if k + i < depth:
                    store(<real*>w.data + place_of(strip, k + i, strips, depth), square[i])


cdef void pack(const Packed* w, Rows source, Py_ssize_t item_stride) noexcept nogil:
    cdef Py_ssize_t first, strip, k, i, n, strips = strips_of(w)
    cdef real* target
    cdef const char* column
    if source.stride == <Py_ssize_t>sizeof(real) != item_stride:
        pack_columns(w, rows_at(source.data, item_stride))
        return
    # A band of rows at a time, so that both sides move whole cache lines.
    for first in range(0, w.depth, 16):
        for strip in range(strips):
            n = min(<Py_ssize_t>LANES, w.width - strip * LANES)
            for k in range(first, min(first + 16, w.depth)):
                target = <real*>w.data + place_of(strip, k, strips, w.depth)
                column = source.data + k * source.stride + strip * LANES * item_stride
                if item_stride == sizeof(real):
                    store(target, get(<const real*>column, n))
                else:
                    store(target, splat(0))
                    for i in range(n):
                        target[i] = (<const real*>(column + i * item_stride))[0]


cdef inline void tile(const Tile* t, const int rows, const int strips, const int fold) noexcept nogil:
    """out = start + a @ w in registers. The last three arguments are constants wherever this is inlined."""
    cdef vec sums[SUMS]
    cdef ints integer_sums[SUMS]
    cdef vec w
    cdef int r, j, i
    cdef Py_ssize_t k, n, last = t.last, depth = t.depth
    cdef bint distant = t.distant
    cdef Rows a = t.a, start = t.start, out = t.out
    if rows * strips > SUMS:
        return
    for i in range(rows * strips):
        sums[i], integer_sums[i] = splat(0), splat_int(t.row_scales[i // strips].start if fold == 4 else 0)
    for k in range(depth):
        if distant:
            for j in range(strips):
                if j * LANES * sizeof(real) % 64 == 0:
                    prefetch(<const char*>(t.w + place_of(j, k, strips, depth)) + AHEAD)
        for r in range(rows):
            for j in range(strips):
                i, w = r * strips + j, load(t.w + place_of(j, k, strips, depth))
                if fold == 4:
                    integer_sums[i] = dot_quads(splat_pair(row_of(a, r) + k), as_ints(w), integer_sums[i])
                elif fold == 2:
                    integer_sums[i] = dot_pairs(splat_pair(row_of(a, r) + k), as_ints(w), integer_sums[i])
                else:
                    sums[i] = muladd(splat(row_of(a, r)[k]), w, sums[i])
    for r in range(rows):
        for j in range(strips):
            i, n = r * strips + j, last if j == strips - 1 else LANES
            if fold > 1:
                sums[i] = sums_to_real(integer_sums[i]) * get(t.column_scales + j * LANES, n)
                sums[i] = sums[i] * splat(t.row_scales[r].scale)
            if start.data:
                sums[i] = sums[i] + get(row_of(start, r) + j * LANES, n)
            put(row_of(out, r) + j * LANES, sums[i], n)


cdef inline void tile_of_height(const Tile* t, const int rows, int strips, const int fold) noexcept nogil:
    if strips == 4:
        tile(t, rows, 4, fold)
    elif strips == 3:
        tile(t, rows, 3, fold)
    elif strips == 2:
        tile(t, rows, 2, fold)
    else:
        tile(t, rows, 1, fold)


cdef inline void tile_of_one_row(const Tile* t, int strips, const int fold) noexcept nogil:
    if strips <= 4:
        tile_of_height(t, 1, strips, fold)
    elif strips == 5:
        tile(t, 1, 5, fold)
    elif strips == 6:
        tile(t, 1, 6, fold)
    elif strips == 7:
        tile(t, 1, 7, fold)
    elif strips == 8:
        tile(t, 1, 8, fold)
    elif strips == 9:
        tile(t, 1, 9, fold)
    elif strips == 10:
        tile(t, 1, 10, fold)
    elif strips == 11:
        tile(t, 1, 11, fold)
    else:
        tile(t, 1, 12, fold)


cdef inline void tile_of_shape(const Tile* t, int rows, int strips, const int fold) noexcept nogil:
    if rows == 6:
        tile_of_height(t, 6, strips, fold)
    elif rows == 5:
        tile_of_height(t, 5, strips, fold)
    elif rows == 4:
        tile_of_height(t, 4, strips, fold)
    elif rows == 3:
        tile_of_height(t, 3, strips, fold)
    else:
        tile_of_height(t, 2, strips, fold)


cdef inline void aim(
    Tile* t, const Packed* w, Rows start, Rows out, Py_ssize_t strip, Py_ssize_t strips
) noexcept nogil:
    cdef Py_ssize_t offset = strip * LANES * sizeof(real)
    t.w = <const real*>(w.data + offset * w.depth)
    t.depth, t.last = w.depth, w.width - (strip + strips - 1) * LANES
    t.start = rows_at(start.data + offset if start.data else NULL, start.stride)
    t.out = rows_at(out.data + offset, out.stride)
    t.column_scales = <const real*>(w.scales + offset) if w.scales else NULL


cdef inline void multiply_row(
    const Packed* w, Rows a, const RowScale* scales, Rows start, Rows out, int walk, const int fold
) noexcept nogil:
    # Eight sums hide a multiply-add's latency. Further caches are the tighter limit, and serve one panel best.
    cdef bint far = LANES * sizeof(real) == 64 and w.depth * w.width * sizeof(real) > NEAR
    cdef Py_ssize_t i, width, shift = 2 if far else 3, strips = strips_of(w)
    # The last tile takes the remainder too, unless that is enough for a tile of its own.
    cdef Py_ssize_t index, last = max(strips - (4 if far else 5), 0) >> shift
    cdef Tile t
    t.a, t.row_scales, t.distant = a, scales, walk & DISTANT
    for i in range(last + 1):
        index = last - i if walk & BACKWARDS else i
        width = strips - (last << shift) if index == last else 1 << shift
        aim(&t, w, start, out, index << shift, width)
        tile_of_one_row(&t, width, fold)


cdef inline void multiply_block(
    const Packed* w, Rows a, const RowScale* scales, Py_ssize_t count, Rows start, Rows out, int walk,
    const int fold
) noexcept nogil:
    cdef Py_ssize_t i, first, width, row, rows, shift = 2 if PANEL == 4 or count <= 3 else 1
    cdef Py_ssize_t last = (strips_of(w) - 1) >> shift
    cdef bint distant = walk & DISTANT or w.depth * w.width * sizeof(real) > FAR
    cdef Tile t
    for i in range(last + 1):
        first = (last - i if walk & BACKWARDS else i) << shift
        row, width = 0, min(strips_of(w) - first, 1 << shift)
        while row < count:
            rows = count - row
            if rows > TALL:
                rows = TALL if rows >= 2 * TALL else (rows + 1) // 2
            t.a, t.row_scales = from_row(a, row), scales + row if fold > 1 else NULL
            aim(&t, w, from_row(start, row), from_row(out, row), first, width)
            t.distant = distant and row == 0
            tile_of_shape(&t, rows, width, fold)
            row += rows


cdef inline real sum_of_squares(const real* x, const real* gains, Py_ssize_t depth, const real factor) noexcept nogil:
    cdef Py_ssize_t k, whole = depth - depth % LANES
    cdef vec v = load_part(x + whole, depth - whole) * load(gains + whole) * splat(factor)
    cdef vec total = v * v
    for k from 0 <= k < whole by LANES:
        v = load(x + k) * load(gains + k) * splat(factor)
        total = muladd(v, v, total)
    return across(total, False)


cdef inline void round_rows(const Packed* w, Rows a, Py_ssize_t count, Rows rounded, RowScale* scales) noexcept nogil:
    """Round each row times the gains to int16 with a norm under 2^15. Its scale is NaN if it is not finite.

    The weight columns' norms are under 2^16, so no sum passes 2^31.
    """
    cdef Py_ssize_t row, k, depth = w.depth
    cdef const real* gains = <const real*>w.gains
    cdef real step = 1 / (32700 - 0.5 * sqrt(depth)), squares, factor
    cdef vec v, gain
    for row in range(count):
        squares = sum_of_squares(row_of(a, row), gains, depth, 1)
        if 1e-28 < squares < 1e37:
            scales[row].scale = lane(root(splat(squares)), 0) * step
        else:
            # Some squares underflowed or overflowed, and this brings them into range.
            factor = 2.0 ** 80 if squares < 1 else 2.0 ** -80
            squares = sum_of_squares(row_of(a, row), gains, depth, factor)
            scales[row].scale = max(sqrt(squares) * step / factor, FLT_MIN) if squares < INFINITY else NAN
    for row in range(count):
        gain = splat(1 / scales[row].scale)
        for k from 0 <= k < depth by LANES:
            v = muladd(get(row_of(a, row) + k, depth - k) * load(gains + k), gain, rounder())
            store_low_halves(<int16_t*>row_of(rounded, row) + k, v)


cdef void float_row(const Packed* w, Rows a, Rows start, Rows out, int walk) noexcept nogil:
    multiply_row(w, a, NULL, start, out, walk, 1)


cdef void float_block(const Packed* w, Rows a, Py_ssize_t count, Rows start, Rows out, int walk) noexcept nogil:
    multiply_block(w, a, NULL, count, start, out, walk, 1)


cdef inline void round_rows_to_bytes(
    const Packed* w, Rows a, Py_ssize_t count, Rows rounded, RowScale* scales
) noexcept nogil:
    """Round each row times the gains, so that its largest element is 127. Its scale is NaN if it is not finite."""
    cdef Py_ssize_t row, k, depth = w.depth
    cdef const real* gains = <const real*>w.gains
    cdef vec v, gain, largest, total
    cdef real size
    for row in range(count):
        largest = splat(0)
        for k from 0 <= k < depth by LANES:
            largest = larger(largest, magnitude(get(row_of(a, row) + k, depth - k) * load(gains + k)))
        size = across(largest, True)
        scales[row].scale = max(size / 127, FLT_MIN) if size < INFINITY else NAN
    for row in range(count):
        gain, total = splat(1 / scales[row].scale), splat(0)
        for k from 0 <= k < depth by LANES:
            v = muladd(get(row_of(a, row) + k, depth - k) * load(gains + k), gain, rounder())
            store_low_bytes(<int8_t*>row_of(rounded, row) + k, v)
            total = total + (v - rounder())
        size = across(total, False)
        scales[row].start = -BYTE_OFFSET * <int32_t>size if size == size else 0


cdef inline void rounded_block(
    const Packed* w, Rows a, Py_ssize_t count, Rows start, Rows out, int walk, char* spare, const int fold
) noexcept nogil:
    cdef RowScale scales[BLOCK]
    cdef Rows rounded = rows_at(spare, (w.depth + LANES - 1) // LANES * LANES * (4 // fold))
    cdef Packed folded = w[0]
    folded.depth = (w.depth + fold - 1) // fold
    if fold == 4:
        round_rows_to_bytes(w, a, count, rounded, scales)
    else:
        round_rows(w, a, count, rounded, scales)
    if count == 1:
        multiply_row(&folded, rounded, scales, start, out, walk, fold)
    else:
        multiply_block(&folded, rounded, scales, count, start, out, walk, fold)


cdef void int16_block(
    const Packed* w, Rows a, Py_ssize_t count, Rows start, Rows out, int walk, char* spare
) noexcept nogil:
    rounded_block(w, a, count, start, out, walk, spare, 2)


cdef void int8_block(
    const Packed* w, Rows a, Py_ssize_t count, Rows start, Rows out, int walk, char* spare
) noexcept nogil:
    rounded_block(w, a, count, start, out, walk, spare, 4)


cdef void product(
    const Packed* w, Rows a, Py_ssize_t count, Rows start, Rows out, int walk, char* spare
) noexcept nogil:
    """out = start + a @ w. `start` may be absent, or `out` itself. Only a rounded matrix uses `spare`."""
    cdef Py_ssize_t rows
    while count > 0:
        rows = min(count, <Py_ssize_t>BLOCK)
        if not DOUBLE and w.scales:
            (int8_block if w.fold == 4 else int16_block)(w, a, rows, start, out, walk, spare)
        elif rows == 1:
            float_row(w, a, start, out, walk)
        else:
            float_block(w, a, rows, start, out, walk)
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
