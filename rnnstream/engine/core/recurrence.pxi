# The step that runs a cell, forward or back, along time or along an axis inside the frame.

cdef enum:
    STEP_COST = 3000  # a step's latency however small the cell, in multiply-adds
    SMALL_STEPS = 256  # of a small cell, between looks for Ctrl-C


cdef enum:
    # Its operands, which have a row for each step of each lane. Backward, all but LIVE and TAPE are gradients.
    X
    Y
    LIVE  # optional: where this is 0 the state stays, and the output is zero or, with `repeat`, the last one
    STATES  # optional: after each step
    GATES  # optional: activated
    TAPE  # optional forward: what the backward update needs, then the state before the step, 1, and x
    PRODUCTS  # backward only; forward they are in the spare memory
    N_OPERANDS


cdef struct Recurrence:
    Step step
    Cell cell
    Operand operands[N_OPERANDS]
    Operand initial, final  # inside the frame: the state of each lane
    Py_ssize_t state  # along time: where that is
    Py_ssize_t lanes, length  # of each slot, where the length is 1 along time
    Py_ssize_t p_stride
    bint backward, repeat, is_reversed, wants_dx
    bint is_bare  # it has no optional operand


cdef struct Sweep:
    # Rows that advance together, for some steps.
    Py_ssize_t rows, steps
    Rows state
    Rows at[N_OPERANDS]  # the step in hand
    Py_ssize_t next[N_OPERANDS]  # bytes to the one after


cdef inline void advance_rows(
    const Recurrence* s, const Rows* at, Rows state, Py_ssize_t rows, const Workspace* work
) noexcept nogil:
    cdef Batch batch = Batch(rows, at[X], at[PRODUCTS], no_rows(), state, at[Y], at[TAPE], at[GATES])
    cdef Rows last = from_byte(at[TAPE], s.cell.tape_size * s.cell.itemsize)
    cdef Py_ssize_t row, item = s.cell.itemsize
    if at[TAPE].data:
        s.cell.kernels.copy(state, last, rows, s.cell.state_size)
        for row in range(rows):
            set_number(from_row(last, row).data + s.cell.state_size * item, item, 1)
        s.cell.kernels.copy(at[X], from_byte(last, (s.cell.state_size + 1) * item), rows, s.cell.input_size)
    recall(&s.cell, &batch, work)
    update(&s.cell, &batch, work)


cdef inline void retreat_rows(
    const Recurrence* s, const Rows* at, Rows state, Py_ssize_t rows, const Workspace* work
) noexcept nogil:
    cdef Rows last = from_byte(at[TAPE], s.cell.tape_size * s.cell.itemsize)
    cdef BackwardBatch batch = BackwardBatch(
        rows, at[TAPE], last, at[Y], at[GATES], no_rows(), state, at[PRODUCTS], at[X]
    )
    retreat(&s.cell, &batch, work)


cdef void skip_rows(const Recurrence* s, const Rows* at, Rows state, Py_ssize_t rows) noexcept nogil:
    cdef const Cell* cell = &s.cell
    cdef int index
    for index in range(N_OPERANDS):
        if at[index].data and (index in (X, PRODUCTS) if s.backward else index in (Y, GATES, TAPE)):
            clear_rows(at[index], rows, s.operands[index].width * cell.itemsize)
    if s.repeat and s.backward:
        add_rows(cell.kernels, at[Y], last_output(cell, state), rows, cell.output_size)
    elif s.repeat:
        cell.kernels.copy(last_output(cell, state), at[Y], rows, cell.output_size)


cdef inline bint is_on(Rows flags, Py_ssize_t row, Py_ssize_t itemsize) noexcept nogil:
    return not flags.data or number_at(from_row(flags, row).data, itemsize) != 0


cdef void take_step(const Recurrence* s, const Sweep* sweep, const Workspace* work) noexcept nogil:
    """For each run of rows that are live, or are not."""
    cdef Py_ssize_t first = 0, end, item = s.cell.itemsize
    cdef Rows at[N_OPERANDS]
    cdef bint is_live
    cdef int index
    if s.backward and sweep.at[STATES].data:
        add_rows(s.cell.kernels, sweep.at[STATES], sweep.state, sweep.rows, s.cell.state_size)
    while first < sweep.rows:
        is_live, end = is_on(sweep.at[LIVE], first, item), first + 1 if sweep.at[LIVE].data else sweep.rows
        while end < sweep.rows and is_on(sweep.at[LIVE], end, item) == is_live:
            end += 1
        for index in range(N_OPERANDS):
            at[index] = from_row(sweep.at[index], first)
        if not is_live:
            skip_rows(s, at, from_row(sweep.state, first), end - first)
        elif s.backward:
            retreat_rows(s, at, from_row(sweep.state, first), end - first, work)
        else:
            advance_rows(s, at, from_row(sweep.state, first), end - first, work)
        first = end
    if sweep.at[STATES].data and not s.backward:
        s.cell.kernels.copy(sweep.state, sweep.at[STATES], sweep.rows, s.cell.state_size)


cdef inline bint suits_small(const Cell* cell, Py_ssize_t rows, Py_ssize_t steps) noexcept nogil:
    """It pays where a step waits for the last, or for the stores of less than a vector. Else the tiles are faster."""
    cdef Py_ssize_t lanes = cell.kernels.lanes, width = cell.gates.width
    return cell.w_small and (width < lanes or rows * width <= 4 * lanes or (rows == 1 and steps > 1))


cdef void run_small(const Cell* cell, const Sweep* sweep, double cost, Watch* watch) noexcept nogil:
    cdef SmallSweep part = SmallSweep(
        cell.w_small, sweep.rows, 0, sweep.at[PRODUCTS], sweep.state, sweep.at[Y], sweep.next[PRODUCTS], sweep.next[Y]
    )
    cdef Py_ssize_t left = sweep.steps
    while left:
        part.steps = min(left, <Py_ssize_t>SMALL_STEPS)
        if interrupted(watch, cost * part.steps):
            return
        cell.kernels.sweep_small(&cell.gates, cell.n_gates, &part)
        part.p.data, part.y.data = part.p.data + part.steps * part.next_p, part.y.data + part.steps * part.next_y
        left -= part.steps


cdef void run_sweep(const Recurrence* s, Sweep* sweep, Workspace* work) noexcept nogil:
    cdef int index
    cdef double cost = s.step.cost / (s.lanes * s.length) * sweep.rows if work.watch else 0
    if suits_small(&s.cell, sweep.rows, sweep.steps):
        run_small(&s.cell, sweep, cost, work.watch)
        return
    for _ in range(sweep.steps):
        if interrupted(work.watch, cost):
            return
        if s.is_bare:
            advance_rows(s, sweep.at, sweep.state, sweep.rows, work)
        else:
            take_step(s, sweep, work)
        for index in range(N_OPERANDS):
            sweep.at[index].data += sweep.next[index]
        work.walk ^= BACKWARDS


cdef struct Grid:
    # An operand in a chunk.
    char* data
    Py_ssize_t slot, row  # strides


cdef inline void sweep_from(
    const Recurrence* s, const Grid* grids, Py_ssize_t slot, Py_ssize_t rows, Py_ssize_t slots_apart,
    Py_ssize_t steps, Py_ssize_t slots_on, bint reverse, Rows state, Workspace* work
) noexcept nogil:
    """The rows are `slots_apart`, or else they are lanes. Each step is `slots_on`, or else within its lane."""
    cdef Sweep sweep
    cdef int index
    cdef Py_ssize_t step
    sweep.rows, sweep.steps, sweep.state = rows, steps, state
    for index in range(N_OPERANDS):
        step = grids[index].slot * slots_on if slots_on else grids[index].row
        sweep.next[index] = -step if reverse else step
        sweep.at[index] = rows_at(
            grids[index].data + slot * grids[index].slot + reverse * (steps - 1) * step,
            grids[index].slot * slots_apart if slots_apart else grids[index].row * s.length,
        )
    run_sweep(s, &sweep, work)


cdef inline bint is_even(const Grid* grid, Py_ssize_t rows) noexcept nogil:
    return grid.slot == rows * grid.row


cdef void project_all(const Recurrence* s, const Grid* grids, Py_ssize_t slots, const Workspace* work) noexcept nogil:
    cdef Py_ssize_t slot, rows = s.lanes * s.length
    cdef Grid x = grids[X], p = grids[PRODUCTS]
    if rows == 1:
        x.row, p.row = x.slot, p.slot
    if is_even(&x, rows) and is_even(&p, rows):
        slots, rows = 1, slots * rows
    for slot in range(slots):
        if s.backward:
            project_back(
                &s.cell, rows_at(p.data + slot * p.slot, p.row), rows, rows_at(x.data + slot * x.slot, x.row), work
            )
        else:
            project(&s.cell, rows_at(x.data + slot * x.slot, x.row), rows, rows_at(p.data + slot * p.slot, p.row), work)


cdef void sweep_along_time(const Recurrence* s, const Grid* grids, const Chunk* chunk, Workspace* work) noexcept nogil:
    cdef Py_ssize_t t, row, slots = s.step.slots, rows = chunk.rows, steps = chunk.steps, on = 1
    cdef Rows state = from_byte(chunk.state, s.state)
    cdef Py_ssize_t frames = 1, lane_size = s.cell.state_size * s.cell.itemsize
    if slots == 1:
        on = rows
    elif rows == 1:
        steps *= slots
    else:
        frames, steps = steps, slots
    for t in range(frames):
        t = in_order(t, frames, chunk.reverse) * rows * slots
        if s.lanes == 1:
            sweep_from(s, grids, t, rows, slots, steps, on, chunk.reverse, state, work)
            continue
        for row in range(rows):
            sweep_from(
                s, grids, t + row * slots, s.lanes, 0, steps, on, chunk.reverse,
                rows_at(from_row(state, row).data, lane_size), work,
            )


cdef void sweep_in_frames(const Recurrence* s, const Grid* grids, const Chunk* chunk, Workspace* work) noexcept nogil:
    cdef Py_ssize_t slot, lanes = s.lanes, slots = chunk.steps * chunk.rows * s.step.slots
    cdef Py_ssize_t lane_size = s.cell.state_size * s.cell.itemsize
    cdef Rows final = frames_of(chunk, s.final)
    cdef bint are_even = final.stride == lanes * lane_size
    cdef int index
    s.cell.kernels.copy(frames_of(chunk, s.initial), final, slots, lanes * s.cell.state_size)
    for index in range(N_OPERANDS):
        are_even &= is_even(&grids[index], lanes * s.length)
    if lanes == 1:
        sweep_from(s, grids, 0, slots, 1, s.length, 0, s.is_reversed, final, work)
        return
    if are_even:
        slots, lanes = 1, slots * lanes
    for slot in range(slots):
        sweep_from(
            s, grids, slot, lanes, 0, s.length, 0, s.is_reversed, rows_at(from_row(final, slot).data, lane_size), work
        )


cdef void run_recurrence(const Step* step, Chunk* chunk) noexcept nogil:
    cdef const Recurrence* s = <const Recurrence*>step
    cdef Py_ssize_t rows = s.lanes * s.length, slots = chunk.steps * chunk.rows * step.slots
    cdef Workspace work = chunk.work
    cdef Grid grids[N_OPERANDS]
    cdef Rows frames
    cdef Batch batch
    cdef SmallSweep small
    cdef int index
    work.spare += slots * rows * s.p_stride
    if s.is_bare and slots == chunk.rows and rows == 1 and s.final.value < 0 and not chunk.relay:
        batch = Batch(
            slots, frames_of(chunk, s.operands[X]), rows_at(chunk.work.spare, s.p_stride), no_rows(),
            from_byte(chunk.state, s.state), frames_of(chunk, s.operands[Y]), no_rows(), no_rows(),
        )
        if not s.cell.w_x.width:
            batch.p = batch.x
        if suits_small(&s.cell, slots, 1):
            small = SmallSweep(s.cell.w_small, slots, 1, batch.p, batch.state, batch.y, 0, 0)
            project(&s.cell, batch.x, slots, batch.p, &work)
            s.cell.kernels.sweep_small(&s.cell.gates, s.cell.n_gates, &small)
            return
        # One step, which starts with the weights that the last one ended in: they are still in cache.
        if work.walk & BACKWARDS:
            recall(&s.cell, &batch, &work)
        project(&s.cell, batch.x, slots, batch.p, &work)
        if not work.walk & BACKWARDS:
            recall(&s.cell, &batch, &work)
        update(&s.cell, &batch, &work)
        return
    for index in range(N_OPERANDS):
        frames = frames_of(chunk, s.operands[index])
        grids[index] = Grid(frames.data, frames.stride, s.operands[index].stride)
    if not s.backward:
        grids[PRODUCTS] = Grid(chunk.work.spare, rows * s.p_stride, s.p_stride) if s.cell.w_x.width else grids[X]
        project_all(s, grids, slots, &work)
    if s.final.value < 0:
        await_turn(chunk, -step.turn)
        sweep_along_time(s, grids, chunk, &work)
        end_turn(chunk, -step.turn)
    else:
        sweep_in_frames(s, grids, chunk, &work)
    if s.backward and s.wants_dx:
        project_all(s, grids, slots, &work)


cdef Step* read_recurrence(Reader* r) noexcept nogil:
    """Four flags, its lanes and length, the cell, its operands, and then `initial` and `final` or else its state."""
    cdef Recurrence* s = <Recurrence*>new_step(r, sizeof(Recurrence), run_recurrence)
    cdef const Cell* cell = &s.cell
    s.backward = read_flag(r)
    s.wants_dx = read_flag(r)
    s.repeat = read_flag(r)
    s.is_reversed = read_flag(r)
    s.lanes = read_int(r, 1, LARGEST_SIZE)
    s.length = read_int(r, 1, LARGEST_SIZE // s.lanes)
    cdef Py_ssize_t rows = s.lanes * s.length
    s.step.cost = rows * (read_cell(r, &s.step, &s.cell, s.backward) + STEP_COST)
    cdef int results = INPUT if s.backward else OUTPUT, sources = OUTPUT if s.backward else INPUT
    cdef Py_ssize_t tape_size = (cell.tape_size + cell.state_size + cell.input_size + 16) // 16 * 16
    s.operands[X] = read_shaped(r, sources, rows, cell.input_size)
    s.operands[Y] = read_shaped(r, results, rows, cell.output_size)
    s.operands[LIVE] = read_shaped(r, OPTIONAL, rows, 1)
    s.operands[STATES] = read_shaped(r, results | OPTIONAL, rows, cell.state_size)
    s.operands[GATES] = read_shaped(r, results | OPTIONAL, rows, cell.gates_size)
    s.operands[TAPE] = read_shaped(r, INPUT if s.backward else OUTPUT | OPTIONAL, rows, tape_size)
    s.operands[PRODUCTS] = read_shaped(r, OUTPUT if s.backward else OPTIONAL, rows, cell.dp_size)
    s.initial = read_shaped(r, OPTIONAL, 1, s.lanes * cell.state_size)
    if s.initial.value >= 0:
        s.final = read_shaped(r, OUTPUT, 1, s.lanes * cell.state_size)
        r.current.scans_alone |= s.lanes == 1 < s.length
    else:
        s.final, s.state = s.initial, read_state(r, s.lanes * cell.state_size)
        s.step.turn = -new_turn(r)
        require(r, s.length == 1, "a cell runs along two axes")
    s.is_bare = max(
        s.operands[LIVE].value, s.operands[STATES].value, s.operands[GATES].value, s.operands[TAPE].value
    ) < 0
    if s.is_bare and not s.backward:
        hold_small(r, &s.cell)
    s.p_stride = 0 if s.backward else (cell.product_size + 15) // 16 * 16 * r.itemsize
    s.step.spare_size = <double>rows * s.p_stride + <double>s.lanes * cell.spare_size
    return &s.step
