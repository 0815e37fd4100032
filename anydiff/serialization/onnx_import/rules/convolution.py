"""Convolutions, and the attributes that place windows, which pooling shares with them."""

from __future__ import annotations

from dataclasses import replace

from anydiff.ir import Builder, Shape, Size, Variable, core, dims, shapes
from anydiff.ops.conversion import with_shape
from anydiff.ops.patches import Windows
from anydiff.ops.slicing import pad_with
from anydiff.serialization.onnx_import.table import OnnxNode, rule
from anydiff.support.errors import FormatError

OUR_RANKS = (1, 2, 3)  # the numbers of spatial axes that `sd.cnn` has ops for


def spatial_rank(x: Variable) -> int:
    shapes.require_rank(x.shape, "x", 3, or_more=True)
    return x.ndim - 2


def listed(node: OnnxNode, name: str, count: int, least: int) -> tuple[int, ...]:
    """An attribute of `count` integers, none below `least`, which is also their default."""
    values: tuple[int, ...] = node[name] or (least,) * count
    if len(values) != count or any(value < least for value in values):
        raise FormatError(f"{name} must hold {count} integers of at least {least}, not {values!r:.60}")
    return values


def auto_pad(node: OnnxNode) -> str:
    mode: str = node.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", "")
    return mode or "NOTSET"


def windows_of(node: OnnxNode, size: Shape, kernel: Shape) -> Windows:
    """The windows that `strides`, `dilations`, `pads` and `auto_pad` ask for."""
    rank, mode = len(size), auto_pad(node)
    if "kernel_shape" in node and shapes.shapes_differ(node["kernel_shape"], kernel):
        raise FormatError(f"kernel_shape is {node['kernel_shape']!r:.60}, but the weight's is {shapes.show(kernel)}")
    pads = listed(node, "pads", 2 * rank, 0)
    stride, dilation = listed(node, "strides", rank, 1), listed(node, "dilations", rank, 1)
    windows = Windows.over(size, kernel, stride, "same" if mode.startswith("SAME") else 0, dilation)
    if mode == "NOTSET":
        return replace(windows, padding=tuple(zip(pads[:rank], pads[rank:], strict=True)))
    return replace(windows, padding=tuple((b, a) for a, b in windows.padding)) if mode == "SAME_LOWER" else windows


def our_padding(node: OnnxNode, windows: Windows) -> tuple[int, ...] | str | None:
    """The `padding` with which our ops have these windows, if there is one."""
    widths = tuple(before for before, after in windows.padding if isinstance(before, int) and before == after)
    if len(widths) == len(windows.size):
        return widths if len(widths) in OUR_RANKS else None
    return "same" if auto_pad(node) == "SAME_UPPER" and len(windows.size) in OUR_RANKS else None


def kernel_of(x: Variable, weight: Variable) -> Shape:
    shapes.require_rank(weight.shape, "the weight", spatial_rank(x) + 2)
    return weight.shape[2:]


def groups_of(node: OnnxNode, name: str = "group") -> int:
    return shapes.as_ints(node[name], 1, name)[0]


def with_bias(sd: Builder, y: Variable, bias: Variable | None) -> Variable:
    return y if bias is None else sd.nn.bias_add(y, bias)


@rule("Conv")
def conv(sd: Builder, node: OnnxNode, x: Variable, weight: Variable, bias: Variable | None) -> Variable:
    windows, groups = windows_of(node, x.shape[2:], kernel_of(x, weight)), groups_of(node)
    padding = our_padding(node, windows)
    if padding is None:
        y = core(sd).ops.convolve(x, weight, windows.stride, windows.padding, windows.dilation, groups)
        return with_bias(sd, y, bias)
    ours = (sd.cnn.conv1d, sd.cnn.conv2d, sd.cnn.conv3d)[x.ndim - 3]
    return ours(x, weight, bias, windows.stride, padding, windows.dilation, groups)


def _cropped_to(node: OnnxNode, whole: Size, wanted: Size) -> tuple[Size, Size]:
    """What to cut from each end. An axis that is too short grows at its end, by a negative cut."""
    excess = dims.maximum(whole - wanted, 0)
    before = excess // 2 if auto_pad(node) == "SAME_UPPER" else excess - excess // 2
    return before, whole - wanted - before


@rule("ConvTranspose")
def conv_transpose(sd: Builder, node: OnnxNode, x: Variable, weight: Variable, bias: Variable | None) -> Variable:
    windows, groups = windows_of(node, x.shape[2:], kernel_of(x, weight)), groups_of(node)
    rank, stride, dilation = x.ndim - 2, windows.stride, windows.dilation
    extra = listed(node, "output_padding", rank, 0)
    reached = [(n - 1) * step + extent for n, step, extent in zip(windows.size, stride, windows.extents, strict=True)]
    wanted = node["output_shape"]
    if not wanted and auto_pad(node).startswith("SAME"):
        wanted = [n * step for n, step in zip(windows.size, stride, strict=True)]
    if wanted:
        if len(wanted) not in (rank, rank + 2):  # some files include the batch and the channels
            raise FormatError(f"output_shape must hold {rank} sizes, not {len(wanted)}")
        cuts = (_cropped_to(node, n + more, w) for n, more, w in zip(reached, extra, wanted[-rank:], strict=True))
        windows = replace(windows, padding=tuple(cuts))
    padding = our_padding(node, windows)
    if isinstance(padding, tuple) and all(more < step for more, step in zip(extra, stride, strict=True)):
        ours = (sd.cnn.deconv1d, sd.cnn.deconv2d, sd.cnn.deconv3d)[rank - 1]
        return ours(x, weight, bias, stride, padding, extra, groups, dilation)

    ends = [after - more for (_, after), more in zip(windows.padding, extra, strict=True)]
    pairs = [(before, dims.maximum(end, 0)) for (before, _), end in zip(windows.padding, ends, strict=True)]
    size = tuple(n - before - after for n, (before, after) in zip(reached, pairs, strict=True))
    y = core(sd).ops.convolve_input(x, weight, size, stride, pairs, dilation, groups)
    y = pad_with(sd, y, [(0, 0), (0, 0), *((0, dims.maximum(-end, 0)) for end in ends)])
    return with_bias(sd, with_shape(sd, y, (*y.shape[:2], *wanted[-rank:]), "the result") if wanted else y, bias)
