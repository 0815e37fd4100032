"""Ranges, one-hot codes, and the diagonals and triangles of matrices."""

from __future__ import annotations

from anydiff.ir import Builder, Variable, core, dtypes, shapes
from anydiff.ops.conversion import with_shape
from anydiff.ops.creation import positions_along
from anydiff.ops.diagonals import diagonal_numbers
from anydiff.ops.gathering import zeros_if_all
from anydiff.serialization.onnx_common import OWN_DOMAIN
from anydiff.serialization.onnx_import.rules.arithmetic import as_scalar
from anydiff.serialization.onnx_import.table import OnnxNode, foreign_rule, rule
from anydiff.support.errors import FormatError


@foreign_rule(OWN_DOMAIN, "Literal", value=None)
def literal(sd: Builder, node: OnnxNode) -> Variable:
    return core(sd).literal(node["value"])


@rule("Range")
def range_(sd: Builder, node: OnnxNode, start: Variable, limit: Variable, delta: Variable) -> Variable:
    is_float = dtypes.is_float(start.dtype)
    exact = dtypes.float64 if is_float else dtypes.int64
    first, last, step = (sd.as_variable(as_scalar(operand), exact) for operand in (start, limit, delta))
    count = sd.math.ceil((last - first) / step).astype("int64") if is_float else -((first - last) // step)
    if node.peek(step) == 0:
        raise FormatError("delta must not be 0")
    if node.symbolic(count) == (None,):
        count = count + zeros_if_all(sd, step != 0, "a range's delta must not be 0")
    places = core(sd).ops.iota(node.sizes(sd.math.maximum(count, 0)))
    return sd.as_variable(first + sd.as_variable(places, exact) * step, start.dtype)


@rule("OneHot")
def one_hot(sd: Builder, node: OnnxNode, indices: Variable, depth: Variable, values: Variable) -> Variable:
    (count,) = node.sizes(sd.as_variable(as_scalar(depth), "int64"))
    axis = shapes.as_axis(node["axis"], indices.ndim + 1)
    chosen = sd.as_variable(indices, "int64").expand_dims(axis)
    if node.opset >= 11:  # before that, a negative index is out of range, and so chooses nothing
        chosen = sd.where(chosen < 0, chosen + count, chosen)
    off, on = sd.unstack(with_shape(sd, values, (2,), "values"))
    return sd.where(chosen == positions_along(sd, shapes.as_size(count, "depth"), axis, chosen.ndim), on, off)


@rule("EyeLike")
def eye_like(sd: Builder, node: OnnxNode, x: Variable) -> Variable:
    shapes.require_rank(x.shape, "the input", 2)
    return sd.eye(x.shape[0], x.shape[1], node["k"], node.dtype("dtype", x.dtype))


@rule("Trilu")
def triangle(sd: Builder, node: OnnxNode, x: Variable, k: Variable | None) -> Variable:
    shapes.require_rank(x.shape, "the input", 2, or_more=True)
    diagonals, edge = diagonal_numbers(sd, *x.shape[-2:]), 0 if k is None else as_scalar(k)
    return sd.where(diagonals >= edge if node["upper"] else diagonals <= edge, x, sd.as_variable(0, x.dtype))
