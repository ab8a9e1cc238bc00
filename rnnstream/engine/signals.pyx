"""Lets a long call answer Ctrl-C, by running Python's signal handlers ten times a second."""
import os
import threading

from cpython.pythread cimport PyThread_get_thread_ident
from cpython.time cimport time
from libc.math cimport INFINITY, fabs

from rnnstream.kernels.structs cimport float_mode, is_set, set_flag, set_float_mode


cdef extern from "Python.h":
    # Declared without its exception, which stays pending until the call has wound down.
    int run_handlers "PyErr_CheckSignals"()


# Winning the GIL back from a busy thread takes 5 ms.
cdef double PERIOD = 0.1
cdef double WORK_BETWEEN_LOOKS = 4e6
cdef unsigned long main_thread


def note_main_thread():
    """Python runs signal handlers there alone."""
    global main_thread
    main_thread = threading.main_thread().ident


note_main_thread()
if hasattr(os, "fork"):
    os.register_at_fork(after_in_child=note_main_thread)


cdef bint on_main_thread() noexcept:
    return <unsigned long>PyThread_get_thread_ident() == main_thread


cdef Watch new_watch(int* stopped, bint answers) noexcept nogil:
    return Watch(look, stopped, 0, time() if answers else INFINITY, float_mode())


cdef bint look(Watch* watch) noexcept nogil:
    if watch.answered < INFINITY and not is_set(watch.stopped) and fabs(time() - watch.answered) > PERIOD:
        mode = float_mode()
        set_float_mode(watch.float_mode)
        with gil:
            if run_handlers() < 0:
                set_flag(watch.stopped)
        set_float_mode(mode)
        watch.answered = time()
    if is_set(watch.stopped):
        return True
    watch.credit = WORK_BETWEEN_LOOKS
    return False
