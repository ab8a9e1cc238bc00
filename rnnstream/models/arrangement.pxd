from rnnstream.models.frames cimport Axes, Frame


cdef class Arrangement:
    cdef Axes axes
    cdef bint as_in_source
    cdef readonly Py_ssize_t steps, rows
    cdef readonly object batch

    cdef Axes axes_of(self, Frame frame) noexcept


cdef Arrangement arrange(Frame frame, array, layout, str default_layout)
