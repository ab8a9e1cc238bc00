from rnnstream.engine.core.structs cimport Scratch

ctypedef void (*Task)(void* job, Py_ssize_t index, Scratch* scratch) noexcept nogil

cdef Py_ssize_t useful_threads(Py_ssize_t threads, double work) noexcept
cdef int run_tasks(
    Task task, void* job, Py_ssize_t count, Py_ssize_t threads, double work, Py_ssize_t scratch_size, bint watched
) except -1
