cimport numpy as cnp

from rnnstream.engine.plan cimport Plan
from rnnstream.engine.core.sequence cimport Call, Sequence
from rnnstream.models.frames cimport Frame


cdef enum:
    UNBATCHED = -1  # for `rows`: frames have no batch axis
    ONE_FRAME = -1  # for `steps`: there is no time axis
    ANY_STEPS = -2


cdef class Binder:
    cdef readonly object layout, dtype
    cdef readonly Plan plan
    cdef readonly tuple inputs, outputs
    cdef list input_ports, output_ports, given_ports
    cdef Py_ssize_t hop
    cdef bint single_ports, resamples

    cdef cnp.ndarray read(self, Frame frame, x, Sequence* sequence, Py_ssize_t* steps, Py_ssize_t rows)
    cdef cnp.ndarray output(self, Frame frame, out, Sequence* sequence, Py_ssize_t steps, Py_ssize_t rows)
    cdef object advance(
        self, Call* call, x, out, Py_ssize_t steps, Py_ssize_t rows, max_ts_length, mask, resets, Py_ssize_t threads
    )
    cdef list advance_chunks(self, Call* call, list chunks, Py_ssize_t rows, Py_ssize_t threads)
    cdef tuple limit(self, Call* call, bint batched, max_ts_length, mask)
