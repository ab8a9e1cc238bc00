"""Draws ONNX programs that move along time, on (batch, channel, time)."""

import numpy as np
from onnx_tools import Builder

END = 2**62


class Program:
    def __init__(self, seed, kinds=None):
        self.rng, self.b = np.random.default_rng(seed), Builder(19, seed)
        self.channels, self.log, self.must_be_positive = self.pick(1, 2, 4, 6), [], []
        self.values = [self.b.input("x", ["B", self.channels, "T"])]
        for _ in range(self.between(1, 5)):
            self.log.append(self.pick(*(kinds or KINDS)))
            self.values.append(getattr(self, self.log[-1])(self.values[-1]))
        self.outputs = {"y": self.pick(*[self.values[-1]] * 5, self.reduced(self.values[-1]))}
        if self.between(0, 3) == 0:
            self.outputs["middle"] = self.b.Neg(self.pick(*self.values))

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def amount(self):
        return self.pick(0, 0, 1, 2, self.between(0, 6), self.between(0, 45))

    def length(self, x):
        return self.b.Shape(x, start=2)

    def cut(self, x, start, end=(END,), step=1):
        return self.b.Slice(x, start, end, [2], [step])

    def reduced(self, x):
        if self.between(0, 2) == 0:
            return self.b.Gather(x, [self.pick(0, -1, -1, 1, -3)], axis=2)
        return getattr(self.b, self.pick("ReduceMean", "ReduceMax", "ReduceMin"))(x, [2])

    def geometry(self, taps, pooling=False):
        strides, dilation = [self.pick(1, 1, 2, 3)], self.pick(1, 1, 2, 5)
        if self.between(0, 4) == 0 and taps >= strides[0]:
            return {"strides": strides, "auto_pad": self.pick("SAME_UPPER", "SAME_LOWER", "VALID")}
        pads = [min(self.amount(), taps - 1) if pooling else self.amount() for _ in range(2)]
        causal = [(taps - 1) * (1 if pooling else dilation), 0]
        return {"strides": strides, "dilations": [dilation], "pads": self.pick(pads, causal)}

    def pad(self, x):
        mode, amounts = self.pick("constant", "constant", "constant", "edge", "reflect"), [self.amount(), self.amount()]
        if mode == "constant":
            signs = self.pick([1, 1], [1, 1], [1, -1], [-1, 1])
            return self.b.Pad(x, np.multiply(amounts, signs), self.pick(0.0, 0.0, 0.5), [2])
        return self.b.Pad(x, [amount % 4 for amount in amounts], "", [2], mode=mode)

    def crop(self, x):
        return self.cut(x, [self.amount() % 9], [-self.amount() or END], self.pick(1, 1, 1, 2, 3))

    def shift(self, x):
        return self.b.Add(x, self.cut(self.b.Pad(x, [self.amount(), 0], "", [2]), [0], self.length(x)))

    def join(self, x):
        end = self.b.Expand(
            self.b.random(1, self.channels, self.between(1, 3)), self.b.Concat(self.b.Shape(x, end=2), [1], axis=0)
        )
        return self.b.Concat(*self.pick([end, x], [x, end]), axis=2)

    def conv(self, x):
        taps, groups = self.between(1, 4), self.pick(1, self.channels)
        w = self.b.random(self.channels, self.channels // groups, taps)
        return self.b.Conv(x, w, self.b.random(self.channels), group=groups, **self.geometry(taps))

    def transposed(self, x):
        taps, stride, size = self.between(1, 5), self.between(1, 3), self.channels
        options = {"strides": [stride], "pads": [self.between(0, taps), self.between(0, taps)]}
        options |= {"dilations": [self.pick(1, 1, 2)], "output_padding": [self.between(0, stride - 1)]}
        return self.b.ConvTranspose(x, self.b.random(size, size, taps), self.b.random(size), **options)

    def pool(self, x):
        taps, op = self.between(1, 4), self.pick("MaxPool", "AveragePool")
        options = self.geometry(taps, True) | ({"count_include_pad": self.between(0, 1)} if op[0] == "A" else {})
        options |= {} if "auto_pad" in options else {"ceil_mode": self.between(0, 1), "dilations": [1]}
        if not options.get("auto_pad", "").startswith("SAME"):
            # ONNX Runtime pools a sequence that is shorter than the window, where the standard gives no output.
            self.must_be_positive.append(self.b.Add(self.length(x), [sum(options.get("pads", [])) - taps + 1]))
        return getattr(self.b, op)(x, kernel_shape=[taps], **options)

    def cell(self, x):
        b, size, direction = self.b, self.channels, self.pick("forward", "forward", "forward", "reverse")
        start = self.pick("", "", "", b.Transpose(b.Tanh(self.reduced(self.pick(*self.values))), perm=[2, 0, 1]))
        x = b.Reshape(x, [0, -1, 0])  # fails on no steps, where the cell would abort ONNX Runtime
        y = b.cell(self.pick("GRU", "LSTM"), b.Transpose(x, perm=[2, 0, 1]), size, size, "", start, direction=direction)
        return b.Transpose(b.Squeeze(y[0], [1]), perm=[1, 2, 0])

    def grouped(self, x):
        b, groups = self.b, self.pick(*(n for n in (1, 2, 3) if self.channels % n == 0))
        x = b.Reshape(b.Transpose(x, perm=[0, 2, 1]), [0, 0, groups, -1])
        w = b.random(groups, self.channels // groups, self.channels // groups)
        y = self.pick(b.Einsum(x, w, equation="btgi,gih->btgh"), b.MatMul(b.Unsqueeze(x, [3]), w))
        return b.Transpose(b.Reshape(y, [0, 0, -1]), perm=[0, 2, 1])

    def pointwise(self, x):
        return self.pick(self.b.Sigmoid(x), self.b.Add(x, self.b.random(self.channels, 1)), self.b.Softmax(x, axis=1))

    def residual(self, x):
        other = self.pick(*self.values)
        shorter = self.b.Min(self.length(x), self.length(other))
        return self.b.Add(self.cut(x, [0], shorter), self.cut(other, [0], shorter))

    def whole(self, x):
        return self.pick(self.b.Sub(x, self.reduced(x)), self.b.Mul(x, self.b.Softmax(x, axis=2)))

    def running(self, x):
        options = {"exclusive": self.between(0, 1), "reverse": self.pick(0, 0, 1)}
        return self.b.Tanh(self.b.Mul(self.b.CumSum(x, 2, **options), 0.05))

    def counted(self, x):
        b, count = self.b, self.b.Squeeze(self.length(x))
        places = b.Cast(b.Range(0, count, 1), to=1)
        return b.Mul(x, self.pick(b.Cos(places), b.Div(places, b.Cast(count, to=1)), b.Cast(b.Less(places, 5.0), to=1)))

    def by_length(self, x):
        b, length, number = self.b, self.length(x), self.between(1, 10)
        return self.pick(
            self.cut(x, [0], b.Div(length, [number])),
            self.cut(x, b.Sub(length, [number])),
            self.cut(x, [0], b.Sub(length, b.Mod(length, [number]))),
            self.cut(x, [0], [number]),
            b.Gather(x, b.Range(0, b.Squeeze(length), number), axis=2),
        )

    def regroup(self, x):
        b, group = self.b, self.between(2, 4)
        if self.between(0, 1):
            return b.Reshape(b.Concat(*[b.Unsqueeze(b.Mul(x, k + 0.5), [3]) for k in range(group)], axis=3), [0, 0, -1])
        x = b.Pad(x, b.Concat([0], b.Mod(b.Neg(self.length(x)), [group]), axis=0), "", [2])
        return b.ReduceMean(b.Mul(b.Reshape(x, [0, 0, -1, group]), b.random(group)), [3], keepdims=0)

    def reverse(self, x):
        return self.cut(x, [-1], [-END], -1)

    def folded(self, x):
        b = self.b
        rows = b.Reshape(b.Transpose(x, perm=[0, 2, 1]), [-1, self.channels])
        shape = b.Concat(b.Shape(x, end=1), [-1, self.channels], axis=0)
        return b.Transpose(b.Reshape(b.Gemm(rows, b.random(self.channels, self.channels)), shape), perm=[0, 2, 1])


LOCAL = ("pad", "crop", "shift", "conv", "conv", "transposed", "pool", "cell", "grouped", "pointwise", "residual")
KINDS = (*LOCAL, *LOCAL, "join", "whole", "running", "counted", "by_length", "regroup", "reverse", "folded")
