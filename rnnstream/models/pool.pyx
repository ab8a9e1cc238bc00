"""Many streams that come and go, advanced together."""
import os

import numpy as np

from rnnstream.common.arrays import as_count, as_numbers
from rnnstream.models.padded import flush

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Free, PyMem_Malloc, PyMem_Realloc
from libc.stdint cimport int64_t, uint32_t
from libc.string cimport memcpy

from rnnstream.engine.core.sequence cimport Call, new_call
from rnnstream.kernels.structs cimport no_rows, release, try_claim
from rnnstream.models.binder cimport ANY_STEPS, ONE_FRAME, Binder

cnp.import_array()

cdef enum:
    GENERATIONS = 1 << 30
    CHUNKS = -3  # for `steps`: each row has its own


cdef struct Slot:
    # A handle is generation << 32 | slot, so an old one does not reach the slot's next stream.
    char* state  # NULL if the slot is free
    uint32_t generation
    uint32_t link  # if free, the next free slot; if not, whether the call in hand has named it


cdef const char* state_before(const Call* call, const char* state) noexcept:
    cdef Py_ssize_t row
    for row in range(call.rows):
        if call.lines[row] == state:
            return call.saved.data + row * call.saved.stride
    return state


@cython.final
cdef class Pool:
    """Made by `Model.pool`. A handle is an integer. One thread may use a pool at a time."""

    cdef Binder binder  # first, as in a stream
    cdef readonly object model
    cdef Call* call  # the one under way
    cdef Slot* slots
    cdef char** lines  # the state of each row of the call in hand
    cdef Py_ssize_t capacity, first_free, count, lines_capacity, state_bytes, threads
    cdef uint32_t first_generation
    cdef int busy

    def __cinit__(self, model, Binder binder not None, threads):
        self.model, self.binder, self.threads = model, binder, as_count("threads", threads)
        self.state_bytes = binder.plan.core.state_size * binder.plan.core.itemsize
        # Random, so that another pool's handle is an error too.
        self.first_generation = int.from_bytes(os.urandom(4)) % (GENERATIONS // 2) + 1

    def __dealloc__(self):
        for index in range(self.capacity):
            PyMem_Free(self.slots[index].state)
        PyMem_Free(self.slots)
        PyMem_Free(self.lines)

    def __len__(self):
        return self.count

    def __contains__(self, handle):
        return isinstance(handle, (int, np.integer)) and 0 <= handle < 2 ** 62 and self.slot_of(handle) != NULL

    def open(self, state=None, *, given=None):
        """Start a stream from `state`, or from the model's initial state, and return its handle."""
        cdef cnp.ndarray line = self.binder.layout.pack(state, None, given)
        cdef Py_ssize_t index
        cdef Slot* slot
        self.claim()
        try:
            if self.first_free == self.capacity:
                self.grow()
            index, slot = self.first_free, &self.slots[self.first_free]
            slot.state = <char*>PyMem_Malloc(self.state_bytes)
            if not slot.state:
                raise MemoryError()
            memcpy(slot.state, line.data, self.state_bytes)
            self.first_free, slot.link = slot.link, False
            self.count += 1
            return <int64_t>slot.generation << 32 | index
        finally:
            release(&self.busy)

    def close(self, handles):
        """End one stream, or several."""
        cdef cnp.ndarray chosen = self.choose(handles)
        cdef Slot* slot
        for row in range(chosen.shape[0]):
            slot = self.slot_of((<int64_t*>chosen.data)[row])
            PyMem_Free(slot.state)
            slot[0] = Slot(NULL, (slot.generation + 1) % GENERATIONS, self.first_free)
            self.first_free = slot - self.slots
            self.count -= 1
        release(&self.busy)

    def step(self, handles, frames, out=None):
        """Advance these streams by one frame each. Row k of `frames` and of the result belongs to `handles[k]`."""
        if type(frames) is list and not frames:
            frames = np.empty((0, *self.binder.inputs[0].port.shape))
        return self.advance(handles, frames, out, ONE_FRAME, None, None, None)

    def process(self, handles, xs, max_ts_length=None, mask=None, out=None, resets=None):
        """Advance these streams by `xs`, which is (steps, len(handles), ...), as `Stream.process` does."""
        return self.advance(handles, xs, out, ANY_STEPS, max_ts_length, mask, resets)

    def process_chunks(self, handles, chunks):
        """Advance each stream by a chunk of its own length, and return a list of their outputs."""
        return self.advance(handles, list(chunks), None, CHUNKS, None, None, None)

    def get_state(self, handle):
        """Return a copy of one stream's state. Its `to_bytes` form can go to another process."""
        cdef cnp.ndarray line = np.empty_like(self.binder.layout.initial)
        if self.call and self.call.saved.data and handle in self:
            # A signal handler may run in the midst of a long call, and want to save the state.
            memcpy(line.data, state_before(self.call, self.slot_of(handle).state), self.state_bytes)
        else:
            self.choose([as_count("handle", handle, 0)])
            memcpy(line.data, self.lines[0], self.state_bytes)
            release(&self.busy)
        return self.binder.layout.unpack(line, False)

    def set_state(self, handle, state):
        self.overwrite([as_count("handle", handle, 0)], state, False)

    def reset(self, handles):
        """Return one stream, or several, to the model's initial state."""
        self.overwrite(handles, None, False)

    def flush(self, handles):
        """As `Stream.flush`, with row k of the result for `handles[k]`."""
        return self.overwrite(handles, None, True)

    def __repr__(self):
        return f"<Pool of {self.count} streams of {self.model!r}>"

    cdef object overwrite(self, handles, state, bint flushes):
        cdef Py_ssize_t row, rows = len(self.choose(handles))
        cdef cnp.ndarray lines
        try:
            lines = np.empty((rows, self.binder.plan.core.state_size), self.binder.dtype)
            for row in range(rows):
                memcpy(lines.data + row * self.state_bytes, self.lines[row], self.state_bytes)
            rest = flush(self.model._program, self.binder, lines.copy(), True, self.threads) if flushes else None
            lines = self.binder.layout.pack(state, None, earlier=lines)
            for row in range(rows):
                memcpy(self.lines[row], lines.data + row * self.state_bytes, self.state_bytes)
            return rest
        finally:
            release(&self.busy)

    cdef object advance(self, handles, x, out, Py_ssize_t steps, max_ts_length, mask, resets):
        cdef Py_ssize_t rows = len(self.choose(handles))
        cdef Call call = new_call(0, 0, NULL, no_rows())
        call.lines, self.call = self.lines, &call
        try:
            if steps == CHUNKS:
                return self.binder.advance_chunks(&call, x, rows, self.threads)
            return self.binder.advance(&call, x, out, steps, rows, max_ts_length, mask, resets, self.threads)
        finally:
            self.call = NULL
            release(&self.busy)

    cdef int claim(self) except -1:
        if not try_claim(&self.busy):
            raise RuntimeError("This pool is in use by another thread. Lock it, or give each thread a pool.")
        return 0

    cdef inline Slot* slot_of(self, int64_t handle) noexcept:
        cdef Py_ssize_t index = <uint32_t>handle
        if index < self.capacity and self.slots[index].state and self.slots[index].generation == handle >> 32:
            return &self.slots[index]
        return NULL

    cdef cnp.ndarray choose(self, handles):
        """Check the handles, point `lines` at their states, and claim the pool, which the caller must release."""
        cdef cnp.ndarray chosen = as_numbers("handles", handles)
        if chosen.ndim != 1 or cnp.PyArray_TYPE(chosen) != cnp.NPY_INT64 or not cnp.PyArray_ISCARRAY_RO(chosen):
            if chosen.ndim > 1 or (chosen.size and chosen.dtype.kind not in "iu"):
                raise TypeError(f"handles must be a list of the integers that open() returned, got {handles!r}.")
            chosen = chosen.astype(np.int64).reshape(-1)
        cdef const int64_t* numbers = <const int64_t*>chosen.data
        cdef Py_ssize_t row, good = 0, rows = chosen.shape[0]
        cdef Slot* slot = NULL
        cdef char** lines
        self.claim()
        if rows > self.lines_capacity:
            lines = <char**>PyMem_Realloc(self.lines, rows * sizeof(char*))
            if not lines:
                release(&self.busy)
                raise MemoryError()
            self.lines, self.lines_capacity = lines, rows
        while good < rows:
            slot = self.slot_of(numbers[good])
            if not slot or slot.link:
                break
            slot.link, self.lines[good] = True, slot.state
            good += 1
        for row in range(good):
            self.slot_of(numbers[row]).link = False
        if good < rows:
            release(&self.busy)
            raise ValueError(f"Handle {numbers[good]} {'is repeated' if slot else 'is closed, or not of this pool'}.")
        return chosen

    cdef int grow(self) except -1:
        cdef Py_ssize_t index, capacity = self.capacity + self.capacity // 8 + 64
        cdef Slot* slots = <Slot*>PyMem_Realloc(self.slots, capacity * sizeof(Slot)) if capacity < 2 ** 32 else NULL
        if not slots:
            raise MemoryError()
        for index in range(self.capacity, capacity):
            slots[index] = Slot(NULL, self.first_generation, index + 1)
        self.slots, self.capacity = slots, capacity
        return 0
