"""Runs an ONNX model in ONNX Runtime and OpenVINO, each at its best settings."""

import logging
import tempfile
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime as ort
import openvino as ov
from onnxruntime.quantization import quantize_dynamic

from benchmarks.timing import Call

ort.set_default_logger_severity(3)
Feeds = Mapping[str, np.ndarray]


class Peer(NamedTuple):
    call: Call
    first_output: np.ndarray


def onnxruntime_session(model: onnx.ModelProto, threads: int = 1) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    return ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def quantised(model: onnx.ModelProto) -> onnx.ModelProto:
    """ONNX Runtime's dynamic int8, for its products and LSTMs. Its int8 convolutions are slower than float32."""
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, f"{folder}/float.onnx")
        options = {
            "op_types_to_quantize": ["MatMul", "LSTM"],
            "extra_options": {"DefaultTensorType": onnx.TensorProto.FLOAT},
        }
        quantize_dynamic(f"{folder}/float.onnx", f"{folder}/int8.onnx", **options)
        return onnx.load(f"{folder}/int8.onnx")


def onnxruntime_peer(model: onnx.ModelProto, feeds: Feeds, threads: int = 1) -> Peer:
    session = onnxruntime_session(model, threads)
    outputs = session.run(None, dict(feeds))
    binding = session.io_binding()
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    for port, array in zip(session.get_outputs(), outputs, strict=True):
        binding.bind_ortvalue_output(port.name, ort.OrtValue.ortvalue_from_numpy(array))
    return Peer(lambda alive=outputs: session.run_with_iobinding(binding), outputs[0].copy())


def openvino_default_precision() -> str:
    """It is bfloat16 where the processor has that. The other peers keep to float32."""
    return ov.Core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()


def openvino_peer(model: onnx.ModelProto, feeds: Feeds, precision: str = "f32") -> Peer:
    core = ov.Core()
    network = core.read_model(model.SerializeToString())
    network.reshape({name: list(array.shape) for name, array in feeds.items()})
    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": precision, "ENABLE_CPU_PINNING": False}
    request = core.compile_model(network, "CPU", {"PERFORMANCE_HINT": "LATENCY", **settings}).create_infer_request()
    first_output = request.infer(dict(feeds))[0]
    # The inputs stay set, so nothing is copied in or out.
    return Peer(lambda: request.infer(share_outputs=True), first_output)


ONNX_PEERS: dict[str, Callable[[onnx.ModelProto, Feeds], Peer]] = {"ORT": onnxruntime_peer, "OpenVINO": openvino_peer}


def agreeing(peers: Mapping[str, Peer], expected: np.ndarray, tolerance: float = 1e-4) -> dict[str, Call]:
    """Return the peers' calls, once each has been seen to compute what we do."""
    for name, peer in peers.items():
        np.testing.assert_allclose(peer.first_output.reshape(expected.shape), expected, atol=tolerance, err_msg=name)
    return {name: peer.call for name, peer in peers.items()}
