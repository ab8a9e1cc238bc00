"""Where the arrays of one call of `run` or `vjp` have time and the batch."""
import numpy as np

from rnnstream.common.arrays import as_mask, check_layout, time_first

cimport cython
cimport numpy as cnp

from rnnstream.engine.core.sequence cimport Sequence
from rnnstream.models.frames cimport LAST_AXIS, NO_AXIS

cnp.import_array()


cdef Arrangement arrange(Frame frame, x, layout, str default_layout):
    """From the first input, which is a batch in the layout, a batch as its source takes it, or one sequence."""
    cdef Arrangement found = Arrangement.__new__(Arrangement)
    cdef cnp.ndarray array = <cnp.ndarray>x
    cdef Sequence unused
    cdef str name = default_layout if layout is None else check_layout(layout)
    cdef Axes single = Axes(0, NO_AXIS)
    cdef Axes batched = Axes(0, 1) if name == "TNS" else Axes(1, 0) if name == "NTS" else Axes(LAST_AXIS, 0)
    cdef bint is_batch = frame.describe(array, batched, &unused)
    cdef bint has_own_layout = layout is None and name == ("TNS", "NTS", "NST")[min(max(frame.own.time, 0), 2)]
    found.as_in_source = has_own_layout and frame.own.time != NO_AXIS and array.ndim == frame.ndim + 1
    if found.as_in_source:
        found.axes = frame.own
    elif is_batch and array.ndim == frame.ndim + 2 - (frame.unit_axis != NO_AXIS):
        found.axes = batched
    elif frame.describe(array, single, &unused):
        found.axes = single
    elif is_batch and array.ndim > 2:
        # (T, N) is not taken for a batch of one-feature frames: it is likelier to have the wrong features.
        found.axes = batched
    else:
        sizes = {"T": ["steps"], "N": ["batch"], "S": list(map(str, frame.port.features))}
        many = ", ".join([size for letter in name for size in sizes[letter]])
        one = ", ".join(["steps", *map(str, frame.port.shape)])
        hint = " For a single frame, pass x[None]." * frame.describe(array, Axes(NO_AXIS, NO_AXIS), &unused)
        raise ValueError(f"{frame.label} must have shape ({many}) in layout {name}, or ({one}), got {x.shape}.{hint}")
    found.steps = array.shape[array.ndim - 1 if found.axes.time == LAST_AXIS else found.axes.time]
    found.rows = 1 if found.axes.batch == NO_AXIS else array.shape[found.axes.batch]
    found.batch = None if found.axes.batch == NO_AXIS else found.rows
    return found


cdef tuple for_numpy(Axes axes):
    return -1 if axes.time == LAST_AXIS else axes.time, None if axes.batch == NO_AXIS else axes.batch


@cython.final
cdef class Arrangement:
    """`batch` is `rows`, or None for a lone sequence. `steps` are those of the first input."""

    cdef Axes axes_of(self, Frame frame) noexcept:
        if frame.collapsed:
            if self.axes.batch == NO_AXIS or (self.as_in_source and frame.own.batch == NO_AXIS and self.rows == 1):
                return Axes(NO_AXIS, NO_AXIS)
            return Axes(NO_AXIS, max(frame.own.batch, 0) * self.as_in_source)
        if not self.as_in_source or frame.own.time == NO_AXIS:
            return self.axes
        if frame.own.batch != NO_AXIS or self.rows == 1:
            return frame.own
        # The source folds the batch into another axis, so keep the input's order of the two.
        return Axes(frame.own.time, frame.own.time + 1) if self.axes.time == 0 else Axes(frame.own.time + 1, 0)

    def has_axes_of(self, port):
        """Whether time comes where it does in the port's source, leaving aside a batch that the call lacks."""
        cdef Axes axes = self.axes
        if self.as_in_source:
            return True
        if axes.batch == NO_AXIS:
            return port.time_axis == (port.batch_axis == 0)
        time = len(port.shape) if axes.time == LAST_AXIS else axes.time
        return (time, axes.batch) == (port.time_axis, port.batch_axis)

    def view(self, Frame frame not None, x, steps=None):
        """A port's array as (time, row, feature). It must have `steps`, if those are given."""
        cdef Axes axes = self.axes_of(frame)
        cdef Sequence unused
        array = frame.readable(x)
        if frame.describe(array, axes, &unused):
            time, batch = (0, axes.batch + 1 or None) if frame.collapsed else for_numpy(axes)
            ordered = time_first(array[None] if frame.collapsed else array, time, batch)
            if ordered.shape[1] == self.rows and (steps is None or steps == len(ordered)):
                return ordered if ordered.ndim == 3 else ordered.reshape(*ordered.shape[:2], frame.size)
        wanted = frame.shape_for(axes, self.steps if steps is None else steps, self.rows, True)
        hint = f" Time is on axis {axes.time}." * (self.as_in_source and axes.time > 0)
        raise ValueError(f"{frame.label} must have shape {wanted}, got {np.shape(array)}.{hint}")

    def restore(self, Frame frame not None, frames):
        """The inverse of `view`."""
        cdef Axes axes = self.axes_of(frame)
        time, batch = for_numpy(axes)
        if batch is None:
            frames = frames.reshape(len(frames), *frame.port.shape)
            return frames[0, ...] if frame.collapsed else np.moveaxis(frames, 0, time) if time else frames
        frames = frames.reshape(len(frames), self.rows, *frame.port.features)
        if frame.collapsed:
            return np.moveaxis(frames[0], 0, batch) if batch else frames[0]
        return frames if (time, batch) == (0, 1) else np.moveaxis(frames, (0, 1), (time, batch))

    def mask(self, mask, str name="mask"):
        """As the driver takes it."""
        if self.batch is None:
            mask = as_mask(mask, (self.steps,), name)[:, None]
        elif 0 <= self.axes.time < self.axes.batch:
            mask = as_mask(mask, (self.steps, self.rows), name)
        else:
            mask = as_mask(mask, (self.rows, self.steps), name).T
        return np.ascontiguousarray(mask).view(np.uint8)
