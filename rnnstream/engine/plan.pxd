cimport numpy as cnp
from libc.stdint cimport uint8_t

from rnnstream.engine.core.sequence cimport Call, Sequence
from rnnstream.engine.core.structs cimport Flow, Passes


cdef enum:
    MOST_SEQUENCES = 512  # that a call keeps on the stack


cdef cnp.ndarray aligned_bytes(Py_ssize_t size)
cdef cnp.ndarray open_flow(Flow* flow, Plan plan, Py_ssize_t rows)
cdef int advance_flow(Flow* flow, const float* x, float* y, size_t steps) noexcept nogil
cdef int restart_flow(Flow* flow) noexcept nogil


cdef inline const uint8_t* flags_of(array) noexcept:
    return <const uint8_t*>(NULL if array is None else cnp.PyArray_DATA(array))


cdef class Plan:
    cdef Passes core
    cdef list held  # all the memory that it points into
    cdef tuple errors
    cdef object read, latest, failure  # while it is loaded

    cdef int run_bound(self, Call* call, Py_ssize_t threads) except -1
    cdef int execute(self, Call* call, Py_ssize_t threads) except -1
    cdef int run_stages(self, Call* call, double frames, Py_ssize_t threads, bint watched) except -1
