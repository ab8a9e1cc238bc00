"""Runs a Keras model under the tracer, and passes masks from layer to layer as the file's version does."""

import inspect
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial, reduce
from graphlib import TopologicalSorter
from typing import Any

from rnnstream.formats.keras import layers, recurrent
from rnnstream.formats.keras.file import KerasFile
from rnnstream.formats.keras.model import MODELS, Call, Entry, Ref, leaves, mapped
from rnnstream.formats.keras.operations import operation_for
from rnnstream.graph.functions import Formula
from rnnstream.tracing import formulas, reductions
from rnnstream.tracing.elementwise import add, apply, divide, multiply, where
from rnnstream.tracing.indexing import concatenate, flip
from rnnstream.tracing.layout import broadcast_to, expand_dims, reshape
from rnnstream.tracing.tracer import UnsupportedError, active
from rnnstream.tracing.walk import UNKNOWN, Walk

RECURRENT = re.compile(r"(CuDNN)?(LSTM|GRU)|SimpleRNN|RNN|ConvLSTM\dD")
# Settings that matter only to training or to speed, or that the weights' shapes repeat.
NO_EFFECT = re.compile(
    r".*(_initializer|_regularizer|_constraint|dropout|_shape|_dim|momentum)|name|trainable|dtype|seed|rate|stddev|l1|l2"
    r"|units|filters|kernel_size|rank|depth_multiplier|use_bias|center|scale|use_scale|shared_axes|num_heads|autocast"
    r"|input_length|unroll|implementation|unit_forget_bias|use_cudnn|synchronized|fused|flash_attention|renorm.*"
)
MERGE_MODES: dict[str | None, Callable[..., Any]] = {
    "concat": lambda a, b: [concatenate([a, b], -1)],
    "sum": lambda a, b: [add(a, b)],
    "mul": lambda a, b: [multiply(a, b)],
    "ave": lambda a, b: [divide(add(a, b), 2)],
    None: lambda a, b: [a, b],
}


@dataclass
class Signal:
    value: Any
    mask: Any = None


class Version:
    """What differs between the releases of Keras."""

    def __init__(self, file: KerasFile, hard_sigmoid_slope: float | None) -> None:
        self.is_from = file.is_from
        self.hard_sigmoid_slope = hard_sigmoid_slope or {"2.": 0.2, "3.": 1 / 6}.get(file.version[:2])
        # This release alone drops the mask after a layer that computes its own, so its models were trained that way.
        self.drops_computed_masks = file.version == "3.16.0"
        self.zeroes_bidirectional = (
            file.is_from(2, 4) or (file.is_from(2, 2, 4) and "tf" in file.version) or not file.version
        )

    def keeps_mask(self, kind: str) -> bool:
        if kind in ("Bidirectional", "TimeDistributed", "Attention", "AdditiveAttention") or RECURRENT.fullmatch(kind):
            return not self.drops_computed_masks
        return kind in layers.MASK_KEEPING or (kind in layers.MASK_KEEPING_IN_3 and self.is_from(3))

    def activation(self, name: Any) -> Any:
        if name == "hard_sigmoid":
            if self.hard_sigmoid_slope is None:
                raise ValueError(
                    "It does not state its Keras version. Pass hard_sigmoid_slope=0.2 for Keras 2, or 1/6 for Keras 3."
                )
            return Formula(name, self.hard_sigmoid_slope, 0.5)
        if isinstance(name, dict) and name.get("class_name") in ("LeakyReLU", "ELU"):
            slope = name["config"].get("negative_slope", name["config"].get("alpha"))
            return Formula("elu" if name["class_name"] == "ELU" else "leaky_relu", slope)
        if isinstance(name, dict) or name not in layers.ACTIVATIONS:
            raise UnsupportedError(f"the activation {name.get('class_name') if isinstance(name, dict) else name}")
        return layers.ACTIVATIONS[name]

    def settings(self, entry: Entry, used: Collection[str]) -> dict[str, Any]:
        """Those of a layer's settings that are `used`. Any other that is switched on is refused."""
        for key, value in entry.config.items():
            if (
                key not in used
                and (value is True or (value is not None and value not in (0, [], {})))
                and not NO_EFFECT.fullmatch(key)
            ):
                raise UnsupportedError(f"{key}={value!r:.40}")
        chosen = {key: value for key, value in entry.config.items() if key in used}
        return chosen | {key: self.activation(value) for key, value in chosen.items() if key.endswith("activation")}


def _values(tree: Any) -> Any:
    return mapped(lambda signal: signal.value, tree, Signal)


def _masks(tree: Any) -> Any:
    masks = mapped(lambda signal: signal.mask, tree, Signal) if isinstance(tree, Signal | list | tuple) else None
    return masks if any(mask is not None for mask in leaves(masks)) else None


def _parameters(*functions: Callable[..., Any]) -> set[str]:
    return {name for function in functions for name in inspect.signature(function).parameters}


class Network(Walk):
    def __init__(self, version: Version) -> None:
        super().__init__()
        self.version = version

    def run(self, model: Entry, inputs: list[Signal], prefix: str) -> list[Any]:
        """`prefix` starts the names of its weights."""
        calls = {Ref(name, index): call for name, part in model.parts.items() for index, call in enumerate(part.calls)}
        done: dict[Ref, Any] = {ref: [signal] for ref, signal in zip(leaves(model.inputs), inputs, strict=True)}

        def signal_at(ref: Ref) -> Any:
            outputs = done[ref._replace(output=0)]
            return UNKNOWN if outputs is UNKNOWN else outputs[ref.output]

        needs = {
            ref: [r._replace(output=0) for r in leaves(list(call)) if isinstance(r, Ref)] for ref, call in calls.items()
        }
        # Keras calls first what is furthest from the outputs.
        depths = dict.fromkeys([*done, *calls], 0)
        for ref in reversed(list(TopologicalSorter(needs).static_order())):
            depths |= {other: max(depths[other], depths[ref] + 1) for other in needs.get(ref, ())}
        for ref in sorted(calls, key=lambda ref: -depths[ref]):
            if ref not in done:
                entry, call = model.parts[ref.layer], Call(*mapped(signal_at, list(calls[ref])))
                trace = partial(self.call, entry, call, f"{prefix}{ref.layer}/")
                done[ref] = self.step(f"{entry.kind.split()[-1]} {ref.layer!r}", entry.kind, trace)
        return [signal_at(ref) for ref in leaves(model.outputs)]

    def call(self, entry: Entry, call: Call, prefix: str) -> Any:
        kind, (arguments, options) = entry.kind, call
        is_operation = entry.is_operation or kind in ("TFOpLambda", "SlicingOpLambda")
        handler: Callable[..., Any] = (
            self.operation if is_operation else self.recurrent if RECURRENT.fullmatch(kind) else self.plain
        )
        handler = {"Bidirectional": self.bidirectional, "TimeDistributed": self.time_distributed}.get(kind, handler)
        if kind not in (*MODELS, *layers.LAYERS) and handler == self.plain:
            raise UnsupportedError
        if options.get("training") and not re.fullmatch("Dense|Activation|Conv.D|LayerNormalization", kind):
            raise UnsupportedError("training=True")
        if any(leaf is UNKNOWN for leaf in leaves([arguments, options])):
            self.unsupported_within(entry)
            return UNKNOWN
        options = {
            key: value for key, value in options.items() if key not in ("training", "name") and value is not None
        }
        if not arguments:
            arguments = [options.pop(next(iter(options)))]
        recorded = _values(options.pop("mask", None))
        is_recorded = any(leaf is not None for leaf in leaves(recorded))
        mask = recorded if is_recorded else _masks(arguments[0])
        if not is_recorded and mask is not None and "initial_state" in options and self.version.is_from(3):
            # Keras 3 hands a layer its mask only if the call has no other tensor, though the mask still passes on.
            y, *others = handler(entry, Call(arguments, options), None, prefix)
            return [Signal(y.value, mask if y.value.ndim > 2 and self.version.keeps_mask(kind) else None), *others]
        if kind in MODELS:
            signals = _signals(arguments[0], entry.inputs)
            masks = leaves(mask) if len(leaves(mask)) == len(signals) else [signal.mask for signal in signals]
            return self.run(entry, [Signal(s.value, m) for s, m in zip(signals, masks, strict=True)], prefix)
        return handler(entry, Call(arguments, options), mask, prefix)

    def unsupported_within(self, entry: Entry) -> None:
        for key in entry.config.keys() & {"activation", "recurrent_activation"}:
            self.version.activation(entry.config[key])

    def bound(self, function: Callable[..., Any], entry: Entry, prefix: str, *others: Callable[..., Any]) -> Any:
        """`function` with the layer's weights and settings. `others` take the rest of the settings."""
        weights = {name: active().weight(prefix + name, array) for name, array in entry.weights.items()}
        names = _parameters(function)
        offered = self.version.settings(entry, _parameters(function, *others)) | weights
        offered |= {"weights": weights, "is_from": self.version.is_from, "activate": layers.activate}
        return partial(function, **{name: value for name, value in offered.items() if name in names})

    def operation(self, entry: Entry, call: Call, mask: Any, prefix: str) -> list[Signal]:
        name, function = operation_for(entry)
        settings = {
            k: v for k, v in entry.config.items() if k not in ("name", "trainable", "function") and v is not None
        }
        settings = settings if entry.is_operation else {}
        arguments, options = _values(call.arguments), settings | _values(call.options)
        try:
            inspect.signature(function).bind(*arguments, **options)  # type: ignore[arg-type]
        except TypeError:
            raise UnsupportedError(
                f"these arguments for {name}" if function else "" if entry.is_operation else name
            ) from None
        results = function(*arguments, **options)  # type: ignore[misc]
        return list(map(Signal, results if isinstance(results, list) else [results]))

    def plain(self, entry: Entry, call: Call, mask: Any, prefix: str) -> list[Signal]:
        kind, function = entry.kind, layers.LAYERS[entry.kind]
        names, arguments, options = (
            list(inspect.signature(function).parameters),
            _values(call.arguments),
            _values(call.options),
        )
        attended = []
        for name, signal in (dict(zip(names, call.arguments, strict=False)) | call.options).items():
            if f"{name}_mask" in names:
                options.setdefault(f"{name}_mask", signal.mask)
                attended.append(signal)
        for signal in attended if self.version.is_from(3, 8) else ():
            # MultiHeadAttention takes the masks off its arguments, also for the layers that read them later.
            signal.mask = None
        if kind in ("Multiply", "Maximum", "Minimum") and mask is not None and self.version.is_from(3, 4):
            arguments = [_filled_in(kind, call.arguments[0])]
        results = self.bound(function, entry, prefix)(
            *arguments, **options, **({"mask": mask} if "mask" in names else {})
        )
        y, *others = results if isinstance(results, list) else [results]
        return [Signal(y, self.mask_after(entry, arguments[0], mask)), *map(Signal, others)]

    def mask_after(self, entry: Entry, x: Any, mask: Any) -> Any:
        kind, is_new = entry.kind, self.version.is_from(3, 4)
        if kind == "Masking":
            return reductions.max(apply("not_equal", x, entry.config["mask_value"]), -1)
        if kind == "Embedding":
            return apply("not_equal", x, 0) if entry.config.get("mask_zero") else None
        if mask is None or kind not in (*layers.MERGES, "Average", "Concatenate"):
            return leaves(mask)[0] if self.version.keeps_mask(kind) else None
        if kind == "Concatenate" and entry.config["axis"] % x[0].ndim < x[0].ndim - 1:
            whole = [
                broadcast_to(apply("equal", 0, 0) if m is None else m, v.shape[:-1])
                for v, m in zip(x, mask, strict=True)
            ]
            return concatenate(whole, entry.config["axis"] % x[0].ndim)
        present = [m for m in mask if m is not None]
        if is_new and len(present) < len(mask):
            return None
        return reduce(formulas.logical_or if is_new else formulas.logical_and, present)

    def core(self, entry: Entry, prefix: str, *others: Callable[..., Any]) -> recurrent.Core:
        if entry.kind == "RNN":
            self.version.settings(entry, _parameters(*others))
            return self.core(entry.parts["cell"], f"{prefix}cell/")
        if entry.kind == "StackedRNNCells":
            parts = entry.parts.items()
            return recurrent.stacked(
                [(self.core(part, f"{prefix}{key}/"), 1 + ("LSTM" in part.kind)) for key, part in parts]
            )
        if not RECURRENT.fullmatch(entry.kind.removesuffix("Cell")):
            raise UnsupportedError(entry.kind)
        function = recurrent.conv_lstm_cell if entry.kind.startswith("Conv") else partial(recurrent.cell, entry.kind)
        return self.bound(function, entry, prefix, *others)()  # type: ignore[no-any-return]

    def recurrent(self, entry: Entry, call: Call, mask: Any, prefix: str, **changes: Any) -> list[Signal]:
        x, *states = leaves([_values(call.arguments), _values(call.options.get("initial_state", []))])
        mask, core = leaves(mask)[0], self.core(entry, prefix, recurrent.recurrent)
        settings = {
            key: value for key, value in entry.config.items() if key in _parameters(recurrent.recurrent)
        } | changes
        if call.options.keys() - {"initial_state"}:
            raise UnsupportedError(f"the arguments {list(call.options)}")
        y, *states = recurrent.recurrent(core, x, states or None, mask, **settings)
        keeps_mask = settings.get("return_sequences") and self.version.keeps_mask(entry.kind)
        return [Signal(y, mask if keeps_mask else None), *map(Signal, states)]

    def bidirectional(self, entry: Entry, call: Call, mask: Any, prefix: str) -> list[Signal]:
        x, *states = leaves([_values(call.arguments), _values(call.options.get("initial_state", []))])
        sides, half = [], len(states) // 2
        for (key, part), own in zip(entry.parts.items(), (states[:half], states[half:]), strict=True):
            zeroes = part.config["return_sequences"] and self.version.zeroes_bidirectional
            sides.append(
                self.recurrent(part, Call([x, *own], {}), mask, f"{prefix}{key}/", zero_output_for_mask=zeroes)
            )
        (a, *forward), (b, *backward) = sides
        is_sequence = entry.parts["forward_layer"].config["return_sequences"]
        ys = MERGE_MODES[self.version.settings(entry, ["merge_mode"])["merge_mode"]](
            a.value, flip(b.value, 1) if is_sequence else b.value
        )
        return [*(Signal(y, a.mask) for y in ys), *forward, *backward]

    def time_distributed(self, entry: Entry, call: Call, mask: Any, prefix: str) -> Any:
        x, inner = call.arguments[0].value, entry.parts["layer"]

        def folded(array: Any) -> Any:
            return reshape(array, [x.shape[0] * x.shape[1], *array.shape[2:]])

        def unfolded(array: Any) -> Any:
            return reshape(array, [*x.shape[:2], *array.shape[1:]])

        # A mask of the steps means nothing to the inner layer, but one of what lies within each step does.
        inner_mask = folded(mask) if mask is not None and mask.ndim > 2 else None
        trace = partial(self.call, inner, Call([Signal(folded(x), inner_mask)], {}), prefix)
        results = self.step(active().name, inner.kind, trace)
        if results is UNKNOWN or any(result is UNKNOWN for result in results):
            return UNKNOWN
        y, own_mask = results[0].value, results[0].mask
        if not self.version.is_from(3):
            mask = (
                unfolded(own_mask)
                if own_mask is not None
                else mask
                if mask is None or mask.ndim == 2
                else reductions.max(mask, range(2, mask.ndim))
            )
        return [Signal(unfolded(y), mask if self.version.keeps_mask(entry.kind) else None)]


def _signals(argument: Any, inputs: Any) -> list[Signal]:
    """In the order of a nested model's inputs."""
    if isinstance(argument, dict) and isinstance(inputs, dict):
        argument = [argument[key] for key in inputs]
    return (
        [argument]
        if isinstance(argument, Signal)
        else [
            s for item in (argument.values() if isinstance(argument, dict) else argument) for s in _signals(item, None)
        ]
    )


def _filled_in(kind: str, operands: list[Signal]) -> list[Any]:
    """From Keras 3.4 on, a masked operand takes no part in a product, and a product of none is zero."""
    if kind != "Multiply":
        raise UnsupportedError("a mask")
    masks = [expand_dims(x.mask, -1) for x in operands if x.mask is not None]
    factors = [x.value if x.mask is None else where(expand_dims(x.mask, -1), x.value, 1) for x in operands]
    return factors + ([reduce(formulas.logical_or, masks)] if len(masks) == len(operands) else [])
