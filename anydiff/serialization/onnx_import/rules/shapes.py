"""Ops that read or change a shape."""

from __future__ import annotations

from typing import Any

import numpy as np

from anydiff.ir import Builder, Size, Variable, dims, shapes
from anydiff.serialization.onnx_common import OP_KEY, metadata_of
from anydiff.serialization.onnx_import.table import OnnxNode, rule


@rule("Identity")
def identity(sd: Builder, node: OnnxNode, x: Any) -> Any:
    return sd.stop_gradient(x) if metadata_of(node.proto).get(OP_KEY) == "stop_gradient" else x


@rule("Shape")
def shape(sd: Builder, node: OnnxNode, x: Variable) -> Variable:
    whole = sd.shape(x)
    return whole[node["start"] : node["end"]] if node["start"] or "end" in node else whole


@rule("Size")
def size(sd: Builder, node: OnnxNode, x: Variable) -> Variable:
    return sd.size(x)


def length_of(operand: Variable | None) -> int | None:
    """How many numbers an operand holds, if that is declared."""
    return 0 if operand is None else operand.size if isinstance(operand.size, int) else None


@rule("Reshape")
def reshape(sd: Builder, node: OnnxNode, x: Variable, shape: Variable | None) -> Variable:
    shape = sd.as_variable(np.array(node["shape"], "int64")) if shape is None else shape
    sizes, copies_zeros = list(node.symbolic(shape)), not node["allowzero"]
    if any(size is None for size in sizes):
        padded = sd.as_variable([*x.shape, *[0] * len(sizes)][: len(sizes)], "int64")
        wanted = sd.where(shape == 0, padded, shape) if copies_zeros else shape
        rest = sd.math.maximum(sd.where(wanted == -1, 1, wanted).prod(), 1)
        return x.reshape(node.sizes(sd.where(wanted == -1, sd.size(x) // rest, wanted)))
    return x.reshape([x.shape[axis] if size == 0 and copies_zeros else size for axis, size in enumerate(sizes)])


@rule("Flatten")
def flatten(sd: Builder, node: OnnxNode, x: Variable) -> Variable:
    return as_matrix(x, node["axis"])


def as_matrix(x: Variable, axis: int) -> Variable:
    """`x` with the axes before `axis` merged, and the rest merged."""
    axis = axis if axis == x.ndim else shapes.as_axis(axis, x.ndim)
    return x.reshape((dims.product(x.shape[:axis]), dims.product(x.shape[axis:])))


def axes_of(node: OnnxNode, operand: Variable | None) -> tuple[int, ...] | None:
    """Older opsets have `axes` as an attribute, and newer ones as an input."""
    return node["axes"] if operand is None else node.ints(operand)


def _rank_changed_by(sign: int) -> Any:
    return lambda node, x, axes: None if (count := length_of(axes)) is None else x.ndim + sign * count


@rule("Squeeze", rank=lambda node, x, axes: None if axes is None else _rank_changed_by(-1)(node, x, axes))
def squeeze(sd: Builder, node: OnnxNode, x: Variable, axes: Variable | None) -> Variable:
    chosen = axes_of(node, axes)
    if chosen is None:  # which axes go depends on the sizes
        chosen = tuple(axis for axis, size in enumerate(node.ints(sd.shape(x))) if size == 1)
    return sd.squeeze(x, chosen)


@rule("Unsqueeze", rank=_rank_changed_by(1))
def unsqueeze(sd: Builder, node: OnnxNode, x: Variable, axes: Variable | None) -> Variable:
    return sd.expand_dims(x, axes_of(node, axes) or ())


@rule("Transpose")
def transpose(sd: Builder, node: OnnxNode, x: Variable) -> Variable:
    return sd.transpose(x, node["perm"])


@rule("Expand")
def expand(sd: Builder, node: OnnxNode, x: Variable, shape: Variable) -> Variable:
    return sd.broadcast_to(x, shapes.broadcast_shapes(x.shape, node.sizes(shape)))


@rule("ConstantOfShape")
def constant_of_shape(sd: Builder, node: OnnxNode, shape: Variable) -> Variable:
    sizes: tuple[Size, ...] = node.sizes(shape)
    return sd.zeros(sizes) if node["value"] is None else sd.full(sizes, node["value"].reshape(()))


@rule("Concat")
def concat(sd: Builder, node: OnnxNode, *arrays: Variable) -> Variable:
    return sd.concat(list(arrays), node.get("axis", 1))
