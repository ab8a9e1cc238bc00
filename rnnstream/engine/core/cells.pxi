# A cell's weights, and how its rows move one step forward or back. For the way back its matrices are transposed.

cdef struct Cell:
    CellKind kind
    const Kernels* kernels
    Gates gates
    int n_gates
    # Sizes count the elements of one row.
    Py_ssize_t input_size, output_size, state_size, product_size, tape_size, gates_size, dp_size
    Py_ssize_t itemsize, spare_size  # bytes
    Matrix w_x  # absent where the input is the products already
    Matrix w_h
    Matrix w_x_rest  # where the input weights come as two matrices, side by side
    Matrix w_last  # an LSTM's projection, or the part of a GRU's w_h for its candidate, where that goes apart
    char* w_small  # optional: w_h again, for `sweep_small`


cdef inline bint has_shape(const Matrix* matrix, Py_ssize_t inputs, Py_ssize_t outputs, bint backward) noexcept nogil:
    if not outputs:
        return matrix.width == 0
    return matrix.depth == (outputs if backward else inputs) and matrix.width == (inputs if backward else outputs)


cdef double read_cell(Reader* r, Step* step, Cell* cell, bint backward) noexcept nogil:
    """Its kind, sizes, gate order, activations, options, vectors and four matrices. Return a step's multiply-adds."""
    cdef Gates* gates = &cell.gates
    cell.kind, cell.kernels, cell.itemsize = <CellKind>read_int(r, 0, <int>CellKind.SRU), r.host.kernels, r.itemsize
    cdef bint is_lstm = cell.kind == CellKind.LSTM, is_gru = cell.kind == CellKind.GRU
    cdef bint is_sru = cell.kind == CellKind.SRU
    cdef Py_ssize_t gate, units = read_int(r, 1, LARGEST_SIZE // 8)
    cdef Py_ssize_t n_gates = 4 if is_lstm else 3 if is_gru or is_sru else 1
    cell.input_size = read_int(r, 1, LARGEST_SIZE)
    cell.output_size = read_int(r, 1, LARGEST_SIZE // 8)
    for gate in range(n_gates):
        gates.offset[gate] = read_int(r, 0, n_gates - 1) * units
    gates.gate = read_formula(r, 1)
    gates.candidate = read_formula(r, 1)
    gates.output = read_formula(r, 1)
    gates.gate_clip = read_real(r)
    gates.cell_clip = read_real(r)
    gates.forget_bias = read_real(r)
    gates.coupled = read_flag(r)
    gates.reset_after = read_flag(r)
    gates.width, gates.bias = units, read_vector(r, units * (1 + is_sru), True)
    for gate in range(3):
        gates.peepholes[gate] = read_vector(r, units, gate == 0 or not gates.peepholes[0])
    read_matrix(r, step, &cell.w_x, not (backward or is_sru))
    read_matrix(r, step, &cell.w_x_rest, True)
    read_matrix(r, step, &cell.w_h, True)
    read_matrix(r, step, &cell.w_last, True)

    cdef Py_ssize_t products = n_gates * units, outputs = cell.output_size
    cdef Py_ssize_t rest = cell.w_x_rest.depth if backward else cell.w_x_rest.width
    cdef Py_ssize_t apart = units * (is_gru and (backward or not gates.reset_after))
    gates.projected = is_lstm and cell.w_last.width
    cdef bint takes_products = not cell.w_x.width and cell.input_size == products
    require(
        r, (takes_products or has_shape(&cell.w_x, cell.input_size, products - rest, backward))
        and has_shape(&cell.w_x_rest, cell.input_size, rest, backward) and (cell.w_x.width or not rest)
        and has_shape(&cell.w_h, outputs, 0 if is_sru else products - apart, backward)
        and has_shape(&cell.w_last, units, outputs if gates.projected else apart, backward)
        and (gates.projected or outputs == units) and (not is_sru or cell.input_size == units),
        "a cell's weights do not fit",
    )
    gates.plain = gates.gate.function == Function.SIGMOID and gates.candidate.function == Function.TANH and (
        gates.output.function == Function.TANH
        and not (gates.peepholes[0] or gates.gate_clip or gates.cell_clip or gates.forget_bias or gates.coupled)
    )
    cell.n_gates, cell.product_size, cell.state_size = n_gates, products, outputs + units * is_lstm
    cell.tape_size = units if cell.kind == CellKind.RNN else 4 * units
    cell.gates_size = 6 * units if is_lstm else products if is_gru else units
    cell.dp_size = 6 * units + outputs if gates.projected else products + units * (is_gru or gates.peepholes[0] != NULL)
    cell.spare_size = (products + units + 32) // 16 * 16 * r.itemsize
    cdef double depth = cell.input_size * (not takes_products) + outputs * (not is_sru)
    return depth * products + <double>gates.projected * units * outputs


cdef void hold_small(Reader* r, Cell* cell) noexcept nogil:
    cdef const Matrix* w_h = &cell.w_h
    if r.problem or not w_h.packed.data or w_h.packed.scales or w_h.bias.data or cell.w_last.width:
        return
    cdef Py_ssize_t size = cell.kernels.small_size(&cell.gates, cell.n_gates)
    cell.w_small = <char*>allocate_zeros(r, size) if size else NULL
    if cell.w_small:
        cell.kernels.pack_small(&cell.gates, cell.n_gates, &w_h.packed, cell.w_small)


cdef inline void project(const Cell* cell, Rows x, Py_ssize_t count, Rows p, const Workspace* work) noexcept nogil:
    """Compute the input product, p, for any number of steps at once."""
    if not cell.w_x.width:
        return
    multiply(&cell.w_x, x, count, p, work)
    if cell.w_x_rest.width:
        multiply(&cell.w_x_rest, x, count, from_byte(p, cell.w_x.width * cell.itemsize), work)


cdef inline void project_back(
    const Cell* cell, Rows dp, Py_ssize_t count, Rows dx, const Workspace* work
) noexcept nogil:
    # Only the SRU has already left a share of the gradient in dx.
    add_product(&cell.w_x, dp, count, dx if cell.kind == CellKind.SRU else no_rows(), dx, work)
    if cell.w_x_rest.width:
        add_product(&cell.w_x_rest, from_byte(dp, cell.w_x.depth * cell.itemsize), count, dx, dx, work)


cdef inline Rows last_output(const Cell* cell, Rows state) noexcept nogil:
    return from_byte(state, (cell.state_size - cell.output_size) * cell.itemsize)


cdef inline void recall(const Cell* cell, Batch* batch, const Workspace* work) noexcept nogil:
    """Compute the recurrent product, q. It needs no input, so it may come before the input product."""
    batch.q = rows_at(work.spare, cell.spare_size)
    if cell.kind != CellKind.SRU:
        multiply(&cell.w_h, last_output(cell, batch.state), batch.count, batch.q, work)


cdef inline void update(const Cell* cell, Batch* batch, const Workspace* work) noexcept nogil:
    """Finish the step that `recall` began."""
    cdef Rows y = batch.y
    cdef Py_ssize_t block = cell.gates.width * cell.itemsize
    if cell.gates.projected:
        batch.y = from_byte(batch.q, 4 * block)
        cell.kernels.lstm(&cell.gates, batch)
        multiply(&cell.w_last, batch.y, batch.count, y, work)
        cell.kernels.copy(y, last_output(cell, batch.state), batch.count, cell.output_size)
        batch.y = y
    elif cell.kind == CellKind.LSTM:
        cell.kernels.lstm(&cell.gates, batch)
    elif cell.kind == CellKind.GRU:
        if not cell.gates.reset_after:
            batch.y = from_byte(batch.q, 3 * block)
            cell.kernels.gru_reset(&cell.gates, batch)
            multiply(&cell.w_last, batch.y, batch.count, from_byte(batch.q, 2 * block), work)
            batch.y = y
        cell.kernels.gru(&cell.gates, batch)
    elif cell.kind == CellKind.RNN:
        cell.kernels.rnn(&cell.gates, batch)
    else:
        cell.kernels.sru(&cell.gates, batch)


cdef void retreat(const Cell* cell, BackwardBatch* batch, const Workspace* work) noexcept nogil:
    """Undo a step: fill `dp`, and turn `dstate` into the gradient of the previous state."""
    cdef Py_ssize_t count = batch.count, block = cell.gates.width * cell.itemsize
    cdef Rows dlast = last_output(cell, batch.dstate), dy = batch.dy, total = from_byte(batch.dp, 6 * block)
    if cell.kind == CellKind.SRU:
        cell.kernels.sru_backward(&cell.gates, batch)
    elif cell.kind == CellKind.GRU:
        cell.kernels.gru_backward(&cell.gates, batch)
        if cell.gates.reset_after:
            add_product(&cell.w_last, from_byte(batch.dp, 3 * block), count, dlast, dlast, work)
        else:
            batch.dq = rows_at(work.spare, cell.spare_size)
            multiply(&cell.w_last, from_byte(batch.dp, 2 * block), count, batch.dq, work)
            cell.kernels.gru_reset_backward(&cell.gates, batch)
        add_product(&cell.w_h, batch.dp, count, dlast, dlast, work)
    else:
        if cell.gates.projected:
            # `dp` ends with the whole gradient of y.
            cell.kernels.copy(dy, total, count, cell.output_size)
            add_rows(cell.kernels, dlast, total, count, cell.output_size)
            batch.dy = rows_at(work.spare, cell.spare_size)
            multiply(&cell.w_last, total, count, batch.dy, work)
        (cell.kernels.lstm_backward if cell.kind == CellKind.LSTM else cell.kernels.rnn_backward)(&cell.gates, batch)
        multiply(&cell.w_h, batch.dp, count, dlast, work)
        batch.dy = dy
