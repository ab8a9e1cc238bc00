cimport numpy as cnp

from rnnstream.engine.gemm cimport Factor, GemmFunction
from rnnstream.engine.signals cimport Watch
from rnnstream.kernels.table cimport Kernels, Packed, Rows


cdef struct Workspace:
    char* spare  # private to the running step
    char* staging  # for an int16 product's left factor, or a slice of a plain matrix
    int walk
    Watch* watch


cdef class Matrix:
    cdef readonly Py_ssize_t depth, width, itemsize
    cdef readonly Py_ssize_t size, staging_size  # bytes
    cdef const Kernels* kernels
    cdef Packed packed
    cdef Factor plain
    cdef GemmFunction gemm  # NULL if packed
    cdef Rows bias
    cdef tuple owned

    cdef void multiply(self, Rows a, Py_ssize_t count, Rows out, const Workspace* work) noexcept nogil
    cdef void add_product(self, Rows a, Py_ssize_t count, Rows start, Rows out, const Workspace* work) noexcept nogil
    cdef void add_product_by_slices(self, Rows a, Py_ssize_t count, Rows start, Rows out, char* memory) noexcept nogil


cdef cnp.ndarray aligned_bytes(Py_ssize_t size)
cdef GemmFunction blas_gemm() except NULL
cdef Py_ssize_t packed_size(const Kernels* kernels, Py_ssize_t depth, Py_ssize_t width) noexcept nogil
