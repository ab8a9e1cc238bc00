"""One step of one cell that also returns its gates, with as little as possible around it."""
from rnnstream.common.arrays import as_exact
from rnnstream.engine.plan import plan_of_step
from rnnstream.engine.recurrences import Recur

cimport cython
cimport numpy as cnp

from rnnstream.engine.cells cimport Cell
from rnnstream.engine.plan cimport Plan
from rnnstream.engine.sequence cimport Call, Element, Sequence, new_call, strided
from rnnstream.kernels.table cimport Rows, from_byte, rows_at

cnp.import_array()


cdef inline Rows rows_of(cnp.ndarray array) noexcept:
    return rows_at(array.data, array.shape[1] * cnp.PyArray_ITEMSIZE(array))


@cython.final
cdef class SingleStep:
    cdef Cell cell
    cdef Plan plan
    cdef object dtype
    cdef int typenum

    def __init__(self, Cell cell not None):
        step = Recur(cell, 0, 1, 0, gates=2)
        self.cell, self.typenum = cell, cnp.NPY_FLOAT32 if cell.itemsize == 4 else cnp.NPY_FLOAT64
        self.plan = plan_of_step(step, [cell.input_size], [cell.output_size, cell.gates_size], cell.state_size, False)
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
        cdef Py_ssize_t index, rows = x.shape[0], units = self.cell.gates.width, itemsize = self.cell.itemsize
        cdef cnp.ndarray state = self.empty(rows, self.cell.state_size), part
        cdef cnp.ndarray y = self.empty(rows, units), gates = self.empty(rows, self.cell.gates_size)
        cdef Sequence sequences[3]
        cdef Call call = new_call(1, rows, sequences, rows_of(state))
        cdef list results = []
        x = self.matrix("x", x, rows, self.cell.input_size)
        for index in range(len(states)):
            part = self.matrix(names[index], states[index], rows, units)
            self.cell.kernels.copy(rows_of(part), from_byte(call.state, index * units * itemsize), rows, units)
        for index, part in enumerate((x, y, gates)):
            sequences[index] = strided(part.data, 0, rows_of(part).stride, itemsize, <Element>itemsize)
        self.plan.execute(&call, 1)
        for index in range(self.cell.gates_size // units):
            part = self.empty(rows, units)
            self.cell.kernels.copy(from_byte(rows_of(gates), index * units * itemsize), rows_of(part), rows, units)
            results.append(part)
        results.append(y)
        return results
