"""The step object of each cell: its weights, and how its rows move one step forward or back.

A cell is built for one of the two: `backward=True` holds the matrices transposed.
Activations are (Function, alpha, beta). Arrays are as `Matrix` wants them.
"""
cimport cython
cimport numpy as cnp

from rnnstream.kernels.table cimport Function, from_byte, kernels_for, no_rows, rows_at

cnp.import_array()

SIGMOID = (Function.SIGMOID, 0, 0)
TANH = (Function.TANH, 0, 0)


cdef Formula formula_of(activation) except *:
    return Formula(<Function><int>activation[0], activation[1], activation[2])


cdef class Cell:
    @property
    def units(self):
        return self.gates.width

    @property
    def reset_after(self):
        return self.gates.reset_after

    cdef int setup(self, Py_ssize_t n_gates, w_x, bias, str form, bint backward, tuple activations) except -1:
        cdef Py_ssize_t gate
        self.form, self.backward = form, backward
        if isinstance(w_x, tuple):
            self.w_x_rest, self.product_size = self.matrix(w_x[1], bias[1]), w_x[1].shape[1]
            w_x, bias = w_x[0], bias[0]
        self.w_x, self.input_size = self.matrix(w_x, bias), (<cnp.ndarray>w_x).shape[0]
        self.product_size += (<cnp.ndarray>w_x).shape[1]
        self.itemsize, self.kernels = self.w_x.itemsize, kernels_for(self.w_x.itemsize)
        self.gates.width = self.output_size = self.state_size = self.product_size // n_gates
        self.tape_size = self.dp_size = self.product_size
        self.spare_size = (self.product_size + self.gates.width + 32) // 16 * 16 * self.itemsize
        for gate in range(n_gates):
            self.gates.offset[gate] = gate * self.gates.width
        self.gates.gate, self.gates.candidate = formula_of(activations[0]), formula_of(activations[1])
        self.gates.output = formula_of(activations[2])
        self.gates.plain = self.gates.gate.function == Function.SIGMOID and (
            self.gates.candidate.function == self.gates.output.function == Function.TANH
        )
        return 0

    cdef Matrix matrix(self, w, bias):
        cdef Matrix matrix = Matrix(w.T, None, self.form) if self.backward else Matrix(w, bias, self.form)
        self.multiply_adds += matrix.depth * matrix.width
        self.staging_size = max(self.staging_size, matrix.staging_size)
        self.weights_size += matrix.size
        return matrix

    cdef void project(self, Rows x, Py_ssize_t count, Rows p, const Workspace* work) noexcept nogil:
        """Compute the input product, p, for any number of steps at once."""
        self.w_x.multiply(x, count, p, work)
        if self.w_x_rest is not None:
            self.w_x_rest.multiply(x, count, from_byte(p, self.w_x.width * self.itemsize), work)

    cdef void project_back(self, Rows dp, Py_ssize_t count, Rows dx, const Workspace* work) noexcept nogil:
        # Only the SRU, which has no recurrent product, has already left a share of the gradient in dx.
        self.w_x.add_product(dp, count, dx if self.w_h is None else no_rows(), dx, work)
        if self.w_x_rest is not None:
            self.w_x_rest.add_product(from_byte(dp, self.w_x.depth * self.itemsize), count, dx, dx, work)

    cdef void recall(self, Batch* batch, const Workspace* work) noexcept nogil:
        """Compute the recurrent product, q. It needs no input, so it may come before the input product."""
        batch.q = rows_at(work.spare, self.spare_size)
        self.w_h.multiply(
            from_byte(batch.state, (self.state_size - self.output_size) * self.itemsize), batch.count, batch.q, work
        )

    cdef void update(self, Batch* batch, const Workspace* work) noexcept nogil:
        """Finish the step that `recall` began."""

    cdef void retreat(self, BackwardBatch* batch, const Workspace* work) noexcept nogil:
        """Undo a step: fill `dp`, and turn `dstate` into the gradient of the previous state."""


@cython.final
cdef class LstmCell(Cell):
    """`order` gives the blocks of i, f, g and o. `peepholes` is three vectors, for i, f and o."""

    cdef Matrix projection

    def __init__(
        self, w_x, w_h, bias, str form, bint backward=False, tuple activations=(SIGMOID, TANH, TANH), peepholes=None,
        projection=None, double cell_clip=0, double gate_clip=0, double forget_bias=0, bint coupled=False,
        tuple order=(0, 1, 2, 3),
    ):
        cdef Py_ssize_t gate
        self.setup(4, w_x, bias, form, backward, activations)
        self.w_h, self.held = self.matrix(w_h, None), peepholes
        for gate in range(4):
            self.gates.offset[gate] = order[gate] * self.gates.width
        if peepholes is not None:
            self.dp_size = 5 * self.gates.width
            for gate in range(3):
                self.gates.peepholes[gate] = cnp.PyArray_BYTES(peepholes[gate])
        if projection is not None:
            self.projection, self.gates.projected = self.matrix(projection, None), True
            self.output_size = projection.shape[1]
            self.dp_size = 6 * self.gates.width + self.output_size
        self.state_size, self.gates_size = self.gates.width + self.output_size, 6 * self.gates.width
        self.gates.cell_clip, self.gates.gate_clip = cell_clip, gate_clip
        self.gates.forget_bias, self.gates.coupled = forget_bias, coupled
        self.gates.plain &= peepholes is None and not (cell_clip or gate_clip or forget_bias or coupled)

    cdef void update(self, Batch* batch, const Workspace* work) noexcept nogil:
        cdef Rows y = batch.y
        if not self.gates.projected:
            self.kernels.lstm(&self.gates, batch)
            return
        batch.y = from_byte(batch.q, self.product_size * self.itemsize)
        self.kernels.lstm(&self.gates, batch)
        self.projection.multiply(batch.y, batch.count, y, work)
        self.kernels.copy(y, from_byte(batch.state, self.gates.width * self.itemsize), batch.count, self.output_size)
        batch.y = y

    cdef void retreat(self, BackwardBatch* batch, const Workspace* work) noexcept nogil:
        """With a projection, `dp` ends with the whole gradient of y."""
        cdef Rows dstate_y = from_byte(batch.dstate, self.gates.width * self.itemsize), total
        cdef Formula add = Formula(Function.ADD, 0, 0)
        if self.gates.projected:
            total = from_byte(batch.dp, 6 * self.gates.width * self.itemsize)
            self.kernels.apply(&add, batch.dy, True, dstate_y, True, total, batch.count, self.output_size)
            batch.dy = rows_at(work.spare, self.spare_size)
            self.projection.multiply(total, batch.count, batch.dy, work)
        self.kernels.lstm_backward(&self.gates, batch)
        self.w_h.multiply(batch.dp, batch.count, dstate_y, work)


@cython.final
cdef class GruCell(Cell):
    """With the reset first, each of `w_x`, `w_h` and `bias` may be a pair: the gates' part and the candidate's."""

    cdef Matrix w_candidate  # None where one product serves all three blocks

    def __init__(
        self, w_x, w_h, bias, str form, bint backward=False, tuple activations=(SIGMOID, TANH, TANH),
        candidate_bias=None, bint reset_after=True, double gate_clip=0,
    ):
        self.setup(3, w_x, bias, form, backward, activations)
        cdef Py_ssize_t split = 2 * self.gates.width
        if reset_after and not backward:
            self.w_h = self.matrix(w_h, None)
        else:
            w_gates, w_candidate = w_h if isinstance(w_h, tuple) else (w_h[:, :split], w_h[:, split:])
            self.w_h = self.matrix(w_gates, None)
            self.w_candidate = self.matrix(w_candidate, None)
        if candidate_bias is not None:
            self.held, self.gates.bias = candidate_bias, cnp.PyArray_BYTES(candidate_bias)
        self.tape_size = self.dp_size = 4 * self.gates.width
        self.gates_size = self.product_size
        self.gates.reset_after, self.gates.gate_clip = reset_after, gate_clip
        self.gates.plain &= not gate_clip

    cdef void update(self, Batch* batch, const Workspace* work) noexcept nogil:
        cdef Rows y = batch.y
        cdef Py_ssize_t block = self.gates.width * self.itemsize
        if not self.gates.reset_after:
            batch.y = from_byte(batch.q, 3 * block)
            self.kernels.gru_reset(&self.gates, batch)
            self.w_candidate.multiply(batch.y, batch.count, from_byte(batch.q, 2 * block), work)
            batch.y = y
        self.kernels.gru(&self.gates, batch)

    cdef void retreat(self, BackwardBatch* batch, const Workspace* work) noexcept nogil:
        cdef Py_ssize_t block = self.gates.width * self.itemsize
        self.kernels.gru_backward(&self.gates, batch)
        if self.gates.reset_after:
            self.w_candidate.add_product(from_byte(batch.dp, 3 * block), batch.count, batch.dstate, batch.dstate, work)
        else:
            batch.dq = rows_at(work.spare, self.spare_size)
            self.w_candidate.multiply(from_byte(batch.dp, 2 * block), batch.count, batch.dq, work)
            self.kernels.gru_reset_backward(&self.gates, batch)
        self.w_h.add_product(batch.dp, batch.count, batch.dstate, batch.dstate, work)


@cython.final
cdef class SruCell(Cell):
    def __init__(self, w, bias, str form, bint backward=False):
        self.setup(3, w, None, form, backward, (SIGMOID, TANH, TANH))
        if bias is not None:
            self.held, self.gates.bias = bias, cnp.PyArray_BYTES(bias)
        self.tape_size, self.gates_size = 5 * self.gates.width, self.gates.width

    cdef void recall(self, Batch* batch, const Workspace* work) noexcept nogil:
        batch.q = no_rows()

    cdef void update(self, Batch* batch, const Workspace* work) noexcept nogil:
        self.kernels.sru(&self.gates, batch)

    cdef void retreat(self, BackwardBatch* batch, const Workspace* work) noexcept nogil:
        self.kernels.sru_backward(&self.gates, batch)


@cython.final
cdef class RnnCell(Cell):
    def __init__(
        self, w_x, w_h, bias, str form, bint backward=False, tuple activations=(SIGMOID, TANH, TANH),
        double gate_clip=0,
    ):
        self.setup(1, w_x, bias, form, backward, activations)
        self.w_h, self.gates.gate_clip = self.matrix(w_h, None), gate_clip
        self.gates.plain &= not gate_clip

    cdef void update(self, Batch* batch, const Workspace* work) noexcept nogil:
        self.kernels.rnn(&self.gates, batch)

    cdef void retreat(self, BackwardBatch* batch, const Workspace* work) noexcept nogil:
        self.kernels.rnn_backward(&self.gates, batch)
        self.w_h.multiply(batch.dp, batch.count, batch.dstate, work)
