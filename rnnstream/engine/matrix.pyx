"""A weight matrix behind one product interface, with two implementations: packed tiles and BLAS."""
import numpy as np

from rnnstream.kernels.table import BLAS_ONLY

cimport cython
cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer

from rnnstream.engine.gemm cimport Gemm
from rnnstream.kernels.table cimport from_byte, kernels_for, no_rows, rows_at

cnp.import_array()

cdef enum:
    ROUNDED_ROWS = 96  # the kernels' BLOCK
    # From this many rows on, packing a slice of a plain matrix and using it at once beats BLAS.
    FEWEST_ROWS_TO_PACK = 3
    SLICE = 64

cdef GemmFunction loaded_gemm = NULL


cdef GemmFunction blas_gemm() except NULL:
    global loaded_gemm
    if not loaded_gemm:
        from rnnstream.engine.blas import gemm_function
        loaded_gemm = <GemmFunction>PyCapsule_GetPointer(gemm_function, NULL)
    return loaded_gemm


cdef Py_ssize_t packed_size(const Kernels* kernels, Py_ssize_t depth, Py_ssize_t width) noexcept nogil:
    return depth * ((width + kernels.lanes - 1) // kernels.lanes * kernels.lanes) * kernels.itemsize


cdef bint worth_rounding(Py_ssize_t depth, Py_ssize_t width) noexcept:
    """Whether int16 repays the rounding of each input row."""
    return depth >= 32 and width >= 96 and depth * width >= 8192


cdef cnp.ndarray aligned_bytes(Py_ssize_t size):
    """Memory that starts on a cache line."""
    cdef cnp.ndarray memory = np.empty(size + 64, np.uint8)
    cdef cnp.npy_intp length = size
    aligned = cnp.PyArray_SimpleNewFromData(1, &length, cnp.NPY_UINT8, memory.data + (-<size_t>memory.data & 63))
    cnp.set_array_base(aligned, memory)
    return aligned


def round_to_int16(w):
    """Return the rows of `w` as int16 pairs in float32's clothing, each column's scale, and each row's gain.

    A row's gain moves its size over to the input, where it cancels the feature's units: inputs are then
    rounded by how much they matter. No element passes 32767, and no column's norm 2^16.
    """
    w = w.astype(np.float64)
    sizes = np.sqrt(np.mean(np.where(np.isfinite(w), w, 1) ** 2, axis=1))
    # Zeros follow, so that the kernel can load whole vectors.
    gains = aligned_bytes(4 * len(w) + 64).view(np.float32)
    gains[:len(w)], gains[len(w):] = sizes, 0
    w = np.pad(w / np.maximum(gains[:len(w), None], 1e-37), ((0, len(w) % 2), (0, 0)))
    scales = np.maximum(np.abs(w).max(0) / 32767, np.linalg.norm(w, axis=0) / (65500 - 0.5 * len(w) ** 0.5))
    scales = np.maximum(scales, 1e-37).astype(np.float32)
    with np.errstate(invalid="ignore"):
        rounded = np.rint(np.clip(w / scales, -32767, 32767)).astype(np.int16)
    return np.stack([rounded[0::2], rounded[1::2]], -1).view(np.float32)[..., 0], scales, gains


@cython.final
cdef class Matrix:
    """`w` is [depth, width], aligned, float32 or float64; `bias` is contiguous and of the same type.

    `form` is "packed", "int16" or "plain". A plain matrix reads `w` in place at every call
    where it can, so it sees later changes. The bias is always read in place.
    """

    def __init__(self, cnp.ndarray w not None, cnp.ndarray bias, str form):
        cdef cnp.ndarray scales = None, gains = None, memory
        self.depth, self.width, self.itemsize = w.shape[0], w.shape[1], cnp.PyArray_ITEMSIZE(w)
        self.kernels = kernels_for(self.itemsize)
        self.bias = no_rows() if bias is None else rows_at(cnp.PyArray_BYTES(bias), 0)
        if form == "plain" or BLAS_ONLY or self.itemsize == 8:
            self.gemm = blas_gemm()
            self.plain.transposed = w.strides[0] == self.itemsize and w.strides[1] >= self.depth * self.itemsize
            if not (self.plain.transposed or w.strides[1] == self.itemsize <= w.strides[0] // self.width):
                w = w.copy()
            self.plain.lines = rows_at(cnp.PyArray_BYTES(w), w.strides[self.plain.transposed])
            self.owned = (w, bias)
            if self.itemsize == 4 and not BLAS_ONLY:
                self.staging_size = packed_size(self.kernels, self.depth, SLICE)
            return
        if form == "int16" and worth_rounding(self.depth, self.width):
            w, scales, gains = round_to_int16(w)
            self.packed.scales, self.packed.gains = scales.data, gains.data
            self.staging_size = ROUNDED_ROWS * 2 * (self.depth + self.kernels.lanes)
        self.packed.depth, self.packed.width = w.shape[0], self.width
        self.size = packed_size(self.kernels, w.shape[0], self.width)
        memory = aligned_bytes(self.size)
        self.packed.data = memory.data
        self.kernels.pack(&self.packed, rows_at(cnp.PyArray_BYTES(w), w.strides[0]), w.strides[1])
        self.packed.depth = self.depth
        self.owned = (memory, bias, scales, gains)

    cdef void multiply(self, Rows a, Py_ssize_t count, Rows out, const Workspace* work) noexcept nogil:
        """out = a @ w + bias."""
        self.add_product(a, count, self.bias, out, work)

    cdef void add_product(self, Rows a, Py_ssize_t count, Rows start, Rows out, const Workspace* work) noexcept nogil:
        """out = a @ w + start, where `start` may be absent, or `out` itself."""
        cdef Gemm job
        if not self.gemm:
            self.kernels.product(&self.packed, a, count, start, out, work.walk, work.staging)
            return
        if self.staging_size and count >= FEWEST_ROWS_TO_PACK:
            self.add_product_by_slices(a, count, start, out, work.staging)
            return
        if start.data and start.data != out.data:
            self.kernels.copy(start, out, count, self.width)
        job = Gemm(self.itemsize, count, self.width, self.depth, Factor(a, False), self.plain, out, start.data != NULL)
        self.gemm(&job)

    cdef void add_product_by_slices(self, Rows a, Py_ssize_t count, Rows start, Rows out, char* memory) noexcept nogil:
        cdef Py_ssize_t first, line = self.plain.lines.stride
        cdef Py_ssize_t column_stride = line if self.plain.transposed else self.itemsize
        cdef Rows source = rows_at(self.plain.lines.data, self.itemsize if self.plain.transposed else line)
        cdef Packed part
        for first from 0 <= first < self.width by SLICE:
            part = Packed(memory, self.depth, min(<Py_ssize_t>SLICE, self.width - first), NULL, NULL)
            self.kernels.pack(&part, from_byte(source, first * column_stride), column_stride)
            self.kernels.product(
                &part, a, count, from_byte(start, first * self.itemsize) if start.data else start,
                from_byte(out, first * self.itemsize), 0, NULL,
            )
