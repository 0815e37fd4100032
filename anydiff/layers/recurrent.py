"""Recurrent layers, stacked and in both directions."""

from __future__ import annotations

from typing import Any, ClassVar

from anydiff.ir import ArgumentError, Operand, Variable, shapes
from anydiff.layers.base import Layer, graph_of, size_of
from anydiff.layers.defaults import as_count, as_share, uniform_for


class Recurrent(Layer):
    kind: ClassVar[str]
    gates: ClassVar[int]

    def __init__(
        self,
        hidden_size: int,
        *,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        nonlinearity: str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.hidden_size, self.num_layers = as_count(hidden_size, "hidden_size"), as_count(num_layers, "num_layers")
        self.has_bias, self.batch_first = shapes.as_flag(bias, "bias"), shapes.as_flag(batch_first, "batch_first")
        self.dropout, self.bidirectional = as_share(dropout, "dropout"), shapes.as_flag(bidirectional, "bidirectional")
        self.nonlinearity = nonlinearity

    def __call__(self, x: Variable, state: Any = None, *, lengths: Operand | None = None) -> tuple[Variable, Any]:
        """`(y, state)` for an `x` of (time, batch, features), or (batch, time, features) if `batch_first`.

        The state is `h`, or `(h, c)` for an LSTM, each (layers * directions, batch, hidden). It starts as zeros
        by default. `lengths` gives each sequence's number of steps.
        """
        sd, has_cell = graph_of(x), self.kind == "lstm"
        shapes.require_rank(x.shape, "x, which has a batch axis,", 3)
        if state is not None and has_cell and not (isinstance(state, tuple | list) and len(state) == 2):
            raise ArgumentError(f"state must be the pair (h, c), not {state!r:.60}")
        directions = ["", "_reverse"][: 1 + self.bidirectional]
        widths = [size_of(x, -1)] + [self.hidden_size * len(directions)] * (self.num_layers - 1)
        weights = [
            self._group(x, f"l{n}{direction}", width) for n, width in enumerate(widths) for direction in directions
        ]
        y, *last = sd.rnn.stacked(
            self.kind,
            x.swapaxes(0, 1) if self.batch_first else x,
            weights,
            *(state if has_cell and state is not None else [state]),
            bidirectional=self.bidirectional,
            dropout=self.dropout,
            lengths=lengths,
            nonlinearity=self.nonlinearity,
        )
        return y.swapaxes(0, 1) if self.batch_first else y, tuple(last) if has_cell else last[0]

    def _group(self, x: Variable, suffix: str, width: int) -> list[Variable]:
        rows, init = self.gates * self.hidden_size, uniform_for(self.hidden_size)
        columns = {"ih": width, "hh": self.hidden_size}
        matrices = [self.var(f"weight_{of}_{suffix}", x, (rows, count), init) for of, count in columns.items()]
        if not self.has_bias:
            return matrices
        of_input, of_state = (self.var(f"bias_{of}_{suffix}", x, rows, init) for of in columns)
        return matrices + ([of_input, of_state] if self.kind == "gru" else [of_input + of_state])


class LSTM(Recurrent):
    """Layers of `sd.rnn.lstm`. A call returns `(y, (h, c))`."""

    kind, gates = "lstm", 4


class GRU(Recurrent):
    """Layers of `sd.rnn.gru`. A call returns `(y, h)`."""

    kind, gates = "gru", 3


class RNN(Recurrent):
    """Layers of `sd.rnn.rnn`, whose `nonlinearity` is "tanh" or "relu". A call returns `(y, h)`."""

    kind, gates = "rnn", 1
