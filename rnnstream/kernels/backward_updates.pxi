# One backward update per cell. Recomputing the gates from the tape is cheaper than storing them.

cdef inline vec gate_slope(const Gates* cell, vec x, vec y, bint plain) noexcept nogil:
    return sigmoid_slope(x, y) if plain else slope(&cell.gate, x, y)


cdef inline vec candidate_slope(const Gates* cell, vec x, vec y, bint plain) noexcept nogil:
    return tanh_slope(x, y) if plain else slope(&cell.candidate, x, y)


cdef inline vec output_slope(const Gates* cell, vec x, vec y, bint plain) noexcept nogil:
    return tanh_slope(x, y) if plain else slope(&cell.output, x, y)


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
    put(dp + cell.offset[0], d_i, n)
    put(dp + cell.offset[1], d_f, n)
    put(dp + cell.offset[2], dc * v.i * candidate_slope(cell, v.a_g, v.g, plain), n)
    put(dp + cell.offset[3], d_o, n)
    dc = dc * v.f
    if peeps:
        dc = muladd(d_i, peephole(cell, 0, j, n), muladd(d_f, peephole(cell, 1, j, n), dc))
        put(dp + 4 * width, v.c, n)
    put(dstate, dc, n)


cdef inline vec with_gate_gradient(
    const BackwardBatch* b, vec gradient, Py_ssize_t row, Py_ssize_t column, Py_ssize_t n
) noexcept nogil:
    return gradient + get(row_of(b.dgates, row) + column, n) if b.dgates.data else gradient


cdef inline void gru_backward_units(
    const Gates* cell, const void* batch, Py_ssize_t row, Py_ssize_t j, Py_ssize_t n, bint plain
) noexcept nogil:
    """dp: the three gates, then the gradient of q_c. A reset before the product leaves r for later."""
    cdef const BackwardBatch* b = <const BackwardBatch*>batch
    cdef Py_ssize_t width = cell.width
    cdef const real* tape = row_of(b.tape, row) + j
    cdef real* dstate = row_of(b.dstate, row) + j
    cdef real* dp = row_of(b.dp, row) + j
    cdef GruValues v
    v.a_r, v.a_u = get(tape, n), get(tape + width, n)
    v.p_c, v.q_c = get(tape + 2 * width, n), get(tape + 3 * width, n)
    gru_values(&v, cell, plain)
    cdef vec dy = get(row_of(b.dy, row) + j, n) + get(dstate, n)
    cdef vec d_u = with_gate_gradient(b, dy * (get(row_of(b.last, row) + j, n) - v.c), row, width + j, n)
    cdef vec renewal = sigmoid_complement(v.a_u, v.u) if plain else splat(1) - v.u
    cdef vec d_c = with_gate_gradient(b, dy * renewal, row, 2 * width + j, n)
    d_c = d_c * candidate_slope(cell, v.a_c, v.c, plain)
    put(dp + cell.offset[1], d_u * gate_slope(cell, v.a_u, v.u, plain), n)
    put(dp + cell.offset[2], d_c, n)
    put(dstate, dy * v.u, n)
    if cell.reset_after:
        put(dp + cell.offset[0], with_gate_gradient(b, d_c * v.q_c, row, j, n) * gate_slope(cell, v.a_r, v.r, plain), n)
        put(dp + 3 * width, d_c * v.r, n)


cdef inline void gru_reset_backward_units(
    const Gates* cell, const void* batch, Py_ssize_t row, Py_ssize_t j, Py_ssize_t n, bint plain
) noexcept nogil:
    """Finish a GRU whose reset comes before the product. The last part of dp is then r * y."""
    cdef const BackwardBatch* b = <const BackwardBatch*>batch
    cdef real* dstate = row_of(b.dstate, row) + j
    cdef real* dp = row_of(b.dp, row) + j
    cdef vec a_r = get(row_of(b.tape, row) + j, n), r = gate_of(cell, a_r, plain)
    cdef vec y_last = get(row_of(b.last, row) + j, n), dq = get(row_of(b.dq, row) + j, n)
    put(dp + cell.offset[0], with_gate_gradient(b, dq * y_last, row, j, n) * gate_slope(cell, a_r, r, plain), n)
    put(dp + 3 * cell.width, r * y_last, n)
    put(dstate, muladd(dq, r, get(dstate, n)), n)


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
    put(dp + cell.offset[2], dy * (h - get(tape + 4 * width, n)) * sigmoid_slope(a_r, r), n)
    put(row_of(b.dx, row) + j, dy * sigmoid_complement(a_r, r), n)
    put(dstate, dc * f, n)


cdef inline void rnn_backward_units(
    const Gates* cell, const void* batch, Py_ssize_t row, Py_ssize_t j, Py_ssize_t n, bint plain
) noexcept nogil:
    cdef const BackwardBatch* b = <const BackwardBatch*>batch
    cdef vec a = get(row_of(b.tape, row) + j, n)
    cdef vec dy = get(row_of(b.dy, row) + j, n) + get(row_of(b.dstate, row) + j, n)
    put(row_of(b.dp, row) + j, dy * candidate_slope(cell, a, candidate_of(cell, a, plain), plain), n)


cdef void lstm_backward(const Gates* cell, const BackwardBatch* batch) noexcept nogil:
    for_all_units(lstm_backward_units, cell, batch, batch.count)


cdef void gru_backward(const Gates* cell, const BackwardBatch* batch) noexcept nogil:
    for_all_units(gru_backward_units, cell, batch, batch.count)


cdef void gru_reset_backward(const Gates* cell, const BackwardBatch* batch) noexcept nogil:
    for_all_units(gru_reset_backward_units, cell, batch, batch.count)


cdef void sru_backward(const Gates* cell, const BackwardBatch* batch) noexcept nogil:
    for_all_units(sru_backward_units, cell, batch, batch.count)


cdef void rnn_backward(const Gates* cell, const BackwardBatch* batch) noexcept nogil:
    for_all_units(rnn_backward_units, cell, batch, batch.count)
