from rnnstream.engine.signals cimport Watch


cdef struct Scratch:
    char* data  # aligned to a cache line
    Py_ssize_t size
    bint backwards  # which way the next pass over the weights goes
    Watch* watch  # NULL in a call that is not watched
    Scratch* next


ctypedef void (*Task)(void* job, Py_ssize_t index, Scratch* scratch) noexcept nogil

cdef Scratch* new_scratch(Py_ssize_t size) except NULL
cdef Py_ssize_t useful_threads(Py_ssize_t threads, double work) noexcept
cdef int run_tasks(
    Task task, void* job, Py_ssize_t count, Py_ssize_t threads, double work, Py_ssize_t scratch_size, bint watched
) except -1
