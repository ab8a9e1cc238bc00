"""Checks the frames of a stream or pool and runs the plan on them.

This is the path of every frame, so it uses NumPy's C API: one memoryview costs more than a small step.
"""
import numpy as np

from rnnstream.common.arrays import as_lengths, as_mask, as_readable
from rnnstream.models.sequences import by_port

cimport cython
from libc.stdint cimport uint8_t

from rnnstream.engine.plan cimport MOST_SEQUENCES
from rnnstream.engine.sequence cimport FLOAT32, FLOAT64, INT64, Element, strided

cnp.import_array()


@cython.final
cdef class Frame:
    """The shape of one port's frames."""

    def __init__(self, str label, tuple shape):
        if len(shape) > MOST_AXES:
            raise ValueError(f"A frame may have at most {MOST_AXES} axes, got {shape}.")
        self.label, self.shape, self.ndim, self.size = label, shape, len(shape), 1
        for axis in range(self.ndim):
            self.dims[axis] = shape[axis]
            self.size *= self.dims[axis]

    cdef int full_shape(self, cnp.npy_intp* dims, Py_ssize_t steps, Py_ssize_t rows) noexcept:
        cdef int axis, lead = 0
        if steps != ONE_FRAME:
            dims[0], lead = steps, 1
        if rows != UNBATCHED:
            dims[lead] = rows
            lead += 1
        for axis in range(self.ndim):
            dims[lead + axis] = self.dims[axis]
        return lead + self.ndim

    cdef bint accepts(self, cnp.ndarray array, Py_ssize_t steps, Py_ssize_t rows) noexcept:
        """Axes of length 1 may be left out, except for time."""
        cdef cnp.npy_intp dims[MOST_AXES + 2]
        cdef int axis, given = 0, ndim = self.full_shape(dims, steps, rows)
        for axis in range(ndim):
            if given < array.ndim and array.shape[given] == dims[axis]:
                given += 1
            elif dims[axis] != 1 or (axis == 0 and steps != ONE_FRAME):
                return False
        return given == array.ndim

    cdef str wanted(self, Py_ssize_t steps, Py_ssize_t rows):
        lead = [] if steps == ONE_FRAME else ["steps" if steps == ANY_STEPS else steps]
        return str((*lead, *([] if rows == UNBATCHED else [rows]), *self.shape)).replace("'", "")


cdef inline int element_of(cnp.ndarray array) noexcept:
    cdef int typenum = cnp.PyArray_TYPE(array)
    if not cnp.PyArray_ISBEHAVED_RO(array):
        return 0
    return FLOAT32 if typenum == cnp.NPY_FLOAT32 else FLOAT64 if typenum == cnp.NPY_FLOAT64 else (
        INT64 if typenum == cnp.NPY_INT64 else 0
    )


cdef inline Sequence contiguous(cnp.ndarray array, int element, Py_ssize_t size, Py_ssize_t rows) noexcept:
    cdef Py_ssize_t item = 4 if element == FLOAT32 else 8
    return strided(cnp.PyArray_BYTES(array), max(rows, 1) * size * item, size * item, item, <Element>element)


cdef inline bint may_overlap(cnp.ndarray given, cnp.ndarray out) noexcept:
    """`out` is contiguous."""
    cdef char* low = cnp.PyArray_BYTES(given)
    cdef char* high = low + 1
    cdef Py_ssize_t reach
    cdef int axis
    for axis in range(given.ndim):
        reach = (given.shape[axis] - 1) * given.strides[axis]
        low, high = low + min(reach, 0), high + max(reach, 0)
    reach = cnp.PyArray_ITEMSIZE(out)
    for axis in range(out.ndim):
        reach *= out.shape[axis]
    return low < cnp.PyArray_BYTES(out) + reach and cnp.PyArray_BYTES(out) < high


@cython.final
cdef class Runner:
    """One for each model, shared by all its streams and pools."""

    def __init__(self, Plan plan not None, list inputs, list outputs, layout):
        self.plan, self.layout, self.dtype = plan, layout, layout.dtype
        self.input_ports, self.output_ports, self.typenum = inputs, outputs, layout.dtype.num
        self.inputs = tuple([Frame(f"x[{p.name!r}]" if len(inputs) > 1 else "x", p.shape) for p in inputs])
        self.outputs = tuple([Frame(f"out[{p.name!r}]" if len(outputs) > 1 else "out", p.shape) for p in outputs])
        self.single_ports = len(inputs) == len(outputs) == 1

    cdef cnp.ndarray read(self, Frame frame, x, Sequence* sequence, Py_ssize_t* steps, Py_ssize_t rows):
        """Describe `x` in `sequence`, and return the array that must outlive the call."""
        cdef int element = element_of(<cnp.ndarray>x) if cnp.PyArray_CheckExact(x) else 0
        if not element:
            x = as_readable(frame.label, x, self.dtype)
            if not element_of(<cnp.ndarray>x):
                x = x.astype(self.dtype)
            element = element_of(<cnp.ndarray>x)
        cdef cnp.ndarray array = <cnp.ndarray>x
        cdef Py_ssize_t length = array.shape[0] if steps[0] == ANY_STEPS and array.ndim else steps[0]
        if length == ANY_STEPS or not frame.accepts(array, length, rows):
            hint = ""
            if steps[0] == ONE_FRAME and array.ndim and frame.accepts(array, array.shape[0], rows):
                hint = " Use process() for several frames, or stream(batch=) for several streams."
            raise ValueError(f"{frame.label} must have shape {frame.wanted(steps[0], rows)}, got {x.shape}.{hint}")
        steps[0], sequence[0] = length, contiguous(array, element, frame.size, rows)
        if not cnp.PyArray_IS_C_CONTIGUOUS(array):
            array = np.asarray(array).reshape(max(length, 1), max(rows, 1), frame.size)
            sequence[0] = strided(array.data, array.strides[0], array.strides[1], array.strides[2], <Element>element)
        return array

    cdef cnp.ndarray output(self, Frame frame, out, Sequence* sequence, Py_ssize_t steps, Py_ssize_t rows):
        cdef cnp.npy_intp dims[MOST_AXES + 2]
        cdef int axis, ndim = frame.full_shape(dims, steps, rows)
        cdef bint exact
        if out is None:
            out = cnp.PyArray_SimpleNew(ndim, dims, self.typenum)
        elif not cnp.PyArray_Check(out):
            raise TypeError(f"{frame.label} must be a NumPy array, got {type(out).__name__}.")
        else:
            exact = (<cnp.ndarray>out).ndim == ndim and cnp.PyArray_TYPE(<cnp.ndarray>out) == self.typenum
            for axis in range(ndim):
                exact = exact and (<cnp.ndarray>out).shape[axis] == dims[axis]
            if not exact:
                raise ValueError(
                    f"{frame.label} must be {self.dtype} of shape {frame.wanted(steps, rows)}, "
                    f"got {out.dtype} of shape {out.shape}."
                )
            if not cnp.PyArray_ISCARRAY(<cnp.ndarray>out):
                raise ValueError(f"{frame.label} must be writable, aligned, C-contiguous and in native byte order.")
        sequence[0] = contiguous(<cnp.ndarray>out, self.plan.itemsize, frame.size, rows)
        return <cnp.ndarray>out

    cdef object advance(
        self, Call* call, x, out, Py_ssize_t steps, Py_ssize_t rows, max_ts_length, mask, Py_ssize_t threads
    ):
        """`call` brings the state; the rest of it is filled in here."""
        cdef Sequence sequences[MOST_SEQUENCES]
        cdef Py_ssize_t index, n_inputs = len(self.inputs)
        cdef cnp.ndarray given, written
        if self.single_ports and not (isinstance(x, dict) or isinstance(out, dict)):
            given = self.read(<Frame>self.inputs[0], x, &sequences[0], &steps, rows)
            result = written = self.output(<Frame>self.outputs[0], out, &sequences[1], steps, rows)
            if out is not None and may_overlap(given, written):
                given = self.read(<Frame>self.inputs[0], np.array(x), &sequences[0], &steps, rows)
        else:
            xs, held, result = by_port("x", x, self.input_ports), [], {}
            outs = [None] * len(self.outputs) if out is None else by_port("out", out, self.output_ports)
            for index in range(n_inputs):
                held.append(self.read(self.inputs[index], xs[index], &sequences[index], &steps, rows))
            for index, port in enumerate(self.output_ports):
                written = self.output(self.outputs[index], outs[index], &sequences[n_inputs + index], steps, rows)
                if out is not None and any([may_overlap(other, written) for other in [*held, *result.values()]]):
                    raise ValueError(f"out[{port.name!r}] shares memory with another argument.")
                result[port.name] = written
            if len(result) == 1:
                result = written
        call.sequences = sequences
        call.steps, call.rows = 1 if steps == ONE_FRAME else steps, 1 if rows == UNBATCHED else rows
        if max_ts_length is not None or mask is not None:
            max_ts_length, mask = self.limit(call, rows != UNBATCHED, max_ts_length, mask)
        self.plan.execute(call, threads)
        return result

    cdef list advance_chunks(self, Call* call, list chunks, Py_ssize_t rows, Py_ssize_t threads):
        """Each row reads its own array and writes a new one, so nothing is padded."""
        if len(chunks) != rows:
            raise ValueError(f"chunks must have one for each handle, {rows}, got {len(chunks)}.")
        cdef Sequence sequences[MOST_SEQUENCES]
        cdef Sequence own
        cdef tuple frames = self.inputs + self.outputs
        cdef cnp.ndarray array, table = np.empty((len(frames) + 1, rows), np.intp)
        cdef char** starts = <char**>table.data
        cdef Py_ssize_t* lengths = <Py_ssize_t*>table.data + len(frames) * rows
        cdef Py_ssize_t row, index, n_inputs = len(self.inputs), item = self.plan.itemsize
        cdef list held = [], results = []
        for row, chunk in enumerate(chunks):
            xs = [chunk] if n_inputs == 1 and cnp.PyArray_CheckExact(chunk) else by_port("x", chunk, self.input_ports)
            lengths[row] = ANY_STEPS
            for index, x in enumerate(xs):
                x = x if cnp.PyArray_CheckExact(x) else as_readable("x", x, self.dtype)
                if (<cnp.ndarray>x).ndim == 1 and not len(x):
                    x = np.empty((0, *(<Frame>frames[index]).shape))
                array = self.read(frames[index], x, &own, &lengths[row], UNBATCHED)
                if own.element != item or not cnp.PyArray_IS_C_CONTIGUOUS(array):
                    array = np.ascontiguousarray(array, self.dtype)
                held.append(array)
                starts[index * rows + row] = array.data
            for index in range(n_inputs, len(frames)):
                held.append(self.output(frames[index], None, &own, lengths[row], UNBATCHED))
                starts[index * rows + row] = own.data
            ys = held[len(held) - len(self.outputs):]
            results.append(ys[0] if len(ys) == 1 else {port.name: y for port, y in zip(self.output_ports, ys)})
            call.steps = max(call.steps, lengths[row])
        for index in range(len(frames)):
            sequences[index] = strided(NULL, (<Frame>frames[index]).size * item, 0, item, <Element>item)
            sequences[index].starts = starts + index * rows
        call.sequences, call.rows, call.lengths = sequences, rows, lengths
        self.plan.execute(call, threads)
        return results

    cdef tuple limit(self, Call* call, bint batched, max_ts_length, mask):
        """Put the lengths and the mask into `call`, and return the arrays that must outlive it."""
        if max_ts_length is not None:
            max_ts_length = as_lengths(max_ts_length, call.steps, call.rows)
            call.lengths = <Py_ssize_t*>cnp.PyArray_DATA(max_ts_length)
        if mask is not None:
            mask = np.ascontiguousarray(as_mask(mask, tuple([call.steps, call.rows][:1 + batched])))
            call.mask = <uint8_t*>cnp.PyArray_DATA(mask)
        return max_ts_length, mask
