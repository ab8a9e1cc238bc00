# Streams that C code advances: on the caller's thread, with no Python, allocation, lock or system call.

cdef extern from "rnnstream.h":
    enum:
        RNNSTREAM_OK
        RNNSTREAM_BUSY
        RNNSTREAM_BAD_INDEX
        RNNSTREAM_BAD_ARGUMENT


cdef enum:
    STAGED_FLOATS = 4096  # of input, set aside at a time when the output is to overwrite it


cdef void copy_state(const Call* call, Rows saved, bint restore) noexcept nogil:
    cdef Py_ssize_t row
    cdef char* line
    for row in range(call.rows):
        line = state_of(call, row).data
        memcpy(line if restore else saved.data, saved.data if restore else line, saved.stride)
        saved = from_row(saved, 1)


cdef Py_ssize_t lay_out_flow(Flow* flow, const Passes* plan, Py_ssize_t rows, char* memory) noexcept nogil:
    """For a plan of one pass, in float32. Return the bytes that it needs of `memory`, which is on a cache line."""
    cdef Py_ssize_t port, scratch = scratch_size(plan.passes, 1 << 30, rows)
    flow.plan, flow.rows, flow.input_size, flow.output_size = plan, rows, 0, 0
    for port in range(plan.n_ports):
        (&flow.input_size if port < plan.n_inputs else &flow.output_size)[0] += rows * plan.sequences[port].size
    cdef Py_ssize_t sequences = whole_lines(plan.n_ports * sizeof(Sequence))
    cdef Py_ssize_t staged = whole_lines(4 * max(flow.input_size, <Py_ssize_t>STAGED_FLOATS))
    if memory:
        flow.scratch = Scratch(memory, scratch, False, NULL, NULL)
        flow.sequences, flow.staged = memory + scratch, <float*>(memory + scratch + sequences)
        flow.backup = memory + scratch + sequences + staged
    return scratch + sequences + staged + 4 * rows * plan.state_size * plan.may_fail


cdef bint run_flow(Flow* flow, const float* x, float* y, Py_ssize_t steps) noexcept nogil:
    cdef const Passes* plan = flow.plan
    cdef Call call = new_call(steps, flow.rows, <Sequence*>flow.sequences, flow.state)
    cdef Py_ssize_t port, first, step_size = 4 * flow.input_size, capacity = plan.passes.capacity
    cdef Rows saved = rows_at(flow.backup, 4 * plan.state_size)
    for port in range(plan.n_ports):
        if port == plan.n_inputs:
            x, step_size = y, 4 * flow.output_size
        call.sequences[port] = strided(<char*>x, step_size, step_size // flow.rows, 4, FLOAT32)
        x += plan.sequences[port].size
    if plan.may_fail:
        copy_state(&call, saved, False)
    mode = float_mode()
    set_float_mode(mode | FLUSH_SUBNORMALS)
    for first from 0 <= first < flow.rows by capacity:
        run_pass(plan.passes, &call, first, min(capacity, flow.rows - first), &flow.scratch)
    set_float_mode(mode)
    if call.failed:
        copy_state(&call, saved, True)
    return call.failed


cdef int advance_flow(Flow* flow, const float* x, float* y, size_t steps) noexcept nogil:
    if not flow or (steps and not (x and y)):
        return RNNSTREAM_BAD_ARGUMENT
    cdef Py_ssize_t done, count, size = flow.input_size, most = max(STAGED_FLOATS // (size + 1), 1)
    cdef bint failed = False, overlap = x < y + steps * flow.output_size and y < x + steps * size
    # In place, a bad index found late could not undo the blocks before it.
    if overlap and (x != y or size != flow.output_size or flow.plan.may_fail):
        return RNNSTREAM_BAD_ARGUMENT
    if not try_claim(flow.busy):
        return RNNSTREAM_BUSY
    if overlap:
        for done from 0 <= done < <Py_ssize_t>steps by most:
            count = min(most, <Py_ssize_t>steps - done)
            memcpy(flow.staged, x + done * size, 4 * count * size)
            run_flow(flow, flow.staged, y + done * size, count)
    elif size and steps:
        failed = run_flow(flow, x, y, steps)
    release(flow.busy)
    return RNNSTREAM_BAD_INDEX if failed else RNNSTREAM_OK


cdef int restart_flow(Flow* flow) noexcept nogil:
    cdef Py_ssize_t row
    if not flow:
        return RNNSTREAM_BAD_ARGUMENT
    if not try_claim(flow.busy):
        return RNNSTREAM_BUSY
    for row in range(flow.rows):
        renew(flow.plan.passes, from_row(flow.state, row).data, flow.initial)
    release(flow.busy)
    return RNNSTREAM_OK
