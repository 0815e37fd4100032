"""Convolutions and their adjoints."""

from __future__ import annotations

from typing import Any

from anydiff.ir import Ints, Shape, Variable, shapes
from anydiff.ops.convolution import padding_pairs
from anydiff.ops.windows import window_count
from anydiff.serialization.onnx_export.rules.structure import (
    are_known,
    cropped,
    filled,
    onnx_pads,
    padded,
    transposed,
)
from anydiff.serialization.onnx_export.table import writes
from anydiff.serialization.onnx_export.wires import Wire
from anydiff.serialization.onnx_export.writer import Writer


def _node(onnx: Writer, op_type: str, x: Wire, weight: Wire, bias: Wire | None, **attributes: Any) -> Wire:
    kernel = weight.shape[2:] if are_known(weight.shape[2:]) else None
    return onnx.op(op_type, x, weight, *filter(None, [bias]), kernel_shape=kernel, **attributes)


@writes("convolve")
def convolve(
    onnx: Writer,
    x: Wire,
    weight: Wire,
    bias: Wire | None = None,
    *,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
) -> Wire:
    pads = onnx_pads(padding)
    if not are_known(pads) or 0 in x.shape[2:]:
        x, pads = padded(onnx, x, padding), [0] * len(pads)
    return _node(onnx, "Conv", x, weight, bias, strides=stride, pads=pads, dilations=dilation, group=groups)


@writes("convolve_input")
def convolve_input(
    onnx: Writer, y: Wire, weight: Wire, size: Shape, stride: Any, padding: Any, dilation: Any, groups: int
) -> Wire:
    if 0 in weight.shape:
        return filled(onnx, (y.shape[0], weight.shape[1] * groups, *size), 0, y.dtype)
    geometry = {"strides": stride, "dilations": dilation, "group": groups}
    axes = zip(size, padding, y.shape[2:], weight.shape[2:], stride, dilation, strict=True)
    unread = [n + sum(pair) - ((count - 1) * s + d * (k - 1) + 1) for n, pair, count, k, s, d in axes]
    if are_known([*unread, *onnx_pads(padding)]):
        return _node(onnx, "ConvTranspose", y, weight, None, pads=onnx_pads(padding), output_padding=unread, **geometry)
    longest = _node(onnx, "ConvTranspose", y, weight, None, output_padding=[s - 1 for s in stride], **geometry)
    return cropped(onnx, longest, [before for before, _ in padding], size)


@writes("convolve_weight")
def convolve_weight(
    onnx: Writer, x: Wire, y: Wire, kernel: Shape, stride: Any, padding: Any, dilation: Any, groups: int
) -> Wire:
    """A convolution of `x` with `y`, in which batch and channels change places, and so do stride and dilation."""
    batch, channels, *size = x.shape
    if 0 in (*x.shape, *y.shape[:2]) and 0 not in size:
        return filled(onnx, (y.shape[1], channels // groups, *kernel), 0, x.dtype)
    swap = [1, 0, *range(2, x.ndim)]
    if groups == 1:
        images = transposed(onnx, x, swap)
    else:
        grouped = onnx.reshape(x, (batch, groups, channels // groups, *size))
        images = transposed(onnx, grouped, [2, 1, 0, *range(3, grouped.ndim)])
        images = onnx.reshape(images, (channels // groups, groups * batch, *size))
    filters = transposed(onnx, y, swap)
    taps = convolve(onnx, images, filters, stride=dilation, padding=padding, dilation=stride, groups=groups)
    extents = [n + sum(pair) for n, pair in zip(size, padding, strict=True)]
    if tuple(map(window_count, extents, y.shape[2:], dilation, stride)) != kernel:
        taps = cropped(onnx, taps, [0] * len(kernel), kernel)  # the end that no window read makes more taps
    return onnx.op("Transpose", taps, perm=swap)


def _is_batched(onnx: Writer, x: Variable, weight: Variable, bias: Variable | None, **settings: object) -> bool:
    return x.ndim == weight.ndim and 0 not in weight.shape


@writes("conv1d", "conv2d", "conv3d", when=_is_batched)
def conv(
    onnx: Writer, x: Wire, weight: Wire, bias: Wire | None, stride: Ints, padding: Any, dilation: Ints, groups: int
) -> Wire:
    steps, gaps = (shapes.as_ints(value, x.ndim - 2, "") for value in (stride, dilation))
    pairs = padding_pairs(padding, x.shape[2:], weight.shape[2:], steps, gaps)
    y: Wire = convolve(onnx, x, weight, bias, stride=steps, padding=pairs, dilation=gaps, groups=_one_int(groups))
    return y


def _one_int(value: Ints) -> int:
    return shapes.as_ints(value, 1, "")[0]


def _has_plain_padding(onnx: Writer, x: Variable, weight: Variable, bias: Variable | None, **settings: Any) -> bool:
    extra, steps = (
        shapes.as_ints(settings[name], weight.ndim - 2, "", least=0) for name in ("output_padding", "stride")
    )
    is_below_stride = all(more < step for more, step in zip(extra, steps, strict=True))
    return _is_batched(onnx, x, weight, bias) and settings["padding"] != "same" and is_below_stride


@writes("deconv1d", "deconv2d", "deconv3d", when=_has_plain_padding)
def deconv(onnx: Writer, x: Wire, weight: Wire, bias: Wire | None, padding: Any, groups: int, **settings: Ints) -> Wire:
    steps, gaps, extra = (
        shapes.as_ints(settings[name], x.ndim - 2, "", least=0) for name in ("stride", "dilation", "output_padding")
    )
    pads = onnx_pads(padding_pairs(padding, x.shape[2:], weight.shape[2:], steps, gaps))
    geometry = {"strides": steps, "dilations": gaps, "output_padding": extra, "group": _one_int(groups)}
    return _node(onnx, "ConvTranspose", x, weight, bias, pads=pads, **geometry)
