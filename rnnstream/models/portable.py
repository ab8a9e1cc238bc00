"""Adds to a saved model what the C library reads: the plan of its stream, and where that plan's arrays lie."""

import zlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from rnnstream.common import container
from rnnstream.common.arrays import FLOAT32, Array
from rnnstream.engine.core.records import Format
from rnnstream.graph.plan import FORMS

if TYPE_CHECKING:
    from rnnstream.models.model import Model

CANNOT_STREAM, IN_FLOAT64 = 8, 9  # as in rnnstream.h


def pack(model: Model, description: Any, arrays: Mapping[str, Array]) -> bytes:
    """`engine/library.pyx` reads the tensor "#plan" in this order."""
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    status = IN_FLOAT64 if model.dtype != FLOAT32 else 0 if model._can_stream() else CANNOT_STREAM
    head, tables, tail = ([], [], []) if status else _plan(model, arrays)
    places = _places(tables, arrays)
    head = [0, Format.PLAN_VERSION, status, *head]
    plan = arrays["#plan"] = np.concatenate([head, np.zeros(6 * len(places)), tail], dtype=np.float64)
    # Only safetensors knows where it puts each array.
    starts, data = container.layout(container.pack("model", description, arrays))
    for index, (name, start, table) in enumerate(places):
        strides = [stride // 4 * (size > 1) or 1 for stride, size in zip(table.strides, table.shape, strict=True)]
        plan[len(head) + 6 * index :][:6] = table.dtype != FLOAT32, (starts[name] + start) // 4, *table.shape, *strides
    total = zlib.crc32(plan[1:].data, zlib.crc32(data[: starts["#plan"]]))
    plan[0] = zlib.crc32(data[starts["#plan"] + plan.nbytes :], total)
    del data
    return container.pack("model", description, arrays)


def _plan(model: Model, weights: Mapping[str, Array]) -> tuple[list[float], list[Array], list[float]]:
    program, initial = model._program, model._state_layout.initial
    schedule, graph = program.schedule(4, True), program.timing.graph
    tables = [schedule.table(weights, number) for number in range(len(schedule.tables))]
    tail = [*schedule.words.tolist(), len(tables) if initial.size else -1]
    tables += [initial] * bool(initial.size)
    for port in graph.inputs + graph.outputs:
        tail += [len(port.name.encode()), *port.name.encode()]
    tail.append(len(graph.given))
    spans = {node.out: span for node, span in program.state.spans.items()}
    for port in graph.given:
        tail += [len(port.name.encode()), *port.name.encode(), *spans[port.value][::-1]]
    stated = [model.hop, program.delay, model.delay, model.metadata.get("sample_rate", 0)]
    facts = [
        int(fact) if isinstance(fact, int | float) and 0 <= fact < 2**31 else -(k == 2) for k, fact in enumerate(stated)
    ]
    return [FORMS[model.precision], *facts, len(tables)], tables, tail


def _places(tables: list[Array], arrays: dict[str, Array]) -> list[tuple[str, int, Array]]:
    """The array that each table looks into, and from which byte. One that is computed joins the arrays."""
    spans = sorted((array.ctypes.data, array.ctypes.data + array.nbytes, name) for name, array in arrays.items())
    firsts, places = np.array([span[0] for span in spans], np.uint64), list[tuple[str, int, Array]]()
    for table in tables:
        low, high = np.lib.array_utils.byte_bounds(table)
        first, end, name = spans[int(np.searchsorted(firsts, np.uint64(low), "right")) - 1] if spans else (0, 0, "")
        if not (
            first <= low
            and high <= end
            and all(s > 0 or n == 1 for s, n in zip(table.strides, table.shape, strict=True))
        ):
            table = arrays[name := f"#plan.{len(places)}"] = np.ascontiguousarray(table)
            low = first
        places.append((name, low - first, table))
    return places
