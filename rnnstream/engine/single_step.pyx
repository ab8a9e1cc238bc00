"""One step of one cell that also returns its gates, with as little as possible around it."""
from rnnstream.common.arrays import as_exact

cimport cython
cimport numpy as cnp

from rnnstream.engine.plan cimport Plan
from rnnstream.engine.core.sequence cimport Call, Element, Sequence, new_call, strided
from rnnstream.kernels.structs cimport Rows, from_byte, rows_at
from rnnstream.kernels.table cimport kernels_for

cnp.import_array()


cdef inline Rows rows_of(cnp.ndarray array) noexcept:
    return rows_at(array.data, array.shape[1] * cnp.PyArray_ITEMSIZE(array))


@cython.final
cdef class SingleStep:
    cdef Plan plan
    cdef object dtype
    cdef int typenum

    def __init__(self, Plan plan not None):
        """Its ports are x, y and the gates."""
        self.plan, self.typenum = plan, cnp.NPY_FLOAT32 if plan.core.itemsize == 4 else cnp.NPY_FLOAT64
        self.dtype = cnp.PyArray_DescrFromType(self.typenum)

    cdef cnp.ndarray matrix(self, str name, value, Py_ssize_t rows, Py_ssize_t width):
        cdef cnp.ndarray array
        if cnp.PyArray_CheckExact(value):
            array = <cnp.ndarray>value
            if cnp.PyArray_TYPE(array) == self.typenum and cnp.PyArray_ISCARRAY_RO(array) and array.ndim == 2:
                if array.shape[0] == rows and array.shape[1] == width:
                    return array
        return as_exact(name, value, self.dtype, (rows, width)).copy()

    cdef cnp.ndarray empty(self, Py_ssize_t rows, Py_ssize_t width):
        cdef cnp.npy_intp[2] dims = [rows, width]
        return cnp.PyArray_SimpleNew(2, dims, self.typenum)

    def run(self, cnp.ndarray x not None, tuple names not None, tuple states not None):
        """Return a list of each block of the gates, then the output, for an `x` of two axes."""
        cdef Py_ssize_t index, rows = x.shape[0], itemsize = self.plan.core.itemsize
        cdef Py_ssize_t units = self.plan.core.sequences[1].size, gates_size = self.plan.core.sequences[2].size
        cdef cnp.ndarray state = self.empty(rows, self.plan.core.state_size), part
        cdef cnp.ndarray y = self.empty(rows, units), gates = self.empty(rows, gates_size)
        cdef Sequence sequences[3]
        cdef Call call = new_call(1, rows, sequences, rows_of(state))
        cdef list results = []
        x = self.matrix("x", x, rows, self.plan.core.sequences[0].size)
        for index in range(len(states)):
            part = self.matrix(names[index], states[index], rows, units)
            kernels_for(itemsize).copy(rows_of(part), from_byte(call.state, index * units * itemsize), rows, units)
        for index, part in enumerate((x, y, gates)):
            sequences[index] = strided(part.data, 0, rows_of(part).stride, itemsize, <Element>itemsize)
        self.plan.execute(&call, 1)
        for index in range(gates_size // units):
            part = self.empty(rows, units)
            kernels_for(itemsize).copy(from_byte(rows_of(gates), index * units * itemsize), rows_of(part), rows, units)
            results.append(part)
        results.append(y)
        return results
