"""ONNX's convolutions and pools: their padding rules, as windows."""

from collections.abc import Iterator, Sequence

from rnnstream.formats.onnx.call import Call, UnsupportedError
from rnnstream.tracing import windows
from rnnstream.tracing.tracer import Tensor
from rnnstream.tracing.windows import Window


def _axes(call: Call, kernel: Sequence[int]) -> Iterator[tuple[int, int, int, int, int, int]]:
    """For each spatial axis: size, taps, stride, dilation, and the padding that `pads` puts before and after."""
    space, mode = len(kernel), call.get("auto_pad", "NOTSET")
    if mode not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise UnsupportedError(f"auto_pad {mode!r}")
    strides, dilations = call.get("strides", [1] * space), call.get("dilations", [1] * space)
    pads = call.get("pads", [0] * 2 * space)
    if list(kernel) != call.get("kernel_shape", list(kernel)) or min(*kernel, *strides, *dilations) < 1:
        raise ValueError("its kernel, strides or dilations are impossible")
    return zip(call.arguments[0].shape[2:], kernel, strides, dilations, pads[:space], pads[space:], strict=True)


def _padded_axes(call: Call, kernel: Sequence[int]) -> list[tuple[int, int, int, int, int, int]]:
    mode = call.get("auto_pad", "NOTSET")
    if not mode.startswith("SAME"):
        return list(_axes(call, kernel))
    return [(*axis[:4], *windows.same_padding(*axis[:4], mode == "SAME_LOWER")) for axis in _axes(call, kernel)]


def conv(call: Call) -> Tensor:
    w = call.weights(1)
    shape = [windows.sliding(*axis) for axis in _padded_axes(call, w.shape[2:])]
    return windows.convolve(call.tracer, call.tensor(), w, call.weights(2), shape, call.get("group", 1))


def conv_transpose(call: Call) -> Tensor:
    w, mode, shape = call.weights(1), call.get("auto_pad", "NOTSET"), []
    extras, wanted = call.get("output_padding", [0] * (w.ndim - 2)), call.get("output_shape", [])[2 - w.ndim :]
    for axis, (size, taps, stride, dilation, before, after) in enumerate(_axes(call, w.shape[2:])):
        full = (size - 1) * stride + (taps - 1) * dilation + 1 + extras[axis]
        outputs = wanted[axis] if wanted else size * stride if mode.startswith("SAME") else full - before - after
        if wanted or mode.startswith("SAME"):
            total = max(full - outputs, 0)
            before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        shape.append(Window(taps, outputs, stride, dilation, before))
    return windows.convolve_transposed(call.tracer, call.tensor(), w, call.weights(2), shape, call.get("group", 1))


def pool(average: bool, call: Call) -> Tensor:
    call.one_output("its Indices output")
    axes = _padded_axes(call, call.get("kernel_shape"))
    ceil = bool(call.get("ceil_mode")) and call.get("auto_pad", "NOTSET") == "NOTSET"
    counted = [
        (-before, size + after) if call.get("count_include_pad") else (0, size) for size, *_, before, after in axes
    ]
    return windows.pool(
        call.tracer, call.tensor(), [windows.sliding(*axis, ceil) for axis in axes], counted if average else None
    )
