from rnnstream.engine.matrix cimport Matrix, Workspace
from rnnstream.kernels.table cimport BackwardBatch, Batch, Formula, Gates, Kernels, Rows


cdef class Cell:
    # Sizes count the elements of one row.
    cdef readonly Py_ssize_t input_size, output_size, state_size, product_size, tape_size, gates_size, dp_size
    cdef readonly Py_ssize_t itemsize, multiply_adds, staging_size, weights_size
    cdef Py_ssize_t spare_size  # bytes that advance and retreat need for each row
    cdef const Kernels* kernels
    cdef Gates gates
    cdef Matrix w_x, w_h
    cdef Matrix w_x_rest  # where the input weights come as two matrices, side by side
    cdef object held  # arrays that `gates` points into
    cdef str form
    cdef bint backward

    cdef int setup(self, Py_ssize_t n_gates, w_x, bias, str form, bint backward, tuple activations) except -1
    cdef Matrix matrix(self, w, bias)
    cdef void project(self, Rows x, Py_ssize_t count, Rows p, const Workspace* work) noexcept nogil
    cdef void project_back(self, Rows dp, Py_ssize_t count, Rows dx, const Workspace* work) noexcept nogil
    cdef void recall(self, Batch* batch, const Workspace* work) noexcept nogil
    cdef void update(self, Batch* batch, const Workspace* work) noexcept nogil
    cdef void retreat(self, BackwardBatch* batch, const Workspace* work) noexcept nogil


cdef Formula formula_of(activation) except *
