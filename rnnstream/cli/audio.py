"""Audio at the rate that a model needs, and through a model from samples to samples."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.common.extras import require
from rnnstream.models.model import Model


def resampled(blocks: Iterable[Array], channels: int, source: float, target: float) -> Iterator[Array]:
    if source == target:
        yield from blocks
        return
    resampler = require("soxr", "audio").ResampleStream(source, target, channels)
    for block in blocks:
        yield resampler.resample_chunk(np.ascontiguousarray(block, np.float32))
    yield resampler.resample_chunk(np.zeros((0, channels), np.float32), last=True)


def maps_samples(model: Model) -> bool:
    """Whether it is known to give a block of one channel's samples for each that it takes."""
    shapes = [*model.inputs.values(), *model.outputs.values()]
    if len(shapes) != 2 or not model._can_stream() or model.delay is None:
        return False
    length, sizes = model._graph.outputs[0].length, {math.prod(shape) for shape in shapes}
    return length is not None and length.rate == 1 and len(sizes) == 1 and all(max((1, *s)) in sizes for s in shapes)


def _in_step(model: Model, given: Mapping[str, Any], blocks: Iterable[Array], channels: int) -> Iterator[Array]:
    """Each channel is a stream. The result starts with the input's first sample, and goes on past its last."""
    (shape,), stream = model.inputs.values(), model.stream(channels, given=given, delayed=True)
    size, late, pending = math.prod(shape), model.delay or 0, np.zeros((0, channels), np.float32)
    step = size * model.hop

    def then_silence() -> Iterator[Array]:
        yield from blocks
        # A resampler may round the length down.
        yield np.zeros(((model.delay or 0) + step + 1, channels), np.float32)

    for block in then_silence():
        samples = np.concatenate([pending, block])
        samples, pending = np.split(samples, [len(samples) - len(samples) % step])
        frames = samples.reshape(-1, size, channels).swapaxes(1, 2).reshape(-1, channels, *shape)
        y = stream.process(frames).reshape(-1, channels, size).swapaxes(1, 2).reshape(-1, channels)
        yield y[late:]
        late = max(late - len(y), 0)


def through(
    model: Model, given: Mapping[str, Any], blocks: Iterable[Array], channels: int, rate: int
) -> Iterator[Array]:
    """As many samples as come in, at their rate."""
    own_rate, owed = model.metadata.get("sample_rate") or rate, 0

    def counted() -> Iterator[Array]:
        nonlocal owed
        for block in blocks:
            owed += len(block)
            yield block

    clean = _in_step(model, given, resampled(counted(), channels, rate, own_rate), channels)
    for block in resampled(clean, channels, own_rate, rate):
        block, owed = block[:owed], max(owed - len(block), 0)
        yield block.astype(model.dtype, copy=False)
