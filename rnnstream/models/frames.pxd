cimport numpy as cnp

from rnnstream.engine.core.sequence cimport Sequence


cdef enum:
    MOST_AXES = 14
    NO_AXIS = -1
    LAST_AXIS = -2


cdef struct Axes:
    # Where an array has these two. The others are a frame's.
    int time, batch


cdef class Frame:
    cdef readonly object port
    cdef str label
    cdef object dtype
    cdef int typenum, ndim
    cdef cnp.npy_intp dims[MOST_AXES]
    cdef Py_ssize_t size, slots
    cdef Axes own  # the source's
    cdef int unit_axis  # of a frame, where the source has its batch
    cdef bint collapsed

    cdef cnp.ndarray readable(self, x)
    cdef bint describe(self, cnp.ndarray array, Axes axes, Sequence* sequence) noexcept
    cdef cnp.ndarray read(self, cnp.ndarray array, Axes axes, Py_ssize_t steps, Py_ssize_t rows, Sequence* sequence)
    cdef int full_shape(self, cnp.npy_intp* dims, Axes axes, Py_ssize_t steps, Py_ssize_t rows, bint merge) noexcept
    cdef tuple shape_for(self, Axes axes, Py_ssize_t steps, Py_ssize_t rows, bint merge)
    cdef cnp.ndarray write(self, out, Axes axes, Py_ssize_t steps, Py_ssize_t rows, bint merge, Sequence* sequence)
