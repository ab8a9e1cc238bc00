"""A whole model as one native call: its passes in order, split into tasks by direction and rows."""
cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.ref cimport PyObject
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy

from rnnstream.engine.driver cimport READ, WRITE, Pass
from rnnstream.engine.sequence cimport INT64, Element, Sequence, new_call, source_type, state_of, strided
from rnnstream.engine.signals cimport needs_watching
from rnnstream.engine.steps cimport Step, item_of, length_of
from rnnstream.engine.workers cimport run_tasks, useful_threads
from rnnstream.kernels.table cimport FLUSH_SUBNORMALS, Rows, float_mode, from_row, rows_at, set_float_mode

cnp.import_array()

MOST_PORTS = MOST_SEQUENCES


cdef enum:
    WAKING = 6000000  # the time for which a helper sleeps on, in multiply-adds


cdef struct Stage:
    PyObject* passes
    Call* call
    Py_ssize_t blocks  # of rows, for each pass
    Py_ssize_t head_start  # extra rows in the first block


cdef void run_block(void* job, Py_ssize_t index, Scratch* scratch) noexcept nogil:
    cdef Stage* stage = <Stage*>job
    cdef Py_ssize_t block, first = 0, end = stage.call.rows, shared = end - stage.head_start
    if stage.blocks > 1:
        index, block = index // stage.blocks, index % stage.blocks
        first = stage.head_start + shared * block // stage.blocks if block else 0
        end = stage.head_start + shared * (block + 1) // stage.blocks
    (<Pass>item_of(stage.passes, index)).run(stage.call, first, end - first, scratch)


@cython.boundscheck(False)  # the address of an empty array is never read
cdef Sequence describe(const source_type[:, :, :] frames) noexcept:
    cdef Element element = INT64 if source_type is int64_t else <Element>sizeof(source_type)
    # With one step or one feature NumPy's stride means nothing. A single step serves for every time.
    return strided(
        <char*>&frames[0, 0, 0], frames.strides[0] if frames.shape[0] > 1 else 0, frames.strides[1],
        frames.strides[2] if frames.shape[2] > 1 else sizeof(source_type), element,
    )


cdef int bind(Sequence* sequence, cnp.ndarray frames) except -1:
    if cnp.PyArray_TYPE(frames) == cnp.NPY_FLOAT32:
        sequence[0] = describe[float](frames)
    elif cnp.PyArray_TYPE(frames) == cnp.NPY_FLOAT64:
        sequence[0] = describe[double](frames)
    else:
        sequence[0] = describe[int64_t](frames)
    return 0


cdef inline double live_frames(const Call* call) noexcept nogil:
    """At most; a mask may leave fewer."""
    cdef Py_ssize_t row, total = 0
    if not call.lengths:
        return <double>call.steps * call.rows
    for row in range(call.rows):
        total += call.lengths[row]
    return total


cdef void copy_state(const Call* call, Rows saved, bint restore) noexcept nogil:
    cdef Py_ssize_t row
    cdef char* line
    for row in range(call.rows):
        line = state_of(call, row).data
        memcpy(line if restore else saved.data, saved.data if restore else line, saved.stride)
        saved = from_row(saved, 1)


@cython.final
cdef class Plan:
    """`stages` is a tuple of tuples of passes; those of one stage are independent.

    `temporaries` has the (size, collapsed) of each sequence that passes hand each other.
    `errors` has the type and message of the exception for each check, numbered from 1.
    """

    def __init__(
        self, tuple stages not None, list temporaries not None, Py_ssize_t state_size, Py_ssize_t itemsize,
        tuple errors=(),
    ):
        self.stages, self.temporaries, self.state_size = stages, temporaries, state_size
        self.itemsize, self.errors, self.may_fail = itemsize, errors, bool(errors)
        self.cost = sum([one.cost for stage in stages for one in stage])

    def run(
        self, list sequences not None, cnp.ndarray state not None, Py_ssize_t steps,
        const Py_ssize_t[::1] lengths=None, const uint8_t[:, ::1] mask=None, Py_ssize_t threads=1,
    ):
        """Run on (time, row, feature) arrays, inputs then outputs, and update the (row, state) array in place.

        A collapsed output has one step and starts as zeros.
        """
        cdef Sequence bound[MOST_SEQUENCES]
        cdef Py_ssize_t index, rows = state.shape[0]
        for index in range(len(sequences)):
            bind(&bound[index], sequences[index])
        self.run_bound(
            bound, len(sequences), state, steps, &lengths[0] if lengths is not None and rows else NULL,
            &mask[0, 0] if mask is not None and rows and steps else NULL, threads,
        )

    cdef int run_bound(
        self, Sequence* bound, Py_ssize_t count, cnp.ndarray state, Py_ssize_t steps, const Py_ssize_t* lengths,
        const uint8_t* mask, Py_ssize_t threads,
    ) except -1:
        """`bound` has `count` sequences, and room for the temporaries after them."""
        cdef Call call = new_call(steps, state.shape[0], bound, rows_at(cnp.PyArray_BYTES(state), state.strides[0]))
        cdef Py_ssize_t index
        cdef cnp.npy_intp[3] shape = [0, call.rows, 0]
        cdef cnp.ndarray temporary
        cdef list held = []
        for index, (size, collapsed) in enumerate(self.temporaries, count):
            shape[0], shape[2] = 1 if collapsed else steps, size
            if collapsed:
                temporary = cnp.PyArray_ZEROS(3, shape, cnp.PyArray_TYPE(state), False)
            else:
                temporary = cnp.PyArray_EMPTY(3, shape, cnp.PyArray_TYPE(state), False)
            held.append(temporary)
            bound[index] = strided(
                temporary.data, 0 if collapsed else temporary.strides[0], temporary.strides[1], self.itemsize,
                <Element>self.itemsize,
            )
        call.lengths, call.mask = lengths, mask
        return self.execute(&call, threads)

    cdef int execute(self, Call* call, Py_ssize_t threads) except -1:
        """If this raises, the state is as it was."""
        if not call.rows:
            return 0
        cdef double frames = live_frames(call)
        cdef bint watched = needs_watching(self.cost * frames)
        if not (self.may_fail or watched):
            return self.run_stages(call, frames, threads, False)
        cdef char small[16384]
        cdef Rows saved = rows_at(small, self.state_size * self.itemsize)
        if call.rows * saved.stride > <Py_ssize_t>sizeof(small):
            saved.data = <char*>PyMem_Malloc(call.rows * saved.stride)
            if not saved.data:
                raise MemoryError()
        copy_state(call, saved, False)
        call.saved = saved
        try:
            self.run_stages(call, frames, threads, watched)
            if call.failed:
                kind, message = self.errors[call.failed - 1]
                raise kind(message)
        except BaseException:
            copy_state(call, saved, True)
            raise
        finally:
            call.saved.data = NULL
            if saved.data != small:
                PyMem_Free(saved.data)
        return 0

    cdef int run_stages(self, Call* call, double frames, Py_ssize_t threads, bint watched) except -1:
        cdef Stage stage
        cdef Py_ssize_t index, i, passes, capacity, cost, scratch_size, team, room
        cdef double work
        cdef PyObject* one
        stage.call = call
        for index in range(len(self.stages)):
            stage.passes = item_of(<PyObject*>self.stages, index)
            passes, capacity, cost, scratch_size = length_of(stage.passes), call.rows, 0, 0
            for i in range(passes):
                one = item_of(stage.passes, i)
                capacity, cost = min(capacity, (<Pass>one).block_rows(call)), cost + (<Pass>one).cost
                scratch_size = max(scratch_size, (<Pass>one).scratch_size(call.steps, call.rows))
            work = cost * frames
            stage.blocks, stage.head_start = 1, 0
            if call.rows > 1:
                team = useful_threads(threads, work)
                stage.blocks = (call.rows + capacity - 1) // capacity
                while stage.blocks * passes % team and stage.blocks < call.rows:
                    stage.blocks += 1
                if stage.blocks == team > passes == 1:
                    # The caller works while its helpers wake. If it also finishes last, it need not be woken itself.
                    room = max(min(call.rows - team, capacity - call.rows // team - 1), 0)
                    stage.head_start = min(<Py_ssize_t>(WAKING * call.rows / work + 0.5), room)
            run_tasks(run_block, &stage, stage.blocks * passes, threads, work, scratch_size, watched)
        return 0

    cdef Py_ssize_t scratch_size(self, Py_ssize_t steps, Py_ssize_t rows) noexcept:
        return (<Pass>self.stages[0][0]).scratch_size(steps, rows)

    cdef void run_alone(self, Call* call, Scratch* scratch, char* backup) noexcept nogil:
        """Run a plan of one pass on this thread, with no Python and no allocation. `backup` has room for the state."""
        cdef PyObject* only = item_of(item_of(<PyObject*>self.stages, 0), 0)
        cdef Py_ssize_t first, capacity = (<Pass>only).capacity
        cdef Rows saved = rows_at(backup, self.state_size * self.itemsize)
        if self.may_fail:
            copy_state(call, saved, False)
        mode = float_mode()
        set_float_mode(mode | FLUSH_SUBNORMALS)
        for first from 0 <= first < call.rows by capacity:
            (<Pass>only).run(call, first, min(capacity, call.rows - first), scratch)
        set_float_mode(mode)
        if call.failed:
            copy_state(call, saved, True)


def plan_of_step(Step step not None, inputs, outputs, Py_ssize_t state_size, bint reverse):
    """A plan of one step whose values, numbered from 0, are sequences of these input and output sizes."""
    cdef Py_ssize_t size, place = 0
    cdef list values = []
    for size in (*inputs, *outputs):
        values.append((<int>(READ if len(values) < len(inputs) else WRITE), size, 1, place, len(values), None))
        place += (size * step.itemsize + 63) & ~63
    only = Pass((step,), values, [(0, state_size)], state_size, step.itemsize, reverse)
    return Plan(((only,),), [], state_size, step.itemsize)
