from libc.stdint cimport uint64_t


cdef enum:
    # Multiply-adds, from 1 to 500 ms of them. A shorter call is not watched, and pays nothing.
    WORTH_WATCHING = 100000000


cdef struct Watch:
    # One thread's part in answering Ctrl-C.
    int* stopped  # shared by the call's threads
    double credit  # work until the next look
    double answered  # when it last ran Python's signal handlers; infinite for a helper, which never does
    uint64_t float_mode  # the caller's own, for those handlers


cdef bint on_main_thread() noexcept
cdef Watch new_watch(int* stopped, bint answers) noexcept nogil
cdef bint look(Watch* watch) noexcept nogil


cdef inline bint needs_watching(double work) noexcept:
    return work >= WORTH_WATCHING and on_main_thread()


cdef inline bint interrupted(Watch* watch, double work) noexcept nogil:
    """Whether to give up, with `work` multiply-adds about to be done. `watch` may be NULL."""
    if not watch:
        return False
    watch.credit -= work
    return watch.credit < 0 and look(watch)
