"""Float64 loops that read as the equations. They share no code with rnnstream.

A layer here is a function of one row's live frames: (x, state) -> (y, state).
"""

import numpy as np
from scipy.special import expit as sigmoid
from scipy.special import log_softmax, ndtr, softmax

SELU = 1.6732632423543772, 1.0507009873554805
ACTIVATIONS = {
    "identity": lambda v: v,
    "tanh": np.tanh,
    "relu": lambda v: np.maximum(v, 0),
    "sigmoid": sigmoid,
    "affine": lambda v, alpha=1, beta=0: alpha * v + beta,
    "leaky_relu": lambda v, alpha=0.01: np.where(v < 0, alpha * v, v),
    "threshold_relu": lambda v, alpha=1: np.where(v <= alpha, 0, v),
    "scaled_tanh": lambda v, alpha=1, beta=1: alpha * np.tanh(beta * v),
    "hard_sigmoid": lambda v, alpha=0.2, beta=0.5: np.clip(alpha * v + beta, 0, 1),
    "elu": lambda v, alpha=1: np.where(v < 0, alpha * np.expm1(np.minimum(v, 0)), v),
    "softsign": lambda v: v / (1 + abs(v)),
    "softplus": lambda v: np.logaddexp(0, v),
    "gelu": lambda v: v * ndtr(v),
    "silu": lambda v: v * sigmoid(v),
    "selu": lambda v, alpha=SELU[0], beta=SELU[1]: beta * ACTIVATIONS["elu"](v, alpha),
    "softmax": lambda v: softmax(v, -1),
    "log_softmax": lambda v: log_softmax(v, -1),
}


def activation(name, *parameters):
    return lambda v: ACTIVATIONS[name](v, *parameters)


def lstm_step(x, c, y, w_x, w_h, bias=0, peepholes=None, cell_clip=0, gate_act=sigmoid, act=np.tanh, out_act=np.tanh):
    """Return i, c, f, o, g, h, y."""
    a_i, a_f, a_g, a_o = np.split(x @ w_x + y @ w_h + bias, 4, -1)
    p_i, p_f, p_o = (0, 0, 0) if peepholes is None else np.reshape(peepholes, (3, -1))
    i, f, g = gate_act(a_i + p_i * c), gate_act(a_f + p_f * c), act(a_g)
    c = f * c + i * g
    if cell_clip:
        c = np.clip(c, -cell_clip, cell_clip)
    o, h = gate_act(a_o + p_o * c), out_act(c)
    return i, c, f, o, g, h, o * h


def gru_step(x, y, w_x, w_h, bias=0, candidate_bias=0, reset_after=True, gate_act=sigmoid, act=np.tanh):
    """Return r, u, c, y."""
    p_r, p_u, p_c = np.split(x @ w_x + bias, 3, -1)
    w_r, w_u, w_c = np.split(w_h, 3, -1)
    r, u = gate_act(p_r + y @ w_r), gate_act(p_u + y @ w_u)
    c = act(p_c + (r * (y @ w_c + candidate_bias) if reset_after else (r * y) @ w_c + candidate_bias))
    return r, u, c, u * y + (1 - u) * c


def sru_step(x, c, w, bias):
    """Return y, c."""
    (z, a_f, a_r), (b_f, b_r) = np.split(x @ w, 3, -1), np.split(bias, 2)
    f, r = sigmoid(a_f + b_f), sigmoid(a_r + b_r)
    c = f * c + (1 - f) * z
    return r * np.tanh(c) + (1 - r) * x, c


def unrolled(step, width):
    def layer(xs, state):
        ys = np.zeros((len(xs), width))
        for t, x in enumerate(xs):
            ys[t], state = step(x, state)
        return ys, state

    return layer


def lstm(projection=None, **arguments):
    def step(x, state):
        _, c, *_, y = lstm_step(x, state["c"], state["y"], **arguments)
        y = y if projection is None else y @ projection
        return y, {"c": c, "y": y}

    return unrolled(step, len(arguments["w_h"]))


def gru(**arguments):
    def step(x, state):
        y = gru_step(x, state["y"], **arguments)[-1]
        return y, {"y": y}

    return unrolled(step, len(arguments["w_h"]))


def sru(w, bias):
    def step(x, state):
        y, c = sru_step(x, state["c"], w, bias)
        return y, {"c": c}

    return unrolled(step, len(w))


def rnn(w_x, w_h, bias=0, act=np.tanh):
    def step(x, state):
        y = act(x @ w_x + state["y"] @ w_h + bias)
        return y, {"y": y}

    return unrolled(step, len(w_h))


def dense(w, bias=0, act=ACTIVATIONS["identity"]):
    return lambda x, state: (act(x @ w + bias) if len(x) else np.zeros((0, w.shape[1])), {})


def conv1d(w, bias=0, dilation=1, act=ACTIVATIONS["identity"]):
    def layer(x, state):
        line = np.concatenate([state["x"], x]) if len(w) > 1 else x
        y = act(sum(line[tap * dilation :][: len(x)] @ w[tap] for tap in range(len(w))) + bias)
        return y, {"x": line[len(x) :]} if len(w) > 1 else {}

    return layer


def embedding(w):
    return lambda x, state: (w[x.astype(int)], {})


def layer_norm(gain, bias=0, eps=1e-5):
    def layer(x, state):
        centred = x - x.mean(-1, keepdims=True)
        return centred / np.sqrt((centred**2).mean(-1, keepdims=True) + eps) * gain + bias, {}

    return layer


def last(x, state):
    return x[-1:] if len(x) else np.zeros((1, x.shape[1])), {}


def nested(prefix, layer, x, state):
    y, state = layer(x, {name.removeprefix(prefix): v for name, v in state.items() if name.startswith(prefix)})
    return y, {prefix + name: v for name, v in state.items()}


def sequential(*layers):
    def stack(x, state):
        final = {}
        for index, layer in enumerate(layers):
            x, part = nested(f"{index}.", layer, x, state)
            final.update(part)
        return x, final

    return stack


def residual(layer):
    def block(x, state):
        y, state = layer(x, state)
        return x + y, state

    return block


def reverse(layer):
    def backwards(x, state):
        y, state = layer(x[::-1], state)
        return y[::-1], state

    return backwards


def bidirectional(forward, backward, merge="concat"):
    def both(x, state):
        a, first = nested("forward.", forward, x, state)
        b, second = nested("backward.", reverse(backward), x, state)
        y = np.hstack([a, b]) if merge == "concat" else a * b if merge == "mul" else a + b
        return y / 2 if merge == "mean" else y, {**first, **second}

    return both


def run(layer, x, state, live=None, collapses=False):
    """Run each row of (time, row, ...) frames alone on its live frames."""
    live = np.ones(x.shape[:2], bool) if live is None else live
    results = [
        layer(x[live[:, row], row].astype(float), {name: v[row].astype(float) for name, v in state.items()})
        for row in range(x.shape[1])
    ]
    final = {name: np.stack([row_state[name] for _, row_state in results]) for name in state}
    if collapses:
        return np.concatenate([y for y, _ in results]), final
    y = np.zeros((*x.shape[:2], results[0][0].shape[1]))
    for row, (row_y, _) in enumerate(results):
        y[live[:, row], row] = row_y
    return y, final
