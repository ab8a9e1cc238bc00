"""One port's frames in a caller's array, as the engine's sequence.

This is the path of every frame, so it uses NumPy's C API: one memoryview costs more than a small step.
"""
import numpy as np

from rnnstream.common.arrays import as_readable

cimport cython

from rnnstream.engine.core.sequence cimport FLOAT32, FLOAT64, INT64, Element, strided

cnp.import_array()


cdef inline int element_of(cnp.ndarray array) noexcept:
    cdef int typenum = cnp.PyArray_TYPE(array)
    if not cnp.PyArray_ISBEHAVED_RO(array):
        return 0
    return FLOAT32 if typenum == cnp.NPY_FLOAT32 else FLOAT64 if typenum == cnp.NPY_FLOAT64 else (
        INT64 if typenum == cnp.NPY_INT64 else 0
    )


@cython.final
cdef class Frame:
    """`slots` is how many of the port's steps one frame of the engine holds."""

    def __init__(self, port, str label, dtype, Py_ssize_t slots):
        if len(port.shape) > MOST_AXES:
            raise ValueError(f"A frame may have at most {MOST_AXES} axes, got {port.shape}.")
        self.port, self.label, self.dtype, self.typenum, self.slots = port, label, dtype, dtype.num, slots
        self.ndim, self.size, self.collapsed = len(port.shape), 1, port.length is None
        for axis in range(self.ndim):
            self.dims[axis] = port.shape[axis]
            self.size *= self.dims[axis]
        self.own.time = NO_AXIS if port.time_axis is None else port.time_axis
        self.own.batch = NO_AXIS if port.batch_axis is None else port.batch_axis
        self.unit_axis = self.own.batch - (0 <= self.own.time < self.own.batch)

    cdef cnp.ndarray readable(self, x):
        if cnp.PyArray_CheckExact(x) and element_of(<cnp.ndarray>x):
            return <cnp.ndarray>x
        x = as_readable(self.label, x, self.dtype)
        return x if element_of(<cnp.ndarray>x) else x.astype(self.dtype)

    cdef bint describe(self, cnp.ndarray array, Axes axes, Sequence* sequence) noexcept:
        """Return whether the array's other axes are the frame's, of which those of length 1 may be left out.

        `parts` is 0 if the driver cannot walk through them.
        """
        cdef int axis, at = self.ndim - 1, time = array.ndim - 1 if axes.time == LAST_AXIS else axes.time
        cdef Element element = <Element>element_of(array)
        cdef Py_ssize_t size, stride, count = 1
        if max(time, axes.batch) >= array.ndim or (axes.time != NO_AXIS and time == axes.batch):
            return False
        sequence[0] = strided(
            array.data, array.strides[time] if time >= 0 else 0, array.strides[axes.batch] if axes.batch >= 0 else 0,
            4 if element == FLOAT32 else 8, element,
        )
        for axis in range(array.ndim - 1, -1, -1):
            if axis == time or axis == axes.batch:
                continue
            size, stride = array.shape[axis], array.strides[axis]
            while at >= 0 and self.dims[at] == 1 != size:
                at -= 1
            if at < 0 or self.dims[at] != size:
                return False
            at -= 1
            if size == 1:
                continue
            if count == 1:
                count, sequence.item_stride = size, stride
            elif sequence.parts == 1 and stride == count * sequence.item_stride:
                count *= size
            elif sequence.parts == 1:
                sequence.parts, sequence.part_stride = size, stride
            else:
                sequence.parts *= size * (stride == sequence.parts * sequence.part_stride)
        while at >= 0 and self.dims[at] == 1:
            at -= 1
        if self.slots > 1:
            stride, sequence.time_stride = sequence.time_stride, sequence.time_stride * self.slots
            if self.size == 1:
                sequence.item_stride = stride
            elif sequence.parts != 1:
                sequence.parts = 0
            elif stride != count * sequence.item_stride:
                sequence.parts, sequence.part_stride = self.slots, stride
        return at < 0

    cdef cnp.ndarray read(self, cnp.ndarray array, Axes axes, Py_ssize_t steps, Py_ssize_t rows, Sequence* sequence):
        """Return the array that must outlive the call, or None if its shape is wrong."""
        if not self.describe(array, axes, sequence):
            return None
        if axes.time != NO_AXIS and array.shape[array.ndim - 1 if axes.time == LAST_AXIS else axes.time] != steps:
            return None
        if axes.batch != NO_AXIS and array.shape[axes.batch] != rows:
            return None
        if sequence.parts:
            return array
        leading = [-1 if axes.time == LAST_AXIS else axes.time] * (axes.time != NO_AXIS)
        leading += [axes.batch] * (axes.batch >= 0)
        array = np.moveaxis(array, leading, range(len(leading))).copy()
        axes = Axes(0 if axes.time != NO_AXIS else NO_AXIS, len(leading) - 1 if axes.batch >= 0 else NO_AXIS)
        self.describe(array, axes, sequence)
        return array

    cdef int full_shape(self, cnp.npy_intp* dims, Axes axes, Py_ssize_t steps, Py_ssize_t rows, bint merge) noexcept:
        """Return the number of axes. With `merge`, the batch takes the place of the source's own batch axis."""
        cdef int axis, at = 0, skipped = self.unit_axis if merge and axes.batch != NO_AXIS else NO_AXIS
        cdef int ndim = self.ndim + (axes.time != NO_AXIS) + (axes.batch != NO_AXIS) - (skipped != NO_AXIS)
        for axis in range(ndim):
            if axis == (ndim - 1 if axes.time == LAST_AXIS else axes.time):
                dims[axis] = steps
            elif axis == axes.batch:
                dims[axis] = rows
            else:
                at += at == skipped
                dims[axis] = self.dims[at]
                at += 1
        return ndim

    cdef tuple shape_for(self, Axes axes, Py_ssize_t steps, Py_ssize_t rows, bint merge):
        cdef cnp.npy_intp dims[MOST_AXES + 2]
        cdef int ndim = self.full_shape(dims, axes, steps, rows, merge)
        return tuple([dims[axis] for axis in range(ndim)])

    cdef cnp.ndarray write(self, out, Axes axes, Py_ssize_t steps, Py_ssize_t rows, bint merge, Sequence* sequence):
        """Return `out`, once it is known to be exactly right, or a new array for None."""
        cdef cnp.npy_intp dims[MOST_AXES + 2]
        cdef int axis, ndim = self.full_shape(dims, axes, steps, rows, merge)
        cdef bint exact
        if out is None:
            if self.collapsed and axes.time == NO_AXIS:
                out = cnp.PyArray_ZEROS(ndim, dims, self.typenum, False)
            else:
                out = cnp.PyArray_SimpleNew(ndim, dims, self.typenum)
        elif not cnp.PyArray_Check(out):
            raise TypeError(f"{self.label} must be a NumPy array, got {type(out).__name__}.")
        else:
            exact = (<cnp.ndarray>out).ndim == ndim and cnp.PyArray_TYPE(<cnp.ndarray>out) == self.typenum
            for axis in range(ndim):
                exact = exact and (<cnp.ndarray>out).shape[axis] == dims[axis]
            if not exact:
                raise ValueError(
                    f"{self.label} must be {self.dtype} of shape {self.shape_for(axes, steps, rows, merge)}, "
                    f"got {out.dtype} of shape {out.shape}."
                )
            if not cnp.PyArray_ISCARRAY(<cnp.ndarray>out):
                raise ValueError(f"{self.label} must be writable, aligned, C-contiguous and in native byte order.")
        self.describe(<cnp.ndarray>out, axes, sequence)
        if sequence.parts:
            return <cnp.ndarray>out
        # Time and the batch cut the frame in three, so it is kept whole and the caller gets a view.
        frames = self.write(None, Axes(0, 1), steps, rows, merge, sequence)
        return np.moveaxis(frames, (0, 1), (-1 if axes.time == LAST_AXIS else axes.time, axes.batch))
