"""The windows and the mel filters that go with Fourier transforms."""

from __future__ import annotations

import math

from anydiff.ir import Builder, Variable, core, dims
from anydiff.ops.creation import positions_along
from anydiff.ops.gathering import zeros_if_all
from anydiff.serialization.onnx_import.table import OnnxNode, rule

_MEL_KNEE = 700  # in hertz: the mel scale is the logarithm of a frequency plus this


@rule("HannWindow", "HammingWindow", "BlackmanWindow")
def window(sd: Builder, node: OnnxNode, size: Variable) -> Variable:
    level, first, second = {
        "HannWindow": (0.5, 0.5, 0),
        "HammingWindow": (node.get("alpha", 25 / 46), node.get("beta", 21 / 46), 0),
        "BlackmanWindow": (0.42, 0.5, 0.08),
    }[node.op_type]
    (count,) = node.sizes(size.reshape(()))
    period = count if node["periodic"] else count - 1
    angle = core(sd).ops.iota((count,)).astype("float64") * (2 * math.pi) / dims.maximum(period, 1)
    angle = sd.where(sd.as_variable(period) == 0, math.pi, angle)  # a lone symmetric point is the peak
    values = level - first * sd.math.cos(angle) + second * sd.math.cos(2 * angle)
    return sd.as_variable(values, node.dtype("output_datatype"))


@rule("MelWeightMatrix")
def mel_weight_matrix(sd: Builder, node: OnnxNode, bands: Variable, length: Variable, *hertz: Variable) -> Variable:
    """Triangles whose corners are whole bins, spaced as ONNX's runtimes do: the last falls short of the upper edge."""
    (count,), (points,) = node.sizes(bands.reshape(())), node.sizes(length.reshape(()))
    rate, *edges = (sd.stop_gradient(value.reshape(()).astype("float64")) for value in hertz)
    bins = points // 2 + 1

    def bin_of(frequency: Variable) -> Variable:
        return sd.math.floor(frequency * (points + 1) / rate)

    fits = (rate > 0) & (edges[0] >= 0) & (edges[0] <= edges[1]) & (bin_of(edges[1]) < bins)
    checked = zeros_if_all(sd, fits, "the mel edges must rise from at least 0 to below half of the sample rate")
    low, high = (sd.math.log1p(edge / _MEL_KNEE) for edge in edges)
    band, step = core(sd).ops.iota((count,)) + checked, (high - low) / (count + 2)
    left, peak, right = (bin_of(_MEL_KNEE * sd.math.expm1(low + (band + corner) * step)) for corner in range(3))
    row = positions_along(sd, bins, 0, 2)
    slopes = sd.where(row < peak, (row - left) / (peak - left), (right - row) / (right - peak))
    weights = sd.where(row == peak, 1, sd.where((row > left) & (row < right), slopes, 0))
    return sd.as_variable(weights, node.dtype("output_datatype"))
