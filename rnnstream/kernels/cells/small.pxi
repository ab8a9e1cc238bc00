# Plain cells of a few vectors of units, with the loop over time inside and the products and state in registers.
#
# Each sum has the tile's order and each update is the cell's own, so the bits are those of the general path.

cdef enum:
    MOST_VECTORS = 6 - LANES // 16 * 3


cdef inline Py_ssize_t vectors_of(const Gates* cell) noexcept nogil:
    return <size_t>(cell.width + LANES - 1) // LANES


cdef Py_ssize_t small_size(const Gates* cell, int gates) noexcept nogil:
    """The bytes that `pack_small` fills, or 0 if `sweep_small` cannot run the cell."""
    # With 16 registers, GCC spills the sums of an LSTM of five vectors.
    if DOUBLE or not cell.plain or vectors_of(cell) > MOST_VECTORS or (vectors_of(cell) * gates == 20 > SUMS):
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


cdef struct Registers:
    # By vector of units, numbered through all rows.
    vec carried[6]
    vec last[6]
    vec fresh[6]


cdef inline Py_ssize_t units_in(const Gates* cell, int vector, const int vectors) noexcept nogil:
    return cell.width - (vectors - 1) * LANES if vector % vectors == vectors - 1 else LANES


cdef inline void advance_vectors(
    const Gates* cell, const real* w, Rows p, Rows y, Registers* v, const int gates, const int vectors,
    const int first, const int end
) noexcept nogil:
    cdef vec q[4 * 6]
    cdef Py_ssize_t k, j, n
    cdef int i, gate
    for i in range(first * gates, end * gates):
        q[i] = splat(0)
    for k in range(cell.width if first < end else 0):
        for i in range(first, end):
            for gate in range(gates):
                q[i * gates + gate] = muladd(
                    splat((<const real*>&v.last[i - i % vectors])[k]),
                    load(w + ((k * gates + gate) * vectors + i % vectors) * LANES), q[i * gates + gate],
                )
    for i in range(first, end):
        j, n = i % vectors * LANES, units_in(cell, i, vectors)
        v.fresh[i] = next_output(cell, gates, row_of(p, i // vectors) + j, &q[i * gates], &v.carried[i], j, n)
        put(row_of(y, i // vectors) + j, v.fresh[i], n)


cdef inline void sweep_rows(
    const Gates* cell, const SmallSweep* s, Py_ssize_t first, const int gates, const int vectors, const int rows
) noexcept nogil:
    """The last three arguments are constants wherever this is inlined."""
    cdef Registers v
    cdef Rows p = from_row(s.p, first), y = from_row(s.y, first)
    cdef Py_ssize_t n, y_at = cell.width * (gates == 4)
    cdef real* state
    cdef int i, count = rows * vectors
    # Sums that do not fit in the registers go in two halves.
    cdef int half = count if count * gates <= SUMS else (count + 1) // 2
    for i in range(count):
        state, n = row_of(s.state, first + i // vectors) + i % vectors * LANES, units_in(cell, i, vectors)
        v.carried[i], v.last[i] = get(state, n), get(state + y_at, n)
    for _ in range(s.steps):
        advance_vectors(cell, <const real*>s.w, p, y, &v, gates, vectors, 0, half)
        advance_vectors(cell, <const real*>s.w, p, y, &v, gates, vectors, half, count)
        for i in range(count):
            v.last[i] = v.fresh[i]
        p.data, y.data = p.data + s.next_p, y.data + s.next_y
    for i in range(count):
        state, n = row_of(s.state, first + i // vectors) + i % vectors * LANES, units_in(cell, i, vectors)
        if gates == 4:
            put(state, v.carried[i], n)
        put(state + y_at, v.last[i], n)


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
    elif vectors_of(cell) == 3 or MOST_VECTORS == 3:
        sweep_of_shape(cell, s, gates, 3)
    elif vectors_of(cell) == 4:
        sweep_of_shape(cell, s, gates, 4)
    elif vectors_of(cell) == 5:
        sweep_of_shape(cell, s, gates, 5)
    else:
        sweep_of_shape(cell, s, gates, 6)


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
