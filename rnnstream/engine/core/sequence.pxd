# Frames in the caller's memory, and which of them are live.
from libc.stdint cimport int64_t, uint8_t

from rnnstream.kernels.structs cimport Rows, from_row, rows_at


cdef enum Element:
    FLOAT32 = 4
    FLOAT64 = 8
    INT64 = 9  # inputs only
    INT32 = 5  # a plan's tables only


cdef struct Sequence:
    # (time, row, feature), with strides in bytes.
    char* data
    Py_ssize_t time_stride, row_stride, item_stride
    Element element
    Py_ssize_t parts, part_stride  # where a frame's features are not evenly spaced, they come in equal parts that are
    # Optional: where each row's first frame is, with `row_stride` 0. Such a row has no frames past its length.
    char** starts


cdef inline Sequence strided(
    char* data, Py_ssize_t time_stride, Py_ssize_t row_stride, Py_ssize_t item_stride, Element element
) noexcept nogil:
    return Sequence(data, time_stride, row_stride, item_stride, element, 1, 0, NULL)


cdef inline bint is_dense(const Sequence* sequence, Py_ssize_t itemsize) noexcept nogil:
    return sequence.item_stride == sequence.element == itemsize and sequence.parts == 1


cdef struct Call:
    Py_ssize_t steps, rows
    Sequence* sequences  # the plan's inputs, its outputs, then what passes hand each other
    Rows state
    char** lines  # optional: where each row's state is, in place of `state`
    const Py_ssize_t* lengths  # optional
    const uint8_t* mask  # optional: (steps, rows), contiguous
    const uint8_t* resets  # likewise
    const char* initial  # the line to which a reset returns, or NULL for zeros
    Rows stopped  # optional: for each row, a line to which a reset first adds its state
    int failed  # 0, or the number of the check that failed
    Rows saved  # the state as it was, while a call that may be undone is under way


cdef inline Call new_call(Py_ssize_t steps, Py_ssize_t rows, Sequence* sequences, Rows state) noexcept nogil:
    return Call(steps, rows, sequences, state, NULL, NULL, NULL, NULL, NULL, rows_at(NULL, 0), 0, rows_at(NULL, 0))


cdef inline bint is_live(const Call* call, Py_ssize_t t, Py_ssize_t row) noexcept nogil:
    return (not call.lengths or t < call.lengths[row]) and (not call.mask or call.mask[t * call.rows + row])


cdef inline bint is_reset(const Call* call, Py_ssize_t t, Py_ssize_t row) noexcept nogil:
    return call.resets and call.resets[t * call.rows + row] and (not call.lengths or t < call.lengths[row])


cdef inline Rows state_of(const Call* call, Py_ssize_t row) noexcept nogil:
    return rows_at(call.lines[row], 0) if call.lines else from_row(call.state, row)


ctypedef fused source_type:
    float
    double
    int64_t


cdef inline void convert(
    const source_type* source, Py_ssize_t source_stride, char* target, Py_ssize_t target_stride, Py_ssize_t count,
    Py_ssize_t itemsize
) noexcept nogil:
    for _ in range(count):
        if itemsize == 4:
            (<float*>target)[0] = <float>source[0]
        else:
            (<double*>target)[0] = <double>source[0]
        source, target = <const source_type*>(<const char*>source + source_stride), target + target_stride


cdef inline void convert_frame(
    const char* source, Py_ssize_t source_stride, Element element, char* target, Py_ssize_t target_stride,
    Py_ssize_t count, Py_ssize_t itemsize
) noexcept nogil:
    if element == FLOAT32:
        convert(<const float*>source, source_stride, target, target_stride, count, itemsize)
    elif element == FLOAT64:
        convert(<const double*>source, source_stride, target, target_stride, count, itemsize)
    else:
        convert(<const int64_t*>source, source_stride, target, target_stride, count, itemsize)
