# The plain recurrent cell.

cdef inline void rnn_units(
    const Gates* cell, const void* batch, Py_ssize_t row, Py_ssize_t j, Py_ssize_t n, bint plain
) noexcept nogil:
    """State: y. Tape: the summed products."""
    cdef const Batch* b = <const Batch*>batch
    cdef vec a = both_products(b, row, j, n), y = candidate_of(cell, a, plain)
    put(row_of(b.state, row) + j, y, n)
    put(row_of(b.y, row) + j, y, n)
    if b.tape.data:
        put(row_of(b.tape, row) + j, a, n)


cdef void rnn(const Gates* cell, const Batch* batch) noexcept nogil:
    for_all_units(rnn_units, cell, batch, batch.count)


cdef inline void rnn_backward_units(
    const Gates* cell, const void* batch, Py_ssize_t row, Py_ssize_t j, Py_ssize_t n, bint plain
) noexcept nogil:
    cdef const BackwardBatch* b = <const BackwardBatch*>batch
    cdef vec a = get(row_of(b.tape, row) + j, n)
    cdef vec dy = get(row_of(b.dy, row) + j, n) + get(row_of(b.dstate, row) + j, n)
    put(row_of(b.dp, row) + j, dy * candidate_slope(cell, a, candidate_of(cell, a, plain), plain), n)


cdef void rnn_backward(const Gates* cell, const BackwardBatch* batch) noexcept nogil:
    for_all_units(rnn_backward_units, cell, batch, batch.count)
