"""The steps of a plan that loop over time. `state` arguments are offsets into a row's state, in elements."""
cimport cython
from cpython.ref cimport PyObject

from rnnstream.engine.cells cimport Cell
from rnnstream.engine.matrix cimport Workspace
from rnnstream.engine.signals cimport interrupted
from rnnstream.engine.steps cimport Chunk, Operand, Step, clear_rows, frames_of, number_at, run_steps
from rnnstream.kernels.table cimport BACKWARDS, BackwardBatch, Batch, Rows, from_byte, from_row, no_rows, rows_at

cdef enum:
    STEP_COST = 3000  # a step's latency however small the cell, in multiply-adds


cdef class CellStep(Step):
    """`live`, if given, is a value that is zero for the frames which the cell must skip."""

    cdef Cell cell
    cdef Operand live
    cdef Py_ssize_t p_stride

    cdef int hold(self, Cell cell, live, Py_ssize_t rows_per_frame) except -1:
        self.setup(cell.itemsize, rows_per_frame * (cell.multiply_adds + STEP_COST))
        self.cell, self.live, self.staging_size = cell, self.operand(live), cell.staging_size
        self.weights_size = cell.weights_size
        self.p_stride = (cell.product_size + 15) // 16 * 16 * cell.itemsize
        self.spare_size = rows_per_frame * (self.p_stride + cell.spare_size)
        return 0

    @cython.final
    cdef inline void advance(self, Batch* batch, const Workspace* work) noexcept nogil:
        self.cell.recall(batch, work)
        self.cell.update(batch, work)

    @cython.final
    cdef void advance_live(self, const Batch* batch, Rows live, bint repeat, const Workspace* work) noexcept nogil:
        """Advance each run of live rows. The others output zero or, with `repeat`, their last output."""
        cdef Py_ssize_t first = 0, end, output_size = self.cell.output_size
        cdef bint is_live
        cdef Batch run = batch[0]
        while first < batch.count:
            is_live, end = number_at(from_row(live, first).data, self.itemsize) != 0, first + 1
            while end < batch.count and (number_at(from_row(live, end).data, self.itemsize) != 0) == is_live:
                end += 1
            run.count, run.x, run.p = end - first, from_row(batch.x, first), from_row(batch.p, first)
            run.state, run.y = from_row(batch.state, first), from_row(batch.y, first)
            if is_live:
                self.advance(&run, work)
            elif repeat:
                run.state = from_byte(run.state, (self.cell.state_size - output_size) * self.itemsize)
                self.kernels.copy(run.state, run.y, run.count, output_size)
            else:
                clear_rows(run.y, run.count, output_size * self.itemsize)
            first = end


@cython.final
cdef class Recur(CellStep):
    """A cell along the streams' time axis. A row of `tape` is the previous state, then the cell's tape."""

    cdef Operand x, y, tape, gates
    cdef Py_ssize_t state
    cdef bint repeat

    def __init__(self, Cell cell not None, x, y, Py_ssize_t state, live=None, bint repeat=False, tape=None, gates=None):
        self.hold(cell, live, 1)
        self.x, self.y = self.operand(x), self.operand(y)
        self.tape, self.gates = self.operand(tape), self.operand(gates)
        self.state, self.repeat = state * cell.itemsize, repeat

    cdef void run(self, Chunk* chunk) noexcept nogil:
        cdef Py_ssize_t rows = chunk.rows, frames = chunk.steps * rows
        cdef Rows live = frames_of(chunk, self.live), tape = frames_of(chunk, self.tape)
        cdef Workspace work = chunk.work
        cdef Batch batch
        batch.count, batch.state = rows, from_byte(chunk.state, self.state)
        batch.x, batch.y = frames_of(chunk, self.x), frames_of(chunk, self.y)
        batch.tape, batch.gates = no_rows(), frames_of(chunk, self.gates)
        batch.p = rows_at(work.spare, self.p_stride)
        work.spare += frames * self.p_stride
        if chunk.steps == 1 and work.walk & BACKWARDS and not (live.data or tape.data):
            # The last step ended in the recurrent weights, so they are the ones still in cache.
            self.cell.recall(&batch, &work)
            self.cell.project(batch.x, frames, batch.p, &work)
            self.cell.update(&batch, &work)
            return
        self.cell.project(batch.x, frames, batch.p, &work)
        for _ in range(chunk.steps):
            if tape.data:
                self.kernels.copy(batch.state, tape, rows, self.cell.state_size)
                batch.tape, tape = from_byte(tape, self.cell.state_size * self.itemsize), from_row(tape, rows)
            if live.data:
                self.advance_live(&batch, live, self.repeat, &work)
                live = from_row(live, rows)
            else:
                self.advance(&batch, &work)
            batch.x, batch.p, batch.y = from_row(batch.x, rows), from_row(batch.p, rows), from_row(batch.y, rows)
            batch.gates = from_row(batch.gates, rows)
            work.walk ^= BACKWARDS


@cython.final
cdef class Unwind(CellStep):
    """Backprop through `Recur`, for a pass in the opposite direction whose state is the state's gradient."""

    cdef Operand tape, dy, dgates, dp, dx
    cdef bint wants_dx

    def __init__(self, Cell cell not None, tape, dy, dgates, dp, dx, bint wants_dx):
        self.hold(cell, None, 1)
        self.tape, self.dy, self.dgates = self.operand(tape), self.operand(dy), self.operand(dgates)
        self.dp, self.dx, self.wants_dx = self.operand(dp), self.operand(dx), wants_dx

    cdef void run(self, Chunk* chunk) noexcept nogil:
        cdef Py_ssize_t t, rows = chunk.rows
        cdef Rows dp = frames_of(chunk, self.dp), dx = frames_of(chunk, self.dx)
        cdef Workspace work = chunk.work
        cdef BackwardBatch batch
        batch.count, batch.dstate = rows, chunk.state
        for t in range(chunk.steps):
            batch.last = from_row(frames_of(chunk, self.tape), t * rows)
            batch.tape = from_byte(batch.last, self.cell.state_size * self.itemsize)
            batch.dy = from_row(frames_of(chunk, self.dy), t * rows)
            batch.dgates = from_row(frames_of(chunk, self.dgates), t * rows)
            batch.dp, batch.dx = from_row(dp, t * rows), from_row(dx, t * rows)
            self.cell.retreat(&batch, &work)
            work.walk ^= BACKWARDS
        if self.wants_dx:
            self.cell.project_back(dp, chunk.steps * rows, dx, &work)


@cython.final
cdef class Scan(CellStep):
    """A cell along an axis inside the frame.

    x, y and live are whole values of (rows, length, size); initial and final are (rows, state).
    """

    cdef Operand x, initial, y, final
    cdef Py_ssize_t rows, length
    cdef bint reverse

    def __init__(
        self, Cell cell not None, x, initial, live, y, final, Py_ssize_t rows, Py_ssize_t length, bint reverse
    ):
        self.hold(cell, live, rows * length)
        self.x, self.initial = self.operand(x), self.operand(initial)
        self.y, self.final = self.operand(y), self.operand(final)
        self.rows, self.length, self.reverse = rows, length, reverse

    cdef void run(self, Chunk* chunk) noexcept nogil:
        cdef Py_ssize_t frame, frames = chunk.steps * chunk.rows, cells = self.rows * self.length * self.itemsize
        cdef Rows x = frames_of(chunk, self.x), y = frames_of(chunk, self.y), final = frames_of(chunk, self.final)
        cdef Rows live = frames_of(chunk, self.live)
        self.kernels.copy(frames_of(chunk, self.initial), final, frames, self.rows * self.cell.state_size)
        if (
            x.stride == cells * self.cell.input_size and y.stride == cells * self.cell.output_size
            and final.stride == self.rows * self.cell.state_size * self.itemsize
            and (not live.data or live.stride == cells)
        ):
            self.scan(x.data, live.data, y.data, final.data, frames * self.rows, chunk.work)
            return
        for frame in range(frames):
            self.scan(
                from_row(x, frame).data, from_row(live, frame).data, from_row(y, frame).data,
                from_row(final, frame).data, self.rows, chunk.work,
            )

    cdef void scan(self, char* x, char* live, char* y, char* state, Py_ssize_t rows, Workspace work) noexcept nogil:
        cdef Py_ssize_t t, i, length = self.length
        cdef Py_ssize_t x_size = self.cell.input_size * self.itemsize, y_size = self.cell.output_size * self.itemsize
        cdef Rows p = rows_at(work.spare, self.p_stride)
        cdef Batch batch
        work.spare += rows * length * self.p_stride
        self.cell.project(rows_at(x, x_size), rows * length, p, &work)
        batch.count, batch.state = rows, rows_at(state, self.cell.state_size * self.itemsize)
        batch.tape, batch.gates = no_rows(), no_rows()
        for i in range(length):
            if interrupted(work.watch, rows * (self.cell.multiply_adds + STEP_COST)):
                return
            t = length - 1 - i if self.reverse else i
            batch.x, batch.y = rows_at(x + t * x_size, length * x_size), rows_at(y + t * y_size, length * y_size)
            batch.p = rows_at(from_row(p, t).data, length * p.stride)
            if live:
                self.advance_live(&batch, rows_at(live + t * self.itemsize, length * self.itemsize), False, &work)
            else:
                self.advance(&batch, &work)
            work.walk ^= BACKWARDS


@cython.final
cdef class Delay(Step):
    """Outputs the frames of `delays` steps ago, side by side. Its state is their history, oldest first."""

    cdef Operand x, out
    cdef const Py_ssize_t[::1] delays
    cdef Py_ssize_t state, width, span

    def __init__(self, x, out, const Py_ssize_t[::1] delays not None, Py_ssize_t state, Py_ssize_t itemsize):
        self.setup(itemsize, 4 * x.width * delays.shape[0])
        self.x, self.out, self.delays = self.operand(x), self.operand(out), delays
        self.state, self.width, self.span = state * itemsize, x.width, max(delays)

    cdef void run(self, Chunk* chunk) noexcept nogil:
        cdef Py_ssize_t t, tap, delay, rows = chunk.rows, size = self.width * self.itemsize
        cdef Py_ssize_t kept = max(self.span - chunk.steps, 0)
        cdef Rows x = frames_of(chunk, self.x), out = frames_of(chunk, self.out)
        cdef Rows history = from_byte(chunk.state, self.state)
        for tap in range(self.delays.shape[0]):
            delay = self.delays[tap]
            for t in range(min(delay, chunk.steps)):
                self.kernels.copy(
                    from_byte(history, (self.span + t - delay) * size), from_row(out, t * rows), rows, self.width
                )
            self.kernels.copy(x, from_row(out, delay * rows), (chunk.steps - delay) * rows, self.width)
            out = from_byte(out, size)
        self.kernels.copy(from_byte(history, chunk.steps * size), history, rows, kept * self.width)
        for t in range(kept, self.span):
            self.kernels.copy(
                from_row(x, (chunk.steps - self.span + t) * rows), from_byte(history, t * size), rows, self.width
            )


@cython.final
cdef class Loop(Step):
    """Runs steps one time step at a time, for state that no cell or delay accounts for.

    They read it as the value `memory`, and leave its successor in the value `update`.
    """

    cdef tuple steps
    cdef const Py_ssize_t[::1] values
    cdef Py_ssize_t memory, update, state, size

    def __init__(
        self, tuple steps not None, const Py_ssize_t[::1] values not None, Py_ssize_t memory, Py_ssize_t update,
        Py_ssize_t state, Py_ssize_t size, Py_ssize_t itemsize,
    ):
        self.setup(itemsize, sum([step.cost for step in steps]) + size)
        self.spare_size = max([step.spare_size for step in steps], default=0)
        self.staging_size = max([step.staging_size for step in steps], default=0)
        self.weights_size = sum([step.weights_size for step in steps])
        self.steps, self.values, self.memory, self.update = steps, values, memory, update
        self.state, self.size = state * itemsize, size

    cdef void run(self, Chunk* chunk) noexcept nogil:
        cdef Py_ssize_t t, steps = chunk.steps
        cdef Rows state = from_byte(chunk.state, self.state)
        chunk.steps = 1
        for t in range(steps):
            if t:
                self.move_values(chunk, chunk.rows)
            chunk.values[self.memory] = state
            run_steps(<PyObject*>self.steps, chunk)
            self.kernels.copy(chunk.values[self.update], state, chunk.rows, self.size)
        if steps > 1:
            self.move_values(chunk, (1 - steps) * chunk.rows)
        chunk.steps = steps

    cdef void move_values(self, Chunk* chunk, Py_ssize_t frames) noexcept nogil:
        cdef Py_ssize_t i
        for i in range(self.values.shape[0]):
            chunk.values[self.values[i]] = from_row(chunk.values[self.values[i]], frames)
