"""Recurrent layers. Each projects all its inputs at once, and scans only what depends on the state."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from anydiff.ir import FLOATS, INTEGERS, ArgumentError, Builder, Operand, Size, Variable, function, op, shapes
from anydiff.ops.common.families import Declare
from anydiff.ops.conversion import with_shape
from anydiff.ops.creation import positions_along
from anydiff.ops.gathering import in_range

States: TypeAlias = tuple[Variable, ...]
# (the states, one time step of what was computed outside the loop) -> the next states
Advance: TypeAlias = Callable[[States, Any], States]

# The inputs that a layer and its cell share, after x.
_WEIGHTS = {
    "lstm": {"w_ih": "T", "w_hh": "T", "bias": "T?"},
    "gru": {"w_ih": "T", "w_hh": "T", "b_ih": "T?", "b_hh": "T?"},
    "rnn": {"w_ih": "T", "w_hh": "T", "bias": "T?"},
    "sru": {"w_ih": "T", "bias": "T?", "w_skip": "T?"},
}
_STATES = {"lstm": ("h0", "c0"), "gru": ("h0",), "rnn": ("h0",), "sru": ("c0",)}


def _recurrent(kind: str, outputs: str, *, over_time: bool) -> Declare:
    inputs = {"x": "T", **_WEIGHTS[kind], **dict.fromkeys(_STATES[kind], "T?")}
    return op(
        inputs={**inputs, "lengths": "I?"} if over_time else inputs,
        outputs=dict.fromkeys(outputs.split(), "T"),
        dtypes={"T": FLOATS, "I": INTEGERS} if over_time else {"T": FLOATS},
        namespace="rnn",
    )


def _projection(
    sd: Builder, rows: Size, columns: Size, weight: Variable, bias: Variable | None, names: tuple[str, str]
) -> Callable[[Variable], Variable]:
    """A linear map whose shapes are checked here, so that a loop's body need not."""
    weight = with_shape(sd, weight, (rows, columns), names[0])
    bias = None if bias is None else with_shape(sd, bias, (rows,), names[1])
    return lambda x: sd.nn.linear(x, weight, bias)


def _hidden_size(w_hh: Variable) -> Size:
    shapes.require_rank(w_hh.shape, "w_hh", 2)
    return w_hh.shape[1]


def _initial(sd: Builder, x: Variable, hidden: Size, **states: Variable | None) -> States:
    shape = (x.shape[-2], hidden)
    return tuple(sd.zeros(shape, x.dtype) if s is None else with_shape(sd, s, shape, n) for n, s in states.items())


def _one_step(x: Variable) -> Variable:
    shapes.require_rank(x.shape, "x, which is (batch, features),", 2)
    return x


def without_padding(sd: Builder, x: Variable, lengths: Variable | None) -> tuple[Variable, Variable | None]:
    """`x` with zeros for padding, and a (time, batch, 1) mask of the rest.

    The padding goes before any product sees it, since a NaN there would reach the weights' gradients.
    """
    shapes.require_rank(x.shape, "x, which is (time, batch, features),", 3)
    if lengths is None:
        return x, None
    time, batch, _ = x.shape
    lengths = in_range(sd, with_shape(sd, lengths, (batch,), "lengths"), time + 1, "lengths")
    present = positions_along(sd, time, 0, 3) < lengths.expand_dims(1)
    return sd.where(present, x, 0), present


def over_time(
    sd: Builder, advance: Advance, start: States, items: Any, present: Variable | None, reverse: bool
) -> States:
    """The first state at every step, then each final state. Padding leaves the states as they are."""
    shapes.as_flag(reverse, "reverse")

    def trip(states: States, step: tuple[Any, Variable | None]) -> tuple[States, Variable]:
        item, counts = step
        new = advance(states, item)
        if counts is None:
            return new, new[0]
        return tuple(sd.where(counts, *pair) for pair in zip(new, states, strict=True)), sd.where(counts, new[0], 0)

    last, y = sd.scan(trip, start, (items, present), reverse=reverse)
    return y, *last


def _lstm_parts(
    sd: Builder,
    x: Variable,
    w_ih: Variable,
    w_hh: Variable,
    bias: Variable | None,
    h0: Variable | None,
    c0: Variable | None,
) -> tuple[Advance, States, Variable]:
    hidden = _hidden_size(w_hh)
    from_state = _projection(sd, 4 * hidden, hidden, w_hh, None, ("w_hh", ""))
    from_input = _projection(sd, 4 * hidden, x.shape[-1], w_ih, bias, ("w_ih", "bias"))

    def advance(states: States, projected: Variable) -> States:
        h, c = states
        admit, keep, candidate, emit = sd.split(projected + from_state(h), 4, axis=1)
        c = sd.nn.sigmoid(keep) * c + sd.nn.sigmoid(admit) * sd.math.tanh(candidate)
        return sd.nn.sigmoid(emit) * sd.math.tanh(c), c

    return advance, _initial(sd, x, hidden, h0=h0, c0=c0), from_input(x)


@_recurrent("lstm", "y h c", over_time=True)
def lstm(
    sd: Builder,
    x: Variable,
    w_ih: Variable,
    w_hh: Variable,
    bias: Variable | None = None,
    h0: Variable | None = None,
    c0: Variable | None = None,
    *,
    lengths: Variable | None = None,
    reverse: bool = False,
) -> tuple[Variable, Variable, Variable]:
    """A long short-term memory layer over `x`, which is (time, batch, features). Returns `(y, h, c)`.

    `w_ih` is (4 * hidden, features) and `w_hh` is (4 * hidden, hidden), with the gates in PyTorch's
    order: input, forget, cell, output. `bias` is the sum of PyTorch's two. The states start as `h0`
    and `c0`, each (batch, hidden), or as zeros. `y` holds `h` after every step.

    `lengths` gives each sequence's number of steps, from 0 to the time dim; any other is an error.
    What lies beyond is never read, even if it is NaN: `y` is 0 there, and the states returned are
    those after the last real step. `reverse` runs each sequence from its own end to its start, and
    each `y` stays at its input's place.
    """
    x, present = without_padding(sd, x, lengths)
    y, h, c = over_time(sd, *_lstm_parts(sd, x, w_ih, w_hh, bias, h0, c0), present, reverse)
    return y, h, c


@_recurrent("lstm", "h c", over_time=False)
def lstm_cell(
    sd: Builder,
    x: Variable,
    w_ih: Variable,
    w_hh: Variable,
    bias: Variable | None = None,
    h0: Variable | None = None,
    c0: Variable | None = None,
) -> tuple[Variable, Variable]:
    """One step of `lstm`, on an `x` of (batch, features). Returns the new `(h, c)`."""
    advance, states, projected = _lstm_parts(sd, _one_step(x), w_ih, w_hh, bias, h0, c0)
    h, c = advance(states, projected)
    return h, c


def _gru_parts(
    sd: Builder,
    x: Variable,
    w_ih: Variable,
    w_hh: Variable,
    b_ih: Variable | None,
    b_hh: Variable | None,
    h0: Variable | None,
) -> tuple[Advance, States, Variable]:
    hidden = _hidden_size(w_hh)
    from_state = _projection(sd, 3 * hidden, hidden, w_hh, b_hh, ("w_hh", "b_hh"))
    from_input = _projection(sd, 3 * hidden, x.shape[-1], w_ih, b_ih, ("w_ih", "b_ih"))

    def advance(states: States, projected: Variable) -> States:
        (h,) = states
        (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = (sd.split(p, 3, 1) for p in (projected, from_state(h)))
        candidate = sd.math.tanh(x_new + sd.nn.sigmoid(x_reset + h_reset) * h_new)
        return (candidate + sd.nn.sigmoid(x_keep + h_keep) * (h - candidate),)

    return advance, _initial(sd, x, hidden, h0=h0), from_input(x)


@_recurrent("gru", "y h", over_time=True)
def gru(
    sd: Builder,
    x: Variable,
    w_ih: Variable,
    w_hh: Variable,
    b_ih: Variable | None = None,
    b_hh: Variable | None = None,
    h0: Variable | None = None,
    *,
    lengths: Variable | None = None,
    reverse: bool = False,
) -> tuple[Variable, Variable]:
    """A gated recurrent unit over `x`, which is (time, batch, features). Returns `(y, h)`.

    `w_ih` is (3 * hidden, features) and `w_hh` is (3 * hidden, hidden). As in PyTorch, the gates are
    reset, update and new, and the reset gate scales the state after its product and `b_hh`.
    `h0`, `lengths` and `reverse` are as for `lstm`.
    """
    x, present = without_padding(sd, x, lengths)
    y, h = over_time(sd, *_gru_parts(sd, x, w_ih, w_hh, b_ih, b_hh, h0), present, reverse)
    return y, h


@_recurrent("gru", "h", over_time=False)
def gru_cell(
    sd: Builder,
    x: Variable,
    w_ih: Variable,
    w_hh: Variable,
    b_ih: Variable | None = None,
    b_hh: Variable | None = None,
    h0: Variable | None = None,
) -> Variable:
    """One step of `gru`, on an `x` of (batch, features). Returns the new `h`."""
    advance, states, projected = _gru_parts(sd, _one_step(x), w_ih, w_hh, b_ih, b_hh, h0)
    return advance(states, projected)[0]


def _rnn_parts(
    sd: Builder,
    x: Variable,
    w_ih: Variable,
    w_hh: Variable,
    bias: Variable | None,
    h0: Variable | None,
    nonlinearity: str,
) -> tuple[Advance, States, Variable]:
    shapes.require_choice(nonlinearity, "nonlinearity", "tanh", "relu")
    hidden = _hidden_size(w_hh)
    from_state = _projection(sd, hidden, hidden, w_hh, None, ("w_hh", ""))
    from_input = _projection(sd, hidden, x.shape[-1], w_ih, bias, ("w_ih", "bias"))

    def advance(states: States, projected: Variable) -> States:
        total = projected + from_state(states[0])
        return (sd.math.tanh(total) if nonlinearity == "tanh" else sd.nn.relu(total),)

    return advance, _initial(sd, x, hidden, h0=h0), from_input(x)


@_recurrent("rnn", "y h", over_time=True)
def rnn(
    sd: Builder,
    x: Variable,
    w_ih: Variable,
    w_hh: Variable,
    bias: Variable | None = None,
    h0: Variable | None = None,
    *,
    lengths: Variable | None = None,
    reverse: bool = False,
    nonlinearity: str = "tanh",
) -> tuple[Variable, Variable]:
    """An Elman layer over `x`, which is (time, batch, features). Returns `(y, h)`.

    Each step makes `h` the "tanh" or "relu" of `x @ w_ih.T + h @ w_hh.T + bias`; the slope of "relu"
    at 0 is 0. `h0`, `lengths` and `reverse` are as for `lstm`.
    """
    x, present = without_padding(sd, x, lengths)
    y, h = over_time(sd, *_rnn_parts(sd, x, w_ih, w_hh, bias, h0, nonlinearity), present, reverse)
    return y, h


@_recurrent("rnn", "h", over_time=False)
def rnn_cell(
    sd: Builder,
    x: Variable,
    w_ih: Variable,
    w_hh: Variable,
    bias: Variable | None = None,
    h0: Variable | None = None,
    *,
    nonlinearity: str = "tanh",
) -> Variable:
    """One step of `rnn`, on an `x` of (batch, features). Returns the new `h`."""
    advance, states, projected = _rnn_parts(sd, _one_step(x), w_ih, w_hh, bias, h0, nonlinearity)
    return advance(states, projected)[0]


def _sru_advance(states: States, item: tuple[Variable, Variable]) -> States:
    keep, candidate = item
    return (candidate + keep * (states[0] - candidate),)


def _sru_parts(
    sd: Builder, x: Variable, w_ih: Variable, bias: Variable | None, w_skip: Variable | None, c0: Variable | None
) -> tuple[States, tuple[Variable, Variable], Callable[[Variable], Variable]]:
    """The initial state, what `_sru_advance` takes, and the output as a function of the state."""
    skip = x
    if w_skip is not None:
        shapes.require_rank(w_skip.shape, "w_skip", 2)
        skip = _projection(sd, w_skip.shape[0], x.shape[-1], w_skip, None, ("w_skip", ""))(x)
    hidden = skip.shape[-1]
    what = "w_ih" if w_skip is not None else "without w_skip, hidden equals features, so w_ih"
    candidate, keep, emit = sd.split(_projection(sd, 3 * hidden, x.shape[-1], w_ih, None, (what, ""))(x), 3, -1)
    if bias is not None:
        keep_bias, emit_bias = sd.split(with_shape(sd, bias, (2 * hidden,), "bias"), 2)
        keep, emit = keep + keep_bias, emit + emit_bias

    def output(c: Variable) -> Variable:
        return sd.nn.sigmoid(emit) * sd.math.tanh(c) + sd.nn.sigmoid(-emit) * skip

    return _initial(sd, x, hidden, c0=c0), (sd.nn.sigmoid(keep), candidate), output


@_recurrent("sru", "y c", over_time=True)
def sru(
    sd: Builder,
    x: Variable,
    w_ih: Variable,
    bias: Variable | None = None,
    w_skip: Variable | None = None,
    c0: Variable | None = None,
    *,
    lengths: Variable | None = None,
    reverse: bool = False,
) -> tuple[Variable, Variable]:
    """A simple recurrent unit over `x`, which is (time, batch, features). Returns `(y, c)`.

    `w_ih` is (3 * hidden, features), and gives a candidate `u` and the sigmoid gates `f` and `r`;
    `bias` is (2 * hidden,), for the gates alone. Each step makes `c = f * c + (1 - f) * u` and
    `y = r * tanh(c) + (1 - r) * x`, so the loop holds no matrix product. Where hidden differs from
    features, give a `w_skip` of (hidden, features), which projects that last `x`.
    `c0`, `lengths` and `reverse` are as for `lstm`.
    """
    x, present = without_padding(sd, x, lengths)
    start, items, output = _sru_parts(sd, x, w_ih, bias, w_skip, c0)
    every_c, c = over_time(sd, _sru_advance, start, items, present, reverse)
    y = output(every_c)
    return y if present is None else sd.where(present, y, 0), c


@_recurrent("sru", "y c", over_time=False)
def sru_cell(
    sd: Builder,
    x: Variable,
    w_ih: Variable,
    bias: Variable | None = None,
    w_skip: Variable | None = None,
    c0: Variable | None = None,
) -> tuple[Variable, Variable]:
    """One step of `sru`, on an `x` of (batch, features). Returns the output and the new state, `(y, c)`."""
    states, item, output = _sru_parts(sd, _one_step(x), w_ih, bias, w_skip, c0)
    (c,) = _sru_advance(states, item)
    return output(c), c


def _check_weight_groups(kind: str, weights: Any, directions: int) -> None:
    names = _WEIGHTS[kind]
    counts = range(list(names.values()).count("T"), len(names) + 1)
    if not isinstance(weights, tuple | list) or not all(
        isinstance(group, tuple | list) and len(group) in counts for group in weights
    ):
        raise ArgumentError(f"weights must be a list of tuples, each ({', '.join(names)})")
    if not weights or len(weights) % directions:
        each = "two tuples, forward then backward," if directions == 2 else "one tuple"
        raise ArgumentError(f"weights must hold {each} for each layer, but holds {len(weights)}")


def _for_each_group(sd: Builder, state: Operand, count: int, what: str) -> list[Variable]:
    state = sd.as_variable(state)
    what = f"{what}, which is (layers * directions, batch, hidden),"
    shapes.require_rank(state.shape, what, 3)
    return sd.unstack(with_shape(sd, state, (count, *state.shape[1:]), what))


@function("rnn")
def stacked(
    sd: Builder,
    kind: str,
    x: Operand,
    weights: Sequence[Sequence[Operand | None]],
    h0: Operand | None = None,
    c0: Operand | None = None,
    *,
    bidirectional: bool = False,
    dropout: float = 0.0,
    lengths: Operand | None = None,
    nonlinearity: str | None = None,
) -> tuple[Variable, ...]:
    """Layers of one `kind` ("lstm", "gru", "rnn" or "sru"), each reading the output of the one before.

    `weights` holds a tuple for each layer: that op's arguments between `x` and its states, such as
    `(w_ih, w_hh, bias)`. If `bidirectional`, it holds two for each, forward then backward, and their
    outputs are joined on the last axis. Returns the last layer's `y` and then the op's final states.
    As in PyTorch, those and `h0` and `c0` are (layers * directions, batch, hidden), and `dropout`
    applies between layers in a training step. `nonlinearity` is for "rnn" alone.
    """
    shapes.require_choice(kind, "kind", *_WEIGHTS)
    shapes.as_flag(bidirectional, "bidirectional")
    shapes.require_range(dropout, "dropout", 0, 1)
    directions = 2 if bidirectional else 1
    _check_weight_groups(kind, weights, directions)
    states = {name: state for name, state in (("h0", h0), ("c0", c0)) if state is not None}
    for name in states.keys() - _STATES[kind]:
        raise ArgumentError(f'"{kind}" has no {name}')
    if nonlinearity is not None and kind != "rnn":
        raise ArgumentError(f'"{kind}" has no nonlinearity to choose')
    options = {} if nonlinearity is None else {"nonlinearity": nonlinearity}
    layer = functools.partial(getattr(sd.rnn, kind), lengths=lengths, **options)

    starts = {name: _for_each_group(sd, state, len(weights), name) for name, state in states.items()}
    finals = []
    for first in range(0, len(weights), directions):
        x = sd.nn.dropout(x, dropout) if first and dropout else x
        outputs = []
        for place in range(first, first + directions):
            y, *last = layer(x, *weights[place], reverse=place > first, **{n: s[place] for n, s in starts.items()})
            outputs.append(y)
            finals.append(last)
        x = sd.concat(outputs, -1) if bidirectional else outputs[0]
    return sd.as_variable(x), *(sd.stack(list(state)) for state in zip(*finals, strict=True))
