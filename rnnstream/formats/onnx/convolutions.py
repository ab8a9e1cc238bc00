"""ONNX's convolutions and pools: their padding rules, as windows."""

from collections.abc import Callable, Sequence
from typing import Any

from rnnstream.tracing import sizes, windows
from rnnstream.tracing.constants import weights_in
from rnnstream.tracing.tracer import UnsupportedError
from rnnstream.tracing.windows import Sliding


def _windows(
    kernel: Sequence[int],
    *,
    auto_pad: str = "NOTSET",
    kernel_shape: list[int] | None = None,
    strides: list[int] | None = None,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
) -> list[Sliding]:
    """With the padding that `pads` gives."""
    space = len(kernel)
    if auto_pad not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise UnsupportedError(f"auto_pad {auto_pad!r}")
    strides, dilations, pads = strides or [1] * space, dilations or [1] * space, pads or [0] * 2 * space
    if kernel_shape not in (None, list(kernel)) or min(*kernel, *strides, *dilations) < 1:
        raise ValueError("its kernel, strides or dilations are impossible")
    return [Sliding(*axis) for axis in zip(kernel, strides, dilations, pads[:space], pads[space:], strict=True)]


def _padded_windows(x: Any, kernel: Sequence[int], **geometry: Any) -> list[Sliding]:
    mode, axes = geometry.get("auto_pad", ""), zip(_windows(kernel, **geometry), x.shape[2:], strict=True)
    return [window.same(size, mode == "SAME_LOWER") if mode.startswith("SAME") else window for window, size in axes]


def conv(x: Any, w: Any, bias: Any = None, *, group: int = 1, **geometry: Any) -> Any:
    return windows.convolve(x, weights_in(w), weights_in(bias), _padded_windows(x, w.shape[2:], **geometry), group)


def conv_transpose(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    group: int = 1,
    output_padding: list[int] | None = None,
    output_shape: list[int] | None = None,
    **geometry: Any,
) -> Any:
    mode, cropped = geometry.get("auto_pad", ""), []
    for axis, window in enumerate(_windows(w.shape[2:], **geometry), 2 - w.ndim):
        extra = output_padding[axis] if output_padding else 0
        if output_shape or mode.startswith("SAME"):
            wanted = output_shape[axis] if output_shape else x.shape[axis] * window.stride
            total = sizes.as_int((x.shape[axis] - 1) * window.stride + window.span + extra - wanted)
            before = (max(total, 0) + (mode != "SAME_UPPER")) // 2
            window = window._replace(before=before, after=total - before)
        cropped.append(window._replace(after=window.after - extra))
    return windows.convolve_transposed(x, weights_in(w), weights_in(bias), cropped, group)


def _pooling(x: Any, kernel: list[int], ceil_mode: int, **geometry: Any) -> tuple[list[Sliding], list[Sliding]]:
    """The windows as padded, and with the overhang of `ceil_mode` too."""
    padded = _padded_windows(x, kernel, **geometry)
    if not ceil_mode or geometry.get("auto_pad", "NOTSET") != "NOTSET":
        return padded, padded
    return padded, [window.rounded_up(size) for window, size in zip(padded, x.shape[2:], strict=True)]


def max_pool(x: Any, *, kernel_shape: list[int], ceil_mode: int = 0, storage_order: int = 0, **geometry: Any) -> Any:
    return windows.max_pool(x, _pooling(x, kernel_shape, ceil_mode, **geometry)[1])


def average_pool(
    x: Any, *, kernel_shape: list[int], ceil_mode: int = 0, count_include_pad: int = 0, **geometry: Any
) -> Any:
    padded, whole = _pooling(x, kernel_shape, ceil_mode, **geometry)
    return windows.average_pool(x, whole, [(w.before, w.after) for w in padded] if count_include_pad else None)


OPERATORS: dict[str, Callable[..., Any]] = {
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "MaxPool": max_pool,
    "AveragePool": average_pool,
}
