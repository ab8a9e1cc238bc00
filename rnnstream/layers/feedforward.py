"""The layers with weights and no recurrence."""

from typing import Any, Self

import numpy as np

from rnnstream.common.arrays import Array, as_count
from rnnstream.common.limits import LARGEST_TENSOR, LARGEST_VOCABULARY
from rnnstream.engine import memories, steps
from rnnstream.engine.matrix import Matrix
from rnnstream.graph.frame import Graph, StateArray
from rnnstream.graph.functions import IDENTITY
from rnnstream.graph.node import Part, View, whole
from rnnstream.graph.stateless import Lookup, Product
from rnnstream.graph.temporal import Bound, Window
from rnnstream.graph.timing import pieces_of
from rnnstream.graph.weights import Constant, derive
from rnnstream.layers.activation import ACROSS_FEATURES, as_formula, lower_activation, record_activation
from rnnstream.layers.base import NO_MASK_GRADIENT, Layer, Signal, uniform
from rnnstream.models.backprop import Frames, Pullback, Tape


class Affine(Layer):
    """act(x w + bias), where `w` is flattened to a matrix."""

    def __init__(self, w: Any, bias: Any, ndim: int, act: Any, dtype: Any, layout: str) -> None:
        super().__init__(dtype, layout, act=as_formula("act", act))
        self._input_size, self._output_size = self._keep("w", w, ndim=ndim).shape[-2:]
        self._keep_optional("bias", bias, self._arrays["w"].shape[-1:])

    def _matrix(self) -> Array:
        return self._arrays["w"].reshape(-1, self._arrays["w"].shape[-1])

    def _lower(self, graph: Graph, x: Signal, prefix: str) -> Signal:
        act, w = self._options["act"], self._weight("w", prefix)
        w = w if w.ndim == 2 else derive("reshape", (-1, w.shape[-1]), w)
        fused, separate = (IDENTITY, act) if act.name in ACROSS_FEATURES else (act, IDENTITY)
        y = graph.add(Product(x=x.view, w=w, bias=self._optional_weight("bias", prefix), activation=fused))
        return x.with_view(lower_activation(graph, separate, y))

    def _record(self, tape: Tape, frames: Frames, x: Array, prefix: str) -> tuple[Array, Pullback]:
        def multiply(rows: Array, w: Array, bias: Array | None) -> Array:
            step = steps.Product(whole(0, len(w)), 1, (Matrix(w, bias, frames.form),), IDENTITY.coded)
            return frames.sweep(step, [rows], [w.shape[1]])[0]

        w = self._matrix()
        y, through_activation = multiply(x, w, self._arrays.get("bias")), None
        if self._options["act"] != IDENTITY:
            y, through_activation = record_activation(self._options["act"], frames, y)

        def pullback(tape: Tape, dy: Array) -> Array:
            dy = through_activation(tape, dy) if through_activation else dy
            rows = frames.live_rows(dy)
            tape.weights[prefix + "w"] = frames.outer_sum(frames.live_rows(x), rows)
            tape.weights[prefix + "bias"] = rows.sum(0)
            return multiply(dy, w.T, None)

        return y, pullback


class Dense(Affine):
    """act(x w + bias), with `w` of shape (inputs, outputs)."""

    def __init__(
        self, w: Any, bias: Any = None, *, act: Any = None, dtype: Any = "float32", layout: str = "TNS"
    ) -> None:
        super().__init__(w, bias, 2, act, dtype, layout)

    @classmethod
    def random(cls, input_size: int, output_size: int, seed: Any = 0, **options: Any) -> Self:
        rng = np.random.default_rng(seed)
        return cls(uniform(rng, input_size, input_size, output_size), uniform(rng, input_size, output_size), **options)


class Conv1d(Affine):
    """A causal convolution over time, with `w` of shape (kernel, inputs, outputs).

    `w[-1]` meets the current frame, and each earlier tap one `dilation` frames before.
    Its state `x` is the frames that it still needs, oldest first.
    """

    _needs_time = True

    def __init__(
        self,
        w: Any,
        bias: Any = None,
        *,
        dilation: int = 1,
        act: Any = None,
        dtype: Any = "float32",
        layout: str = "TNS",
    ) -> None:
        super().__init__(w, bias, 3, act, dtype, layout)
        self._options["dilation"] = dilation = as_count("dilation", dilation)
        taps, channels, _ = self._arrays["w"].shape
        if (taps - 1) * dilation * channels > LARGEST_TENSOR:
            raise ValueError(f"dilation {dilation} needs a history of more than {LARGEST_TENSOR} numbers.")
        self._delays = [dilation * tap for tap in reversed(range(taps))]

    @classmethod
    def random(cls, input_size: int, output_size: int, kernel_size: int = 3, seed: Any = 0, **options: Any) -> Self:
        rng, fan = np.random.default_rng(seed), input_size * kernel_size
        return cls(uniform(rng, fan, kernel_size, input_size, output_size), uniform(rng, fan, output_size), **options)

    def _lower(self, graph: Graph, x: Signal, prefix: str) -> Signal:
        taps = x.view
        if self._delays[0]:
            graph.state[prefix + "x"] = StateArray((self._delays[0], taps.width))
            options: dict[str, Any] = {"length": x.sequence_length, "name": self._label(prefix)}
            bound, back = graph.add(Bound(x=taps, **options)), tuple(-delay for delay in self._delays)
            taps = graph.add(Window(x=bound, taps=back, reverse=x.reverse, state=(Part(prefix + "x"),), **options))
        # As in Keras, a mask computed from the data ends at a convolution.
        return super()._lower(graph, x._replace(view=taps, live=None), prefix)

    def _record(self, tape: Tape, frames: Frames, x: Array, prefix: str) -> tuple[Array, Pullback]:
        span, width, key = self._delays[0], x.shape[2], prefix + "x"
        if not span:
            return super()._record(tape, frames, x, prefix)
        history = tape.state[key] = tape.state[key].copy()
        pieces = pieces_of(-np.array(self._delays) * width, width, width)
        step = memories.History(whole(0, width), 1, pieces, width, 1, 1, 0, span * width, x.itemsize)
        (taps,) = frames.sweep(step, [x], [len(self._delays) * width], history.reshape(frames.rows, span * width))
        y, through_product = super()._record(tape, frames, taps, prefix)

        def pullback(tape: Tape, dy: Array) -> Array:
            dtaps = frames.live_rows(through_product(tape, dy))
            # Each row's initial history, then its live frames.
            line = np.zeros((frames.rows, span + frames.steps, width), frames.dtype)
            line[np.arange(frames.rows)[:, None], frames.live.sum(0)[:, None] + np.arange(span)] = tape.state[key]
            rows, places = np.nonzero(frames.live)[1], span + frames.positions[frames.live]
            for tap, delay in enumerate(self._delays):
                line[rows, places - delay] += dtaps[:, tap * width : (tap + 1) * width]
            tape.state[key] = line[:, :span]
            return frames.spread(line[rows, places])

        return y, pullback


class Embedding(Layer):
    """Looks each token up in the rows of `w`. A frame is one whole number.

    With `mask_zero`, as in Keras, later recurrent layers skip token 0.
    """

    _takes_tokens, _input_shape = True, ()

    def __init__(self, w: Any, *, mask_zero: bool = False, dtype: Any = "float32", layout: str = "TNS") -> None:
        super().__init__(dtype, layout, mask_zero=bool(mask_zero))
        tokens, self._output_size = self._keep("w", w, ndim=2).shape
        if tokens > LARGEST_VOCABULARY:
            raise ValueError(f"w may have at most {LARGEST_VOCABULARY} rows, got {tokens}.")
        self._input_size = 1

    @classmethod
    def random(cls, input_size: int, output_size: int, seed: Any = 0, **options: Any) -> Self:
        """`input_size` is the number of tokens."""
        return cls(np.random.default_rng(seed).standard_normal((input_size, output_size)), **options)

    def _look_up(self, graph: Graph, x: View, table: Constant, prefix: str) -> View:
        return graph.add(Lookup(x=x, table=graph.add_constant(table), width=table.shape[1], name=self._label(prefix)))

    def _lower(self, graph: Graph, x: Signal, prefix: str) -> Signal:
        live = x.view if self._options["mask_zero"] else None
        return x._replace(live=live).with_view(self._look_up(graph, x.view, self._weight("w", prefix), prefix))

    def _record(self, tape: Tape, frames: Frames, x: Array, prefix: str) -> tuple[Array, Pullback]:
        if self._options["mask_zero"]:
            raise NotImplementedError(NO_MASK_GRADIENT)

        def pullback(tape: Tape, dy: Array) -> Array:
            gradient = tape.weights[prefix + "w"] = np.zeros_like(self._arrays["w"])
            np.add.at(gradient, frames.live_rows(x)[:, 0].astype(np.intp), frames.live_rows(dy))
            return np.zeros_like(x)

        return frames.apply(lambda graph, view: self._look_up(graph, view, self._arrays["w"], prefix), x), pullback

    def __repr__(self) -> str:
        return f"Embedding({len(self._arrays['w'])} tokens -> {self._output_size})"


class Scale(Layer):
    """Multiplies each feature by its `gain` and adds its `bias`, as batch normalisation does at inference."""

    def __init__(self, gain: Any, bias: Any = None, *, dtype: Any = "float32", layout: str = "TNS") -> None:
        super().__init__(dtype, layout)
        self._input_size = self._output_size = len(self._keep("gain", gain, ndim=1))
        self._keep_optional("bias", bias, (self._input_size,))

    @classmethod
    def random(cls, input_size: int, seed: Any = 0, **options: Any) -> Self:
        rng = np.random.default_rng(seed)
        return cls(1 + uniform(rng, input_size, input_size), uniform(rng, input_size, input_size), **options)

    def _scale(self, graph: Graph, x: View, gain: Constant, bias: Constant | None) -> View:
        y = graph.apply("mul", x, graph.add_constant(gain))
        return y if bias is None else graph.apply("add", y, graph.add_constant(bias))

    def _lower(self, graph: Graph, x: Signal, prefix: str) -> Signal:
        return x.with_view(
            self._scale(graph, x.view, self._weight("gain", prefix), self._optional_weight("bias", prefix))
        )

    def _record(self, tape: Tape, frames: Frames, x: Array, prefix: str) -> tuple[Array, Pullback]:
        def pullback(tape: Tape, dy: Array) -> Array:
            rows = frames.live_rows(dy)
            tape.weights.update({prefix + "gain": (rows * frames.live_rows(x)).sum(0), prefix + "bias": rows.sum(0)})
            return frames.spread(rows * self._arrays["gain"])

        return frames.apply(
            lambda graph, view: self._scale(graph, view, self._arrays["gain"], self._arrays.get("bias")), x
        ), pullback


def batch_norm(gain: Any, bias: Any, mean: Array, variance: Array, epsilon: float) -> Scale:
    gain = gain / np.sqrt(variance + epsilon)
    return Scale(gain, bias - mean * gain, dtype="float64")


class LayerNorm(Scale):
    """Standardises each frame, then multiplies it by `gain` and adds `bias`."""

    def __init__(
        self, gain: Any, bias: Any = None, *, eps: float = 1e-5, dtype: Any = "float32", layout: str = "TNS"
    ) -> None:
        if not 0 <= float(eps) < np.inf:
            raise ValueError(f"eps must be finite and not negative, got {eps}.")
        super().__init__(gain, bias, dtype=dtype, layout=layout)
        self._options["eps"] = float(eps)

    def _standardise(self, graph: Graph, x: View) -> View:
        return graph.standardise(x, self._options["eps"])

    def _lower(self, graph: Graph, x: Signal, prefix: str) -> Signal:
        return super()._lower(graph, x._replace(view=self._standardise(graph, x.view)), prefix)

    def _record(self, tape: Tape, frames: Frames, x: Array, prefix: str) -> tuple[Array, Pullback]:
        standard = frames.apply(self._standardise, x)
        y, through_scale = super()._record(tape, frames, standard, prefix)

        def pullback(tape: Tape, dy: Array) -> Array:
            d, rows = frames.live_rows(through_scale(tape, dy)), frames.live_rows(standard)
            d -= d.mean(1, keepdims=True) + rows * (d * rows).mean(1, keepdims=True)
            return frames.spread(d / np.sqrt(frames.live_rows(x).var(1, keepdims=True) + self._options["eps"]))

        return y, pullback
