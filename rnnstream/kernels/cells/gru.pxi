# The gated recurrent unit.

cdef struct GruValues:
    vec a_r, a_u, p_c, q_c, a_c
    vec r, u, c


cdef inline void gru_values(GruValues* v, const Gates* cell, bint plain) noexcept nogil:
    """c = tanh(p_c + r q_c), or tanh(p_c + q_c) where the reset came before the product."""
    v.r = gate_of(cell, v.a_r, plain)
    v.u = gate_of(cell, v.a_u, plain)
    v.a_c = muladd(v.r, v.q_c, v.p_c) if cell.reset_after else v.p_c + v.q_c
    v.c = candidate_of(cell, v.a_c, plain)


cdef inline void gru_reset_units(
    const Gates* cell, const void* batch, Py_ssize_t row, Py_ssize_t j, Py_ssize_t n, bint plain
) noexcept nogil:
    """Write r * y to `y`, for the candidate's product."""
    cdef const Batch* b = <const Batch*>batch
    cdef vec r = gate_of(cell, both_products(b, row, cell.offset[0] + j, n), plain)
    put(row_of(b.y, row) + j, r * get(row_of(b.state, row) + j, n), n)


cdef inline void gru_units(
    const Gates* cell, const void* batch, Py_ssize_t row, Py_ssize_t j, Py_ssize_t n, bint plain
) noexcept nogil:
    """State: y. Tape: a_r, a_u, p_c, q_c. Gates: r, u, c."""
    cdef const Batch* b = <const Batch*>batch
    cdef Py_ssize_t width = cell.width
    cdef real* state = row_of(b.state, row) + j
    cdef real* kept
    cdef GruValues v
    v.a_r = both_products(b, row, cell.offset[0] + j, n)
    v.a_u = both_products(b, row, cell.offset[1] + j, n)
    v.p_c = get(row_of(b.p, row) + cell.offset[2] + j, n)
    v.q_c = biased(cell, get(row_of(b.q, row) + cell.offset[2] + j, n), j, n)
    gru_values(&v, cell, plain)
    cdef vec y = blend(v.u, get(state, n), v.c)
    put(state, y, n)
    put(row_of(b.y, row) + j, y, n)
    if b.tape.data:
        kept = row_of(b.tape, row) + j
        put(kept, v.a_r, n)
        put(kept + width, v.a_u, n)
        put(kept + 2 * width, v.p_c, n)
        put(kept + 3 * width, v.q_c, n)
    if b.gates.data:
        kept = row_of(b.gates, row) + j
        put(kept, v.r, n)
        put(kept + width, v.u, n)
        put(kept + 2 * width, v.c, n)


cdef void gru_reset(const Gates* cell, const Batch* batch) noexcept nogil:
    for_all_units(gru_reset_units, cell, batch, batch.count)


cdef void gru(const Gates* cell, const Batch* batch) noexcept nogil:
    for_all_units(gru_units, cell, batch, batch.count)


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
    fetch_earlier(b, tape, dp, width, 5)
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


cdef void gru_backward(const Gates* cell, const BackwardBatch* batch) noexcept nogil:
    for_all_units(gru_backward_units, cell, batch, batch.count)


cdef void gru_reset_backward(const Gates* cell, const BackwardBatch* batch) noexcept nogil:
    for_all_units(gru_reset_backward_units, cell, batch, batch.count)
