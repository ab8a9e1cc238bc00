"""Finds which output is the next value of which input, where the graph itself shows it."""

from collections.abc import Mapping

import numpy as np

from rnnstream.common.arrays import Array
from rnnstream.tracing.cell_patterns import Matcher
from rnnstream.tracing.simplify import final_state
from rnnstream.tracing.tracer import PLACE, Tracer, values_in


def evident_pairs(tracer: Tracer, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> dict[str, str]:
    """Equal shapes prove nothing: a denoiser's mask is shaped like its input. The evidence that counts is a cell
    whose old and new state stand at the same places in the two, or an output that is its input shifted along.
    """
    # (new state, old state, whether that is in the same order or only somewhere among them)
    links: list[tuple[Array, Array, bool]] = []
    output_values = {name: values_in(addresses) for name, addresses in outputs.items()}
    matcher, results = Matcher(tracer, tracer.ops), set().union(*output_values.values())
    for op in tracer.ops:
        if op.kind == "scan":
            parts = 2 if op.options["cell"] == "lstm" else 1
            halves = (np.split(state, parts, axis=1) for state in (final_state(tracer, op), op.operands[1]))
            links += [(new.reshape(-1), old.reshape(-1), True) for new, old in zip(*halves, strict=True)]
        elif op.outputs[0] in results and (cell := matcher.cell_at(op)) and cell.options["cell"] != "rnn":
            links += [
                (new, cell.sources if old is None else old, old is not None)
                for new, old in zip(cell.new, cell.old, strict=True)
            ]
    pairs, link_sources = [], [values_in(predecessor) for _, predecessor, _ in links]
    for source, old in inputs.items():
        # Comparing sets of values first spares a deep model from comparing every input, output and link.
        own = values_in(old)
        near = [link for link, values in zip(links, link_sources, strict=True) if values & own]
        reach = own.union(*(values_in(successor) for successor, _, _ in near))
        for target, new in outputs.items():
            is_near = old.shape == new.shape and reach & output_values[target]
            if is_near and _feeds_back(old.reshape(-1), new.reshape(-1) & PLACE, near):
                pairs.append((source, target))
    sources, targets = [source for source, _ in pairs], [target for _, target in pairs]
    return {source: target for source, target in pairs if sources.count(source) == targets.count(target) == 1}


def _feeds_back(old: Array, new: Array, links: list[tuple[Array, Array, bool]]) -> bool:
    if (np.isin(new, old) & (new != old)).any() and not np.isin(new, old).all():
        return True
    order = np.argsort(new)
    for successor, predecessor, in_order in links:
        places = order[np.minimum(np.searchsorted(new, successor, sorter=order), len(new) - 1)]
        matches = np.array_equal(old[places], predecessor) if in_order else np.isin(old[places], predecessor).all()
        if matches and np.array_equal(new[places], successor):
            return True
    return False
