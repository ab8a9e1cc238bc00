"""The sequence driver: one pass over time, in either direction, for a block of rows.

It cuts time into chunks within which the same rows are live, and hands the steps only those rows.
So no step knows of lengths, masks or layouts, padding is never read, and it costs nothing.
"""
cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cpython.ref cimport PyObject
from libc.stdlib cimport labs

from rnnstream.engine.sequence cimport Element, convert_frame, is_dense, is_live, state_of
from rnnstream.engine.signals cimport interrupted
from rnnstream.engine.steps cimport Step, clear_rows, run_steps
from rnnstream.kernels.table cimport BACKWARDS, DISTANT, Rows, fetch_line, from_byte, from_row, kernels_for, rows_at

cnp.import_array()

cdef enum:
    # A chunk is long enough to spread the cost of reading the weights, and short enough to stay in cache.
    MOST_FRAMES = 96
    CACHE_SHARE = 512 * 1024
    OWN_CACHE = 1280 * 1024
    FEW_ROWS = 6  # one tile high, and their chunk spans a cache line of a sequence whose fastest axis is time
    # The multiply-adds in a frame below which gathering matters: for each scattered element, and among dead rows.
    SCATTERED_COST = 600
    RAGGED_COST = 30000


cdef inline Py_ssize_t whole_lines(Py_ssize_t size) noexcept nogil:
    return (size + 63) & ~63


cdef inline char* frame_at(const Sequence* s, Py_ssize_t t, Py_ssize_t row) noexcept nogil:
    return (s.starts[row] if s.starts else s.data + row * s.row_stride) + t * s.time_stride


cdef inline Py_ssize_t steps_alike(
    const Call* call, Span span, Py_ssize_t first, Py_ssize_t count, Py_ssize_t most
) noexcept nogil:
    """For how many steps from `span.time` on, up to `most`, the same of these rows are live."""
    cdef Py_ssize_t row, change, step, t = span.time
    for row in range(first, first + count):
        if call.lengths:
            change = call.lengths[row] - t if span.direction > 0 else t + 1 - call.lengths[row]
            most = min(most, change) if change > 0 else most
    if call.mask:
        for step in range(1, most):
            for row in range(first, first + count):
                if is_live(call, t, row) != is_live(call, t + step * span.direction, row):
                    return step
    return most


@cython.final
cdef class Pass:
    """Steps that run together over each chunk.

    Each value is (role, size, slots, place, sequence, constant array). `state_parts` holds the
    (offset, size) of each stretch of a row's state that the steps use. A collapsed pass runs once
    for each row, on what earlier passes kept of their last frames.
    """

    def __init__(
        self, tuple steps not None, list values not None, list state_parts not None,
        Py_ssize_t state_size, Py_ssize_t itemsize, bint reverse=False, bint collapsed=False,
    ):
        cdef Py_ssize_t index, spare_size = 0, weights_size = 0
        cdef Value* value
        cdef Step step
        self.kernels, self.itemsize, self.steps = kernels_for(itemsize), itemsize, steps
        self.state_size = whole_lines(state_size * itemsize)
        self.reverse, self.collapsed = reverse, collapsed
        self.constants = tuple([description[5] for description in values])
        self.values = <Value*>PyMem_Calloc(len(values) + 1, sizeof(Value))
        self.state_parts = <Part*>PyMem_Calloc(len(state_parts) + 1, sizeof(Part))
        if not (self.values and self.state_parts):
            raise MemoryError()
        self.n_values, self.n_parts = len(values), len(state_parts)
        for index in range(self.n_parts):
            self.state_parts[index].offset, self.state_parts[index].size = state_parts[index]
        for index in range(self.n_values):
            value = &self.values[index]
            value.role, value.size, value.slots, value.place, value.sequence, constant = values[index]
            value.slot_size = value.size // value.slots * itemsize
            if value.role == CONSTANT:
                value.constant = cnp.PyArray_BYTES(constant)
            else:
                self.values_size = max(self.values_size, value.place + whole_lines(value.size * itemsize))
        for step in steps:
            self.cost += step.cost
            weights_size += step.weights_size
            spare_size = max(spare_size, whole_lines(step.spare_size))
            self.staging_size = max(self.staging_size, whole_lines(step.staging_size))
        # A lone step finds part of its weights still in cache when it turns round. A chain of steps does not.
        self.distant = weights_size > OWN_CACHE and len(steps) > 1
        self.frame_size = self.values_size + spare_size
        self.capacity = max(1, min(<Py_ssize_t>MOST_FRAMES, CACHE_SHARE // (self.frame_size + 1)))
        if self.cost > 16 * self.frame_size:
            # Rereading the weights costs more here than chunks that overflow the cache.
            self.capacity = max(self.capacity, min(<Py_ssize_t>MOST_FRAMES, 16 * CACHE_SHARE // self.frame_size))
        self.fixed_size = whole_lines(self.n_values * sizeof(Rows) + MOST_FRAMES * sizeof(Py_ssize_t))

    def __dealloc__(self):
        PyMem_Free(self.values)
        PyMem_Free(self.state_parts)

    cdef Py_ssize_t block_rows(self, const Call* call) noexcept nogil:
        """The most rows to run together. Fewer make longer chunks, which pays where gathering outweighs arithmetic."""
        cdef Py_ssize_t index, scattered = 0
        cdef const Sequence* sequence
        if call.steps < 8 or self.collapsed:
            return self.capacity
        for index in range(self.n_values):
            if self.values[index].role >= READ:
                sequence = &call.sequences[self.values[index].sequence]
                scattered += self.values[index].size * (0 < labs(sequence.time_stride) < labs(sequence.item_stride))
        if self.cost < SCATTERED_COST * scattered:
            return min(self.capacity, <Py_ssize_t>FEW_ROWS)
        if self.cost < RAGGED_COST and (call.lengths or call.mask):
            return min(self.capacity, <Py_ssize_t>(2 * FEW_ROWS))
        return self.capacity

    cdef Py_ssize_t scratch_size(self, Py_ssize_t steps, Py_ssize_t rows) noexcept nogil:
        rows = min(rows, self.capacity)
        cdef Py_ssize_t frames = min(min(steps, self.capacity) * rows, self.capacity) + self.collapsed * rows
        return self.fixed_size + self.staging_size + rows * self.state_size + frames * self.frame_size

    cdef void run(self, Call* call, Py_ssize_t first, Py_ssize_t count, Scratch* scratch) noexcept nogil:
        """Run `count` rows, at most `capacity`, from row `first` on."""
        cdef bint ragged = not self.collapsed and (call.lengths or call.mask)
        cdef Py_ssize_t row, longest, left = 1 if self.collapsed else call.steps
        cdef Py_ssize_t* live = <Py_ssize_t*>scratch.data
        cdef Span span = Span(left - 1 if self.reverse else 0, -1 if self.reverse else 1, live, True)
        cdef Chunk chunk
        chunk.values, chunk.failed, chunk.reverse = <Rows*>(live + MOST_FRAMES), 0, self.reverse
        chunk.work.staging, chunk.work.watch = scratch.data + self.fixed_size, scratch.watch
        while left and not interrupted(scratch.watch, 0):
            chunk.rows = 0
            for row in range(first, first + count):
                live[chunk.rows] = row
                chunk.rows += not ragged or is_live(call, span.time, row)
            longest = left if left * chunk.rows <= self.capacity else self.capacity // chunk.rows
            chunk.steps = steps_alike(call, span, first, count, longest) if ragged else longest
            if chunk.rows:
                span.adjacent = live[chunk.rows - 1] - live[0] == chunk.rows - 1
                chunk.work.walk = BACKWARDS * scratch.backwards | DISTANT * (self.distant and chunk.steps == 1)
                self.run_chunk(call, span, &chunk, chunk.work.staging + self.staging_size)
                scratch.backwards ^= chunk.steps & 1
            if chunk.rows < count:
                for row in range(first, first + count):
                    if not is_live(call, span.time, row):
                        self.clear_outputs(call, span.time - self.reverse * (chunk.steps - 1), chunk.steps, row)
            span.time += chunk.steps * span.direction
            left -= chunk.steps
        if chunk.failed:
            call.failed = chunk.failed

    cdef void run_chunk(self, Call* call, Span span, Chunk* chunk, char* memory) noexcept nogil:
        cdef Py_ssize_t index, size, stride, frames = chunk.steps * chunk.rows
        cdef bint state_in_place = chunk.rows == 1 or (span.adjacent and not call.lines)
        cdef bint all_in_place = True
        cdef const Value* value
        cdef const Sequence* sequence
        if state_in_place:
            chunk.state = state_of(call, span.rows[0])
        else:
            chunk.state = rows_at(memory, self.state_size)
            memory += chunk.rows * self.state_size
            self.exchange_state(call, span, chunk, True)
        for index in range(self.n_values):
            value = &self.values[index]
            size = value.size * self.itemsize
            if value.role == CONSTANT:
                chunk.values[index] = rows_at(value.constant, 0)
                continue
            chunk.values[index] = rows_at(memory + value.place * frames, value.slot_size)
            if value.role == LOCAL:
                continue
            # The steps work in the caller's memory where its frames are evenly spaced, in order.
            sequence = &call.sequences[value.sequence]
            stride = sequence.time_stride * span.direction
            if chunk.rows > 1:
                stride = sequence.row_stride if chunk.steps == 1 or stride == chunk.rows * sequence.row_stride else 0
            elif chunk.steps == 1:
                stride = size
            if span.adjacent and is_dense(sequence, self.itemsize) and (
                stride >= size if value.slots == 1 else stride == size
            ):
                chunk.values[index].data = frame_at(sequence, span.time, span.rows[0])
                chunk.values[index].stride += stride - size
            elif value.role == READ:
                self.exchange(value, sequence, span, chunk, chunk.values[index].data)
            else:
                all_in_place = False
        chunk.work.spare = memory + self.values_size * frames
        run_steps(<PyObject*>self.steps, chunk)
        if not all_in_place:
            for index in range(self.n_values):
                value = &self.values[index]
                if value.role >= WRITE and chunk.values[index].data == memory + value.place * frames:
                    self.exchange(value, &call.sequences[value.sequence], span, chunk, chunk.values[index].data)
        if not state_in_place:
            self.exchange_state(call, span, chunk, False)

    cdef void exchange(
        self, const Value* value, const Sequence* sequence, Span span, const Chunk* chunk, char* memory
    ) noexcept nogil:
        """Copy a value's frames from its sequence into `memory`, or back."""
        cdef Py_ssize_t row, _, size = value.size * self.itemsize, count = value.size // sequence.parts
        cdef Rows theirs, ours
        for row in range(chunk.rows):
            theirs = rows_at(frame_at(sequence, span.time, span.rows[row]), sequence.time_stride * span.direction)
            ours = rows_at(memory + row * size, chunk.rows * size)
            for _ in range(sequence.parts):
                self.exchange_lines(value.role, sequence, theirs, ours, chunk.steps, count)
                theirs, ours = from_byte(theirs, sequence.part_stride), from_byte(ours, count * self.itemsize)

    cdef inline void exchange_lines(
        self, Role role, const Sequence* sequence, Rows theirs, Rows ours, Py_ssize_t lines, Py_ssize_t count
    ) noexcept nogil:
        cdef Py_ssize_t size = self.itemsize, their_step = sequence.item_stride, our_step = size
        if their_step == sequence.element == size:
            self.kernels.copy(theirs if role == READ else ours, ours if role == READ else theirs, lines, count)
            return
        if lines > 2 and 0 < labs(theirs.stride) < labs(their_step):
            # Time is the caller's fastest axis, so go along it.
            lines, count = count, lines
            theirs.stride, their_step = their_step, theirs.stride
            ours.stride, our_step = our_step, ours.stride
        for _ in range(lines):
            # Lines this short and far apart defeat the processor's own prefetching.
            fetch_line(theirs.data + 24 * theirs.stride + (count - 1) * their_step)
            if role == READ:
                convert_frame(theirs.data, their_step, sequence.element, ours.data, our_step, count, size)
            else:
                convert_frame(ours.data, our_step, <Element>size, theirs.data, their_step, count, size)
            theirs, ours = from_row(theirs, 1), from_row(ours, 1)

    cdef void exchange_state(self, const Call* call, Span span, const Chunk* chunk, bint inward) noexcept nogil:
        cdef Py_ssize_t row, index
        cdef Part part
        cdef Rows theirs, ours
        for row in range(chunk.rows):
            for index in range(self.n_parts):
                part = self.state_parts[index]
                theirs = from_byte(state_of(call, span.rows[row]), part.offset * self.itemsize)
                ours = from_byte(from_row(chunk.state, row), part.offset * self.itemsize)
                self.kernels.copy(theirs if inward else ours, ours if inward else theirs, 1, part.size)

    cdef void clear_outputs(self, const Call* call, Py_ssize_t first, Py_ssize_t steps, Py_ssize_t row) noexcept nogil:
        cdef Py_ssize_t index, part, t, count, size = self.itemsize
        cdef const Value* value
        cdef const Sequence* sequence
        cdef char* start
        for index in range(self.n_values):
            value = &self.values[index]
            sequence = &call.sequences[value.sequence]
            if value.role != WRITE or sequence.starts:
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
