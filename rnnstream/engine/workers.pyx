"""Where tasks run: on the caller's thread and on sleeping helpers, each with scratch and the float mode set.

Idle scratch blocks and helpers wait in two lists, which the GIL guards.
"""
import os

from cpython.exc cimport PyErr_CheckSignals
from cpython.mem cimport PyMem_RawFree, PyMem_RawMalloc
from cpython.pythread cimport (
    WAIT_LOCK, PyThread_acquire_lock, PyThread_allocate_lock, PyThread_release_lock, PyThread_start_new_thread,
    PyThread_type_lock
)

from rnnstream.engine.core.structs cimport Watch
from rnnstream.engine.signals cimport new_watch
from rnnstream.kernels.structs cimport FLUSH_SUBNORMALS, float_mode, set_float_mode, take_ticket


cdef enum:
    # In multiply-adds, about 50 microseconds' worth. Winning the GIL back from a busy thread takes
    # 5 ms, so shorter calls keep it.
    LONG_CALL = 2500000
    WORTH_A_THREAD = 8000000
    CACHE_LINE = 64


cdef struct Queue:
    Task task
    void* job
    Py_ssize_t count
    long next
    bint watched
    int stopped


cdef struct Helper:
    PyThread_type_lock start, done
    Queue* queue
    Scratch* scratch
    Helper* next


cdef Scratch* idle_scratch = NULL
cdef Helper* idle_helpers = NULL


cdef Scratch* new_scratch(Py_ssize_t size) except NULL:
    cdef Scratch* scratch = <Scratch*>PyMem_RawMalloc(sizeof(Scratch) + CACHE_LINE + size)
    if not scratch:
        raise MemoryError(f"Could not allocate {size} bytes of scratch.")
    scratch.data = <char*>((<size_t>(scratch + 1) + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE)
    scratch.size, scratch.backwards, scratch.watch = size, False, NULL
    return scratch


cdef inline Scratch* borrow_scratch(Py_ssize_t size) except NULL:
    global idle_scratch
    cdef Scratch* scratch = idle_scratch
    if scratch:
        idle_scratch = scratch.next
        if scratch.size >= size:
            return scratch
        PyMem_RawFree(scratch)
    return new_scratch(size)


cdef inline void return_scratch(Scratch* scratch) noexcept:
    global idle_scratch
    scratch.watch, scratch.next, idle_scratch = NULL, idle_scratch, scratch


cdef inline void drain(Queue* queue, Scratch* scratch, const bint shared) noexcept nogil:
    cdef Py_ssize_t index = take_ticket(&queue.next) if shared else 0
    mode = float_mode()
    set_float_mode(mode | FLUSH_SUBNORMALS)
    while index < queue.count:
        queue.task(queue.job, index, scratch)
        index = take_ticket(&queue.next) if shared else index + 1
    set_float_mode(mode)


cdef void serve(void* argument) noexcept nogil:
    cdef Helper* helper = <Helper*>argument
    cdef Watch watch
    while True:
        PyThread_acquire_lock(helper.start, WAIT_LOCK)
        watch = new_watch(&helper.queue.stopped, False)
        helper.scratch.watch = &watch if helper.queue.watched else NULL
        drain(helper.queue, helper.scratch, True)
        PyThread_release_lock(helper.done)


cdef Helper* hire_helper() except NULL:
    global idle_helpers
    cdef Helper* helper = idle_helpers
    if helper:
        idle_helpers = helper.next
        return helper
    helper = <Helper*>PyMem_RawMalloc(sizeof(Helper))
    if not helper:
        raise MemoryError("Could not allocate a thread.")
    helper.start, helper.done = PyThread_allocate_lock(), PyThread_allocate_lock()
    if not (helper.start and helper.done):
        raise MemoryError("Could not allocate a thread's locks.")
    PyThread_acquire_lock(helper.start, WAIT_LOCK)
    PyThread_acquire_lock(helper.done, WAIT_LOCK)
    if <long>PyThread_start_new_thread(serve, helper) == -1:
        raise RuntimeError("Could not start a thread.")
    return helper


def forget_helpers():
    """A forked child has none of its parent's threads."""
    global idle_helpers
    idle_helpers = NULL


if hasattr(os, "fork"):
    os.register_at_fork(after_in_child=forget_helpers)


cdef int share_tasks(Queue* queue, Scratch* scratch, Py_ssize_t helpers) except -1:
    global idle_helpers
    cdef Helper* team = NULL
    cdef Helper* helper
    cdef Watch watch = new_watch(&queue.stopped, queue.watched)
    scratch.watch = &watch if queue.watched else NULL
    try:
        for _ in range(helpers):
            helper = hire_helper()
            helper.next, helper.queue, helper.scratch, team = team, queue, NULL, helper
            helper.scratch = borrow_scratch(scratch.size)
        with nogil:
            helper = team
            while helper:
                PyThread_release_lock(helper.start)
                helper = helper.next
            drain(queue, scratch, True)
            helper = team
            while helper:
                while not acquire_within(helper.done, 50000 if queue.watched else -1, False):
                    watch.look(&watch)
                helper = helper.next
    finally:
        while team:
            helper, team = team, team.next
            helper.next, idle_helpers = idle_helpers, helper
            if helper.scratch:
                return_scratch(helper.scratch)
    return -1 if queue.stopped else 0


cdef Py_ssize_t useful_threads(Py_ssize_t threads, double work) noexcept:
    return 1 if threads == 1 else <Py_ssize_t>max(1.0, min(<double>threads, work / WORTH_A_THREAD))


cdef int run_tasks(
    Task task, void* job, Py_ssize_t count, Py_ssize_t threads, double work, Py_ssize_t scratch_size, bint watched
) except -1:
    """Call task(job, index, scratch) for each index below `count`. `work` is their multiply-adds in all.

    If they are `watched`, they may give up halfway, and this then raises what a signal handler did.
    """
    cdef Queue queue = Queue(task, job, count, 0, watched, False)
    cdef Scratch* scratch = borrow_scratch(scratch_size)
    threads = min(useful_threads(threads, work), count)
    try:
        if work < LONG_CALL:
            drain(&queue, scratch, False)
        else:
            share_tasks(&queue, scratch, threads - 1)
    finally:
        return_scratch(scratch)
    return PyErr_CheckSignals() if watched else 0
