"""Finds which output is the next value of which input, where the graph itself proves it."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from rnnstream.common.arrays import Array, Shape
from rnnstream.graph.stateless import Scan
from rnnstream.tracing.cell_patterns import Matcher
from rnnstream.tracing.simplify import needed
from rnnstream.tracing.source import Trace
from rnnstream.tracing.tracer import Finder, Tracer, values_in


class ForgetsError(ValueError):
    pass


class UnprovedStateError(ValueError):
    def __init__(self, proved: dict[str, str], candidates: dict[str, list[str]]) -> None:
        listing = "; ".join(
            f"{source!r} could continue from {' or '.join(map(repr, targets))}"
            for source, targets in candidates.items()
        )
        super().__init__(
            f"The graph does not show for certain which inputs are state: {listing}. "
            "Pass state with an output for each input that is."
            + " If none of those is, they stay inputs:"
            * bool(proved)
        )
        self.proved = proved


def check_remembers(trace: Trace) -> None:
    for op in needed(trace.tracer.ops, (y.addresses for y in trace.outputs.values())):
        is_one_step = isinstance(op.node, Scan) and op.node.count == 1 and trace.tracer.is_timed(op.operands[0])
        if is_one_step and trace.tracer.is_constant(op.operands[1]):
            raise ForgetsError(
                f"{op.node.name} sees one step at a time and has no state input, so it would forget each frame."
            )


def choose_pairs(trace: Trace, sequences: list[str], named: Mapping[str, str] | None) -> Mapping[str, str]:
    """Check those that the caller has `named`, or else find those that are proved."""
    inputs = {name: frame for name, frame in trace.inputs.items() if name not in sequences}
    outputs = {name: y.addresses for name, y in trace.outputs.items()}
    for source, target in (named or {}).items():
        if source not in inputs or target not in outputs:
            raise ValueError(
                f"state pairs {source!r} with {target!r}, but the inputs that can be state are {list(inputs)} "
                f"and the outputs {list(outputs)}."
            )
        if inputs[source].size != outputs[target].size and not trace.outputs[target].time:
            raise ValueError(
                f"state pairs {source!r} of shape {inputs[source].shape} "
                f"with {target!r} of shape {outputs[target].shape}."
            )
    if named is not None or len(trace.inputs) == 1:
        return named or {}
    outputs = {name: addresses for name, addresses in outputs.items() if not trace.outputs[name].time}
    pairs = proved_pairs(trace.tracer, inputs, outputs)
    by_shape: dict[Shape, list[str]] = {}
    for name in outputs.keys() - pairs.values() if len(trace.outputs) > 1 or not sequences else ():
        by_shape.setdefault(outputs[name].shape, []).append(name)
    # Without a time axis, the first input that is left carries the frames.
    unproved = [name for name in inputs if name not in pairs][not sequences :]
    if candidates := {
        name: sorted(by_shape[inputs[name].shape]) for name in unproved if inputs[name].shape in by_shape
    }:
        raise UnprovedStateError(pairs, candidates)
    return pairs


def proved_pairs(tracer: Tracer, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> dict[str, str]:
    """Equal shapes prove nothing: a denoiser's mask is shaped like its input. The evidence that counts is a cell or a
    cache whose old and new state stand at the same places in the two, or an output that is its input shifted along.
    """
    # (new state, old state, whether that is in the same order or only somewhere among them)
    links: list[tuple[Array, Array, bool]] = []
    for old, new, op in tracer.links + tracer.joins:
        cell = getattr(op and op.node, "cell", None)
        ends = np.cumsum(list(cell.state.values())) if cell else [len(old)]
        halves = (np.split(state.reshape(-1, ends[-1]), ends[:-1], axis=1) for state in (new, old))
        links += [(after.reshape(-1), before.reshape(-1), True) for after, before in zip(*halves, strict=True)]
    makers: dict[int, list[str]] = {}
    for name, addresses in outputs.items():
        for value in values_in(addresses):
            makers.setdefault(value, []).append(name)
    matcher = Matcher(tracer, tracer.ops)
    for op in tracer.ops:
        if (
            not isinstance(op.node, Scan)
            and op.outputs[0] in makers
            and (cell := matcher.cell_at(op))
            and len(cell.gates) > 1
        ):
            links += [
                (new, cell.sources if old is None else old, old is not None)
                for new, old in zip(cell.new, cell.old, strict=True)
            ]
    by_source: dict[int, list[tuple[Array, Array, bool]]] = {}
    for link in links:
        for value in values_in(link[1]):
            by_source.setdefault(value, []).append(link)
    pairs = []
    for source, old in inputs.items():
        # Going by values first spares a deep model from comparing every input, output and link.
        near = by_source.get(own := min(values_in(old)), [])
        reach = {own}.union(*(values_in(successor) for successor, _, _ in near))
        for target in {name for value in reach for name in makers.get(value, [])}:
            if old.shape == outputs[target].shape and _feeds_back(old.reshape(-1), outputs[target].reshape(-1), near):
                pairs.append((source, target))
    sources, targets = Counter(source for source, _ in pairs), Counter(target for _, target in pairs)
    return {source: target for source, target in pairs if sources[source] == targets[target] == 1}


def _feeds_back(old: Array, new: Array, links: list[tuple[Array, Array, bool]]) -> bool:
    is_kept = (new >= old[0]) & (new <= old[-1])
    if (is_kept & (new != old)).any() and not is_kept.all():
        return True
    finder = Finder(new)
    for successor, predecessor, in_order in links:
        places, found = finder.search(successor)
        if found.all() and (
            np.array_equal(old[places], predecessor) if in_order else np.isin(old[places], predecessor).all()
        ):
            return True
    return False
