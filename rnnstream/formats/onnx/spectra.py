"""DFT and STFT. The last axis of their tensors holds a real part and, if it has length 2, an imaginary one."""

from typing import Any

from rnnstream.tracing import fourier, indexing, sizes, windows
from rnnstream.tracing.constants import number_in
from rnnstream.tracing.elementwise import multiply


def _parts(x: Any) -> list[Any]:
    if x.shape[-1] not in (1, 2):
        raise ValueError(f"its last axis has length {x.shape[-1]}, and not 1 or 2")
    return [indexing.take(x, index, -1) for index in range(x.shape[-1])]


def _number(x: Any) -> int:
    return sizes.as_int(number_in(x))


def dft(x: Any, length: Any = None, axis: Any = -2, *, inverse: int = 0, onesided: int = 0) -> Any:
    n = None if length is None else _number(length)
    axis = _number(-2 if axis is None else axis) % x.ndim
    return indexing.stack(fourier.fft(_parts(x), n, axis, bool(inverse), bool(onesided)), -1)


def stft(signal: Any, step: Any, window: Any = None, length: Any = None, *, onesided: int = 1) -> Any:
    size = (
        _number(length) if length is not None else sizes.as_int(signal.shape[1] if window is None else window.shape[0])
    )
    parts = [signal] if signal.ndim == 2 else _parts(signal)
    frames = [windows.with_taps(part, 1, windows.Sliding(size, _number(step)), 0) for part in parts]
    frames = frames if window is None else [multiply(part, window) for part in frames]
    return indexing.stack(fourier.fft(frames, size, -1, False, bool(onesided)), -1)
