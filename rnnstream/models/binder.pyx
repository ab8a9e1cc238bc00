"""The one place where a caller's arrays are checked and bound to a plan: for `run`, streams and pools."""
import numpy as np

from rnnstream.common.arrays import as_lengths, as_mask, by_name

cimport cython

from rnnstream.engine.plan cimport MOST_SEQUENCES, flags_of
from rnnstream.engine.core.sequence cimport Element, new_call, strided
from rnnstream.kernels.structs cimport rows_at
from rnnstream.models.arrangement cimport Arrangement, arrange
from rnnstream.models.frames cimport NO_AXIS, Axes

cnp.import_array()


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


cdef inline Axes leading_axes(bint has_time, bint has_batch) noexcept:
    return Axes(0 if has_time else NO_AXIS, has_time if has_batch else NO_AXIS)


cdef tuple frames_of(list ports, str argument, bint named, dtype, list slots):
    return tuple([
        Frame(port, f"{argument}[{port.name!r}]" if named else argument, dtype, slots[port.value] if slots else 1)
        for port in ports
    ])


@cython.final
cdef class Binder:
    """One for each plan. Without a plan it can only `arrange`. `slots` are those of each value, for a stream."""

    def __init__(self, graph, dtype, Plan plan=None, layout=None, list slots=None):
        if len(graph.inputs + graph.outputs) > MOST_SEQUENCES:
            raise ValueError(f"It has {len(graph.inputs + graph.outputs)} ports; the limit is {<int>MOST_SEQUENCES}.")
        self.plan, self.layout, self.dtype = plan, layout, dtype
        self.input_ports = [port.name for port in graph.inputs]
        self.output_ports = [port.name for port in graph.outputs]
        self.given_ports = [port.name for port in graph.given]
        self.inputs = frames_of(graph.inputs, "x", len(graph.inputs + graph.given) > 1, dtype, slots)
        self.outputs = frames_of(graph.outputs, "out", len(graph.outputs) > 1, dtype, slots)
        self.single_ports, self.hop = len(self.inputs) == len(self.outputs) == 1, (<Frame>self.inputs[0]).slots
        self.resamples = any([(<Frame>frame).slots > 1 for frame in self.inputs + self.outputs])

    def arrange(self, x, layout, str default_layout):
        """Return where `run`'s arrays have their axes, the array for each sequence, and the other inputs by name."""
        cdef list arrays = by_name("x", x, self.input_ports + self.given_ports)
        arrays[0] = (<Frame>self.inputs[0]).readable(arrays[0])
        given = dict(zip(self.given_ports, arrays[len(self.inputs):]))
        return arrange(self.inputs[0], arrays[0], layout, default_layout), arrays[:len(self.inputs)], given

    def run(self, x, state, max_ts_length, mask, resets, layout, str default_layout, Py_ssize_t threads):
        """For a plan with one frame for each step. Return the outputs, the final lines, and whether it was a batch."""
        cdef Sequence sequences[MOST_SEQUENCES]
        cdef Arrangement where
        cdef Frame frame
        cdef list arrays
        cdef Py_ssize_t index
        if len(self.inputs) == 1 and not self.given_ports and cnp.PyArray_CheckExact(x):
            arrays, given = [(<Frame>self.inputs[0]).readable(x)], None
            where = arrange(self.inputs[0], arrays[0], layout, default_layout)
        else:
            where, arrays, given = self.arrange(x, layout, default_layout)
        for index, frame in enumerate(self.inputs):
            x = frame.readable(arrays[index])
            arrays[index] = frame.read(x, where.axes_of(frame), where.steps, where.rows, &sequences[index])
            if arrays[index] is None:
                where.view(frame, x, where.steps)  # which says what is wrong
        cdef list results = [
            frame.write(None, where.axes_of(frame), where.steps, where.rows, True, &sequences[index])
            for index, frame in enumerate(self.outputs, len(arrays))
        ]
        cdef cnp.ndarray lines = self.layout.pack(state, where.batch, given)
        lengths = None if max_ts_length is None else as_lengths(max_ts_length, where.steps, where.rows)
        mask = None if mask is None else where.mask(mask)
        cdef Call call = new_call(where.steps, where.rows, sequences, rows_at(lines.data, lines.strides[0]))
        call.lengths, call.mask = <const Py_ssize_t*>flags_of(lengths), flags_of(mask)
        if resets is not None:
            resets = self.layout.frames_with_resets(where.mask(resets, "resets"))
            call.resets, call.initial = flags_of(resets), cnp.PyArray_BYTES(self.layout.initial)
        self.plan.run_bound(&call, threads)
        y = results[0] if len(results) == 1 else dict(zip(self.output_ports, results))
        return y, lines, where.batch is not None

    cdef cnp.ndarray read(self, Frame frame, x, Sequence* sequence, Py_ssize_t* steps, Py_ssize_t rows):
        """A stream's input. Return the array that must outlive the call."""
        cdef cnp.ndarray given = frame.readable(x)
        cdef bint has_time = steps[0] != ONE_FRAME
        cdef Py_ssize_t length = given.shape[0] if steps[0] == ANY_STEPS and given.ndim else steps[0]
        cdef cnp.ndarray array = frame.read(given, leading_axes(has_time, rows != UNBATCHED), length, rows, sequence)
        if array is None and rows == 1:
            array = frame.read(given, leading_axes(has_time, False), length, rows, sequence)
        if array is None:
            wanted = str(frame.shape_for(leading_axes(has_time, rows != UNBATCHED), steps[0], rows, False))
            hint = ""
            if not has_time and frame.describe(given, leading_axes(True, rows != UNBATCHED), sequence):
                hint = " Use process() for several frames, or stream(batch=) for several streams."
            wanted = wanted.replace(str(<int>ANY_STEPS), "steps")
            raise ValueError(f"{frame.label} must have shape {wanted}, got {np.shape(given)}.{hint}")
        if self.resamples and not has_time:
            raise ValueError("This model changes the number of steps, so it has no single step. Use process().")
        if self.resamples and length % self.hop:
            raise ValueError(f"{frame.label} must have a multiple of the model's hop, {self.hop} steps, got {length}.")
        steps[0] = length
        return array

    cdef cnp.ndarray output(self, Frame frame, out, Sequence* sequence, Py_ssize_t steps, Py_ssize_t rows):
        cdef Axes axes = leading_axes(steps != ONE_FRAME, rows != UNBATCHED)
        if self.resamples:
            steps = steps // self.hop * frame.slots
        return frame.write(out, axes, steps, rows, False, sequence)

    cdef object advance(
        self, Call* call, x, out, Py_ssize_t steps, Py_ssize_t rows, max_ts_length, mask, resets, Py_ssize_t threads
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
            xs, held, result = by_name("x", x, self.input_ports), [], {}
            outs = [None] * len(self.outputs) if out is None else by_name("out", out, self.output_ports)
            for index in range(n_inputs):
                held.append(self.read(self.inputs[index], xs[index], &sequences[index], &steps, rows))
            for index, name in enumerate(self.output_ports):
                written = self.output(self.outputs[index], outs[index], &sequences[n_inputs + index], steps, rows)
                if out is not None and any([may_overlap(other, written) for other in [*held, *result.values()]]):
                    raise ValueError(f"out[{name!r}] shares memory with another argument.")
                result[name] = written
            if len(result) == 1:
                result = written
        call.sequences = sequences
        call.steps, call.rows = 1 if steps == ONE_FRAME else steps, 1 if rows == UNBATCHED else rows
        if max_ts_length is not None or mask is not None:
            max_ts_length, mask = self.limit(call, rows != UNBATCHED, max_ts_length, mask)
        if resets is not None:
            resets = as_mask(resets, tuple([call.steps, call.rows][:1 + (rows != UNBATCHED)]), "resets")
            resets = self.layout.frames_with_resets(resets)
            call.resets, call.initial = flags_of(resets), cnp.PyArray_BYTES(self.layout.initial)
        if self.resamples:
            call.steps //= self.hop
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
        cdef Py_ssize_t row, index, size, n_inputs = len(self.inputs), item = self.plan.core.itemsize
        cdef list held = [], results = []
        for row, chunk in enumerate(chunks):
            xs = [chunk] if n_inputs == 1 and cnp.PyArray_CheckExact(chunk) else by_name("x", chunk, self.input_ports)
            lengths[row] = ANY_STEPS
            for index, x in enumerate(xs):
                x = (<Frame>frames[index]).readable(x)
                if (<cnp.ndarray>x).ndim == 1 and not len(x):
                    x = np.empty((0, *(<Frame>frames[index]).port.shape))
                array = self.read(frames[index], x, &own, &lengths[row], UNBATCHED)
                if own.element != item or not cnp.PyArray_IS_C_CONTIGUOUS(array):
                    array = np.ascontiguousarray(array, self.dtype)
                held.append(array)
                starts[index * rows + row] = array.data
            for index in range(n_inputs, len(frames)):
                held.append(self.output(frames[index], None, &own, lengths[row], UNBATCHED))
                starts[index * rows + row] = own.data
            ys = held[len(held) - len(self.outputs):]
            results.append(ys[0] if len(ys) == 1 else dict(zip(self.output_ports, ys)))
            lengths[row] //= self.hop
            call.steps = max(call.steps, lengths[row])
        for index in range(len(frames)):
            size = (<Frame>frames[index]).size * (<Frame>frames[index]).slots
            sequences[index] = strided(NULL, size * item, 0, item, <Element>item)
            sequences[index].starts = starts + index * rows
        call.sequences, call.rows, call.lengths = sequences, rows, lengths
        self.plan.execute(call, threads)
        return results

    cdef tuple limit(self, Call* call, bint batched, max_ts_length, mask):
        """Put the lengths and the mask into `call`, and return the arrays that must outlive it."""
        if max_ts_length is not None:
            max_ts_length = as_lengths(max_ts_length, call.steps, call.rows)
            if self.hop > 1:
                max_ts_length, remainders = np.divmod(max_ts_length, self.hop)
                if remainders.any():
                    raise ValueError(f"In a stream, max_ts_length must be a multiple of the model's hop, {self.hop}.")
            call.lengths = <Py_ssize_t*>cnp.PyArray_DATA(max_ts_length)
        if mask is not None:
            if self.hop > 1:
                raise ValueError(f"A stream with a hop of {self.hop} takes no mask. Leave the masked steps out.")
            mask = np.ascontiguousarray(as_mask(mask, tuple([call.steps, call.rows][:1 + batched])))
            call.mask = flags_of(mask)
        return max_ts_length, mask
