"""`load`: any supported file, by its suffix."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rnnstream.common import archives, container
from rnnstream.common.container import JSON_SUFFIXES, KERAS_SUFFIXES, PICKLE_SUFFIXES, UNREAD_SUFFIXES
from rnnstream.common.limits import LARGEST_FILE, LARGEST_TEXT, check_limit
from rnnstream.formats.advice import MissingArgumentsError
from rnnstream.formats.native import load_native
from rnnstream.formats.torch.layers import to_layers
from rnnstream.models.model import Model, check_precision

ONNX_ARGUMENTS = ("state", "constants", "shapes", "time_axis")
STATE_DICT_ARGUMENTS = ("prefix", "kind", "nonlinearity", "dilation", "eps")
# What reading a file that is not what it claims to be can raise.
MALFORMED = (KeyError, IndexError, TypeError, AttributeError, ArithmeticError, RecursionError, StopIteration)


def load(
    path: str | os.PathLike[str],
    *,
    state: Mapping[str, str] | None = None,
    constants: Mapping[str, Any] | None = None,
    shapes: Mapping[str, Any] | None = None,
    time_axis: int | Mapping[str, int] | None = None,
    prefix: str | None = None,
    kind: str | None = None,
    nonlinearity: str | None = None,
    dilation: int | None = None,
    eps: float | None = None,
    hard_sigmoid_slope: float | None = None,
    dtype: Any = None,
) -> Model:
    """Load an ONNX (.onnx), Keras (.h5, .keras), Deeplearning4j, amp (.json, .nam) or safetensors file.

    A file is loaded right, or refused with a ValueError that names the cause and, where an argument
    would help, the call that would work.

    Parameters
    ----------
    state : dict, optional
        ONNX: for each input that is state, the output that is its next value.
    constants : dict, optional
        ONNX: inputs to fix at load time, such as a sample rate.
    shapes : dict, optional
        ONNX: the shapes of inputs that the file leaves open.
    time_axis : int or dict, optional
        ONNX: the inputs' time axis, for a file that takes whole sequences.
    prefix, kind, nonlinearity, dilation, eps : optional
        PyTorch state dicts: as for `from_torch`.
    hard_sigmoid_slope : float, optional
        Keras: 0.2 or 1 / 6, for a file that uses hard_sigmoid and does not state its version.
    dtype : {"float32", "float64", "int16"}, optional
        By default float32, or what the model was saved in.
    """
    path = Path(path)
    names = (*ONNX_ARGUMENTS, *STATE_DICT_ARGUMENTS, "hard_sigmoid_slope")
    values = (state, constants, shapes, time_axis, prefix, kind, nonlinearity, dilation, eps, hard_sigmoid_slope)
    arguments = {name: value for name, value in zip(names, values, strict=True) if value is not None}
    precision = None if dtype is None else check_precision(dtype)
    if not path.is_file():
        raise FileNotFoundError(f"Cannot load {path}: there is no such file.")
    try:
        check_limit("Its size in bytes", path.stat().st_size, LARGEST_FILE)
        model = _read(path, arguments, precision)
        # Compiling checks the rest, and leaves nothing slow for the first frame.
        model._plan  # noqa: B018
    except MissingArgumentsError:
        raise
    except ValueError as error:
        raise ValueError(f"Cannot load {path}: {error}") from error.__cause__
    except MALFORMED as error:
        raise ValueError(f"Cannot load {path}: It is malformed ({type(error).__name__}: {error}).") from error
    return model


def _only(arguments: dict[str, Any], format_name: str, *allowed: str) -> dict[str, Any]:
    if stray := [name for name in arguments if name not in allowed]:
        raise ValueError(f"{' and '.join(stray)} cannot apply to {format_name}.")
    return arguments


def _read(path: Path, arguments: dict[str, Any], precision: str | None) -> Model:
    suffix, dtype = path.suffix.lower(), precision or "float32"
    weights: Mapping[str, Any]
    if suffix == ".onnx":
        from rnnstream.formats.onnx.importer import load_onnx

        return load_onnx(path, precision, **_only(arguments, "an ONNX file", *ONNX_ARGUMENTS))
    if suffix in KERAS_SUFFIXES:
        from rnnstream.formats.keras.importer import load_keras

        return load_keras(path, dtype, **_only(arguments, "a Keras file", "hard_sigmoid_slope"))
    if "configuration.json" in archives.member_names(path):
        from rnnstream.formats.dl4j.importer import load_dl4j

        return load_dl4j(path, precision, **_only(arguments, "a Deeplearning4j file"))
    if suffix in UNREAD_SUFFIXES:
        raise ValueError(f"It is {UNREAD_SUFFIXES[suffix]}")
    if suffix in JSON_SUFFIXES:
        from rnnstream.formats.amps import is_amp, load_amp

        check_limit("Its size in bytes", path.stat().st_size, LARGEST_TEXT)
        try:
            weights = json.loads(path.read_bytes())
        except json.JSONDecodeError as error:
            raise ValueError(f"It is not valid JSON: {error}.") from None
        if not isinstance(weights, dict):
            raise ValueError("It is not a JSON object.")
        if is_amp(weights):
            _only(arguments, "an amp model")
            return load_amp(weights, dtype)
    elif suffix in PICKLE_SUFFIXES:
        raise ValueError("It is a pickle, which can run code. Use from_torch, or export to ONNX or safetensors.")
    else:
        metadata, arrays = container.read_safetensors(path.read_bytes())
        if metadata.get("format", "").startswith("rnnstream"):
            _only(arguments, "a saved model")
            model = load_native(metadata, arrays)
            return model if precision is None else model.with_precision(precision)
        weights = arrays
    return to_layers(weights, dtype, **_only(arguments, "a state dict", *STATE_DICT_ARGUMENTS))
