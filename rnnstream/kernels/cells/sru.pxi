# The simple recurrent unit.

cdef inline void sru_units(
    const Gates* cell, const void* batch, Py_ssize_t row, Py_ssize_t j, Py_ssize_t n, bint plain
) noexcept nogil:
    """State: c. Tape: z, a_f, a_r, c. Gates: c."""
    cdef const Batch* b = <const Batch*>batch
    cdef Py_ssize_t width = cell.width
    cdef const real* p = row_of(b.p, row) + j
    cdef real* state = row_of(b.state, row) + j
    cdef real* kept
    cdef vec x = get(row_of(b.x, row) + j, n), z = get(p + cell.offset[0], n)
    cdef vec a_f = biased(cell, get(p + cell.offset[1], n), j, n)
    cdef vec a_r = biased(cell, get(p + cell.offset[2], n), width + j, n)
    cdef vec c = blend(gate_sigmoid(a_f), get(state, n), z)
    put(state, c, n)
    put(row_of(b.y, row) + j, blend(gate_sigmoid(a_r), gate_tanh(c), x), n)
    if b.tape.data:
        kept = row_of(b.tape, row) + j
        put(kept, z, n)
        put(kept + width, a_f, n)
        put(kept + 2 * width, a_r, n)
        put(kept + 3 * width, c, n)
    if b.gates.data:
        put(row_of(b.gates, row) + j, c, n)


cdef void sru(const Gates* cell, const Batch* batch) noexcept nogil:
    for_all_units(sru_units, cell, batch, batch.count)


cdef inline void sru_backward_units(
    const Gates* cell, const void* batch, Py_ssize_t row, Py_ssize_t j, Py_ssize_t n, bint plain
) noexcept nogil:
    cdef const BackwardBatch* b = <const BackwardBatch*>batch
    cdef Py_ssize_t width = cell.width
    cdef const real* tape = row_of(b.tape, row) + j
    cdef real* dstate = row_of(b.dstate, row) + j
    cdef real* dp = row_of(b.dp, row) + j
    cdef vec z = get(tape, n), a_f = get(tape + width, n), a_r = get(tape + 2 * width, n)
    cdef vec f = gate_sigmoid(a_f), r = gate_sigmoid(a_r)
    cdef vec c = get(tape + 3 * width, n), h = gate_tanh(c), dy = get(row_of(b.dy, row) + j, n)
    cdef vec dc = muladd(dy * r, tanh_slope(c, h), get(dstate, n))
    put(dp + cell.offset[0], dc * sigmoid_complement(a_f, f), n)
    put(dp + cell.offset[1], dc * (get(row_of(b.last, row) + j, n) - z) * sigmoid_slope(a_f, f), n)
    put(dp + cell.offset[2], dy * (h - get(row_of(b.last, row) + width + 1 + j, n)) * sigmoid_slope(a_r, r), n)
    put(row_of(b.dx, row) + j, dy * sigmoid_complement(a_r, r), n)
    put(dstate, dc * f, n)


cdef void sru_backward(const Gates* cell, const BackwardBatch* batch) noexcept nogil:
    for_all_units(sru_backward_units, cell, batch, batch.count)
