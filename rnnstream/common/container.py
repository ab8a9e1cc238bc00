"""The envelope of saved models and states: safetensors, with a versioned description and a checksum."""

import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from rnnstream.common.arrays import Array

VERSIONS = {"model": 2, "state": 1}  # the latest of each kind of file
KERAS_SUFFIXES, JSON_SUFFIXES = (".h5", ".hdf5", ".keras"), (".json", ".nam", ".aidax")
PICKLE_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".pkl")
_TF2ONNX = "python -m tf2onnx.convert --output model.onnx"
_PYTORCH_EXPORT = 'Export it with torch.onnx.export(torch.{}.load(path), example, "model.onnx"{}).'
UNREAD_SUFFIXES = {
    ".tflite": f"a TFLite file. Load the Keras file that it was made from, or run: {_TF2ONNX} --tflite FILE",
    ".pb": f"a TensorFlow graph. Convert it with: {_TF2ONNX} --saved-model FOLDER",
    ".jit": f"TorchScript. {_PYTORCH_EXPORT.format('jit', ', dynamo=False')} Use the PyTorch that made it.",
    ".pt2": f"an exported PyTorch program. {_PYTORCH_EXPORT.format('export', '')}",
    ".ort": "in ONNX Runtime's own format. Load the .onnx file that it was made from.",
    **dict.fromkeys(
        (".npz", ".npy"), "NumPy arrays, and no model. Pass them to layers, or to from_torch as a state dict."
    ),
    ".zip": "an archive without Deeplearning4j's configuration.json. Unpack the model from it.",
    **dict.fromkeys((".csv", ".wav"), "data, and no model."),
}
FOREIGN_SUFFIXES = (".onnx", *UNREAD_SUFFIXES, *KERAS_SUFFIXES, *JSON_SUFFIXES, *PICKLE_SUFFIXES)


def _checksum(text: str, arrays: Mapping[str, Array]) -> str:
    total = zlib.crc32(text.encode())
    for name, array in sorted(arrays.items()):
        total = zlib.crc32(array.reshape(-1).data, zlib.crc32(f"{name}{array.dtype.name}{array.shape}".encode(), total))
    return f"{total:08x}"


def pack(kind: str, description: Any, arrays: Mapping[str, Array]) -> bytes:
    arrays, text = {name: np.asarray(array, order="C") for name, array in arrays.items()}, json.dumps(description)
    metadata = {
        "format": f"rnnstream.{kind}",
        "version": str(VERSIONS[kind]),
        kind: text,
        "crc32": _checksum(text, arrays),
    }
    return safetensors.numpy.save(arrays, metadata)


def layout(data: bytes) -> tuple[dict[str, int], memoryview]:
    """Where each array starts in what follows the header, and that."""
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    return {k: v["data_offsets"][0] for k, v in header.items() if k != "__metadata__"}, memoryview(data)[start:]


def read_safetensors(data: bytes) -> tuple[dict[str, str], dict[str, Array]]:
    """Return the metadata and the arrays."""
    try:
        arrays = safetensors.numpy.load(data)
    except (safetensors.SafetensorError, KeyError) as error:
        raise ValueError(f"It is not valid safetensors in a dtype that NumPy has: {error}") from None
    return json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")]).get("__metadata__") or {}, arrays


def unpack(kind: str, metadata: Mapping[str, str], arrays: Mapping[str, Array]) -> Any:
    """Return the description, once the contents are known to be whole."""
    if metadata.get("format") != f"rnnstream.{kind}":
        raise ValueError(f"It is not an rnnstream {kind}; its format is {metadata.get('format')!r}.")
    if (version := metadata.get("version")) not in [str(known + 1) for known in range(VERSIONS[kind])]:
        raise ValueError(f"It has format version {version}, and this rnnstream reads up to {VERSIONS[kind]}.")
    if metadata.get("crc32") != _checksum(metadata.get(kind, ""), arrays):
        raise ValueError("It is damaged: its checksum does not match.")
    return json.loads(metadata[kind])


class AtomicFile:
    """A path to write to that takes the place of `path` only if the block ends without an error."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).resolve()
        if not self.path.parent.is_dir():
            raise FileNotFoundError(f"Cannot write {path}: its folder does not exist.")
        if self.path.exists() and not self.path.is_file():
            raise OSError(f"Cannot write {path}: it is not a regular file.")
        self.draft = self.path.with_name(f".{os.urandom(8).hex()}{self.path.suffix}")

    def __enter__(self) -> Path:
        # A private file stays private.
        self.draft.touch(self.path.stat().st_mode | 0o600 if self.path.exists() else 0o666, exist_ok=False)
        return self.draft

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None:
                with self.draft.open("r+b") as file:
                    os.fsync(file.fileno())
                self.draft.replace(self.path)
        finally:
            self.draft.unlink(missing_ok=True)
