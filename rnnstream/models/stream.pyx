"""The cell-step object: a model with its state kept from call to call."""
import numpy as np

from rnnstream.common.arrays import as_count, as_numbers
from rnnstream.models.padded import flush

cimport cython
from libc.string cimport memcpy

from rnnstream.engine.plan cimport aligned_bytes
from rnnstream.engine.core.sequence cimport new_call
from rnnstream.kernels.structs cimport release, rows_at, try_claim
from rnnstream.models.binder cimport ANY_STEPS, ONE_FRAME, UNBATCHED

cnp.import_array()


cdef cnp.ndarray aligned_copy(lines):
    copy = np.ndarray(lines.shape, lines.dtype, aligned_bytes(lines.nbytes))
    copy[...] = lines
    return copy


def chosen_rows(rows, count):
    """Return the indices that `reset(rows)` means."""
    rows = as_numbers("rows", rows)
    if rows.dtype == bool:
        if rows.shape != (count,):
            raise ValueError(f"rows as booleans must have shape ({count},), got {rows.shape}.")
        return np.flatnonzero(rows)
    if rows.ndim > 1 or (rows.size and rows.dtype.kind == "f"):
        raise TypeError(f"rows must be a list of indices or of booleans, got {rows.dtype} of shape {rows.shape}.")
    if rows.size and not (-count <= rows.min() and rows.max() < count):
        raise IndexError(f"rows must be indices into a batch of {count}, got {rows.tolist()}.")
    indices = rows.astype(np.intp).reshape(-1) % max(count, 1)
    if len(np.unique(indices)) < len(indices):
        raise ValueError(f"rows repeats an index: {rows.tolist()}. Integers are indices; a mask must be boolean.")
    return indices


@cython.final
cdef class Stream:
    """Made by `Model.stream`. One thread may use it at a time."""

    def __cinit__(self, model, Binder binder not None, batch, state, given, threads):
        self.model, self.binder, self.threads = model, binder, as_count("threads", threads)
        self.rows = UNBATCHED if batch is None else as_count("batch", batch, 0)
        self.lines = aligned_copy(binder.layout.pack(state, self.batch, given))
        self.state_rows = rows_at(self.lines.data, self.lines.strides[0])

    @property
    def batch(self):
        """The number of rows, or None if frames have no batch axis."""
        return None if self.rows == UNBATCHED else self.rows

    def step(self, x, out=None):
        """Advance by one frame and return the output, in `out` if that is given."""
        return self.advance(x, out, ONE_FRAME, None, None, None)

    def process(self, xs, max_ts_length=None, mask=None, out=None, resets=None):
        """Advance by the frames of `xs`, time first, and return an output for each.

        A row skips the frames from its `max_ts_length` on, and those where `mask` is False. Their outputs are zero.
        It starts afresh at those where `resets` is True.
        """
        return self.advance(xs, out, ANY_STEPS, max_ts_length, mask, resets)

    @property
    def state(self):
        """A copy of the state. Assign a `State` or a dict to replace it."""
        cdef cnp.ndarray lines
        if self.call and self.call.saved.data:
            # A signal handler may run in the midst of a long call, and want to save the state.
            lines = np.empty_like(self.lines)
            memcpy(lines.data, self.call.saved.data, cnp.PyArray_NBYTES(lines))
            return self.binder.layout.unpack(lines, self.rows != UNBATCHED)
        self.claim()
        try:
            return self.binder.layout.unpack(self.lines.copy(), self.rows != UNBATCHED)
        finally:
            release(&self.busy)

    @state.setter
    def state(self, state):
        self._overwrite(..., self.binder.layout.pack(state, self.batch, earlier=self.lines))

    def reset(self, rows=None):
        """Return to the model's initial state: all rows, those with these indices, or those marked True."""
        rows = ... if rows is None else chosen_rows(rows, len(self.lines))
        self._overwrite(rows, self.binder.layout.pack(None, None, earlier=self.lines[rows]))

    def flush(self):
        """End the sequence: return the outputs that were waiting for later steps, and start afresh."""
        self.claim()
        try:
            rest = flush(self.model._program, self.binder, self.lines.copy(), self.rows != UNBATCHED, self.threads)
            self.lines[...] = self.binder.layout.pack(None, None, earlier=self.lines)
            return rest
        finally:
            release(&self.busy)

    def c_entry(self):
        """Return function pointers through which C code can advance this stream without Python."""
        from rnnstream.models.c_entry import CEntry
        return CEntry(self)

    def _overwrite(self, rows, lines):
        self.claim()
        try:
            self.lines[rows] = lines
        finally:
            release(&self.busy)

    def __reduce__(self):
        return reopen, (self.model, self.batch, self.state, self.threads)

    def __repr__(self):
        return f"<Stream of {self.model!r}, batch={self.batch}>"

    cdef int claim(self) except -1:
        if not try_claim(&self.busy):
            raise RuntimeError("This stream is in use by another thread. Give each thread a stream of its own.")
        return 0

    cdef object advance(self, x, out, Py_ssize_t steps, max_ts_length, mask, resets):
        cdef Call call = new_call(0, 0, NULL, self.state_rows)
        self.claim()
        self.call = &call
        try:
            return self.binder.advance(&call, x, out, steps, self.rows, max_ts_length, mask, resets, self.threads)
        finally:
            self.call = NULL
            release(&self.busy)


def reopen(model, batch, state, threads):
    return model.stream(batch, state=state, threads=threads, carry=True, delayed=True)
