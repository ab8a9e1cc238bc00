"""The steps of a plan that carry nothing from frame to frame, and so run on a whole chunk at once.

Operands are `graph.View`s, or for a whole value its number.
"""
from rnnstream.kernels.table import BLAS_ONLY

cimport cython
cimport numpy as cnp
from cpython.ref cimport PyObject
from libc.stdint cimport int32_t

from rnnstream.engine.cells cimport formula_of
from rnnstream.engine.gemm cimport Factor, Gemm, GemmFunction
from rnnstream.engine.matrix cimport Matrix, blas_gemm, packed_size
from rnnstream.kernels.table cimport Formula, Function, Moves, Packed, Reduction, from_row, kernels_for, rows_at

cnp.import_array()


cdef class Step:
    cdef int setup(self, Py_ssize_t itemsize, Py_ssize_t cost) except -1:
        self.itemsize, self.cost, self.kernels, self.slots = itemsize, cost, kernels_for(itemsize), 1
        return 0

    def in_slots(self, Py_ssize_t slots):
        """Return the step, now for values that have this many slots in each frame."""
        self.slots, self.cost, self.spare_size = slots, slots * self.cost, slots * self.spare_size
        return self

    cdef Operand operand(self, view) except *:
        if view is None:
            return Operand(-1, 0, 0, False)
        if isinstance(view, int):
            return Operand(view, 0, 0, True)
        return Operand(view.value, view.offset * self.itemsize, view.stride * self.itemsize, view.varies)

    cdef void run(self, Chunk* chunk) noexcept nogil:
        pass


cdef class Rowwise(Step):
    """Makes each row of its result from the same row of one or two operands."""

    cdef Operand a, b, out
    cdef Py_ssize_t rows, width

    cdef int connect(self, a, b, Py_ssize_t out, Py_ssize_t width, Py_ssize_t itemsize, Py_ssize_t cost) except -1:
        self.rows, self.width = a.rows, width
        self.setup(itemsize, self.rows * cost)
        self.a, self.b, self.out = self.operand(a), self.operand(b), Operand(out, 0, width * itemsize, True)
        return 0

    cdef void compute(self, Rows a, Rows b, Rows out, Py_ssize_t count, Chunk* chunk) noexcept nogil:
        pass

    cdef void run(self, Chunk* chunk) noexcept nogil:
        cdef Rows a = frames_of(chunk, self.a), b = frames_of(chunk, self.b), out = frames_of(chunk, self.out)
        cdef Py_ssize_t i, frames = chunk.steps * chunk.rows * self.slots, rows = self.rows
        # Rows of all frames form one matrix if each operand is evenly spaced across frames too.
        if a.stride == rows * self.a.stride and b.stride == rows * self.b.stride and (
            out.stride == rows * self.out.stride
        ):
            frames, rows = 1, frames * rows
        if frames < rows:
            for i in range(frames):
                self.compute(
                    rows_at(from_row(a, i).data, self.a.stride), rows_at(from_row(b, i).data, self.b.stride),
                    rows_at(from_row(out, i).data, self.out.stride), rows, chunk,
                )
        else:
            for i in range(rows):
                self.compute(
                    from_byte(a, i * self.a.stride), from_byte(b, i * self.b.stride),
                    from_byte(out, i * self.out.stride), frames, chunk,
                )


@cython.final
cdef class Product(Rowwise):
    """activation(a @ w + bias), where `w` has these matrices, all of one shape, along its diagonal."""

    cdef tuple matrices
    cdef Formula activation

    def __init__(self, a, Py_ssize_t out, tuple matrices not None, activation):
        cdef Matrix first = matrices[0]
        cdef Py_ssize_t width = len(matrices) * first.width
        self.connect(a, None, out, width, first.itemsize, first.depth * width)
        self.matrices, self.activation, self.staging_size = matrices, formula_of(activation), first.staging_size
        self.weights_size = len(matrices) * first.size

    cdef void compute(self, Rows a, Rows b, Rows out, Py_ssize_t count, Chunk* chunk) noexcept nogil:
        cdef Py_ssize_t group
        cdef PyObject* matrix
        for group in range(length_of(<PyObject*>self.matrices)):
            matrix = item_of(<PyObject*>self.matrices, group)
            (<Matrix>matrix).multiply(
                from_byte(a, group * (<Matrix>matrix).depth * self.itemsize), count,
                from_byte(out, group * (<Matrix>matrix).width * self.itemsize), &chunk.work,
            )
        if self.activation.function != Function.IDENTITY:
            self.kernels.apply(&self.activation, out, True, no_rows(), False, out, count, self.width)


@cython.final
cdef class PairProduct(Rowwise):
    """a @ b where neither is a weight. A row of each operand is a whole matrix."""

    cdef Py_ssize_t m, k, n
    cdef GemmFunction gemm

    def __init__(self, a, b, Py_ssize_t out, Py_ssize_t depth, Py_ssize_t itemsize):
        self.m, self.k, self.n = a.width // depth, depth, b.width // depth
        self.connect(a, b, out, self.m * self.n, itemsize, self.m * self.k * self.n)
        if BLAS_ONLY or itemsize == 8:
            self.gemm = blas_gemm()
        else:
            self.spare_size = packed_size(self.kernels, depth, self.n)

    cdef void compute(self, Rows a, Rows b, Rows out, Py_ssize_t count, Chunk* chunk) noexcept nogil:
        cdef Packed packed = Packed(chunk.work.spare, self.k, self.n, NULL, NULL)
        cdef Gemm job
        cdef Rows left, right, result
        cdef Py_ssize_t i
        for i in range(count):
            left = rows_at(from_row(a, i).data, self.k * self.itemsize)
            right = rows_at(from_row(b, i).data, self.n * self.itemsize)
            result = rows_at(from_row(out, i).data, self.n * self.itemsize)
            if self.gemm:
                job = Gemm(self.itemsize, self.m, self.n, self.k, Factor(left, 0), Factor(right, 0), result, False)
                self.gemm(&job)
            else:
                self.kernels.pack(&packed, right, self.itemsize)
                self.kernels.product(&packed, left, self.m, no_rows(), result, 0, NULL)


@cython.final
cdef class Elementwise(Rowwise):
    cdef Formula formula

    def __init__(self, a, b, Py_ssize_t out, formula, Py_ssize_t itemsize):
        self.connect(a, b, out, a.width, itemsize, 4 * a.width)
        self.formula = formula_of(formula)

    cdef void compute(self, Rows a, Rows b, Rows out, Py_ssize_t count, Chunk* chunk) noexcept nogil:
        self.kernels.apply(&self.formula, a, self.a.varies, b, self.b.varies, out, count, self.width)


@cython.final
cdef class Chain(Rowwise):
    """The gradient b, taken back through an activation whose argument was a."""

    cdef Formula formula

    def __init__(self, a, b, Py_ssize_t out, formula, Py_ssize_t itemsize):
        self.connect(a, b, out, a.width, itemsize, 16 * a.width)
        self.formula = formula_of(formula)

    cdef void compute(self, Rows a, Rows b, Rows out, Py_ssize_t count, Chunk* chunk) noexcept nogil:
        self.kernels.chain(&self.formula, a, b, out, count, self.width)


@cython.final
cdef class Reduce(Rowwise):
    """Folds each row, seen as (terms, width), over its terms."""

    cdef Reduction reduction
    cdef Py_ssize_t terms
    cdef double scale
    cdef cnp.ndarray weights
    cdef const char* weight_data

    def __init__(
        self, a, Py_ssize_t out, Reduction reduction, Py_ssize_t terms, double scale, cnp.ndarray weights,
        Py_ssize_t itemsize,
    ):
        self.connect(a, None, out, a.width // terms, itemsize, 4 * a.width)
        self.reduction, self.terms, self.scale, self.weights = reduction, terms, scale, weights
        if weights is not None:
            self.weight_data = cnp.PyArray_BYTES(weights)

    cdef void compute(self, Rows a, Rows b, Rows out, Py_ssize_t count, Chunk* chunk) noexcept nogil:
        self.kernels.reduce(self.reduction, a, self.weight_data, self.scale, out, count, self.terms, self.width)


@cython.final
cdef class Lookup(Rowwise):
    """Each row of `b` is a table, of which `a` chooses an entry. With `wraps`, a negative index counts from the end."""

    cdef Py_ssize_t lowest, count
    cdef int failure

    def __init__(self, a, b, Py_ssize_t out, Py_ssize_t width, bint wraps, int failure, Py_ssize_t itemsize):
        self.connect(a, b, out, width, itemsize, 4 * width)
        self.count, self.failure = b.width // width, failure
        self.lowest = -self.count if wraps else 0

    cdef void compute(self, Rows a, Rows b, Rows out, Py_ssize_t count, Chunk* chunk) noexcept nogil:
        cdef Py_ssize_t i
        cdef double index
        for i in range(count):
            index = number_at(from_row(a, i).data, self.itemsize)
            if not (self.lowest <= index < self.count and index == <Py_ssize_t>index):
                chunk.failed, index = self.failure, 0
            if index < 0:
                index += self.count
            self.kernels.copy(
                from_byte(from_row(b, i), <Py_ssize_t>index * self.width * self.itemsize), from_row(out, i),
                1, self.width,
            )


@cython.final
cdef class Exact(Rowwise):
    """Passes whole numbers on, and fails on one so large that it may have been rounded."""

    cdef int failure

    def __init__(self, a, Py_ssize_t out, int failure, Py_ssize_t itemsize):
        self.connect(a, None, out, a.width, itemsize, 16 * a.width)
        self.failure = failure

    cdef void compute(self, Rows a, Rows b, Rows out, Py_ssize_t count, Chunk* chunk) noexcept nogil:
        cdef Py_ssize_t i, j
        cdef double limit = 2.0 ** 24 if self.itemsize == 4 else 2.0 ** 53
        for i in range(count):
            for j in range(self.width):
                if not -limit < number_at(from_row(a, i).data + j * self.itemsize, self.itemsize) < limit:
                    chunk.failed = self.failure
        self.kernels.copy(a, out, count, self.width)


@cython.final
cdef class Copy(Step):
    """Moves elements of one value into another. Several of these may fill one value between them."""

    cdef Py_ssize_t source, out
    cdef const int32_t[:, ::1] runs, singles
    cdef Moves moves

    @cython.boundscheck(False)  # the address of an empty table is never read
    def __init__(
        self, Py_ssize_t source, Py_ssize_t out, const int32_t[:, ::1] runs not None,
        const int32_t[:, ::1] singles not None, Py_ssize_t itemsize,
    ):
        self.setup(itemsize, 64 * runs.shape[0] + 16 * singles.shape[0])
        self.source, self.out, self.runs, self.singles = source, out, runs, singles
        self.moves = Moves(&runs[0, 0], &singles[0, 0], runs.shape[0], singles.shape[0])

    cdef void run(self, Chunk* chunk) noexcept nogil:
        cdef Py_ssize_t frames = chunk.steps * chunk.rows * self.slots
        self.kernels.rearrange(&self.moves, chunk.values[self.source], chunk.values[self.out], frames)
