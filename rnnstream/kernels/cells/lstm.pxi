# Long short-term memory.

cdef struct LstmValues:
    vec a_i, a_f, a_g, a_o  # the activations' arguments
    vec i, f, g, o, c, h


cdef inline void lstm_memory(
    LstmValues* v, const Gates* cell, vec c_last, Py_ssize_t j, Py_ssize_t n, bint plain
) noexcept nogil:
    """From the summed products in `v.a_i`, `v.a_f` and `v.a_g`: c = f c_last + i g."""
    if not plain:
        v.a_f = v.a_f + splat(cell.forget_bias)
        if cell.peepholes[0]:
            v.a_i = muladd(peephole(cell, 0, j, n), c_last, v.a_i)
            v.a_f = muladd(peephole(cell, 1, j, n), c_last, v.a_f)
    v.i = gate_of(cell, v.a_i, plain)
    v.g = candidate_of(cell, v.a_g, plain)
    v.f = splat(1) - v.i if not plain and cell.coupled else gate_of(cell, v.a_f, plain)
    v.c = limited(muladd(v.i, v.g, v.f * c_last), cell.cell_clip, plain)


cdef inline void lstm_output(LstmValues* v, const Gates* cell, Py_ssize_t j, Py_ssize_t n, bint plain) noexcept nogil:
    """From `v.c` and the summed products in `v.a_o`: the two factors of y = o h."""
    if not plain and cell.peepholes[0]:
        v.a_o = muladd(peephole(cell, 2, j, n), v.c, v.a_o)
    v.o = gate_of(cell, v.a_o, plain)
    v.h = output_of(cell, v.c, plain)


cdef inline vec lstm_begin(
    const Gates* cell, const void* batch, Py_ssize_t row, Py_ssize_t j, Py_ssize_t n, bint plain
) noexcept nogil:
    """State: c, y. Tape: the summed products for i, f, g, o. Gates: i, c, f, o, g, h."""
    cdef const Batch* b = <const Batch*>batch
    cdef Py_ssize_t width = cell.width
    cdef real* state = row_of(b.state, row) + j
    cdef real* kept
    cdef LstmValues v
    v.a_i = both_products(b, row, cell.offset[0] + j, n)
    v.a_f = both_products(b, row, cell.offset[1] + j, n)
    v.a_g = both_products(b, row, cell.offset[2] + j, n)
    if b.tape.data:
        kept = row_of(b.tape, row) + j
        put(kept, v.a_i, n)
        put(kept + width, v.a_f, n)
        put(kept + 2 * width, v.a_g, n)
    lstm_memory(&v, cell, get(state, n), j, n, plain)
    put(state, v.c, n)
    if b.gates.data:
        kept = row_of(b.gates, row) + j
        put(kept, v.i, n)
        put(kept + width, v.c, n)
        put(kept + 2 * width, v.f, n)
        put(kept + 4 * width, v.g, n)
    return v.c


cdef inline void lstm_finish(
    const Gates* cell, const void* batch, Py_ssize_t row, Py_ssize_t j, Py_ssize_t n, bint plain, vec c
) noexcept nogil:
    cdef const Batch* b = <const Batch*>batch
    cdef Py_ssize_t width = cell.width
    cdef real* state = row_of(b.state, row) + j
    cdef LstmValues v
    v.c, v.a_o = c, both_products(b, row, cell.offset[3] + j, n)
    if b.tape.data:
        put(row_of(b.tape, row) + 3 * width + j, v.a_o, n)
    lstm_output(&v, cell, j, n, plain)
    if not cell.projected:
        put(state + width, v.o * v.h, n)
    put(row_of(b.y, row) + j, v.o * v.h, n)
    if b.gates.data:
        put(row_of(b.gates, row) + 3 * width + j, v.o, n)
        put(row_of(b.gates, row) + 5 * width + j, v.h, n)


cdef inline void lstm_units(
    const Gates* cell, const void* batch, Py_ssize_t row, Py_ssize_t j, Py_ssize_t n, bint plain
) noexcept nogil:
    lstm_finish(cell, batch, row, j, n, plain, lstm_begin(cell, batch, row, j, n, plain))


cdef inline void lstm_first_half(
    const Gates* cell, const void* batch, Py_ssize_t row, Py_ssize_t j, Py_ssize_t n, bint plain
) noexcept nogil:
    lstm_begin(cell, batch, row, j, n, plain)


cdef inline void lstm_second_half(
    const Gates* cell, const void* batch, Py_ssize_t row, Py_ssize_t j, Py_ssize_t n, bint plain
) noexcept nogil:
    lstm_finish(cell, batch, row, j, n, plain, get(row_of((<const Batch*>batch).state, row) + j, n))


cdef void lstm(const Gates* cell, const Batch* batch) noexcept nogil:
    if batch.count * cell.width <= LANES:
        for_all_units(lstm_units, cell, batch, batch.count)
        return
    # Two sweeps halve the dependency chain, so that the processor can overlap more units.
    for_all_units(lstm_first_half, cell, batch, batch.count)
    for_all_units(lstm_second_half, cell, batch, batch.count)


cdef inline void lstm_backward_units(
    const Gates* cell, const void* batch, Py_ssize_t row, Py_ssize_t j, Py_ssize_t n, bint plain
) noexcept nogil:
    """dp: the four gates; then c with peepholes, and after it o h with a projection.

    With a projection, `dy` is the whole gradient of o h.
    """
    cdef const BackwardBatch* b = <const BackwardBatch*>batch
    cdef Py_ssize_t width = cell.width
    cdef bint peeps = not plain and cell.peepholes[0] != NULL
    cdef const real* tape = row_of(b.tape, row) + j
    cdef real* dstate = row_of(b.dstate, row) + j
    cdef real* dp = row_of(b.dp, row) + j
    cdef vec c_last = get(row_of(b.last, row) + j, n), dy = get(row_of(b.dy, row) + j, n)
    cdef LstmValues v
    fetch_earlier(b, tape, dp, width, 6)
    v.a_i, v.a_f = get(tape, n), get(tape + width, n)
    v.a_g, v.a_o = get(tape + 2 * width, n), get(tape + 3 * width, n)
    lstm_memory(&v, cell, c_last, j, n, plain)
    lstm_output(&v, cell, j, n, plain)
    if cell.projected:
        put(dp + 5 * width, v.o * v.h, n)
    else:
        dy = dy + get(dstate + width, n)
    cdef vec d_o = dy * v.h * gate_slope(cell, v.a_o, v.o, plain)
    cdef vec dc = muladd(dy * v.o, output_slope(cell, v.c, v.h, plain), get(dstate, n))
    if peeps:
        dc = muladd(d_o, peephole(cell, 2, j, n), dc)
    if not plain and cell.cell_clip:
        dc = pick(equal(magnitude(v.c), splat(cell.cell_clip)), splat(0), dc)
    cdef vec d_i = dc * v.g * gate_slope(cell, v.a_i, v.i, plain)
    cdef vec d_f = dc * c_last * gate_slope(cell, v.a_f, v.f, plain)
    if not plain and cell.coupled:
        d_i, d_f = dc * (v.g - c_last) * gate_slope(cell, v.a_i, v.i, plain), splat(0)
    put(dp + cell.offset[0], d_i, n)
    put(dp + cell.offset[1], d_f, n)
    put(dp + cell.offset[2], dc * v.i * candidate_slope(cell, v.a_g, v.g, plain), n)
    put(dp + cell.offset[3], d_o, n)
    dc = dc * v.f
    if peeps:
        dc = muladd(d_i, peephole(cell, 0, j, n), muladd(d_f, peephole(cell, 1, j, n), dc))
        put(dp + 4 * width, v.c, n)
    put(dstate, dc, n)


cdef void lstm_backward(const Gates* cell, const BackwardBatch* batch) noexcept nogil:
    for_all_units(lstm_backward_units, cell, batch, batch.count)
