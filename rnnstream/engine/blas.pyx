"""Row-major products through SciPy's BLAS, in pieces too small for it to start its own threads.

Its threads spin after each call and can hang a fork. OpenBLAS has no setting for them that is private to a caller.
MKL, whose thresholds are unpublished, has one.
"""
import ctypes
import platform

import numpy as np
from scipy.linalg import cython_blas

from cpython.pycapsule cimport PyCapsule_New
from cython cimport floating
from scipy.linalg.cython_blas cimport dgemm, dgemv, sgemm, sgemv

from rnnstream.engine.core.gemm cimport Factor, Gemm
from rnnstream.engine.core.structs cimport Scratch, interrupted
from rnnstream.engine.signals cimport needs_watching
from rnnstream.engine.workers cimport run_tasks
from rnnstream.kernels.structs cimport from_byte, from_row, rows_at

cdef enum:
    # Below this many rows, gemm's fixed cost exceeds a gemv for each.
    FEWEST_GEMM_ROWS = 4
    CACHED_CALL = 32768  # weights that stay in cache from one row's gemv to the next
    MOST_ROWS = 256  # of the result, in one call
    MOST_ROWS_OF_GRADIENT = 72  # whose sums are long, and so are cut less often
    FEWEST_COLUMNS = 64
    BAND = 256  # columns of a weight gradient in one task
    SLAB = 1 << 22  # elements of its left factor between looks at the watch

# On x86-64, OpenBLAS goes parallel at 524,288 multiply-adds in gemm and 460,800 in gemv. On Neoverse cores it does
# from 125,000 in gemm, and from 24,964 in float32 gemv and 8,100 in float64 gemv.
cdef bint ARM = platform.machine() in ("aarch64", "arm64")
cdef Py_ssize_t LARGEST_GEMM = 122880 if ARM else 458752
cdef Py_ssize_t[2] LARGEST_GEMV = [24576 if ARM else 458752, 8064 if ARM else 458752]

ctypedef int (*ThreadSetter)(int threads) noexcept nogil
# It returns this thread's earlier setting.
cdef ThreadSetter set_mkl_threads = <ThreadSetter><size_t>(
    ctypes.cast(getattr(ctypes.CDLL(cython_blas.__file__), "MKL_Set_Num_Threads_Local", 0), ctypes.c_void_p).value or 0
)


cdef inline char* element(Factor f, Py_ssize_t row, Py_ssize_t column, Py_ssize_t itemsize) noexcept nogil:
    if f.transposed:
        row, column = column, row
    return f.lines.data + row * f.lines.stride + column * itemsize


cdef void call_blas(const Gemm* g, floating* c, char* a, char* b, int m, int n, int k, bint add) noexcept nogil:
    """BLAS is column-major, so it is asked for the transpose: c.T = b.T @ a.T."""
    cdef floating one = 1, beta = add
    cdef int unit = 1, size = sizeof(floating)
    # A single line may have any stride, but BLAS checks it all the same.
    cdef int lda = max(g.a.lines.stride // size, m if g.a.transposed else k)
    cdef int ldb = max(g.b.lines.stride // size, k if g.b.transposed else n)
    cdef int ldc = max(g.c.stride // size, n)
    cdef char a_op = c"T" if g.a.transposed else c"N", b_op = c"T" if g.b.transposed else c"N"
    cdef int* height = &k if g.b.transposed else &n
    cdef int* length = &n if g.b.transposed else &k
    cdef int* step = &lda if g.a.transposed else &unit
    if floating is float:
        if m == 1:
            sgemv(&b_op, height, length, &one, <float*>b, &ldb, <float*>a, step, &beta, c, &unit)
        else:
            sgemm(&b_op, &a_op, &n, &m, &k, &one, <float*>b, &ldb, <float*>a, &lda, &beta, c, &ldc)
    elif m == 1:
        dgemv(&b_op, height, length, &one, <double*>b, &ldb, <double*>a, step, &beta, c, &unit)
    else:
        dgemm(&b_op, &a_op, &n, &m, &k, &one, <double*>b, &ldb, <double*>a, &lda, &beta, c, &ldc)


cdef void gemm(const Gemm* g) noexcept nogil:
    """All three sizes are at least 1."""
    cdef Py_ssize_t most_rows = MOST_ROWS_OF_GRADIENT if g.a.transposed else MOST_ROWS
    cdef bint overlapping = not g.a.transposed and g.a.lines.stride < g.k * g.itemsize
    cdef Py_ssize_t i, j, k, rows = 1 if g.m < FEWEST_GEMM_ROWS or overlapping else min(g.m, most_rows)
    cdef bint rereads = rows == 1 < g.m
    cdef Py_ssize_t gemv = LARGEST_GEMV[g.itemsize == 8]
    cdef Py_ssize_t largest = min(gemv, <Py_ssize_t>CACHED_CALL) if rereads else gemv if rows == 1 else LARGEST_GEMM
    cdef Py_ssize_t columns = min(g.n, FEWEST_COLUMNS if rows > 1 else 32 if rereads and g.b.transposed else 4096)
    cdef Py_ssize_t depth = min(g.k, largest // (rows * columns), gemv // max(rows, columns))
    cdef char* a
    cdef char* b
    cdef char* c
    cdef int m_part, n_part, k_part, mkl_threads = set_mkl_threads(1) if set_mkl_threads else 0
    # A last piece of one row or one column goes to gemv, so every piece must fit its limit too.
    columns = min(g.n, min(largest // rows, gemv) // depth // 16 * 16) if columns < g.n else columns
    for k from 0 <= k < g.k by depth:
        for j from 0 <= j < g.n by columns:
            for i from 0 <= i < g.m by rows:
                a, b = element(g.a, i, k, g.itemsize), element(g.b, k, j, g.itemsize)
                c = g.c.data + i * g.c.stride + j * g.itemsize
                m_part, n_part, k_part = min(rows, g.m - i), min(columns, g.n - j), min(depth, g.k - k)
                if g.itemsize == 4:
                    call_blas(g, <float*>c, a, b, m_part, n_part, k_part, g.accumulate or k > 0)
                else:
                    call_blas(g, <double*>c, a, b, m_part, n_part, k_part, g.accumulate or k > 0)
    if set_mkl_threads:
        set_mkl_threads(mkl_threads)


gemm_function = PyCapsule_New(<void*>gemm, NULL, NULL)


cdef void gemm_band(void* job, Py_ssize_t band, Scratch* scratch) noexcept nogil:
    cdef Gemm g = (<Gemm*>job)[0]
    g.b.lines, g.c = from_byte(g.b.lines, band * BAND * g.itemsize), from_byte(g.c, band * BAND * g.itemsize)
    g.n = min(g.n - band * BAND, <Py_ssize_t>BAND)
    cdef Py_ssize_t left = g.k
    while left and not interrupted(scratch.watch, <double>g.m * g.n * g.k):
        g.k = min(left, max(SLAB // g.m, 64))
        gemm(&g)
        g.a.lines, g.b.lines = from_row(g.a.lines, g.k), from_row(g.b.lines, g.k)
        g.accumulate, left = True, left - g.k


def outer_sum(a, b, out, Py_ssize_t threads):
    """Return a.T @ b, the shape of every weight gradient, in `out` if that is given. All rows must be contiguous."""
    out = np.empty((a.shape[1], b.shape[1]), a.dtype) if out is None else out
    if a.itemsize == 4:
        sum_products[float](a, b, out, threads)
    else:
        sum_products[double](a, b, out, threads)
    return out


cdef sum_products(const floating[:, :] a, const floating[:, :] b, floating[:, :] out, Py_ssize_t threads):
    cdef Gemm g
    g.itemsize, g.m, g.n, g.k = sizeof(floating), a.shape[1], b.shape[1], a.shape[0]
    if not g.k:
        out[:, :] = 0
        return
    g.a = Factor(rows_at(<char*>&a[0, 0], a.strides[0]), True)
    g.b = Factor(rows_at(<char*>&b[0, 0], b.strides[0]), False)
    g.c, g.accumulate = rows_at(<char*>&out[0, 0], out.strides[0]), False
    cdef double work = <double>g.m * g.n * g.k
    run_tasks(gemm_band, &g, (g.n + BAND - 1) // BAND, threads, work, 0, needs_watching(work))
