from cpython.pythread cimport PyThread_type_lock

from rnnstream.engine.core.structs cimport Scratch


cdef extern from "pythread.h" nogil:
    bint acquire_within "PyThread_acquire_lock_timed"(PyThread_type_lock lock, long long microseconds, int on_signal)


ctypedef void (*Task)(void* job, Py_ssize_t index, Scratch* scratch) noexcept nogil

cdef Py_ssize_t useful_threads(Py_ssize_t threads, double work) noexcept
cdef int run_tasks(
    Task task, void* job, Py_ssize_t count, Py_ssize_t threads, double work, Py_ssize_t scratch_size, bint watched
) except -1
