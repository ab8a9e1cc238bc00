"""librnnstream through ctypes."""

import ctypes
import math
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p

import numpy as np

import rnnstream as rs

OK, BAD_INDEX, BAD_ARGUMENT, NO_FILE, DAMAGED, NEEDS_CONVERT, CANNOT_STREAM, FLOAT64, NEEDS_GIVEN = (
    0,
    2,
    3,
    4,
    *range(6, 11),
)
FACTS = "input_size output_size given_size state_size hop latency delay sample_rate".split()
library = ctypes.CDLL(rs.get_library())
library.rnnstream_message.restype = library.rnnstream_port.restype = c_char_p


def call(name, *arguments):
    kinds = {np.ndarray: lambda array: c_void_p(array.ctypes.data), int: c_size_t}
    return getattr(library, f"rnnstream_{name}")(*(kinds.get(type(a), lambda a: a)(a) for a in arguments))


class Loaded:
    """From a path, or from bytes."""

    def __init__(self, source):
        self.model, self.streams, facts = c_void_p(), [], np.zeros(len(FACTS), np.intp)
        if isinstance(source, bytes):
            self.status = call("load_memory", source, len(source), byref(self.model))
        else:
            self.status = call("load", bytes(source), byref(self.model))
        self.message = call("message", c_int(self.status)).decode()
        call("describe", self.model, facts)
        vars(self).update(zip(FACTS, facts.tolist(), strict=True))

    def open(self, rows=1):
        self.streams.append(c_void_p())
        assert call("open_batch", self.model, rows, byref(self.streams[-1])) == OK
        return self.streams[-1]

    def process(self, stream, x, status=OK):
        x = np.ascontiguousarray(x, np.float32)
        y = np.empty((len(x), math.prod(x.shape[1:]) // self.input_size, self.output_size), np.float32)
        assert call("process", stream, x, y, len(x)) == status
        return y

    def __del__(self):
        for stream in self.streams:
            call("close", stream)
        call("free", self.model)
