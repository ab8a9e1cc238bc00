from rnnstream.engine.core.structs cimport Watch


cdef enum:
    # Multiply-adds, from 1 to 500 ms of them. A shorter call is not watched, and pays nothing.
    WORTH_WATCHING = 100000000


cdef bint on_main_thread() noexcept
cdef Watch new_watch(int* stopped, bint answers) noexcept nogil


cdef inline bint needs_watching(double work) noexcept:
    return work >= WORTH_WATCHING and on_main_thread()
