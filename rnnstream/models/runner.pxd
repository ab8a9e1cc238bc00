cimport numpy as cnp

from rnnstream.engine.plan cimport Plan
from rnnstream.engine.sequence cimport Call, Sequence


cdef enum:
    MOST_AXES = 14
    UNBATCHED = -1  # for `rows`: frames have no batch axis
    ONE_FRAME = -1  # for `steps`: there is no time axis
    ANY_STEPS = -2


cdef class Frame:
    cdef str label
    cdef tuple shape
    cdef int ndim
    cdef cnp.npy_intp dims[MOST_AXES]
    cdef Py_ssize_t size

    cdef int full_shape(self, cnp.npy_intp* dims, Py_ssize_t steps, Py_ssize_t rows) noexcept
    cdef bint accepts(self, cnp.ndarray array, Py_ssize_t steps, Py_ssize_t rows) noexcept
    cdef str wanted(self, Py_ssize_t steps, Py_ssize_t rows)


cdef class Runner:
    cdef readonly object layout, dtype
    cdef Plan plan
    cdef list input_ports, output_ports
    cdef tuple inputs, outputs
    cdef int typenum
    cdef bint single_ports

    cdef cnp.ndarray read(self, Frame frame, x, Sequence* sequence, Py_ssize_t* steps, Py_ssize_t rows)
    cdef cnp.ndarray output(self, Frame frame, out, Sequence* sequence, Py_ssize_t steps, Py_ssize_t rows)
    cdef object advance(
        self, Call* call, x, out, Py_ssize_t steps, Py_ssize_t rows, max_ts_length, mask, Py_ssize_t threads
    )
    cdef list advance_chunks(self, Call* call, list chunks, Py_ssize_t rows, Py_ssize_t threads)
    cdef tuple limit(self, Call* call, bint batched, max_ts_length, mask)
