"""The core's front for Python. It owns the memory, and spreads a call's passes and rows over threads."""
from rnnstream.kernels.table import BLAS_ONLY

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.pycapsule cimport PyCapsule_GetPointer
from cpython.pythread cimport WAIT_LOCK, PyThread_acquire_lock, PyThread_allocate_lock, PyThread_type_lock
from libc.stdint cimport int64_t

from rnnstream.engine.core.sequence cimport INT64, source_type
from rnnstream.engine.signals cimport needs_watching
from rnnstream.engine.workers cimport acquire_within, run_tasks, useful_threads
from rnnstream.kernels.structs cimport published
from rnnstream.kernels.table cimport kernels_for

include "rnnstream/engine/core/core.pxi"

cnp.import_array()


cdef enum:
    WAKING = 6000000  # the time for which a helper sleeps on, in multiply-adds
    SHORTEST_LEG = 12  # frames of a chunk in a relay
    SPINS = 200000  # before a thread that waits for its turn starts to nap


cdef struct Stage:
    const Pass* passes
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
    run_pass(stage.passes + index, stage.call, first, end - first, scratch)


cdef struct Race:
    Relay relay
    const Pass* one
    Call* call
    Py_ssize_t steps


cdef PyThread_type_lock never_free = PyThread_allocate_lock()
PyThread_acquire_lock(never_free, WAIT_LOCK)


cdef void wait_for_turn(Relay* relay, int* finished, int number, Watch* watch) noexcept nogil:
    cdef Py_ssize_t spins = 0
    while published(finished) != number:
        spins += 1
        if spins > SPINS:
            acquire_within(never_free, 50, False)
            if interrupted(watch, INFINITY):
                return


cdef void run_race(void* job, Py_ssize_t index, Scratch* scratch) noexcept nogil:
    cdef Race* race = <Race*>job
    run_leg(race.one, race.call, &race.relay, index, race.steps, scratch)


cdef bint suits_relay(const Pass* one, const Call* call) noexcept nogil:
    cdef Py_ssize_t index
    for index in range(one.n_values):
        if one.values[index].role == Role.KEEP_LAST:
            return False
    cdef bint is_whole = not (call.mask or call.resets or (call.lengths and call.lengths[0] < call.steps))
    return is_whole and not one.collapsed and 4 * SHORTEST_LEG <= call.steps < 2147483647


cdef int run_relay(const Pass* one, Call* call, Py_ssize_t team, double work, bint watched) except -1:
    """Tasks are handed out in order, so the chunk that a thread waits for is always under way."""
    cdef cnp.ndarray finished = aligned_bytes(sizeof(int) * (one.n_turns + 1))
    cdef Py_ssize_t steps = min(max(call.steps // (8 * team), <Py_ssize_t>SHORTEST_LEG), one.capacity)
    cdef Race race = Race(Relay(<int*>memset(finished.data, 0, finished.shape[0]), wait_for_turn), one, call, steps)
    return run_tasks(
        run_race, &race, (call.steps + steps - 1) // steps, team, work, scratch_size(one, steps, 1), watched
    )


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


cdef cnp.ndarray aligned_bytes(Py_ssize_t size):
    """Memory that starts on a cache line."""
    cdef cnp.npy_intp length = size + 64
    cdef cnp.ndarray memory = cnp.PyArray_EMPTY(1, &length, cnp.NPY_UINT8, False)
    length = size
    aligned = cnp.PyArray_SimpleNewFromData(1, &length, cnp.NPY_UINT8, memory.data + (-<size_t>memory.data & 63))
    cnp.set_array_base(aligned, memory)
    return aligned


cdef char* allocate_for(void* owner, Py_ssize_t size) noexcept with gil:
    try:
        memory = aligned_bytes(size)
        (<Plan>owner).held.append(memory)
        return memory.data
    except BaseException as error:
        (<Plan>owner).failure = error
        return NULL


ctypedef fused table_type:
    float
    double
    int32_t


cdef Table table_of(const table_type[:, :] array) noexcept:
    cdef Element element = INT32 if table_type is int32_t else <Element>sizeof(table_type)
    return Table(<char*>&array[0, 0], array.shape[0], array.shape[1], array.strides[0], array.strides[1], element)


cdef bint fetch_for(void* owner, Py_ssize_t number, bint lasting, Table* table) noexcept with gil:
    cdef Plan plan = <Plan>owner
    cdef cnp.ndarray array
    try:
        plan.latest = None
        plan.latest = array = plan.read(number)
        if lasting:
            plan.held.append(array)
        if cnp.PyArray_TYPE(array) == cnp.NPY_FLOAT32:
            table[0] = table_of[float](array)
        elif cnp.PyArray_TYPE(array) == cnp.NPY_FLOAT64:
            table[0] = table_of[double](array)
        else:
            table[0] = table_of[int32_t](array)
        return True
    except BaseException as error:
        plan.failure = error
        return False


cdef GemmFunction loaded_gemm = NULL


cdef GemmFunction blas_gemm() except NULL:
    """SciPy is slow to import, and most programs never need it."""
    global loaded_gemm
    if not loaded_gemm:
        from rnnstream.engine.blas import gemm_function
        loaded_gemm = <GemmFunction>PyCapsule_GetPointer(gemm_function, NULL)
    return loaded_gemm


cdef cnp.ndarray new_sequence(const Passes* plan, Py_ssize_t index, Call* call):
    cdef Port port = plan.sequences[index]
    cdef cnp.npy_intp[3] shape = [1 if port.collapsed else call.steps, call.rows, port.size]
    cdef Py_ssize_t size = shape[0] * shape[1] * shape[2] * plan.itemsize, line = port.size * plan.itemsize
    cdef cnp.ndarray memory = aligned_bytes(size)
    array = cnp.PyArray_SimpleNewFromData(
        3, shape, cnp.NPY_FLOAT32 if plan.itemsize == 4 else cnp.NPY_FLOAT64, memory.data
    )
    cnp.set_array_base(array, memory)
    memset(memory.data, 0, size * port.collapsed)
    call.sequences[index] = strided(
        memory.data, 0 if port.collapsed else call.rows * line, line, plan.itemsize, <Element>plan.itemsize
    )
    return array


cdef cnp.ndarray open_flow(Flow* flow, Plan plan, Py_ssize_t rows):
    """Return its memory."""
    cdef Py_ssize_t size = lay_out_flow(flow, &plan.core, rows, NULL)
    cdef cnp.ndarray memory = aligned_bytes(size)
    # Touching it now keeps page faults out of the first call.
    lay_out_flow(flow, &plan.core, rows, <char*>memset(memory.data, 0, size))
    return memory


@cython.final
cdef class Plan:
    """`read(number)` gives each array that `words` name, with two axes.

    `errors` has the type and message of the exception for each check, numbered from 1.
    """

    def __init__(self, const double[::1] words not None, read, Py_ssize_t itemsize, int form, tuple errors not None):
        cdef Reader reader
        cdef Host host = Host(
            <void*>self, allocate_for, fetch_for, kernels_for(itemsize), form, NULL, itemsize == 4 and not BLAS_ONLY
        )
        if form == Form.PLAIN or not host.packs:
            host.gemm = blas_gemm()
        self.held, self.read, self.errors = [], read, errors
        begin_reading(&reader, &words[0], words.shape[0], host, &self.core)
        read_plan(&reader)
        failure, self.read, self.latest, self.failure = self.failure, None, None, None
        if reader.problem:
            self.core.n_passes = 0
            raise failure or ValueError(f"The model cannot run: {reader.problem.decode()}.")

    def run(
        self, list inputs not None, list outputs not None, cnp.ndarray state not None, Py_ssize_t steps,
        lengths=None, mask=None, resets=None, cnp.ndarray initial=None, Py_ssize_t threads=1, cnp.ndarray stopped=None,
    ):
        """Run on (time, row, feature) arrays, and update the (row, state) array in place.

        Return `outputs`, with new arrays for those that are missing at its end. A collapsed one has one step, and
        starts as zeros. `mask` and `resets` are contiguous (time, row), and a reset returns to the line `initial`.
        It first adds the state to its row of `stopped`.
        """
        cdef Sequence* bound = <Sequence*>PyMem_Malloc((self.core.n_ports + 1) * sizeof(Sequence))
        cdef Call call = new_call(steps, state.shape[0], bound, rows_at(state.data, state.strides[0]))
        cdef Py_ssize_t index
        if not bound:
            raise MemoryError()
        try:
            for index, frames in enumerate(inputs + outputs):
                bind(&bound[index], frames)
            outputs = outputs + [
                new_sequence(&self.core, index, &call) for index in range(len(inputs) + len(outputs), self.core.n_ports)
            ]
            call.lengths, call.mask = <const Py_ssize_t*>flags_of(lengths), flags_of(mask)
            call.resets, call.initial = flags_of(resets), <const char*>flags_of(initial)
            if stopped is not None:
                call.stopped = rows_at(stopped.data, stopped.strides[0])
            self.run_bound(&call, threads)
        finally:
            PyMem_Free(bound)
        return outputs

    cdef int run_bound(self, Call* call, Py_ssize_t threads) except -1:
        """`call` has the sequences of the ports, and this adds those that passes hand each other."""
        if self.core.n_sequences == self.core.n_ports:
            return self.execute(call, threads)
        cdef Py_ssize_t index
        cdef cnp.ndarray table = aligned_bytes(self.core.n_sequences * sizeof(Sequence))
        call.sequences = <Sequence*>memcpy(table.data, call.sequences, self.core.n_ports * sizeof(Sequence))
        held = [new_sequence(&self.core, index, call) for index in range(self.core.n_ports, self.core.n_sequences)]
        self.execute(call, threads)
        del held
        return 0

    cdef int execute(self, Call* call, Py_ssize_t threads) except -1:
        """If this raises, the state is as it was."""
        if not call.rows:
            return 0
        cdef double frames = live_frames(call)
        cdef bint watched = needs_watching(self.core.cost * frames)
        if not (self.core.may_fail or watched):
            return self.run_stages(call, frames, threads, False)
        cdef char small[16384]
        cdef Rows saved = rows_at(small, self.core.state_size * self.core.itemsize)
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
        cdef Py_ssize_t passes, capacity, scratch, team, room
        cdef double cost, work
        cdef const Pass* one = self.core.passes
        cdef const Pass* end = one + self.core.n_passes
        stage.call = call
        while one < end:
            stage.passes, passes, capacity, cost, scratch = one, 0, call.rows, 0, 0
            while one < end and one.stage == stage.passes.stage:
                capacity, cost = min(capacity, block_rows(one, call)), cost + one.cost
                scratch = max(scratch, scratch_size(one, call.steps, call.rows))
                one, passes = one + 1, passes + 1
            work = cost * frames
            team = useful_threads(threads, work)
            if team > 1 and call.rows == passes == 1 and suits_relay(stage.passes, call):
                run_relay(stage.passes, call, team, work, watched)
                continue
            stage.blocks, stage.head_start = 1, 0
            if call.rows > 1:
                stage.blocks = (call.rows + capacity - 1) // capacity
                while stage.blocks * passes % team and stage.blocks < call.rows:
                    stage.blocks += 1
                if stage.blocks == team > passes == 1:
                    # The caller works while its helpers wake. If it also finishes last, it need not be woken itself.
                    room = max(min(call.rows - team, capacity - call.rows // team - 1), 0)
                    stage.head_start = min(<Py_ssize_t>(WAKING * call.rows / work + 0.5), room)
            run_tasks(run_block, &stage, stage.blocks * passes, threads, work, scratch, watched)
        return 0
