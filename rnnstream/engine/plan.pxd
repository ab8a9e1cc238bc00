cimport numpy as cnp
from libc.stdint cimport uint8_t

from rnnstream.engine.sequence cimport Call, Sequence
from rnnstream.engine.workers cimport Scratch


cdef enum:
    MOST_SEQUENCES = 512


cdef int bind(Sequence* sequence, cnp.ndarray frames) except -1


cdef class Plan:
    cdef tuple stages
    cdef list temporaries
    cdef readonly Py_ssize_t itemsize, state_size
    cdef double cost  # of a frame, in multiply-adds
    cdef tuple errors
    cdef bint may_fail

    cdef int run_bound(
        self, Sequence* bound, Py_ssize_t count, cnp.ndarray state, Py_ssize_t steps, const Py_ssize_t* lengths,
        const uint8_t* mask, Py_ssize_t threads,
    ) except -1
    cdef int execute(self, Call* call, Py_ssize_t threads) except -1
    cdef int run_stages(self, Call* call, double frames, Py_ssize_t threads, bint watched) except -1
    cdef Py_ssize_t scratch_size(self, Py_ssize_t steps, Py_ssize_t rows) noexcept
    cdef void run_alone(self, Call* call, Scratch* scratch, char* backup) noexcept nogil
