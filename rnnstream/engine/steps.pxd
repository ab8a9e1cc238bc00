from cpython.ref cimport PyObject
from libc.string cimport memset

from rnnstream.engine.matrix cimport Workspace
from rnnstream.engine.signals cimport interrupted
from rnnstream.kernels.table cimport Kernels, Rows, from_byte, no_rows


cdef extern from "Python.h" nogil:
    PyObject* item_of "PyTuple_GET_ITEM"(PyObject* items, Py_ssize_t index)
    Py_ssize_t length_of "PyTuple_GET_SIZE"(PyObject* items)


cdef struct Chunk:
    # `steps` time steps of the same `rows` streams, all live. Frames are ordered by time, then row.
    # A value at a higher rate than the frame's has several slots in each, and its Rows go from slot to slot.
    Py_ssize_t steps, rows
    Rows* values  # each value's frames
    Rows state  # one line for each row
    Workspace work
    bint reverse  # the steps come latest first, but the slots of each do not
    int failed  # 0, or the number of the check that failed


cdef struct Operand:
    Py_ssize_t value  # -1 if absent
    Py_ssize_t offset, stride  # bytes, within a frame
    bint varies  # False where one element stands for its whole row


cdef class Step:
    cdef const Kernels* kernels
    cdef readonly Py_ssize_t itemsize
    cdef readonly Py_ssize_t cost  # for each frame, in multiply-adds
    cdef readonly Py_ssize_t slots  # times that it runs in each frame
    cdef readonly Py_ssize_t spare_size  # bytes for each frame
    cdef readonly Py_ssize_t staging_size, weights_size  # bytes

    cdef int setup(self, Py_ssize_t itemsize, Py_ssize_t cost) except -1
    cdef Operand operand(self, view) except *
    cdef void run(self, Chunk* chunk) noexcept nogil


cdef inline Rows frames_of(const Chunk* chunk, Operand operand) noexcept nogil:
    return from_byte(chunk.values[operand.value], operand.offset) if operand.value >= 0 else no_rows()


cdef inline Rows whole_frames(Rows slots, Py_ssize_t count) noexcept nogil:
    """From frame to frame of a value that has `count` slots in each."""
    slots.stride *= count
    return slots


cdef inline void set_number(char* data, Py_ssize_t itemsize, double number) noexcept nogil:
    if itemsize == 4:
        (<float*>data)[0] = number
    else:
        (<double*>data)[0] = number


cdef inline double number_at(const char* data, Py_ssize_t itemsize) noexcept nogil:
    return (<const float*>data)[0] if itemsize == 4 else (<const double*>data)[0]


cdef inline void clear_rows(Rows rows, Py_ssize_t count, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t row
    for row in range(count):
        memset(rows.data + row * rows.stride, 0, size)


cdef inline void run_steps(PyObject* steps, Chunk* chunk) noexcept nogil:
    cdef Py_ssize_t index
    for index in range(length_of(steps)):
        if interrupted(chunk.work.watch, (<Step>item_of(steps, index)).cost * chunk.steps * chunk.rows):
            return
        (<Step>item_of(steps, index)).run(chunk)
