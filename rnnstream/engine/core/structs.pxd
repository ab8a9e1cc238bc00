# A plan once it is loaded, and what its steps see as they run.
from libc.stdint cimport uint64_t

from rnnstream.engine.core.gemm cimport GemmFunction
from rnnstream.engine.core.sequence cimport Element
from rnnstream.kernels.structs cimport Kernels, Rows


cdef struct Watch:
    # One thread's part in answering Ctrl-C.
    bint (*look)(Watch* watch) noexcept nogil
    int* stopped  # shared by the call's threads
    double credit  # work until the next look
    double answered  # when it last ran Python's signal handlers; infinite for a helper, which never does
    uint64_t float_mode  # the caller's own, for those handlers


cdef inline bint interrupted(Watch* watch, double work) noexcept nogil:
    """Whether to give up, with `work` multiply-adds about to be done. `watch` may be NULL."""
    if not watch:
        return False
    watch.credit -= work
    return watch.credit < 0 and watch.look(watch)


cdef struct Scratch:
    char* data  # aligned to a cache line
    Py_ssize_t size
    bint backwards  # which way the next pass over the weights goes
    Watch* watch  # NULL in a call that is not watched
    Scratch* next


cdef struct Workspace:
    char* spare  # private to the running step, and in proportion to the chunk
    char* staging  # of a fixed size: for a rounded left factor, or a factor that is packed for one use
    int walk
    Watch* watch


cdef struct Relay:
    # Threads take the chunks of one sequence in turn. A step with state waits until it has finished the chunk before.
    int* finished  # for each such step, its chunks so far
    void (*wait)(Relay* relay, int* finished, int number, Watch* watch) noexcept nogil


cdef struct Chunk:
    # `steps` time steps of the same `rows` streams, all live. Frames lie in order of time, then row.
    # A value at a higher rate than the frame's has several slots in each, and its Rows go from slot to slot.
    Py_ssize_t steps, rows
    Rows* values  # each value's frames
    Rows state  # one line for each row
    Workspace work
    bint reverse  # the pass goes from the last slot of the last frame to the first
    Relay* relay  # NULL unless other threads have other chunks of these rows
    int number  # in that case, of this one
    int failed  # 0, or the number of the check that failed


cdef struct Step:
    # The first member of each kind's own struct.
    void (*run)(const Step* step, Chunk* chunk) noexcept nogil
    Step* next
    const Kernels* kernels
    Py_ssize_t itemsize
    Py_ssize_t slots  # times that it runs in each frame
    int turn  # if it has state, its place in a relay, from 1; negative if it waits by itself
    double cost  # for each slot, in multiply-adds
    double spare_size  # bytes for each slot
    double staging_size, weights_size  # bytes


cdef struct Value:
    int role
    Py_ssize_t size  # elements in a frame
    Py_ssize_t slots, slot_size  # and bytes in each
    Py_ssize_t place  # in the scratch, in bytes for each frame of a chunk
    Py_ssize_t sequence
    const char* constant
    bint is_memory  # of some loop
    bint in_loop  # while a loop is read: whether its steps use this


cdef struct Part:
    Py_ssize_t offset, size  # elements of a row's state
    bint renewed  # by a reset


cdef struct Pass:
    const Kernels* kernels
    Step* steps
    Value* values
    Part* parts
    Py_ssize_t n_values, n_parts, itemsize
    int n_turns
    Py_ssize_t stage  # the passes of one stage are independent
    Py_ssize_t state_size, values_size, frame_size, fixed_size, staging_size  # bytes of scratch
    Py_ssize_t capacity  # frames in a chunk
    double cost
    bint reverse
    bint collapsed  # it runs once for each row, on what earlier passes kept of their last frames
    bint distant
    bint scans_alone  # a cell in it runs along one frame at a time, unless frames go together


cdef struct Port:
    Py_ssize_t size  # elements in a frame
    bint collapsed


cdef struct Passes:
    # A whole plan. Its sequences are its inputs, its outputs, and then those that its passes hand each other.
    Pass* passes
    Port* sequences
    Py_ssize_t n_passes, n_inputs, n_ports, n_sequences, state_size, itemsize
    double cost
    bint may_fail


cdef struct Table:
    # An array that a plan names by its number. Strides are in bytes.
    char* data
    Py_ssize_t rows, columns, row_stride, column_stride
    Element element


cdef struct Host:
    # What loading needs from its front. Memory belongs to the owner, and lasts as long as the plan.
    void* owner
    char* (*allocate)(void* owner, Py_ssize_t size) noexcept nogil  # on a cache line, or NULL
    bint (*fetch)(void* owner, Py_ssize_t number, bint lasting, Table* table) noexcept nogil  # else until the next
    const Kernels* kernels
    int form
    GemmFunction gemm  # for plain matrices
    bint packs  # False where BLAS does every product


cdef struct Flow:
    # A batch of streams that C code advances. A step holds, for each row, the frames of all inputs or all outputs.
    const Passes* plan
    Py_ssize_t rows, input_size, output_size
    Rows state
    const char* initial
    int* busy
    Scratch scratch
    char* backup
    char* sequences
    float* staged
