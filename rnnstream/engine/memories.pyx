"""The steps of a plan that keep state, other than cells. `state` arguments are offsets into a row's, in elements."""
cimport cython
from cpython.ref cimport PyObject
from libc.math cimport floor

from rnnstream.engine.cells cimport formula_of
from rnnstream.engine.steps cimport (
    Chunk, Operand, Step, frames_of, number_at, run_steps, set_number, whole_frames
)
from rnnstream.kernels.table cimport Formula, Rows, from_byte, from_row, rows_at

# A count is kept as count // BASE and count % BASE, which are exact in float32.
cdef enum:
    BASE = 1 << 20

COUNTER_BASE = BASE


cdef class Stateful(Step):
    cdef Operand x, out
    cdef Py_ssize_t state, size

    cdef int connect(self, x, out, Py_ssize_t state, Py_ssize_t size, Py_ssize_t itemsize) except -1:
        self.setup(itemsize, 4 * size)
        self.x, self.out, self.state, self.size = self.operand(x), self.operand(out), state * itemsize, size
        return 0


@cython.final
cdef class History(Stateful):
    """Fills each frame with pieces of this and earlier frames of `x`. Its state is the last `size` elements of those.

    A piece is (frames ago, source, target, length). It lies within one frame of `frame` elements.
    """

    cdef const Py_ssize_t[:, ::1] pieces
    cdef Py_ssize_t frame, x_slots, out_slots

    def __init__(
        self, x, out, const Py_ssize_t[:, ::1] pieces not None, Py_ssize_t frame, Py_ssize_t x_slots,
        Py_ssize_t out_slots, Py_ssize_t state, Py_ssize_t size, Py_ssize_t itemsize,
    ):
        self.connect(x, out, state, size, itemsize)
        self.pieces, self.frame, self.x_slots, self.out_slots = pieces, frame, x_slots, out_slots
        self.cost = sum([64 + 4 * pieces[index, 3] for index in range(pieces.shape[0])])

    cdef void run(self, Chunk* chunk) noexcept nogil:
        cdef Py_ssize_t t, index, lag, length, at, rows = chunk.rows, item = self.itemsize
        cdef Rows x = whole_frames(frames_of(chunk, self.x), self.x_slots), target
        cdef Rows history = from_byte(chunk.state, self.state)
        for index in range(self.pieces.shape[0]):
            lag, at, length = self.pieces[index, 0], self.pieces[index, 1], self.pieces[index, 3]
            target = from_byte(whole_frames(frames_of(chunk, self.out), self.out_slots), self.pieces[index, 2] * item)
            for t in range(min(lag, chunk.steps)):
                self.kernels.copy(
                    from_byte(history, (self.size + (t - lag) * self.frame + at) * item), from_row(target, t * rows),
                    rows, length,
                )
            self.kernels.copy(from_byte(x, at * item), from_row(target, lag * rows), (chunk.steps - lag) * rows, length)
        at = self.size - chunk.steps * self.frame
        if at > 0:
            self.kernels.copy(from_byte(history, (self.size - at) * item), history, rows, at)
        at, t = self.size, chunk.steps
        while at > 0 and t > 0:
            length, t = min(self.frame, at), t - 1
            at -= length
            self.kernels.copy(
                from_byte(from_row(x, t * rows), (self.frame - length) * item), from_byte(history, at * item), rows,
                length,
            )


@cython.final
cdef class Counter(Stateful):
    """Outputs its count, and adds `change` to it for each slot."""

    cdef double change

    def __init__(self, out, double change, Py_ssize_t state, Py_ssize_t itemsize):
        self.connect(None, out, state, 2, itemsize)
        self.change = change

    cdef void run(self, Chunk* chunk) noexcept nogil:
        cdef Py_ssize_t row, t, slot, item = self.itemsize
        cdef Rows out = frames_of(chunk, self.out)
        cdef char* state
        cdef double count
        for row in range(chunk.rows):
            state = from_row(chunk.state, row).data + self.state
            count = number_at(state, item) * BASE + number_at(state + item, item)
            for t in range(chunk.steps):
                for slot in range(self.slots):
                    set_number(from_row(out, (t * chunk.rows + row) * self.slots + slot).data, item, count)
                    count += self.change
            set_number(state, item, floor(count / BASE))
            set_number(state + item, item, count - floor(count / BASE) * BASE)


@cython.final
cdef class Running(Stateful):
    """state = formula(x, state) at each live slot. It outputs the state at every slot."""

    cdef Operand live
    cdef Formula formula

    def __init__(self, x, live, out, formula, Py_ssize_t state, Py_ssize_t itemsize):
        self.connect(x, out, state, x.width, itemsize)
        self.live, self.formula, self.cost = self.operand(live), formula_of(formula), 500 + 8 * x.width

    cdef void run(self, Chunk* chunk) noexcept nogil:
        cdef Py_ssize_t t, slot, row, place, count = chunk.rows if self.live.value < 0 else 1
        cdef Rows x = frames_of(chunk, self.x), out = frames_of(chunk, self.out), live = frames_of(chunk, self.live)
        cdef Rows state
        for t in range(chunk.steps):
            for slot in range(self.slots):
                for row from 0 <= row < chunk.rows by count:
                    place = (t * chunk.rows + row) * self.slots + (self.slots - 1 - slot if chunk.reverse else slot)
                    state = from_byte(from_row(chunk.state, row), self.state)
                    if not live.data or number_at(from_row(live, place).data, self.itemsize) != 0:
                        self.kernels.apply(
                            &self.formula, whole_frames(from_row(x, place), self.slots), True, state, True, state,
                            count, self.size,
                        )
                    self.kernels.copy(state, whole_frames(from_row(out, place), self.slots), count, self.size)


@cython.final
cdef class Seed(Stateful):
    """Starts `size` elements of state from `x`, in a row whose flag, the element after them, is still 0."""

    def __init__(self, x, Py_ssize_t state, Py_ssize_t size, Py_ssize_t itemsize):
        self.connect(x, None, state, size, itemsize)

    cdef void run(self, Chunk* chunk) noexcept nogil:
        cdef Py_ssize_t row
        cdef Rows state
        for row in range(chunk.rows):
            state = from_byte(from_row(chunk.state, row), self.state)
            if number_at(state.data + self.size * self.itemsize, self.itemsize) == 0:
                self.kernels.copy(from_row(frames_of(chunk, self.x), row), state, 1, self.size)
                set_number(state.data + self.size * self.itemsize, self.itemsize, 1)


@cython.final
cdef class Held(Stateful):
    """Outputs its state, which never changes."""

    def __init__(self, out, Py_ssize_t state, Py_ssize_t size, Py_ssize_t itemsize):
        self.connect(None, out, state, size, itemsize)

    cdef void run(self, Chunk* chunk) noexcept nogil:
        cdef Py_ssize_t t
        cdef Rows state = from_byte(chunk.state, self.state), out = frames_of(chunk, self.out)
        for t in range(chunk.steps):
            self.kernels.copy(state, from_row(out, t * chunk.rows), chunk.rows, self.size)


@cython.final
cdef class Loop(Step):
    """Runs steps one slot at a time, for state that no other step accounts for.

    A row of `memories` is (value, update, live, state, size). The steps read that state as the value, and leave its
    successor in the update. `live` is -1, or a value that is zero where the state must stay.
    `values` are the others that they read or write.
    """

    cdef tuple steps
    cdef const Py_ssize_t[::1] values
    cdef const Py_ssize_t[:, ::1] memories

    def __init__(
        self, tuple steps not None, const Py_ssize_t[::1] values not None, const Py_ssize_t[:, ::1] memories not None,
        Py_ssize_t itemsize,
    ):
        self.setup(itemsize, sum([step.cost for step in steps]) + sum(memories[:, 4]))
        self.spare_size = max([step.spare_size for step in steps], default=0)
        self.staging_size = max([step.staging_size for step in steps], default=0)
        self.weights_size = sum([step.weights_size for step in steps])
        self.steps, self.values, self.memories = steps, values, memories

    cdef void run(self, Chunk* chunk) noexcept nogil:
        cdef Py_ssize_t t, slot, index, place, at = 0, steps = chunk.steps
        chunk.steps = 1
        for t in range(steps):
            for slot in range(self.slots):
                place = t * chunk.rows * self.slots + (self.slots - 1 - slot if chunk.reverse else slot)
                if place or self.slots > 1:
                    self.move_values(chunk, place - at, self.slots if t or slot else 1, self.slots)
                at = place
                for index in range(self.memories.shape[0]):
                    chunk.values[self.memories[index, 0]] = from_byte(
                        chunk.state, self.memories[index, 3] * self.itemsize
                    )
                run_steps(<PyObject*>self.steps, chunk)
                for index in range(self.memories.shape[0]):
                    self.remember(chunk, &self.memories[index, 0])
        if at or self.slots > 1:
            self.move_values(chunk, -at, self.slots, 1)
        chunk.steps = steps

    cdef inline void remember(self, Chunk* chunk, const Py_ssize_t* memory) noexcept nogil:
        cdef Py_ssize_t row
        cdef Rows state = chunk.values[memory[0]], update = chunk.values[memory[1]]
        if memory[2] < 0:
            self.kernels.copy(update, state, chunk.rows, memory[4])
            return
        for row in range(chunk.rows):
            if number_at(from_row(chunk.values[memory[2]], row).data, self.itemsize) != 0:
                self.kernels.copy(from_row(update, row), from_row(state, row), 1, memory[4])

    cdef void move_values(self, Chunk* chunk, Py_ssize_t slots, Py_ssize_t before, Py_ssize_t after) noexcept nogil:
        """Move on by `slots`. The Rows stepped over `before` slots at a time, and now step over `after`."""
        cdef Py_ssize_t i, stride
        cdef Rows* rows
        for i in range(self.values.shape[0]):
            rows = &chunk.values[self.values[i]]
            stride = rows.stride if before == 1 else rows.stride // before
            rows[0] = rows_at(rows.data + slots * stride, stride * after)
