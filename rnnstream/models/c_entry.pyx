"""A stream as the function pointers of `rnnstream.h`."""
import ctypes

import numpy as np

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_RawFree
from libc.stdint cimport uint8_t
from libc.string cimport memcpy

from rnnstream.engine.plan cimport MOST_SEQUENCES, Plan
from rnnstream.engine.sequence cimport FLOAT32, Call, Sequence, new_call, strided
from rnnstream.engine.workers cimport Scratch, new_scratch
from rnnstream.kernels.table cimport from_row, release, try_claim
from rnnstream.models.frames cimport Frame
from rnnstream.models.stream cimport Stream

cnp.import_array()


cdef extern from "rnnstream.h":
    enum:
        RNNSTREAM_OK
        RNNSTREAM_BUSY
        RNNSTREAM_BAD_INDEX
        RNNSTREAM_BAD_ARGUMENT

    ctypedef struct rnnstream_entry:
        int (*process)(void* context, const float* x, float* y, size_t steps) noexcept nogil
        int (*reset)(void* context) noexcept nogil
        void* context
        size_t input_size, output_size


cdef enum:
    STAGED_FLOATS = 4096  # of input, set aside at a time when the output is to overwrite it


cdef int process(void* context, const float* x, float* y, size_t steps) noexcept nogil:
    if not context or (steps and not (x and y)):
        return RNNSTREAM_BAD_ARGUMENT
    return (<CEntry>context).advance(x, y, steps)


cdef int reset(void* context) noexcept nogil:
    return (<CEntry>context).restart() if context else RNNSTREAM_BAD_ARGUMENT


@cython.final
cdef class CEntry:
    """Made by `Stream.c_entry`. It owns its scratch, and shares the stream's state."""

    cdef readonly Stream stream
    cdef Plan plan
    cdef rnnstream_entry entry
    cdef Scratch* scratch
    cdef Py_ssize_t rows, n_inputs, n_ports, staged_steps
    cdef Py_ssize_t[::1] sizes
    cdef float[::1] staged, backup
    cdef const float[:, ::1] initial
    cdef const uint8_t[::1] renewed

    def __cinit__(self, Stream stream not None):
        if stream.binder.dtype != np.float32:
            raise ValueError("The C entry takes float32 and int16 models. Float64 goes through BLAS, which may lock.")
        self.stream, self.plan, self.rows = stream, stream.binder.plan, len(stream.lines)
        sizes = [(<Frame>frame).size * (<Frame>frame).slots for frame in stream.binder.inputs + stream.binder.outputs]
        self.n_inputs, self.n_ports, self.sizes = len(stream.binder.inputs), len(sizes), np.array(sizes, np.intp)
        self.entry.process, self.entry.reset, self.entry.context = process, reset, <void*>self
        self.entry.input_size = self.rows * sum(sizes[:self.n_inputs])
        self.entry.output_size = self.rows * sum(sizes[self.n_inputs:])
        self.staged_steps = max(1, STAGED_FLOATS // (<Py_ssize_t>self.entry.input_size + 1))
        self.staged = np.zeros(self.staged_steps * self.entry.input_size + 1, np.float32)
        self.backup, self.initial = np.zeros(stream.lines.size + 1, np.float32), stream.binder.layout.initial
        self.renewed = stream.binder.layout.renewed.view(np.uint8)
        self.scratch = new_scratch(self.plan.scratch_size(1 << 30, self.rows))
        # Touching it now keeps page faults out of the first call.
        ctypes.memset(<size_t>self.scratch.data, 0, self.scratch.size)

    def __dealloc__(self):
        PyMem_RawFree(self.scratch)

    @property
    def address(self):
        """Of an `rnnstream_entry`."""
        return <size_t>&self.entry

    @property
    def function(self):
        """The address of the `rnnstream_process` function."""
        return <size_t>self.entry.process

    @property
    def context(self):
        return <size_t>self.entry.context

    @property
    def ctypes(self):
        """The function for ctypes and Numba: (context, address of x, address of y, steps) -> status."""
        pointer = ctypes.c_void_p
        function = ctypes.CFUNCTYPE(ctypes.c_int, pointer, pointer, pointer, ctypes.c_size_t)(self.function)
        function.entry = self  # which the context points to
        return function

    @property
    def input_size(self):
        return self.entry.input_size

    @property
    def output_size(self):
        return self.entry.output_size

    cdef int advance(self, const float* x, float* y, Py_ssize_t steps) noexcept nogil:
        cdef Py_ssize_t done, count, size = self.entry.input_size
        cdef bint failed = False, overlap = x < y + steps * self.entry.output_size and y < x + steps * size
        # In place, a bad index found late could not undo the blocks before it.
        if overlap and (x != y or size != <Py_ssize_t>self.entry.output_size or self.plan.may_fail):
            return RNNSTREAM_BAD_ARGUMENT
        if not try_claim(&self.stream.busy):
            return RNNSTREAM_BUSY
        if overlap:
            for done from 0 <= done < steps by self.staged_steps:
                count = min(self.staged_steps, steps - done)
                memcpy(&self.staged[0], x + done * size, count * size * sizeof(float))
                self.run(&self.staged[0], y + done * size, count)
        elif size:
            failed = self.run(x, y, steps)
        release(&self.stream.busy)
        return RNNSTREAM_BAD_INDEX if failed else RNNSTREAM_OK

    cdef bint run(self, const float* x, float* y, Py_ssize_t steps) noexcept nogil:
        cdef Sequence sequences[MOST_SEQUENCES]
        cdef Call call = new_call(steps, self.rows, sequences, self.stream.state_rows)
        cdef Py_ssize_t port, step_size = self.entry.input_size * sizeof(float)
        for port in range(self.n_ports):
            if port == self.n_inputs:
                x, step_size = y, self.entry.output_size * sizeof(float)
            sequences[port] = strided(<char*>x, step_size, step_size // self.rows, sizeof(float), FLOAT32)
            x += self.sizes[port]
        self.plan.run_alone(&call, self.scratch, <char*>&self.backup[0])
        return call.failed

    cdef int restart(self) noexcept nogil:
        cdef Py_ssize_t row, index
        if not try_claim(&self.stream.busy):
            return RNNSTREAM_BUSY
        for row in range(self.rows):
            for index in range(self.plan.state_size):
                if self.renewed[index]:
                    (<float*>from_row(self.stream.state_rows, row).data)[index] = self.initial[0, index]
        release(&self.stream.busy)
        return RNNSTREAM_OK
