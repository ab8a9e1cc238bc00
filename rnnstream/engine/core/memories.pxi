# The steps that keep state, other than cells.

cdef inline Py_ssize_t in_order(Py_ssize_t index, Py_ssize_t count, bint reverse) noexcept nogil:
    return count - 1 - index if reverse else index


cdef inline Rows whole_frames(Rows slots, Py_ssize_t count) noexcept nogil:
    """From frame to frame of a value that has `count` slots in each."""
    return rows_at(slots.data, slots.stride * count)


cdef struct History:
    Step step
    Py_ssize_t x, out, x_slots, out_slots
    Py_ssize_t frame, state, size, n_pieces
    const int32_t* pieces  # (frames ago, source, target, length), each within one frame
    bint backward


cdef inline void transfer(const History* s, Rows source, Rows target, Py_ssize_t count, Py_ssize_t size) noexcept nogil:
    if s.backward:
        add_rows(s.step.kernels, target, source, count, size)
    else:
        s.step.kernels.copy(source, target, count, size)


cdef inline void fill_pieces(const History* s, const Chunk* chunk, Rows x, Rows history, bint reverse) noexcept nogil:
    cdef Py_ssize_t t, index, lag, at, length, rows = chunk.rows, item = s.step.itemsize
    cdef Rows target
    for index in range(s.n_pieces):
        lag, at, length = s.pieces[4 * index], s.pieces[4 * index + 1], s.pieces[4 * index + 3]
        target = from_byte(whole_frames(chunk.values[s.out], s.out_slots), s.pieces[4 * index + 2] * item)
        for t in range(min(lag, chunk.steps)):
            transfer(
                s, from_byte(history, (s.size + (t - lag) * s.frame + at) * item),
                from_row(target, in_order(t, chunk.steps, reverse) * rows), rows, length,
            )
        if lag < chunk.steps:
            transfer(
                s, from_row(
                    from_byte(x, at * item), lag * rows * reverse
                ), from_row(target, lag * rows * (1 - reverse)),
                (chunk.steps - lag) * rows, length,
            )


cdef inline void keep_latest(const History* s, const Chunk* chunk, Rows x, Rows history, bint reverse) noexcept nogil:
    cdef Py_ssize_t length, at = s.size, t = chunk.steps, item = s.step.itemsize
    while at > 0 and t > 0:
        length, t = min(s.frame, at), t - 1
        at -= length
        transfer(
            s, from_byte(from_row(x, in_order(t, chunk.steps, reverse) * chunk.rows), (s.frame - length) * item),
            from_byte(history, at * item), chunk.rows, length,
        )


cdef void run_history(const Step* step, Chunk* chunk) noexcept nogil:
    cdef const History* s = <const History*>step
    cdef Rows x = whole_frames(chunk.values[s.x], s.x_slots), history = from_byte(chunk.state, s.state)
    cdef Py_ssize_t row, item = step.itemsize, kept = max(s.size - chunk.steps * s.frame, 0)
    cdef Rows later = from_byte(history, (s.size - kept) * item)
    if not s.backward:
        fill_pieces(s, chunk, x, history, chunk.reverse)
        if kept:
            step.kernels.copy(later, history, chunk.rows, kept)
        keep_latest(s, chunk, x, history, chunk.reverse)
        return
    clear_rows(x, chunk.steps * chunk.rows, s.frame * item)
    keep_latest(s, chunk, x, history, not chunk.reverse)
    for row in range(chunk.rows):
        memmove(from_row(later, row).data, from_row(history, row).data, kept * item)
    clear_rows(history, chunk.rows, (s.size - kept) * item)
    fill_pieces(s, chunk, x, history, not chunk.reverse)


cdef Step* read_history(Reader* r) noexcept nogil:
    """Fills each frame with pieces of this and earlier frames of x, whose last elements are its state.

    Backward, it takes the gradients of those frames and that state to the gradients of x and the earlier state.
    """
    cdef History* s = <History*>new_step(r, sizeof(History), run_history)
    s.backward = read_flag(r)
    s.x = read_value(r, OUTPUT if s.backward else INPUT)
    s.out = read_value(r, INPUT if s.backward else OUTPUT)
    s.size = read_int(r, 0, LARGEST_SIZE)
    s.state, s.step.turn = read_state(r, s.size), new_turn(r) if s.size else 0
    s.frame, s.x_slots, s.out_slots = value_at(r, s.x).size, value_at(r, s.x).slots, value_at(r, s.out).slots
    require(r, not r.in_loop or s.x_slots == s.out_slots == r.slots == 1, "a loop holds a change of rate")
    # After its loop a memory is the state, and so has only one slot.
    require(
        r, r.in_loop or not (value_at(r, s.x).is_memory or value_at(r, s.out).is_memory), "a memory leaves its loop"
    )
    cdef Table pieces = read_integers(r, 4)
    cdef Py_ssize_t index, lag, at, target, length
    s.pieces, s.n_pieces = <const int32_t*>pieces.data, pieces.rows
    for index in range(s.n_pieces):
        lag, at, target = s.pieces[4 * index], s.pieces[4 * index + 1], s.pieces[4 * index + 2]
        length = s.pieces[4 * index + 3]
        require(r, min(lag, at, target, length) >= 0 and lag * s.frame - at <= s.size, "a history is too short")
        require(r, at + length <= s.frame and target + length <= value_at(r, s.out).size, "a piece goes too far")
        s.step.cost += 64 + 4 * length
    return &s.step


cdef struct Stateful:
    Step step
    Operand x, flag, out
    Py_ssize_t state, size
    Formula formula


cdef Stateful* read_stateful(
    Reader* r, void (*run)(const Step*, Chunk*) noexcept nogil, int use_of_x, int use_of_flag, int use_of_out,
    Py_ssize_t extra
) noexcept nogil:
    """Its size, x, a flag, its result, and where its state is, which has `extra` more elements."""
    cdef Stateful* s = <Stateful*>new_step(r, sizeof(Stateful), run)
    s.size, s.step.turn = read_int(r, 1, LARGEST_SIZE), new_turn(r)
    s.x = read_shaped(r, use_of_x, 1, s.size)
    s.flag = read_shaped(r, use_of_flag, 1, 1)
    s.out = read_shaped(r, use_of_out, 1, s.size)
    s.state, s.step.cost = read_state(r, s.size + extra), 4 * s.size
    return s


cdef void run_counter(const Step* step, Chunk* chunk) noexcept nogil:
    cdef const Stateful* s = <const Stateful*>step
    cdef Py_ssize_t row, t, slot, item = step.itemsize
    cdef Rows out
    cdef char* state
    cdef double count, base = <int>Format.COUNTER_BASE
    for row in range(chunk.rows):
        state = from_row(chunk.state, row).data + s.state
        count = number_at(state, item) * base + number_at(state + item, item)
        for t in range(chunk.steps):
            out = frames_of(chunk, s.out)
            out = from_row(out, (in_order(t, chunk.steps, chunk.reverse) * chunk.rows + row) * step.slots)
            for slot in range(step.slots):
                set_number(from_row(out, in_order(slot, step.slots, chunk.reverse)).data, item, count)
                count += s.formula.alpha
        set_number(state, item, floor(count / base))
        set_number(state + item, item, count - floor(count / base) * base)


cdef Step* read_counter(Reader* r) noexcept nogil:
    """Outputs its count, and adds a number to it for each slot."""
    cdef Stateful* s = read_stateful(r, run_counter, OPTIONAL, OPTIONAL, OUTPUT, 1)
    s.formula.alpha = read_real(r)
    return &s.step


cdef void run_running(const Step* step, Chunk* chunk) noexcept nogil:
    cdef const Stateful* s = <const Stateful*>step
    cdef Py_ssize_t t, slot, row, place, count = chunk.rows if s.flag.value < 0 else 1
    cdef Rows x = frames_of(chunk, s.x), out = frames_of(chunk, s.out), live = frames_of(chunk, s.flag), state
    for t in range(chunk.steps):
        for slot in range(step.slots):
            for row from 0 <= row < chunk.rows by count:
                place = (in_order(t, chunk.steps, chunk.reverse) * chunk.rows + row) * step.slots
                place += in_order(slot, step.slots, chunk.reverse)
                state = from_byte(from_row(chunk.state, row), s.state)
                if not live.data or number_at(from_row(live, place).data, step.itemsize) != 0:
                    step.kernels.apply(
                        &s.formula, whole_frames(
                            from_row(x, place), step.slots
                        ), True, state, True, state, count, s.size
                    )
                step.kernels.copy(state, whole_frames(from_row(out, place), step.slots), count, s.size)


cdef Step* read_running(Reader* r) noexcept nogil:
    """state = formula(x, state) at each slot whose flag is not 0. It outputs the state at every slot."""
    cdef Stateful* s = read_stateful(r, run_running, INPUT, OPTIONAL, OUTPUT, 0)
    s.formula, s.step.cost = read_formula(r, read_int(r, 1, 2)), 500 + 8 * s.size
    return &s.step


cdef void run_seed(const Step* step, Chunk* chunk) noexcept nogil:
    cdef const Stateful* s = <const Stateful*>step
    cdef Py_ssize_t row, item = step.itemsize, first = in_order(0, chunk.steps, chunk.reverse) * chunk.rows
    cdef Rows state, fresh = frames_of(chunk, s.flag)
    clear_rows(fresh, chunk.steps * chunk.rows if fresh.data else 0, item)
    for row in range(chunk.rows):
        state = from_byte(from_row(chunk.state, row), s.state)
        if number_at(state.data + s.size * item, item) == 0:
            step.kernels.copy(from_row(frames_of(chunk, s.x), first + row), state, 1, s.size)
            set_number(state.data + s.size * item, item, 1)
            if fresh.data:
                set_number(from_row(fresh, first + row).data, item, 1)


cdef Step* read_seed(Reader* r) noexcept nogil:
    """Starts state from x, in a row where the element after that state is still 0. The flag marks those frames."""
    return &read_stateful(r, run_seed, INPUT, OPTIONAL | OUTPUT, OPTIONAL, 1).step


cdef void run_unseed(const Step* step, Chunk* chunk) noexcept nogil:
    cdef const Stateful* s = <const Stateful*>step
    cdef Py_ssize_t row, last = in_order(chunk.steps - 1, chunk.steps, chunk.reverse) * chunk.rows
    cdef Rows state, out = frames_of(chunk, s.out)
    clear_rows(out, chunk.steps * chunk.rows, s.size * step.itemsize)
    for row in range(chunk.rows):
        if number_at(from_row(frames_of(chunk, s.flag), last + row).data, step.itemsize) != 0:
            state = from_byte(from_row(chunk.state, row), s.state)
            step.kernels.copy(state, from_row(out, last + row), 1, s.size)
            clear_rows(state, 1, s.size * step.itemsize)


cdef Step* read_unseed(Reader* r) noexcept nogil:
    """Moves the state's gradient out at a frame that was seeded. Only a chunk's last frame can be one."""
    return &read_stateful(r, run_unseed, OPTIONAL, INPUT, OUTPUT, 0).step


cdef void run_held(const Step* step, Chunk* chunk) noexcept nogil:
    cdef const Stateful* s = <const Stateful*>step
    cdef Py_ssize_t t
    for t in range(chunk.steps):
        step.kernels.copy(
            from_byte(chunk.state, s.state), from_row(frames_of(chunk, s.out), t * chunk.rows), chunk.rows, s.size
        )


cdef Step* read_held(Reader* r) noexcept nogil:
    """Outputs its state, which never changes."""
    return &read_stateful(r, run_held, OPTIONAL, OPTIONAL, OUTPUT, 0).step


cdef struct Memory:
    # The steps of a loop read the state as `value`, and leave its successor in `update`, unless `live` is 0.
    Py_ssize_t value, state
    Operand update, live


cdef struct Loop:
    Step step
    Step* steps
    Memory* memories
    Py_ssize_t* values  # the others that they read or write
    Py_ssize_t n_memories, n_values


cdef inline void remember(const Loop* s, const Memory* memory, Chunk* chunk) noexcept nogil:
    cdef Py_ssize_t row, size = memory.update.width
    cdef Rows state = from_byte(chunk.state, memory.state), update = frames_of(chunk, memory.update)
    if update.data == state.data:
        return
    if memory.live.value < 0:
        s.step.kernels.copy(update, state, chunk.rows, size)
        return
    for row in range(chunk.rows):
        if number_at(from_row(frames_of(chunk, memory.live), row).data, s.step.itemsize) != 0:
            s.step.kernels.copy(from_row(update, row), from_row(state, row), 1, size)


cdef void move_values(
    const Loop* s, Chunk* chunk, Py_ssize_t slots, Py_ssize_t before, Py_ssize_t after
) noexcept nogil:
    """Move on by `slots`. The Rows stepped over `before` slots at a time, and now step over `after`."""
    cdef Py_ssize_t i, stride
    cdef Rows* rows
    for i in range(s.n_values):
        rows = &chunk.values[s.values[i]]
        stride = rows.stride if before == 1 else rows.stride // before
        rows[0] = rows_at(rows.data + slots * stride, stride * after)


cdef void run_loop(const Step* step, Chunk* chunk) noexcept nogil:
    cdef const Loop* s = <const Loop*>step
    cdef Py_ssize_t t, slot, index, place, at = 0, steps = chunk.steps, slots = step.slots
    chunk.steps = 1
    for index in range(s.n_memories):
        chunk.values[s.memories[index].value] = from_byte(chunk.state, s.memories[index].state)
    for t in range(steps):
        for slot in range(slots):
            place = in_order(t, steps, chunk.reverse) * chunk.rows * slots + in_order(slot, slots, chunk.reverse)
            if place != at or slots > 1:
                move_values(s, chunk, place - at, slots if t or slot else 1, slots)
            at = place
            run_steps(s.steps, chunk)
            for index in range(s.n_memories):
                remember(s, &s.memories[index], chunk)
    if at or slots > 1:
        move_values(s, chunk, -at, slots, 1)
    for index in range(s.n_memories):
        chunk.values[s.memories[index].value].stride = 0  # a later step could otherwise walk out of the state
    chunk.steps = steps


cdef Step* read_loop(Reader* r) noexcept nogil:
    """Runs steps one slot at a time, for state that no other step accounts for: the steps, then the memories."""
    cdef Loop* s = <Loop*>new_step(r, sizeof(Loop), run_loop)
    cdef Memory* memory
    cdef Py_ssize_t index, count
    if not require(r, not r.in_loop, "a loop holds another"):
        return &s.step
    s.step.turn = new_turn(r)
    r.in_loop = True
    s.steps = read_steps(r, &s.step)
    s.n_memories = read_count(r)
    s.memories = <Memory*>allocate(r, s.n_memories * sizeof(Memory))
    for index in range(s.n_memories if s.memories else 0):
        memory = &s.memories[index]
        memory.value = read_value(r, OUTPUT)
        count = value_at(r, memory.value).slot_size // r.itemsize
        require(r, value_at(r, memory.value).role == Role.LOCAL, "a memory leaves its loop")
        value_at(r, memory.value).is_memory = True
        memory.update = read_shaped(r, INPUT, 1, count)
        memory.live = read_shaped(r, OPTIONAL, 1, 1)
        memory.state = read_state(r, count)
        s.step.cost += count
    r.in_loop, count = False, 0
    for index in range(0 if r.problem else s.n_memories):
        r.current.values[s.memories[index].value].in_loop = False
    for index in range(r.current.n_values):
        count += value_at(r, index).in_loop
    s.values = <Py_ssize_t*>allocate(r, count * sizeof(Py_ssize_t))
    for index in range(r.current.n_values if s.values else 0):
        if r.current.values[index].in_loop:
            s.values[s.n_values], r.current.values[index].in_loop = index, False
            s.n_values += 1
    return &s.step
