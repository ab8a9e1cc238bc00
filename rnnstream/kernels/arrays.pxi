# Elementwise maps, reductions and copies over rows.

cdef inline void apply_rows(
    const Function function, const Formula* formula, Rows a, bint a_varies, Rows b, bint b_varies, Rows out,
    Py_ssize_t count, Py_ssize_t width
) noexcept nogil:
    cdef Py_ssize_t row, j
    cdef vec x = splat(0), second = splat(formula.alpha), beta = splat(formula.beta)
    for row in range(count):
        if not a_varies:
            x = splat(row_of(a, row)[0])
        if b.data and not b_varies:
            second = splat(row_of(b, row)[0])
        for j from 0 <= j < width by LANES:
            if a_varies:
                x = get(row_of(a, row) + j, width - j)
            if b_varies:
                second = get(row_of(b, row) + j, width - j)
            put(row_of(out, row) + j, evaluate(function, x, second, beta), width - j)


cdef inline void apply_simple(
    const Function function, const Formula* formula, Rows a, Rows b, bint b_varies, Rows out, Py_ssize_t count,
    Py_ssize_t width
) noexcept nogil:
    """The same where `a` varies, with no test inside the loops over whole vectors."""
    cdef Py_ssize_t row, j, rest = <size_t>width % LANES, whole = width - rest
    cdef vec second = splat(formula.alpha), beta = splat(formula.beta)
    cdef const real* x
    cdef real* y
    for row in range(count):
        x, y = row_of(a, row), row_of(out, row)
        if function >= Function.ADD and b_varies:
            for j from 0 <= j < whole by LANES:
                store(y + j, evaluate(function, load(x + j), load(row_of(b, row) + j), beta))
            if rest:
                second = load_part(row_of(b, row) + whole, rest)
        else:
            if function >= Function.ADD:
                second = splat(row_of(b, row)[0])
            for j from 0 <= j < whole by LANES:
                store(y + j, evaluate(function, load(x + j), second, beta))
        if rest:
            store_part(y + whole, evaluate(function, load_part(x + whole, rest), second, beta), rest)


cdef inline bint continues(Rows rows, bint varies, Py_ssize_t width) noexcept nogil:
    return rows.stride == (width * <Py_ssize_t>sizeof(real) if varies else 0)


cdef void apply(
    const Formula* formula, Rows a, bint a_varies, Rows b, bint b_varies, Rows out, Py_ssize_t count, Py_ssize_t width
) noexcept nogil:
    """out = formula(a, b). An operand that does not vary has one element for the whole row."""
    if continues(a, a_varies, width) and continues(b, b_varies, width) and continues(out, True, width):
        count, width = 1, count * width
    # The cheap and common functions get a loop of their own, where the choice would cost more than they do.
    if not a_varies:
        apply_rows(formula.function, formula, a, False, b, b_varies, out, count, width)
    elif formula.function == Function.ADD:
        apply_simple(Function.ADD, formula, a, b, b_varies, out, count, width)
    elif formula.function == Function.MUL:
        apply_simple(Function.MUL, formula, a, b, b_varies, out, count, width)
    elif formula.function == Function.SUB:
        apply_simple(Function.SUB, formula, a, b, b_varies, out, count, width)
    elif formula.function == Function.DIV:
        apply_simple(Function.DIV, formula, a, b, b_varies, out, count, width)
    elif formula.function == Function.MAX:
        apply_simple(Function.MAX, formula, a, b, b_varies, out, count, width)
    elif formula.function == Function.PRELU:
        apply_simple(Function.PRELU, formula, a, b, b_varies, out, count, width)
    elif formula.function == Function.KEEP:
        apply_simple(Function.KEEP, formula, a, b, b_varies, out, count, width)
    elif formula.function == Function.DROP:
        apply_simple(Function.DROP, formula, a, b, b_varies, out, count, width)
    elif formula.function == Function.TIMES:
        apply_simple(Function.TIMES, formula, a, b, b_varies, out, count, width)
    elif formula.function == Function.IDENTITY:
        apply_simple(Function.IDENTITY, formula, a, b, b_varies, out, count, width)
    elif formula.function == Function.RELU:
        apply_simple(Function.RELU, formula, a, b, b_varies, out, count, width)
    elif formula.function == Function.AFFINE:
        apply_simple(Function.AFFINE, formula, a, b, b_varies, out, count, width)
    elif formula.function == Function.SQRT:
        apply_simple(Function.SQRT, formula, a, b, b_varies, out, count, width)
    elif formula.function == Function.SIGMOID:
        apply_simple(Function.SIGMOID, formula, a, b, b_varies, out, count, width)
    elif formula.function == Function.TANH:
        apply_simple(Function.TANH, formula, a, b, b_varies, out, count, width)
    elif formula.function == Function.SILU:
        apply_simple(Function.SILU, formula, a, b, b_varies, out, count, width)
    elif formula.function == Function.EXP:
        apply_simple(Function.EXP, formula, a, b, b_varies, out, count, width)
    else:
        apply_rows(formula.function, formula, a, True, b, b_varies, out, count, width)


cdef inline vec operand_at(const Rows* values, const Place* place, Py_ssize_t j, Py_ssize_t n) noexcept nogil:
    cdef const real* start = <const real*>(values[place.value].data + place.offset)
    return get(start + j, n) if place.varies else splat(start[0])


cdef void apply_each(const Instruction* instructions, Py_ssize_t count, const Rows* values) noexcept nogil:
    """A chain on one short row, where a call for each function would cost more than the function."""
    cdef const Instruction* one
    cdef Py_ssize_t index, j, n
    cdef vec second
    for index in range(count):
        one = &instructions[index]
        for j from 0 <= j < one.width by LANES:
            n = one.width - j
            second = operand_at(values, &one.b, j, n) if one.b.value >= 0 else splat(one.formula.alpha)
            put(
                <real*>(values[one.out.value].data + one.out.offset) + j,
                evaluate(one.formula.function, operand_at(values, &one.a, j, n), second, splat(one.formula.beta)), n,
            )


cdef void chain(const Formula* formula, Rows x, Rows dy, Rows dx, Py_ssize_t count, Py_ssize_t width) noexcept nogil:
    """dx = dy * formula'(x), which is 0 wherever dy is."""
    cdef Py_ssize_t row, j, n
    cdef vec v
    for row in range(count):
        for j from 0 <= j < width by LANES:
            n = width - j
            v = get(row_of(x, row) + j, n)
            v = slope(formula, v, activate(formula, v))
            put(row_of(dx, row) + j, evaluate(Function.TIMES, get(row_of(dy, row) + j, n), v, v), n)


cdef inline vec accumulate(Reduction reduction, vec total, vec v) noexcept nogil:
    if reduction == Reduction.LARGEST:
        return larger(total, v)
    return muladd(v, v, total) if reduction == Reduction.SUM_SQUARES else total + v


cdef inline vec fold_row(
    const Reduction reduction, const real* x, const real* weights, Py_ssize_t terms
) noexcept nogil:
    """To one vector."""
    cdef Py_ssize_t term, n = <size_t>terms % LANES, whole = terms - n
    cdef vec neutral = splat(-INFINITY if reduction == Reduction.LARGEST else 0), total = neutral, v
    for term from 0 <= term < whole by LANES:
        v = load(x + term)
        total = muladd(v, load(weights + term), total) if weights else accumulate(reduction, total, v)
    if not n:
        return total
    v = load_part(x + whole, n)
    if weights:
        return muladd(v, load_part(weights + whole, n), total)
    return accumulate(reduction, total, pick(first_lanes(n), v, neutral))


cdef inline void fold_rows(
    const Reduction reduction, Rows a, const real* weights, real scale, Rows out, Py_ssize_t count, Py_ssize_t terms
) noexcept nogil:
    """Each to one number. A vector's worth of rows share their steps across the lanes, in the order of `across`."""
    cdef Py_ssize_t row = 0
    cdef bint largest = reduction == Reduction.LARGEST
    cdef vec totals[LANES]
    cdef vec own, other
    cdef int level, i
    while out.stride == sizeof(real) and row + LANES <= count:
        for i in range(LANES):
            totals[i] = fold_row(reduction, row_of(a, row + i), weights, terms)
        for level in range(4):
            for i in range(LANES >> (level + 1)):
                own = pick(lanes_with(1 << level), totals[2 * i + 1], totals[2 * i])
                other = swap_lanes(pick(lanes_with(1 << level), totals[2 * i], totals[2 * i + 1]), 1 << level)
                totals[i] = larger(own, other) if largest else own + other
        store(row_of(out, row), totals[0] * splat(scale))
        row += LANES
    for row in range(row, count):
        row_of(out, row)[0] = across(fold_row(reduction, row_of(a, row), weights, terms), largest) * scale


cdef void reduce(
    Reduction reduction, Rows a, const char* weights, double scale, Rows out,
    Py_ssize_t count, Py_ssize_t terms, Py_ssize_t width
) noexcept nogil:
    """Fold each row of (terms, width) elements to (width,), times `scale`.

    With `weights` of the same shape this is their weighted sum: a depthwise product.
    """
    cdef Py_ssize_t row, term, j, n
    cdef bint largest = reduction == Reduction.LARGEST
    cdef vec v, total, neutral = splat(-INFINITY if largest else 0)
    cdef const real* source
    if width == 1:
        if weights:
            fold_rows(Reduction.SUM, a, <const real*>weights, scale, out, count, terms)
        elif largest:
            fold_rows(Reduction.LARGEST, a, NULL, scale, out, count, terms)
        else:
            fold_rows(reduction, a, NULL, scale, out, count, terms)
        return
    for row in range(count):
        source = row_of(a, row)
        for j from 0 <= j < width by LANES:
            n, total = width - j, neutral
            for term in range(terms):
                v = get(source + term * width + j, n)
                if weights:
                    total = muladd(v, get(<const real*>weights + term * width + j, n), total)
                else:
                    total = accumulate(reduction, total, v)
            put(row_of(out, row) + j, total * splat(scale), n)


cdef inline void copy_run(const real* source, real* target, Py_ssize_t length) noexcept nogil:
    cdef Py_ssize_t j, rest = <size_t>length % LANES, whole = length - rest
    for j from 0 <= j < whole by LANES:
        store(target + j, load(source + j))
    if rest:
        store_part(target + whole, load_part(source + whole, rest), rest)


cdef void copy(Rows source, Rows target, Py_ssize_t count, Py_ssize_t width) noexcept nogil:
    cdef Py_ssize_t row
    for row in range(count):
        copy_run(row_of(source, row), row_of(target, row), width)


cdef void transpose_rows(Rows source, Rows target, Py_ssize_t rows, Py_ssize_t columns) noexcept nogil:
    cdef Py_ssize_t row, column, i
    cdef vec square[LANES]
    for row from 0 <= row < rows by LANES:
        for column from 0 <= column < columns by LANES:
            if row + LANES <= rows and column + LANES <= columns:
                for i in range(LANES):
                    square[i] = load(row_of(source, row + i) + column)
                transpose(square)
                for i in range(LANES):
                    store(row_of(target, column + i) + row, square[i])
                continue
            for i in range(LANES):
                square[i] = get(row_of(source, row + i) + column, columns - column) if row + i < rows else splat(0)
            transpose(square)
            for i in range(LANES):
                if column + i < columns:
                    put(row_of(target, column + i) + row, square[i], rows - row)


cdef void blend_rows(const char* shares, Rows rows, Py_ssize_t count, char* out, Py_ssize_t width) noexcept nogil:
    """out = shares @ rows, with nothing packed."""
    cdef Py_ssize_t row, j, strip
    cdef vec sums[4]
    for j from 0 <= j < width by 4 * LANES:
        for strip in range(4):
            sums[strip] = splat(0)
        for row in range(count):
            for strip in range(4):
                if j + strip * LANES < width:
                    sums[strip] = muladd(
                        splat((<const real*>shares)[row]),
                        get(row_of(rows, row) + j + strip * LANES, width - j - strip * LANES), sums[strip],
                    )
        for strip in range(4):
            if j + strip * LANES < width:
                put(<real*>out + j + strip * LANES, sums[strip], width - j - strip * LANES)


cdef inline void move_frame(const Moves* moves, const real* origin, real* result, const bint adds) noexcept nogil:
    cdef Py_ssize_t i, j, length
    cdef const int32_t* move
    if not adds and moves.length:
        for i in range(moves.n_runs):
            copy_run(origin + moves.runs[3 * i], result + moves.runs[3 * i + 1], moves.length)
    else:
        for i in range(moves.n_runs):
            move = moves.runs + 3 * i
            length = move[2]
            if not adds:
                copy_run(origin + move[0], result + move[1], length)
                continue
            for j from 0 <= j < length by LANES:
                put(
                    result + move[1] + j,
                    get(origin + move[0] + j, length - j) + get(result + move[1] + j, length - j), length - j,
                )
    for i in range(moves.n_singles):
        move = moves.singles + 2 * i
        result[move[1]] = result[move[1]] + origin[move[0]] if adds else origin[move[0]]
    for i in range(moves.n_turns):
        move = moves.turns + 6 * i
        transpose_rows(
            rows_at(<const char*>(origin + move[0]), move[2] * sizeof(real)),
            rows_at(<const char*>(result + move[1]), move[3] * sizeof(real)), move[4], move[5],
        )


cdef void rearrange(const Moves* moves, Rows source, Rows target, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t frame
    cdef Moves own = moves[0]  # which no store can change
    for frame in range(count):
        if own.adds:
            move_frame(&own, row_of(source, frame), row_of(target, frame), True)
        else:
            move_frame(&own, row_of(source, frame), row_of(target, frame), False)
