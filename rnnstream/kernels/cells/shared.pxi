# What the cells share. Each has a file with its forward update, from the two products to the next state,
# and its backward update. Recomputing the gates from the tape is cheaper than storing them.
#
# Each `*_units` function does `n` units of one row, from unit `j` on. `plain` is a constant where
# it is inlined, so the usual cell pays nothing for the options of the others.

ctypedef void (*Units)(
    const Gates* cell, const void* batch, Py_ssize_t row, Py_ssize_t j, Py_ssize_t n, bint plain
) noexcept nogil


cdef inline void for_all_units(Units units, const Gates* cell, const void* batch, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t row, j, width = cell.width, whole = width - width % LANES
    if cell.plain:
        for row in range(count):
            for j from 0 <= j < whole by LANES:
                units(cell, batch, row, j, LANES, True)
        # A masked store delays loads from the whole vector that it spans, so the tails go apart.
        if whole < width:
            for row in range(count):
                units(cell, batch, row, whole, <size_t>width % LANES, True)
    else:
        for row in range(count):
            for j from 0 <= j < width by LANES:
                units(cell, batch, row, j, width - j, False)


cdef inline void fetch_earlier(
    const BackwardBatch* b, const real* tape, const real* dp, Py_ssize_t width, const int blocks
) noexcept nogil:
    """A tape is long, and is read in more streams than the processor follows."""
    cdef int block
    for block in range(blocks):
        prefetch(<const char*>(tape + block * width) + 2 * b.tape.stride)
    for block in range(4):
        prefetch(<const char*>(dp + block * width) + 2 * b.dp.stride)


cdef inline vec limited(vec x, double limit, bint plain) noexcept nogil:
    return x if plain or limit == 0 else clamp(x, -limit, limit)


cdef inline vec gate_of(const Gates* cell, vec x, bint plain) noexcept nogil:
    return gate_sigmoid(x) if plain else activate(&cell.gate, limited(x, cell.gate_clip, plain))


cdef inline vec candidate_of(const Gates* cell, vec x, bint plain) noexcept nogil:
    return gate_tanh(x) if plain else activate(&cell.candidate, limited(x, cell.gate_clip, plain))


cdef inline vec output_of(const Gates* cell, vec c, bint plain) noexcept nogil:
    return gate_tanh(c) if plain else activate(&cell.output, c)


cdef inline vec both_products(const Batch* b, Py_ssize_t row, Py_ssize_t column, Py_ssize_t n) noexcept nogil:
    return get(row_of(b.p, row) + column, n) + get(row_of(b.q, row) + column, n)


cdef inline vec peephole(const Gates* cell, int gate, Py_ssize_t j, Py_ssize_t n) noexcept nogil:
    return get(<const real*>cell.peepholes[gate] + j, n)


cdef inline vec biased(const Gates* cell, vec v, Py_ssize_t j, Py_ssize_t n) noexcept nogil:
    return v + get(<const real*>cell.bias + j, n) if cell.bias else v


cdef inline vec blend(vec weight, vec a, vec b) noexcept nogil:
    """weight * a + (1 - weight) * b, which is exactly `a` at weight 1."""
    return muladd(splat(1) - weight, b, weight * a)


cdef inline vec limited_slope(const Formula* formula, vec x, vec y, double limit) noexcept nogil:
    cdef vec inside = slope(formula, x, y)
    return pick(less(splat(limit), magnitude(x)), splat(0), inside) if limit else inside


cdef inline vec gate_slope(const Gates* cell, vec x, vec y, bint plain) noexcept nogil:
    return sigmoid_slope(x, y) if plain else limited_slope(&cell.gate, x, y, cell.gate_clip)


cdef inline vec candidate_slope(const Gates* cell, vec x, vec y, bint plain) noexcept nogil:
    return tanh_slope(x, y) if plain else limited_slope(&cell.candidate, x, y, cell.gate_clip)


cdef inline vec output_slope(const Gates* cell, vec x, vec y, bint plain) noexcept nogil:
    return tanh_slope(x, y) if plain else slope(&cell.output, x, y)
