"""RNN, GRU and LSTM. Our own layers serve for the usual settings, and a scan of ONNX's equations for the rest."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from anydiff.ir import Builder, Shape, Variable, shapes
from anydiff.ops.conversion import with_shape
from anydiff.ops.recurrent import Advance, States, over_time, without_padding
from anydiff.serialization.onnx_import.rules.activations import SOFTPLUS_IS_LINEAR, hard_sigmoid_of, widened
from anydiff.serialization.onnx_import.table import OnnxNode, rule
from anydiff.support.errors import FormatError

Activation = Callable[[Variable], Variable]

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_USUAL_ACTIVATIONS = {"RNN": ("tanh",), "GRU": ("sigmoid", "tanh"), "LSTM": ("sigmoid", "tanh", "tanh")}

# Each function, and the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Variable], tuple[float | None, ...]]] = {
    "relu": (lambda x: x.graph.nn.relu(x), ()),
    "tanh": (lambda x: x.graph.math.tanh(x), ()),
    "sigmoid": (lambda x: x.graph.nn.sigmoid(x), ()),
    "softsign": (lambda x: x.graph.nn.softsign(x), ()),
    "softplus": (lambda x: x.graph.nn.softplus(x, threshold=SOFTPLUS_IS_LINEAR), ()),
    "elu": (lambda x, alpha: x.graph.nn.elu(x, alpha), (1.0,)),
    "leakyrelu": (lambda x, alpha: x.graph.nn.leaky_relu(x, alpha), (0.01,)),
    "thresholdedrelu": (lambda x, alpha: x.graph.where(x >= alpha, x, 0), (1.0,)),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: x.graph.math.tanh(x * beta) * alpha, (None, None)),
    "hardsigmoid": (hard_sigmoid_of, (0.2, 0.5)),
}


@dataclass(frozen=True)
class _Direction:
    """One direction's share of the node's operands and attributes."""

    w: Variable
    r: Variable
    w_bias: Variable | None
    r_bias: Variable | None
    peepholes: Variable | None
    start: States
    names: tuple[str, ...]
    activations: list[Activation]
    reverse: bool

    @property
    def bias(self) -> Variable | None:
        return None if self.w_bias is None or self.r_bias is None else self.w_bias + self.r_bias


def _activation_names(node: OnnxNode, directions: int) -> tuple[str, ...]:
    usual = _USUAL_ACTIVATIONS[node.op_type] * directions
    names = tuple(name.lower() for name in node["activations"]) if "activations" in node else usual
    if len(names) not in (len(usual), 2 * len(usual) // directions):
        raise FormatError(f"it has {len(names)} activations, but takes {len(usual)}")
    return names[: len(usual)]


def _activation(node: OnnxNode, name: str, settings: list[Iterator[float]]) -> Activation:
    if name not in _ACTIVATIONS:
        node.refuse(f"the activation {name!r:.40}")
    function, defaults = _ACTIVATIONS[name]
    taken = [next(given, default) for given, default in zip(settings, defaults, strict=False)]
    if None in taken:
        raise FormatError(f"its activation {name} needs an alpha and a beta")
    return lambda x: function(x, *taken)


def _clipped(node: OnnxNode, x: Variable) -> Variable:
    return x if node["clip"] is None else x.graph.math.clip(x, -node["clip"], node["clip"])


def _reordered(rows: Variable | None, *order: int) -> Any:
    if rows is None:
        return None
    gates = rows.graph.split(rows, len(order))
    return rows.graph.concat([gates[place] for place in order])


def _as_our_layer(sd: Builder, node: OnnxNode, x: Variable, one: _Direction, lengths: Variable | None) -> States | None:
    options: dict[str, Any] = {"lengths": lengths, "reverse": one.reverse}
    if node["clip"] is not None or node["input_forget"] or one.peepholes is not None:
        return None
    if node.op_type == "RNN" and one.names[0] in ("tanh", "relu"):
        return sd.rnn.rnn(x, one.w, one.r, one.bias, *one.start, nonlinearity=one.names[0], **options)
    if one.names != _USUAL_ACTIVATIONS[node.op_type]:
        return None
    if node.op_type == "LSTM":  # ONNX's gates are input, output, forget and cell
        return sd.rnn.lstm(x, *(_reordered(p, 0, 2, 3, 1) for p in (one.w, one.r, one.bias)), *one.start, **options)
    if node["linear_before_reset"]:  # and here update, reset and new
        weights = (_reordered(p, 1, 0, 2) for p in (one.w, one.r, one.w_bias, one.r_bias))
        return sd.rnn.gru(x, *weights, *one.start, **options)
    return None


def _rnn_step(sd: Builder, node: OnnxNode, one: _Direction) -> Advance:
    (f,) = one.activations
    return lambda states, item: (f(_clipped(node, item + sd.nn.linear(states[0], one.r, one.r_bias))),)


def _gru_step(sd: Builder, node: OnnxNode, one: _Direction) -> Advance:
    f, g = one.activations
    cut = 2 * one.r.shape[1]
    (gate_weights, gate_bias), (new_weights, new_bias) = (
        (one.r[rows], None if one.r_bias is None else one.r_bias[rows]) for rows in (slice(cut), slice(cut, None))
    )

    def advance(states: States, item: Variable) -> States:
        (h,) = states
        keep, reset = sd.split(f(_clipped(node, item[:, :cut] + sd.nn.linear(h, gate_weights, gate_bias))), 2, 1)
        if node["linear_before_reset"]:
            from_state = reset * sd.nn.linear(h, new_weights, new_bias)
        else:
            from_state = sd.nn.linear(reset * h, new_weights, new_bias)
        return ((1 - keep) * g(_clipped(node, item[:, cut:] + from_state)) + keep * h,)

    return advance


def _lstm_step(sd: Builder, node: OnnxNode, one: _Direction) -> Advance:
    f, g, squash = one.activations
    peepholes = None if one.peepholes is None else sd.split(one.peepholes, 3)

    def advance(states: States, item: Variable) -> States:
        h, c = states
        totals = sd.split(item + sd.nn.linear(h, one.r, one.r_bias), 4, 1)

        def gate(place: int, cell: Variable) -> Variable:
            return f(_clipped(node, totals[place] if peepholes is None else totals[place] + peepholes[place] * cell))

        admit = gate(0, c)
        c = (1 - admit if node["input_forget"] else gate(2, c)) * c + admit * g(_clipped(node, totals[3]))
        return gate(1, c) * squash(c), c

    return advance


def _run(sd: Builder, node: OnnxNode, x: Variable, one: _Direction, lengths: Variable | None) -> States:
    """The output at every step, and then each final state."""
    results = _as_our_layer(sd, node, x, one, lengths)
    if results is not None:
        return results
    x, present = without_padding(sd, x, lengths)
    advance = {"RNN": _rnn_step, "GRU": _gru_step, "LSTM": _lstm_step}[node.op_type](sd, node, one)
    return over_time(sd, advance, one.start, sd.nn.linear(x, one.w, one.w_bias), present, one.reverse)


@rule("RNN", "GRU", "LSTM")
def recurrent(
    sd: Builder,
    node: OnnxNode,
    x: Variable,
    w: Variable,
    r: Variable,
    bias: Variable | None,
    lengths: Variable | None,
    h0: Variable | None,
    c0: Variable | None = None,
    peepholes: Variable | None = None,
) -> tuple[Variable, ...]:
    for what, operand in (("X", x), ("R", r)):
        shapes.require_rank(operand.shape, what, 3)
    direction = node.choice("direction", "forward", "reverse", "bidirectional")
    count, batch_first = 2 if direction == "bidirectional" else 1, node.choice("layout", 0, 1)

    def swapped(operand: Variable) -> Variable:
        return sd.swapaxes(operand, 0, 1) if batch_first else operand

    def shares(operand: Variable | None, shape: Shape, what: str) -> list[Any]:
        return (
            [None] * count if operand is None else sd.unstack(with_shape(sd, widened(operand), (count, *shape), what))
        )

    data, hidden = swapped(widened(x)), node.get("hidden_size", r.shape[2])
    rows, state_shape = _GATES[node.op_type] * hidden, (data.shape[1], hidden)
    ws, rs = shares(w, (rows, data.shape[2]), "W"), shares(r, (rows, hidden), "R")
    biases, peeps = shares(bias, (2 * rows,), "B"), shares(peepholes, (3 * hidden,), "P")
    starts = [
        [sd.zeros(state_shape, data.dtype)] * count if state is None else shares(swapped(state), state_shape, what)
        for what, state in (("initial_h", h0), ("initial_c", c0))[: 2 if node.op_type == "LSTM" else 1]
    ]
    names = _activation_names(node, count)
    settings = [iter(node.get(attribute, ())) for attribute in ("activation_alpha", "activation_beta")]
    results = []
    for place, start in enumerate(zip(*starts, strict=True)):
        own = names[place * len(names) // count :][: len(names) // count]
        w_bias, r_bias = (None, None) if bias is None else sd.split(biases[place], 2)
        activations, reverse = [_activation(node, name, settings) for name in own], place == 1 or direction == "reverse"
        one = _Direction(ws[place], rs[place], w_bias, r_bias, peeps[place], start, own, activations, reverse)
        results.append(_run(sd, node, data, one, lengths))
    ys, *finals = zip(*results, strict=True)
    y = sd.transpose(sd.stack(ys, 1), (2, 0, 1, 3)) if batch_first else sd.stack(ys, 1)
    return tuple(sd.as_variable(result, x.dtype) for result in (y, *(swapped(sd.stack(last)) for last in finals)))
