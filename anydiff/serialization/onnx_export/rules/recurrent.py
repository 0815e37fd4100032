"""Recurrent layers. ONNX has an axis for the direction, two biases, and its own order of gates."""

from __future__ import annotations

from typing import Any

import numpy as np

from anydiff.ir import Dim, Variable, dtypes
from anydiff.serialization.onnx_export.rules.gathering import check_index
from anydiff.serialization.onnx_export.table import writes
from anydiff.serialization.onnx_export.writer import Wire, Writer

_OUR_GATES = {"LSTM": (0, 3, 1, 2), "GRU": (1, 0, 2), "RNN": (0,)}  # for each of ONNX's gates, its place among ours


def _suits_runtimes(
    onnx: Writer, x: Variable, w_ih: Variable, w_hh: Variable, *others: object, **settings: Any
) -> bool:
    """onnxruntime's kernels lack float64, cannot take an empty `x`, and lose NaN in "relu"."""
    may_be_empty = 0 in x.shape + w_hh.shape or any(
        symbol.from_data for size in x.shape if isinstance(size, Dim) for symbol in size.symbols
    )
    is_supported = x.dtype in (dtypes.float16, dtypes.float32) and settings.get("nonlinearity") != "relu"
    return is_supported and isinstance(w_hh.shape[1], int) and not may_be_empty


def _layer(
    onnx: Writer,
    op_type: str,
    x: Wire,
    weights: tuple[Wire, Wire],
    biases: tuple[Wire | None, Wire | None],
    starts: list[Wire | None],
    lengths: Wire | None,
    reverse: bool,
    **attributes: int,
) -> list[Wire]:
    time, hidden = x.shape[0], int(weights[1].shape[1])
    rows = (np.array(_OUR_GATES[op_type])[:, None] * hidden + np.arange(hidden)).reshape(1, -1)
    w, r, *halves = (None if ours is None else onnx.op("Gather", ours, rows) for ours in (*weights, *biases))
    zeros = onnx.constant(np.zeros(rows.shape, x.dtype))
    bias = onnx.op("Concat", *(half or zeros for half in halves), axis=1) if any(halves) else None
    counts = lengths and onnx.cast(check_index(onnx, lengths, time + 1, wrap=False), "int32")
    states = [start and onnx.op("Unsqueeze", start, [0]) for start in starts]
    direction = "reverse" if reverse else "forward"
    y, *lasts = onnx.op_outputs(
        1 + len(starts), op_type, x, w, r, bias, counts, *states, hidden_size=hidden, direction=direction, **attributes
    )
    results = [onnx.op("Squeeze", y, [1])]
    for start, last in zip(starts, lasts, strict=True):
        state = onnx.op("Squeeze", last, [0])
        if start is not None and (counts is not None or isinstance(time, Dim)):  # after no steps, onnxruntime gives 0
            steps = onnx.constant(time, "int64") if counts is None else onnx.op("Unsqueeze", counts, [1])
            state = onnx.op("Where", onnx.op("Equal", steps, 0), start, state)
        results.append(state)
    return results


@writes("lstm", when=_suits_runtimes)
def lstm(
    onnx: Writer,
    x: Wire,
    w_ih: Wire,
    w_hh: Wire,
    bias: Wire | None,
    h0: Wire | None,
    c0: Wire | None,
    lengths: Wire | None,
    reverse: bool,
) -> list[Wire]:
    return _layer(onnx, "LSTM", x, (w_ih, w_hh), (bias, None), [h0, c0], lengths, reverse)


@writes("gru", when=_suits_runtimes)
def gru(
    onnx: Writer,
    x: Wire,
    w_ih: Wire,
    w_hh: Wire,
    b_ih: Wire | None,
    b_hh: Wire | None,
    h0: Wire | None,
    lengths: Wire | None,
    reverse: bool,
) -> list[Wire]:
    return _layer(onnx, "GRU", x, (w_ih, w_hh), (b_ih, b_hh), [h0], lengths, reverse, linear_before_reset=1)


@writes("rnn", when=_suits_runtimes)
def rnn(
    onnx: Writer,
    x: Wire,
    w_ih: Wire,
    w_hh: Wire,
    bias: Wire | None,
    h0: Wire | None,
    lengths: Wire | None,
    reverse: bool,
    nonlinearity: str,
) -> list[Wire]:
    return _layer(onnx, "RNN", x, (w_ih, w_hh), (bias, None), [h0], lengths, reverse)
