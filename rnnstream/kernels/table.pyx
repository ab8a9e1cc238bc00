"""Chooses the kernel build for this processor."""
import os
from importlib import import_module
from importlib.util import find_spec

from cpython.pycapsule cimport PyCapsule_GetPointer
from cython cimport floating


def available():
    """Return the instruction sets that are built and that this processor has, best first."""
    # "portable16" is the 16-lane code on any processor, which only test builds have.
    supported = {"avx512vnni": has_vnni(), "avx512": has_avx512(), "avx2": has_avx2(), "baseline": 1, "portable16": 1}
    return [name for name in supported if supported[name] and find_spec(f"{__package__}.{name}_float32")]


def choose(request):
    choices = available()
    if request in ("", "blas"):
        return choices[0]
    if request not in choices:
        raise ImportError(f"RNNSTREAM_KERNELS must be one of {[*choices, 'blas']} on this machine, got {request!r}.")
    return request


REQUEST = os.environ.get("RNNSTREAM_KERNELS", "").lower()
INSTRUCTION_SET = choose(REQUEST)
BLAS_ONLY = REQUEST == "blas"

cdef const Kernels* loaded[2]


cdef const Kernels* kernels_for(Py_ssize_t itemsize) except NULL:
    cdef bint double_precision = itemsize == 8
    if not loaded[double_precision]:
        name = INSTRUCTION_SET.removesuffix("vnni") if double_precision else INSTRUCTION_SET
        build = import_module(f"{__package__}.{name}_float{8 * itemsize}")
        loaded[double_precision] = <const Kernels*>PyCapsule_GetPointer(build.table, NULL)
    return loaded[double_precision]


def apply_in_place(Function function, double alpha, double beta, floating[::1] x, const floating[::1] second=None):
    """x = function(x, second), for constants. They are not empty, and of one length."""
    cdef Formula formula = Formula(function, alpha, beta)
    cdef Rows first = rows_at(<char*>&x[0], 0), other = no_rows() if second is None else rows_at(<char*>&second[0], 0)
    kernels_for(sizeof(floating)).apply(&formula, first, True, other, second is not None, first, 1, x.shape[0])


def multiply_adds(Py_ssize_t rounds):
    """Run float32 multiply-adds at the processor's peak rate, and return how many."""
    return kernels_for(4).multiply_adds(rounds)
