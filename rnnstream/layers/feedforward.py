"""The layers with weights and no recurrence."""

from typing import Any, Self

import numpy as np

from rnnstream.common.arrays import Array, as_count
from rnnstream.common.limits import LARGEST_TENSOR, LARGEST_VOCABULARY
from rnnstream.graph.frame import Graph, StateArray
from rnnstream.graph.functions import IDENTITY
from rnnstream.graph.node import Part
from rnnstream.graph.stateless import Lookup, Product
from rnnstream.graph.temporal import Bound, Window
from rnnstream.graph.weights import derive
from rnnstream.layers.activation import ACROSS_FEATURES, as_formula, lower_activation
from rnnstream.layers.base import Layer, Signal, uniform


class Affine(Layer):
    """act(x w + bias), where `w` is flattened to a matrix."""

    def __init__(self, w: Any, bias: Any, ndim: int, act: Any, dtype: Any, layout: str) -> None:
        super().__init__(dtype, layout, act=as_formula("act", act))
        self._input_size, self._output_size = self._keep("w", w, ndim=ndim).shape[-2:]
        self._keep_optional("bias", bias, self._arrays["w"].shape[-1:])

    def _lower(self, graph: Graph, x: Signal, prefix: str) -> Signal:
        act, w = self._options["act"], self._weight("w", prefix)
        w = w if w.ndim == 2 else derive("reshape", (-1, w.shape[-1]), w)
        fused, separate = (IDENTITY, act) if act.name in ACROSS_FEATURES else (act, IDENTITY)
        y = graph.add(Product(x=x.view, w=w, bias=self._optional_weight("bias", prefix), activation=fused))
        return x.with_view(lower_activation(graph, separate, y))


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

    def _lower(self, graph: Graph, x: Signal, prefix: str) -> Signal:
        live = x.view if self._options["mask_zero"] else None
        table = graph.add_constant(self._weight("w", prefix))
        lookup = Lookup(x=x.view, table=table, width=self._arrays["w"].shape[1], name=self._label(prefix))
        return x._replace(live=live).with_view(graph.add(lookup))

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

    def _lower(self, graph: Graph, x: Signal, prefix: str) -> Signal:
        y, bias = (
            graph.apply("mul", x.view, graph.add_constant(self._weight("gain", prefix))),
            self._optional_weight("bias", prefix),
        )
        return x.with_view(y if bias is None else graph.apply("add", y, graph.add_constant(bias)))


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

    def _lower(self, graph: Graph, x: Signal, prefix: str) -> Signal:
        return super()._lower(graph, x._replace(view=graph.standardise(x.view, self._options["eps"])), prefix)
