from rnnstream.engine.sequence cimport Call, Sequence
from rnnstream.engine.steps cimport Chunk
from rnnstream.engine.workers cimport Scratch
from rnnstream.kernels.table cimport Kernels, Rows


cpdef enum Role:
    LOCAL
    CONSTANT
    READ  # from a sequence
    WRITE  # to a sequence, with zeros for the frames that are not live
    KEEP_LAST  # each live frame overwrites the one before


cdef struct Value:
    Role role
    Py_ssize_t size  # elements in a frame
    Py_ssize_t slots, slot_size  # and bytes in each
    Py_ssize_t place  # in the scratch, in bytes for each frame of a chunk
    Py_ssize_t sequence
    const char* constant


cdef struct Part:
    Py_ssize_t offset, size  # elements


cdef struct Span:
    # The chunk in hand, in the call's terms.
    Py_ssize_t time, direction
    const Py_ssize_t* rows
    bint adjacent  # the rows are consecutive


cdef class Pass:
    cdef const Kernels* kernels
    cdef tuple steps, constants
    cdef Value* values
    cdef Part* state_parts
    cdef Py_ssize_t n_values, n_parts, itemsize, state_size, values_size, frame_size, fixed_size, staging_size
    cdef bint reverse, collapsed, distant
    cdef readonly Py_ssize_t cost, capacity

    cdef Py_ssize_t block_rows(self, const Call* call) noexcept nogil
    cdef Py_ssize_t scratch_size(self, Py_ssize_t steps, Py_ssize_t rows) noexcept nogil
    cdef void run(self, Call* call, Py_ssize_t first, Py_ssize_t count, Scratch* scratch) noexcept nogil
    cdef void run_chunk(self, Call* call, Span span, Chunk* chunk, char* memory) noexcept nogil
    cdef void exchange(
        self, const Value* value, const Sequence* sequence, Span span, const Chunk* chunk, char* memory
    ) noexcept nogil
    cdef void exchange_lines(
        self, Role role, const Sequence* sequence, Rows theirs, Rows ours, Py_ssize_t lines, Py_ssize_t count
    ) noexcept nogil
    cdef void exchange_state(self, const Call* call, Span span, const Chunk* chunk, bint inward) noexcept nogil
    cdef void clear_outputs(self, const Call* call, Py_ssize_t first, Py_ssize_t steps, Py_ssize_t row) noexcept nogil
