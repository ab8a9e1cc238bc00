"""Repeats a call of a plan on new arrays of the same form, without working out their layout again."""
cimport cython
cimport numpy as cnp
from libc.string cimport memcpy, memset

from rnnstream.engine.plan cimport MOST_SEQUENCES, Plan, bind
from rnnstream.engine.sequence cimport Sequence

cnp.import_array()

cdef enum:
    MOST_AXES = 64  # NumPy's own limit


def form_of(x, layout):
    """All that decides how a call reads `x`, or None if that is not so simple."""
    if not (cnp.PyArray_CheckExact(x) and cnp.PyArray_ISBEHAVED_RO(x) and (layout is None or type(layout) is str)):
        return None
    cdef cnp.ndarray array = <cnp.ndarray>x
    cdef Py_ssize_t size = array.ndim * sizeof(cnp.npy_intp)
    return (<char*>array.shape)[:size], (<char*>array.strides)[:size], cnp.PyArray_TYPE(array), layout


@cython.final
cdef class Replay:
    """`frames` are the (time, row, feature) views of one input and of `y` that the plan was given."""

    cdef Plan plan
    cdef Sequence sequences[2]
    cdef cnp.npy_intp shape[MOST_AXES]
    cdef cnp.npy_intp strides[MOST_AXES]
    cdef int ndim, typenum
    cdef bint collapsed
    cdef readonly Py_ssize_t steps, rows
    cdef readonly object batch  # the rows, or None for a lone sequence

    def __init__(self, Plan plan not None, list frames not None, cnp.ndarray y not None, bint collapsed, bint batched):
        self.plan, self.collapsed, self.ndim, self.typenum = plan, collapsed, y.ndim, cnp.PyArray_TYPE(y)
        self.steps, self.rows, _ = frames[0].shape
        self.batch = self.rows if batched else None
        bind(&self.sequences[0], frames[0])
        bind(&self.sequences[1], frames[1])
        memcpy(self.shape, y.shape, y.ndim * sizeof(cnp.npy_intp))
        memcpy(self.strides, y.strides, y.ndim * sizeof(cnp.npy_intp))

    def run(self, cnp.ndarray x not None, cnp.ndarray state not None, cnp.ndarray lengths, Py_ssize_t threads):
        cdef cnp.ndarray y = cnp.PyArray_New(
            cnp.ndarray, self.ndim, self.shape, self.typenum, self.strides, NULL, 0, 0, None
        )
        cdef Sequence bound[MOST_SEQUENCES]
        if self.collapsed:
            memset(y.data, 0, cnp.PyArray_NBYTES(y))
        bound[0], bound[1] = self.sequences[0], self.sequences[1]
        bound[0].data, bound[1].data = x.data, y.data
        self.plan.run_bound(
            bound, 2, state, self.steps, NULL if lengths is None else <Py_ssize_t*>lengths.data, NULL, threads
        )
        return y


def is_read_in_place(cnp.ndarray x not None, cnp.ndarray frames not None):
    return cnp.PyArray_SIZE(x) > 0 and x.data == frames.data
