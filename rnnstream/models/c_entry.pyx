"""A stream as the function pointers of `rnnstream.h`."""
import ctypes

import numpy as np

cimport cython
cimport numpy as cnp

from rnnstream.engine.core.structs cimport Flow
from rnnstream.engine.plan cimport advance_flow, open_flow, restart_flow
from rnnstream.models.stream cimport Stream

cnp.import_array()


cdef extern from "rnnstream.h":
    ctypedef struct rnnstream_entry:
        int (*process)(void* context, const float* x, float* y, size_t steps) noexcept nogil
        int (*reset)(void* context) noexcept nogil
        void* context
        size_t input_size, output_size


cdef int process(void* context, const float* x, float* y, size_t steps) noexcept nogil:
    return advance_flow(<Flow*>context, x, y, steps)


cdef int reset(void* context) noexcept nogil:
    return restart_flow(<Flow*>context)


@cython.final
cdef class CEntry:
    """Made by `Stream.c_entry`. It owns its scratch, and shares the stream's state."""

    cdef readonly Stream stream
    cdef rnnstream_entry entry
    cdef Flow flow
    cdef object memory

    def __cinit__(self, Stream stream not None):
        if stream.binder.dtype != np.float32:
            raise ValueError("The C entry takes float32 and rounded models. Float64 goes through BLAS, which may lock.")
        self.stream, self.memory = stream, open_flow(&self.flow, stream.binder.plan, len(stream.lines))
        self.flow.state, self.flow.busy = stream.state_rows, &stream.busy
        self.flow.initial = cnp.PyArray_BYTES(stream.binder.layout.initial)
        self.entry = rnnstream_entry(process, reset, &self.flow, self.flow.input_size, self.flow.output_size)

    @property
    def address(self):
        """Of an `rnnstream_entry`."""
        return <size_t>&self.entry

    @property
    def function(self):
        """The address of the entry's `process` function."""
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
