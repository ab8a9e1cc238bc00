# The interface to blas.pyx, which is reached through a pointer so that SciPy loads only when needed.
from rnnstream.kernels.structs cimport Rows


cdef struct Factor:
    # A matrix with contiguous rows or, if transposed, contiguous columns.
    Rows lines
    bint transposed


cdef struct Gemm:
    # c[m, n] = a[m, k] @ b[k, n], or += with `accumulate`.
    Py_ssize_t itemsize, m, n, k
    Factor a, b
    Rows c
    bint accumulate


ctypedef void (*GemmFunction)(const Gemm* job) noexcept nogil
