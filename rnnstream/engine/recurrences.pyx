"""The steps of a plan that run a cell. `state` arguments are offsets into a row's state, in elements."""
cimport cython

from rnnstream.engine.cells cimport Cell
from rnnstream.engine.matrix cimport Workspace
from rnnstream.engine.signals cimport interrupted
from rnnstream.engine.steps cimport Chunk, Operand, Step, clear_rows, frames_of, number_at, whole_frames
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
    """A cell along the streams' time axis, on `lanes` rows of each frame that each have their own state.

    `states` gets the state after each step. A row of `tape` is the state before it, then the cell's tape.
    """

    cdef Operand x, y, states, tape, gates
    cdef Py_ssize_t state, lanes
    cdef bint repeat

    def __init__(
        self, Cell cell not None, x, y, Py_ssize_t state, live=None, bint repeat=False, states=None, tape=None,
        gates=None, Py_ssize_t lanes=1,
    ):
        self.hold(cell, live, lanes)
        self.x, self.y, self.states = self.operand(x), self.operand(y), self.operand(states)
        self.tape, self.gates = self.operand(tape), self.operand(gates)
        self.state, self.repeat, self.lanes = state * cell.itemsize, repeat, lanes

    cdef void run(self, Chunk* chunk) noexcept nogil:
        cdef Py_ssize_t t, slot, row, rows = chunk.rows, count = chunk.steps * rows * self.slots
        cdef Rows x = frames_of(chunk, self.x), p = rows_at(chunk.work.spare, self.p_stride)
        cdef Workspace work = chunk.work
        cdef Batch batch
        work.spare += count * self.lanes * self.p_stride
        if count == rows and self.lanes == 1 and work.walk & BACKWARDS and self.live.value == self.tape.value == -1:
            # The last step ended in the recurrent weights, so they are the ones still in cache.
            self.aim(&batch, chunk, p, 0, 0)
            self.cell.recall(&batch, &work)
            self.cell.project(x, count, p, &work)
            self.cell.update(&batch, &work)
            self.keep_state(&batch, chunk, self.states, 0)
            return
        if self.lanes == 1:
            self.cell.project(x, count, p, &work)
        elif x.stride == self.lanes * self.x.stride:
            self.cell.project(rows_at(x.data, self.x.stride), count * self.lanes, p, &work)
        else:
            for t in range(count):
                self.cell.project(self.batch_of(chunk, self.x, t), self.lanes, from_row(p, t * self.lanes), &work)
        for t in range(chunk.steps):
            for slot in range(self.slots):
                slot = self.slots - 1 - slot if chunk.reverse else slot
                for row in range(1 if self.lanes == 1 else rows):
                    self.step(chunk, p, (t * rows + row) * self.slots + slot, row, &work)
                work.walk ^= BACKWARDS

    cdef inline Rows batch_of(self, const Chunk* chunk, Operand operand, Py_ssize_t place) noexcept nogil:
        """What advances together, from slot number `place` on: the chunk's rows, or else one row's lanes."""
        cdef Rows slots = frames_of(chunk, operand)
        return rows_at(from_row(slots, place).data, slots.stride * self.slots if self.lanes == 1 else operand.stride)

    cdef inline void aim(self, Batch* batch, Chunk* chunk, Rows p, Py_ssize_t place, Py_ssize_t row) noexcept nogil:
        batch.x, batch.y = self.batch_of(chunk, self.x, place), self.batch_of(chunk, self.y, place)
        batch.tape, batch.gates = no_rows(), self.batch_of(chunk, self.gates, place)
        batch.p, batch.state = from_row(p, place * self.lanes), from_byte(from_row(chunk.state, row), self.state)
        if self.lanes == 1:
            batch.count, batch.p = chunk.rows, whole_frames(batch.p, self.slots)
        else:
            batch.count, batch.state.stride = self.lanes, self.cell.state_size * self.itemsize

    cdef inline void keep_state(self, Batch* batch, Chunk* chunk, Operand target, Py_ssize_t place) noexcept nogil:
        if target.value >= 0:
            self.kernels.copy(batch.state, self.batch_of(chunk, target, place), batch.count, self.cell.state_size)

    cdef inline void step(self, Chunk* chunk, Rows p, Py_ssize_t place, Py_ssize_t row, Workspace* work) noexcept nogil:
        cdef Batch batch
        self.aim(&batch, chunk, p, place, row)
        if self.tape.value >= 0:
            self.keep_state(&batch, chunk, self.tape, place)
            batch.tape = from_byte(self.batch_of(chunk, self.tape, place), self.cell.state_size * self.itemsize)
        if self.live.value >= 0:
            self.advance_live(&batch, self.batch_of(chunk, self.live, place), self.repeat, work)
        else:
            self.advance(&batch, work)
        self.keep_state(&batch, chunk, self.states, place)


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
        cdef Py_ssize_t frame, frames = chunk.steps * chunk.rows * self.slots
        cdef Py_ssize_t cells = self.rows * self.length * self.itemsize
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
