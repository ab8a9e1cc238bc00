cimport numpy as cnp

from rnnstream.engine.core.sequence cimport Call
from rnnstream.kernels.structs cimport Rows
from rnnstream.models.binder cimport Binder


cdef class Stream:
    cdef Binder binder  # first, so that it is let go first, and a dying model need not keep its fingerprint for it
    cdef readonly object model
    cdef Call* call  # the one under way
    cdef cnp.ndarray lines
    cdef Rows state_rows
    cdef Py_ssize_t rows, threads
    cdef int busy
    cdef object __weakref__

    cdef int claim(self) except -1
    cdef object advance(self, x, out, Py_ssize_t steps, max_ts_length, mask, resets)
