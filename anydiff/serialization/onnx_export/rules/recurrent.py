"""Recurrent layers. ONNX has an axis for the direction, two biases, and its own order of gates.

onnxruntime's LSTM and GRU turn NaN into a number where they add their operand B, so for training that is avoided.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from anydiff.ir import Size, Variable, dtypes
from anydiff.serialization.onnx_export.rules.gathering import check_index
from anydiff.serialization.onnx_export.rules.structure import are_known, counting, nan_where, padded
from anydiff.serialization.onnx_export.table import writes
from anydiff.serialization.onnx_export.wires import Wire
from anydiff.serialization.onnx_export.writer import Writer

_OUR_GATES = {"LSTM": (0, 3, 1, 2), "GRU": (1, 0, 2), "RNN": (0,)}  # for each of ONNX's gates, its place among ours


def _suits_runtimes(
    onnx: Writer, x: Variable, w_ih: Variable, w_hh: Variable, *others: object, **settings: Any
) -> bool:
    """onnxruntime's kernels lack float64, and lose NaN in "relu"."""
    is_supported = x.dtype in (dtypes.float16, dtypes.float32) and settings.get("nonlinearity") != "relu"
    return is_supported and isinstance(w_hh.shape[1], int) and 0 not in x.shape + w_hh.shape


def _never_empty(onnx: Writer, x: Wire) -> Wire:
    """`x` with one zero on each empty axis. An empty batch makes onnxruntime's LSTM and GRU abort the process."""
    if are_known(x.shape):
        return x
    missing = onnx.cast(onnx.op("Equal", onnx.op("Shape", x), 0), "int64")
    return onnx.op("Pad", x, onnx.op("Concat", [0] * x.ndim, missing, axis=0))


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
    (time, batch, _), hidden = x.shape, int(weights[1].shape[1])
    rows = (np.array(_OUR_GATES[op_type])[:, None] * hidden + np.arange(hidden)).reshape(1, -1)
    w, r, *halves = (None if ours is None else onnx.op("Gather", ours, rows) for ours in (*weights, *biases))
    zeros = onnx.constant(np.zeros(rows.shape, x.dtype))
    bias = onnx.op("Concat", *(half or zeros for half in halves), axis=1) if any(halves) else None
    counts = lengths and onnx.cast(check_index(onnx, lengths, time + 1, wrap=False), "int32")
    states = [start and onnx.op("Unsqueeze", _never_empty(onnx, start), [0]) for start in starts]
    operands = _never_empty(onnx, x), w, r, bias, counts and _never_empty(onnx, counts), *states
    direction = "reverse" if reverse else "forward"
    y, *lasts = onnx.op_outputs(
        1 + len(starts), op_type, *operands, hidden_size=hidden, direction=direction, **attributes
    )

    def without_direction(result: Wire, *sizes: Size) -> Wire:
        result = onnx.op("Squeeze", result, [len(sizes) - 1])
        return result if are_known(sizes) else onnx.op("Slice", result, [0] * len(sizes), sizes)

    def final(start: Wire | None, last: Wire) -> Wire:
        """After no steps it is the first state, for which onnxruntime gives 0."""
        state = without_direction(last, batch)
        if counts is not None and start is not None:
            return onnx.op("Where", onnx.op("Unsqueeze", onnx.op("Equal", counts, 0), [1]), start, state)
        if counts is None and not isinstance(time, int):
            return onnx.op("Where", onnx.op("Equal", time, 0), start or 0, state)
        return state

    return [without_direction(y, time, batch), *map(final, starts, lasts)]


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
    if bias is not None and onnx.training:  # as the weight of one more feature, which is always 1
        x, w_ih = padded(onnx, x, [(0, 1)], 1), onnx.op("Concat", w_ih, onnx.op("Unsqueeze", bias, [1]), axis=1)
        bias = None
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
    y, h = _layer(onnx, "GRU", x, (w_ih, w_hh), (b_ih, b_hh), [h0], lengths, reverse, linear_before_reset=1)
    if (b_ih is None and b_hh is None) or not onnx.training:
        return [y, h]
    # The reset gate scales `b_hh`, so it cannot become a weight. Instead, a NaN that goes in is put back.
    totals = [onnx.op("ReduceSum", operand, keepdims=0) for operand in (w_ih, w_hh, b_ih, b_hh) if operand]
    totals += [onnx.op("ReduceSum", operand, [operand.ndim - 1]) for operand in (x, h0) if operand]
    entering = nan_where(onnx, onnx.op("IsNaN", onnx.op("Sum", *totals)), onnx.constant(0, x.dtype))
    entering = _without_padding(onnx, entering, x.shape[0], lengths)
    since = _without_padding(onnx, onnx.op("CumSum", entering, 0, reverse=int(reverse)), x.shape[0], lengths)
    return [onnx.op("Add", y, since), onnx.op("Add", h, onnx.op("ReduceSum", entering, [0], keepdims=0))]


def _without_padding(onnx: Writer, steps: Wire, time: Size, lengths: Wire | None) -> Wire:
    if lengths is None:
        return steps
    ends = onnx.op("Unsqueeze", onnx.cast(lengths, "int64"), [1])
    return onnx.op("Where", onnx.op("Less", counting(onnx, (time, 1, 1)), ends), steps, 0)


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
