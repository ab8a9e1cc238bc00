"""Chooses the kernel build for this processor."""
import os

from cython cimport floating

from rnnstream.kernels.structs cimport Formula, Function, Rows, no_rows, rows_at

include "builds.pxi"


def available():
    """Return the instruction sets that are built and that this processor has, best first."""
    return [name_of_build(build).decode() for build in range(N_BUILDS) if name_of_build(build)]


REQUEST = os.environ.get("RNNSTREAM_KERNELS", "").lower()
if REQUEST not in ("", "blas", *available()):
    raise ImportError(f"RNNSTREAM_KERNELS must be one of {[*available(), 'blas']} on this machine, got {REQUEST!r}.")
cdef int build = chosen_build(REQUEST.encode())
INSTRUCTION_SET = name_of_build(build).decode()
BLAS_ONLY = REQUEST == "blas"

cdef Kernels tables[2]
fill_float32(build, &tables[0])
fill_float64(build, &tables[1])


cdef const Kernels* kernels_for(Py_ssize_t itemsize) noexcept nogil:
    return &tables[itemsize == 8]


def apply_in_place(
    int function, double alpha, double beta, floating[::1] x, const floating[::1] second=None, bint chain=False
):
    """x = function(x, second) or, with `chain`, second * function'(x). They are not empty, and of one length."""
    cdef Formula formula = Formula(<Function>function, alpha, beta)
    cdef Rows first = rows_at(<char*>&x[0], 0), other = no_rows() if second is None else rows_at(<char*>&second[0], 0)
    if chain:
        kernels_for(sizeof(floating)).chain(&formula, first, other, first, 1, x.shape[0])
    else:
        kernels_for(sizeof(floating)).apply(&formula, first, True, other, second is not None, first, 1, x.shape[0])


def multiply_adds(Py_ssize_t rounds):
    """Run float32 multiply-adds at the processor's peak rate, and return how many."""
    return kernels_for(4).multiply_adds(rounds)
