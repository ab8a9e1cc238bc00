# Plain cells of a few vectors of units, with the loop over time inside and the products and state in registers.
#
# Each sum has the tile's order and each update is the cell's own, so the bits are those of the general path.

cdef inline Py_ssize_t vectors_of(const Gates* cell) noexcept nogil:
    return <size_t>(cell.width + LANES - 1) // LANES


cdef Py_ssize_t small_size(const Gates* cell, int gates) noexcept nogil:
    """The bytes that `pack_small` fills, or 0 if `sweep_small` cannot run the cell."""
    if DOUBLE or not cell.plain or vectors_of(cell) > 3:
        return 0
    return cell.width * gates * vectors_of(cell) * sizeof(vec)


cdef void pack_small(const Gates* cell, int gates, const Packed* w, char* target) noexcept nogil:
    """Copy the recurrent weights into zeros, row by row, with each gate in vectors of its own."""
    cdef Py_ssize_t k, gate, unit, column
    for k in range(cell.width):
        for gate in range(gates):
            for unit in range(cell.width):
                column = cell.offset[gate] + unit
                (<real*>target)[(k * gates + gate) * vectors_of(cell) * LANES + unit] = (<const real*>w.data)[
                    place_of(column // LANES, k, strips_of(w), w.depth) + column % LANES
                ]


cdef inline vec next_output(
    const Gates* cell, const int gates, const real* p, const vec* q, vec* carried, Py_ssize_t j, Py_ssize_t n
) noexcept nogil:
    """`q` has a vector for each gate. `carried` is an LSTM's c, or a GRU's y."""
    cdef LstmValues lstm_v
    cdef GruValues gru_v
    cdef vec first = get(p + cell.offset[0], n) + q[0]
    if gates == 1:
        return candidate_of(cell, first, True)
    cdef vec second = get(p + cell.offset[1], n) + q[1], third = get(p + cell.offset[2], n)
    if gates == 3:
        gru_v.a_r, gru_v.a_u, gru_v.p_c, gru_v.q_c = first, second, third, biased(cell, q[2], j, n)
        gru_values(&gru_v, cell, True)
        carried[0] = blend(gru_v.u, carried[0], gru_v.c)
        return carried[0]
    lstm_v.a_i, lstm_v.a_f, lstm_v.a_g, lstm_v.a_o = first, second, third + q[2], get(p + cell.offset[3], n) + q[3]
    lstm_memory(&lstm_v, cell, carried[0], j, n, True)
    lstm_output(&lstm_v, cell, j, n, True)
    carried[0] = lstm_v.c
    return lstm_v.o * lstm_v.h


cdef inline void sweep_rows(
    const Gates* cell, const SmallSweep* s, Py_ssize_t first, const int gates, const int vectors, const int rows
) noexcept nogil:
    """The last three arguments are constants wherever this is inlined."""
    cdef vec q[SUMS]
    cdef vec carried[SUMS]
    cdef vec last[SUMS]
    cdef Rows p = from_row(s.p, first), y = from_row(s.y, first), state = from_row(s.state, first)
    cdef Py_ssize_t k, j, n, width = cell.width, tail = width - (vectors - 1) * LANES, y_at = width * (gates == 4)
    cdef const real* w
    cdef int i, gate
    for i in range(rows * vectors):
        j, n = i % vectors * LANES, tail if i % vectors == vectors - 1 else LANES
        carried[i], last[i] = get(row_of(state, i // vectors) + j, n), get(row_of(state, i // vectors) + y_at + j, n)
    for _ in range(s.steps):
        for i in range(rows * vectors * gates):
            q[i] = splat(0)
        for k in range(width):
            w = <const real*>s.w + k * gates * vectors * LANES
            for i in range(rows * vectors):
                for gate in range(gates):
                    q[i * gates + gate] = muladd(
                        splat((<const real*>&last[i - i % vectors])[k]),
                        load(w + (gate * vectors + i % vectors) * LANES), q[i * gates + gate],
                    )
        for i in range(rows * vectors):
            j, n = i % vectors * LANES, tail if i % vectors == vectors - 1 else LANES
            last[i] = next_output(cell, gates, row_of(p, i // vectors) + j, &q[i * gates], &carried[i], j, n)
            put(row_of(y, i // vectors) + j, last[i], n)
        p.data, y.data = p.data + s.next_p, y.data + s.next_y
    for i in range(rows * vectors):
        j, n = i % vectors * LANES, tail if i % vectors == vectors - 1 else LANES
        if gates == 4:
            put(row_of(state, i // vectors) + j, carried[i], n)
        put(row_of(state, i // vectors) + y_at + j, last[i], n)


cdef inline void sweep_of_shape(
    const Gates* cell, const SmallSweep* s, const int gates, const int vectors
) noexcept nogil:
    # Rows go together, so that one hides another's latency.
    cdef Py_ssize_t row = 0
    while vectors == 1 and 4 * gates <= SUMS and row + 4 <= s.rows:
        sweep_rows(cell, s, row, gates, vectors, 4)
        row += 4
    while vectors <= 2 and 2 * vectors * gates <= SUMS and row + 2 <= s.rows:
        sweep_rows(cell, s, row, gates, vectors, 2)
        row += 2
    while row < s.rows:
        sweep_rows(cell, s, row, gates, vectors, 1)
        row += 1


cdef inline void sweep_of_kind(const Gates* cell, const SmallSweep* s, const int gates) noexcept nogil:
    if vectors_of(cell) == 1:
        sweep_of_shape(cell, s, gates, 1)
    elif vectors_of(cell) == 2:
        sweep_of_shape(cell, s, gates, 2)
    else:
        sweep_of_shape(cell, s, gates, 3)


cdef void sweep_small(const Gates* cell, int gates, const SmallSweep* s) noexcept nogil:
    """An LSTM has 4 gates, a GRU 3 and a plain cell 1."""
    if DOUBLE:
        return
    if gates == 4:
        sweep_of_kind(cell, s, 4)
    elif gates == 3:
        sweep_of_kind(cell, s, 3)
    else:
        sweep_of_kind(cell, s, 1)
