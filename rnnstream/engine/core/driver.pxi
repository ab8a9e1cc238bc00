# The sequence driver: one pass over time, in either direction, for a block of rows.
#
# It cuts time into chunks within which the same rows are live and none is reset, and hands the steps only those rows.
# So no step knows of lengths, masks, resets or layouts, padding is never read, and it costs nothing.

cdef enum:
    # A chunk is long enough to spread the cost of reading the weights, and short enough to stay in cache.
    MOST_FRAMES = 96
    CACHE_SHARE = 512 * 1024
    OWN_CACHE = 1280 * 1024
    FEW_ROWS = 6  # one tile high, and their chunk spans a cache line of a sequence whose fastest axis is time
    # The multiply-adds in a frame below which gathering matters: for each scattered element, and among dead rows.
    SCATTERED_COST = 600
    RAGGED_COST = 30000


cdef struct Span:
    # The chunk in hand, in the call's terms.
    Py_ssize_t time  # its earliest
    const Py_ssize_t* rows
    bint adjacent  # the rows are consecutive


cdef inline char* frame_at(const Sequence* s, Py_ssize_t t, Py_ssize_t row) noexcept nogil:
    return (s.starts[row] if s.starts else s.data + row * s.row_stride) + t * s.time_stride


cdef inline Py_ssize_t steps_alike(
    const Call* call, Py_ssize_t t, bint reverse, Py_ssize_t first, Py_ssize_t count, Py_ssize_t most
) noexcept nogil:
    """For how many steps from `t` on, up to `most`, the same of these rows are live and none is reset in between."""
    cdef Py_ssize_t row, change, step, later
    for row in range(first, first + count):
        if call.lengths:
            change = t + 1 - call.lengths[row] if reverse else call.lengths[row] - t
            most = min(most, change) if change > 0 else most
    if call.mask or call.resets:
        for step in range(1, most):
            later = t - step + 1 if reverse else t + step
            for row in range(first, first + count):
                if (
                    call.mask and is_live(call, later, row) != is_live(call, later - 1, row)
                ) or is_reset(call, later, row):
                    return step
    return most


cdef void size_chunks(Pass* one) noexcept nogil:
    one.capacity = max(1, min(<Py_ssize_t>MOST_FRAMES, CACHE_SHARE // (one.frame_size + 1)))
    if one.cost > 16 * one.frame_size:
        # Rereading the weights costs more here than chunks that overflow the cache.
        one.capacity = max(one.capacity, min(<Py_ssize_t>MOST_FRAMES, 16 * CACHE_SHARE // (one.frame_size + 1)))
    elif one.scans_alone:
        one.capacity = max(one.capacity, min(<Py_ssize_t>FEW_ROWS, 16 * CACHE_SHARE // (one.frame_size + 1)))
    one.fixed_size = whole_lines(one.n_values * sizeof(Rows) + MOST_FRAMES * sizeof(Py_ssize_t))


cdef void renew(const Pass* one, char* line, const char* initial) noexcept nogil:
    """Return a row's state to `initial`, or to zeros if that is NULL."""
    cdef Py_ssize_t index, offset, size
    for index in range(one.n_parts):
        offset, size = one.parts[index].offset * one.itemsize, one.parts[index].size * one.itemsize
        if one.parts[index].renewed and initial:
            memcpy(line + offset, initial + offset, size)
        elif one.parts[index].renewed:
            memset(line + offset, 0, size)


cdef void reset_rows(
    const Pass* one, const Call* call, Py_ssize_t t, Py_ssize_t first, Py_ssize_t count
) noexcept nogil:
    cdef Py_ssize_t row, index, offset
    for row in range(first, first + count):
        if is_reset(call, t, row):
            for index in range(one.n_parts if call.stopped.data else 0):
                offset = one.parts[index].offset * one.itemsize
                add_rows(
                    one.kernels, from_byte(state_of(call, row), offset), from_byte(from_row(call.stopped, row), offset),
                    one.parts[index].renewed, one.parts[index].size,
                )
            renew(one, state_of(call, row).data, call.initial)


cdef Py_ssize_t block_rows(const Pass* one, const Call* call) noexcept nogil:
    """The most rows to run together. Fewer make longer chunks, which pays where gathering outweighs arithmetic."""
    cdef Py_ssize_t index, scattered = 0
    cdef const Sequence* sequence
    if call.steps < 8 or one.collapsed:
        return one.capacity
    for index in range(one.n_values):
        if one.values[index].role >= Role.READ:
            sequence = &call.sequences[one.values[index].sequence]
            scattered += one.values[index].size * (0 < llabs(sequence.time_stride) < llabs(sequence.item_stride))
    if one.cost < SCATTERED_COST * scattered:
        return min(one.capacity, <Py_ssize_t>FEW_ROWS)
    if one.cost < RAGGED_COST and (call.lengths or call.mask):
        return min(one.capacity, <Py_ssize_t>(2 * FEW_ROWS))
    return one.capacity


cdef Py_ssize_t scratch_size(const Pass* one, Py_ssize_t steps, Py_ssize_t rows) noexcept nogil:
    rows = min(rows, one.capacity)
    cdef Py_ssize_t frames = min(min(steps, one.capacity) * rows, one.capacity) + one.collapsed * rows
    return one.fixed_size + one.staging_size + rows * one.state_size + frames * one.frame_size


cdef inline void begin_chunks(const Pass* one, Chunk* chunk, const Scratch* scratch) noexcept nogil:
    chunk.values, chunk.failed, chunk.reverse = <Rows*>(<Py_ssize_t*>scratch.data + MOST_FRAMES), 0, one.reverse
    chunk.work.staging, chunk.work.watch, chunk.relay = scratch.data + one.fixed_size, scratch.watch, NULL


cdef void run_leg(
    const Pass* one, Call* call, Relay* relay, int number, Py_ssize_t steps, Scratch* scratch
) noexcept nogil:
    """One chunk of a lone row whose frames are all live, where each chunk but the last has `steps`."""
    cdef Py_ssize_t row = 0, done = number * steps
    cdef Chunk chunk
    begin_chunks(one, &chunk, scratch)
    chunk.relay, chunk.number, chunk.rows, chunk.steps = relay, number, 1, min(steps, call.steps - done)
    chunk.work.walk, done = 0, call.steps - done - chunk.steps if one.reverse else done
    run_chunk(one, call, Span(done, &row, True), &chunk, chunk.work.staging + one.staging_size)
    if chunk.failed:
        call.failed = chunk.failed


cdef void run_pass(const Pass* one, Call* call, Py_ssize_t first, Py_ssize_t count, Scratch* scratch) noexcept nogil:
    """Run `count` rows, at most `capacity`, from row `first` on."""
    cdef bint ragged = not one.collapsed and (call.lengths or call.mask or call.resets)
    cdef Py_ssize_t row, longest, left = 1 if one.collapsed else call.steps, t = left - 1 if one.reverse else 0
    cdef Py_ssize_t* live = <Py_ssize_t*>scratch.data
    cdef Span span = Span(0, live, True)
    cdef Chunk chunk
    begin_chunks(one, &chunk, scratch)
    while left and not interrupted(scratch.watch, 0):
        chunk.rows = 0
        for row in range(first, first + count):
            live[chunk.rows] = row
            chunk.rows += not ragged or is_live(call, t, row)
        longest = left if left * chunk.rows <= one.capacity else one.capacity // chunk.rows
        chunk.steps = steps_alike(call, t, one.reverse, first, count, longest) if ragged else longest
        span.time = t - chunk.steps + 1 if one.reverse else t
        # A reset lies between its frame and the one before, whichever way the pass goes.
        if ragged and call.resets and not one.reverse:
            reset_rows(one, call, span.time, first, count)
        if chunk.rows:
            span.adjacent = live[chunk.rows - 1] - live[0] == chunk.rows - 1
            chunk.work.walk = BACKWARDS * scratch.backwards | DISTANT * (one.distant and chunk.steps == 1)
            run_chunk(one, call, span, &chunk, chunk.work.staging + one.staging_size)
            scratch.backwards ^= chunk.steps & 1
        if ragged and call.resets and one.reverse:
            reset_rows(one, call, span.time, first, count)
        if chunk.rows < count:
            for row in range(first, first + count):
                if not is_live(call, t, row):
                    clear_outputs(one, call, span.time, chunk.steps, row)
        t += -chunk.steps if one.reverse else chunk.steps
        left -= chunk.steps
    if chunk.failed:
        call.failed = chunk.failed


cdef void run_chunk(const Pass* one, Call* call, Span span, Chunk* chunk, char* memory) noexcept nogil:
    cdef Py_ssize_t index, size, stride, frames = chunk.steps * chunk.rows
    cdef bint state_in_place = chunk.rows == 1 or (span.adjacent and not call.lines)
    cdef bint all_in_place = True
    cdef const Value* value
    cdef const Sequence* sequence
    if state_in_place:
        chunk.state = state_of(call, span.rows[0])
    else:
        chunk.state = rows_at(memory, one.state_size)
        memory += chunk.rows * one.state_size
        exchange_state(one, call, span, chunk, True)
    for index in range(one.n_values):
        value = &one.values[index]
        size = value.size * one.itemsize
        if value.role == Role.CONSTANT:
            chunk.values[index] = rows_at(value.constant, 0)
            continue
        chunk.values[index] = rows_at(memory + value.place * frames, value.slot_size)
        if value.role == Role.LOCAL:
            continue
        # The steps work in the caller's memory where its frames are evenly spaced, in order.
        sequence = &call.sequences[value.sequence]
        stride = sequence.time_stride
        if chunk.rows > 1:
            stride = sequence.row_stride if chunk.steps == 1 or stride == chunk.rows * sequence.row_stride else 0
        elif chunk.steps == 1:
            stride = size
        if span.adjacent and is_dense(sequence, one.itemsize) and (
            stride >= size if value.slots == 1 else stride == size
        ):
            chunk.values[index].data = frame_at(sequence, span.time, span.rows[0])
            chunk.values[index].stride += stride - size
        elif value.role == Role.READ:
            exchange(one, value, sequence, span, chunk, chunk.values[index].data)
        else:
            all_in_place = False
    chunk.work.spare = memory + one.values_size * frames
    run_steps(one.steps, chunk)
    if not all_in_place:
        for index in range(one.n_values):
            value = &one.values[index]
            if value.role >= Role.WRITE and chunk.values[index].data == memory + value.place * frames:
                exchange(one, value, &call.sequences[value.sequence], span, chunk, chunk.values[index].data)
    if not state_in_place:
        exchange_state(one, call, span, chunk, False)


cdef void exchange(
    const Pass* one, const Value* value, const Sequence* sequence, Span span, const Chunk* chunk, char* memory
) noexcept nogil:
    """Copy a value's frames from its sequence into `memory`, or back."""
    cdef Py_ssize_t row, _, size = value.size * one.itemsize, count = value.size // sequence.parts
    cdef Py_ssize_t steps = chunk.steps
    cdef Rows theirs, ours
    if value.role == Role.KEEP_LAST:
        memory, steps = memory + in_order(steps - 1, steps, chunk.reverse) * chunk.rows * size, 1
    for row in range(chunk.rows):
        theirs = rows_at(frame_at(sequence, span.time, span.rows[row]), sequence.time_stride)
        ours = rows_at(memory + row * size, chunk.rows * size)
        for _ in range(sequence.parts):
            exchange_lines(one, value.role, sequence, theirs, ours, steps, count)
            theirs, ours = from_byte(theirs, sequence.part_stride), from_byte(ours, count * one.itemsize)


cdef inline void exchange_lines(
    const Pass* one, int role, const Sequence* sequence, Rows theirs, Rows ours, Py_ssize_t lines, Py_ssize_t count
) noexcept nogil:
    cdef Py_ssize_t size = one.itemsize, their_step = sequence.item_stride, our_step = size
    if their_step == sequence.element == size:
        one.kernels.copy(theirs if role == Role.READ else ours, ours if role == Role.READ else theirs, lines, count)
        return
    if lines > 2 and theirs.stride == sequence.element == size:
        if role == Role.READ:
            one.kernels.transpose(rows_at(theirs.data, their_step), ours, count, lines)
        else:
            one.kernels.transpose(ours, rows_at(theirs.data, their_step), lines, count)
        return
    if lines > 2 and 0 < llabs(theirs.stride) < llabs(their_step):
        # Time is the caller's fastest axis, so go along it.
        lines, count = count, lines
        theirs.stride, their_step = their_step, theirs.stride
        ours.stride, our_step = our_step, ours.stride
    for _ in range(lines):
        # Lines this short and far apart defeat the processor's own prefetching.
        fetch_line(theirs.data + 24 * theirs.stride + (count - 1) * their_step)
        if role == Role.READ:
            convert_frame(theirs.data, their_step, sequence.element, ours.data, our_step, count, size)
        else:
            convert_frame(ours.data, our_step, <Element>size, theirs.data, their_step, count, size)
        theirs, ours = from_row(theirs, 1), from_row(ours, 1)


cdef void exchange_state(const Pass* one, const Call* call, Span span, const Chunk* chunk, bint inward) noexcept nogil:
    cdef Py_ssize_t row, index
    cdef Part part
    cdef Rows theirs, ours
    for row in range(chunk.rows):
        for index in range(one.n_parts):
            part = one.parts[index]
            theirs = from_byte(state_of(call, span.rows[row]), part.offset * one.itemsize)
            ours = from_byte(from_row(chunk.state, row), part.offset * one.itemsize)
            one.kernels.copy(theirs if inward else ours, ours if inward else theirs, 1, part.size)


cdef void clear_outputs(
    const Pass* one, const Call* call, Py_ssize_t first, Py_ssize_t steps, Py_ssize_t row
) noexcept nogil:
    cdef Py_ssize_t index, part, t, count, size = one.itemsize
    cdef const Value* value
    cdef const Sequence* sequence
    cdef char* start
    for index in range(one.n_values):
        value = &one.values[index]
        sequence = &call.sequences[value.sequence]
        if value.role != Role.WRITE or sequence.starts:
            continue
        count = value.size // sequence.parts
        for part in range(sequence.parts):
            start = frame_at(sequence, first, row) + part * sequence.part_stride
            if sequence.item_stride == size:
                clear_rows(rows_at(start, sequence.time_stride), steps, count * size)
            elif sequence.time_stride == size:
                clear_rows(rows_at(start, sequence.item_stride), count, steps * size)
            else:
                for t in range(steps):
                    clear_rows(rows_at(start + t * sequence.time_stride, sequence.item_stride), count, size)
