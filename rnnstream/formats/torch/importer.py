"""`from_torch`: a module through its own forward, or standard modules and state dicts as layers."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rnnstream.formats.torch.layers import NeedsExampleError, leading_convolution, to_layers
from rnnstream.models.model import Model, check_precision


def from_torch(
    source: Any,
    example: Any = None,
    *,
    time_axis: int | Mapping[str, int] | None = None,
    state: Mapping[str, int | str] | None = None,
    prefix: str = "",
    kind: str | None = None,
    nonlinearity: str | None = None,
    dilation: int | None = None,
    eps: float | None = None,
    dtype: Any = None,
    layout: str | None = None,
) -> Model:
    """Convert a PyTorch module as it runs in evaluation, a list of modules and layers, or one module's state dict.

    Parameters
    ----------
    example : tensor, tuple or dict, optional
        The arguments of `forward`, which is then followed. Only their shapes and types count.
    time_axis : int or dict, optional
        With an example: the inputs' time axis. By default, the one along which a cell or a convolution runs.
    state : dict, optional
        With an example: for each argument that is state, the position in the result of its next value.
    prefix : str
        For a state dict: the start of the module's keys, such as "encoder.rnn.". Other keys are ignored.
    kind : {"Linear", "Embedding", "LayerNorm", "Conv1d"}, optional
        For a state dict whose keys could belong to more than one kind of module.
    nonlinearity, dilation, eps : optional
        What a state dict does not record: "tanh" or "relu" for an RNN, a Conv1d's dilation, and a LayerNorm's eps.
    layout : str, optional
        By default the module's own.
    """
    given = {"prefix": prefix or None, "kind": kind, "nonlinearity": nonlinearity, "dilation": dilation, "eps": eps}
    options = {name: value for name, value in given.items() if value is not None}
    precision = None if dtype is None else check_precision(dtype)
    if options and not isinstance(source, Mapping):
        raise ValueError(f"{' and '.join(options)} can apply to a state dict, not to a module.")
    if example is None and (time_axis is not None or state is not None):
        raise TypeError("time_axis and state need an example: from_torch(module, example, ...).")
    if time_axis is None and state is None and hasattr(source, "_as_layer"):
        layer: Model = source._as_layer()
        return layer.with_precision(precision or layer.precision).with_layout(layout or layer.layout)
    if example is None and (convolution := leading_convolution(source)) is None:
        return to_layers(source, precision or "float32", layout, **options)
    from rnnstream.formats.torch.traced import trace_module

    if example is not None:
        return trace_module(source, example, time_axis, state, precision, layout)
    try:
        example = np.zeros((1, convolution.in_channels, 1024), np.float32)
        return trace_module(source, example, 2, None, precision or "float32", layout)
    except ValueError as error:
        raise NeedsExampleError(f"{error} Its length may be fixed") from None
