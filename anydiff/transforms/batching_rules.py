"""How each form of primitive is batched. A rule gets at least one mapped operand, and gives mapped results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from anydiff.ir import Builder, Shape, Variable, core, dims, forms
from anydiff.ir.node import Node
from anydiff.ir.tracing import Region
from anydiff.ir.types import TensorType
from anydiff.ops.slicing import WHOLE, pad_with
from anydiff.transforms.examples import Examples, Value, aligned

Results = Sequence[Variable]


def apply(examples: Examples, node: Node, values: Sequence[Value]) -> Results:
    form, name = node.spec.traits.form, node.op.name
    if isinstance(form, forms.Barrier):
        return examples.reapplied(node, [examples.spread(values[0]), *(value.variable for value in values[1:])])
    if node.elementwise or isinstance(form, forms.CheckIndex):
        return examples.reapplied(node, [aligned(value, node.outputs[0].ndim) for value in values])
    if not node.spec.builtin or node.spec.traits.runs_programs:
        return _one_at_a_time(examples, node, values)
    rule = _BY_FORM.get(type(form)) or (_solve if name in ("solve", "triangular_solve") else _with_one_more_axis)
    return rule(examples, node, values)


def _with_one_more_axis(examples: Examples, node: Node, values: Sequence[Value]) -> Results:
    """Views, reductions and the like. Those that name no axes, as factorisations, take leading axes as a batch."""
    attributes, shape = examples.attributes(node), examples.shape_of(node.outputs[0])
    changes: dict[str, Any] = {}
    if "axis" in attributes:
        axis = attributes["axis"]
        changes["axis"] = tuple(each + 1 for each in axis) if isinstance(axis, tuple) else axis + 1
    if "axes" in attributes:
        changes["axes"] = (0, *(axis + 1 for axis in attributes["axes"]))
    if "spans" in attributes:
        changes["spans"] = (WHOLE, *attributes["spans"])
    if "shape" in attributes:
        summed = len(values[0].shape) - len(shape) if isinstance(node.spec.traits.form, forms.Reduce) else 0
        changes["shape"] = (examples.size, *[1] * summed, *shape)
    is_broadcast = isinstance(node.spec.traits.form, forms.View) and "shape" in attributes
    inputs = [aligned(value, len(shape)) if is_broadcast else examples.spread(value) for value in values]
    first, *others = examples.reapplied(node, inputs, **changes)
    return [first if first.ndim == len(shape) + 1 else first.reshape((examples.size, *shape)), *others]


def _matmul(examples: Examples, node: Node, values: Sequence[Value]) -> Results:
    sd, (a, b), shape = examples.sd, values, examples.shape_of(node.outputs[0])
    trans_a, trans_b = (node.attributes[name] and len(x.shape) > 1 for name, x in (("trans_a", a), ("trans_b", b)))
    # The examples become rows of one product, where they can.
    if not b.is_mapped and len(b.shape) <= 2 and not trans_a:
        return [sd.matmul(a.variable, b.variable, False, trans_b)]
    if not a.is_mapped and len(a.shape) <= 2 and len(b.shape) == 1:
        return [sd.matmul(b.variable, a.variable, False, not trans_a)]
    if len(a.shape) == 1:
        a = a._replace(variable=a.variable.expand_dims(-2))
    if len(b.shape) == 1:
        b = b._replace(variable=b.variable.expand_dims(-1))
    rank = max(len(a.shape), len(b.shape))
    return [sd.matmul(aligned(a, rank), aligned(b, rank), trans_a, trans_b).reshape((examples.size, *shape))]


def _solve(examples: Examples, node: Node, values: Sequence[Value]) -> Results:
    sd, (a, b), shape = examples.sd, values, examples.shape_of(node.outputs[0])
    if len(b.shape) == 1:
        b = b._replace(variable=b.variable.expand_dims(-1))
    if a.is_mapped:
        rank = max(len(a.shape), len(b.shape))
        (y,) = examples.reapplied(node, [aligned(a, rank), aligned(b, rank)])
    else:  # the examples become more columns, so that the matrix is factored once
        columns = sd.moveaxis(b.variable, 0, -1)
        (y,) = examples.reapplied(node, [a.variable, columns.flatten(-2)])
        y = sd.moveaxis(y.reshape(y.shape[:-1] + columns.shape[-2:]), -1, 0)
    return [y.reshape((examples.size, *shape))]


def _gather(examples: Examples, node: Node, values: Sequence[Value]) -> Results:
    x, *indices = values
    rank = max(len(index.shape) for index in indices)
    own = [examples.numbers(rank)] if x.is_mapped else []
    return [core(examples.sd).ops.gather_at(x.variable, _as_int64(examples.sd, own, indices, rank))]


def _scatter(examples: Examples, node: Node, values: Sequence[Value]) -> Results:
    x, *indices, updates = values
    rank, sd = max(len(index.shape) for index in indices), examples.sd
    places = _as_int64(sd, [examples.numbers(rank)], indices, rank)
    new = aligned(updates, rank + len(x.shape) - len(indices))
    return [core(sd).ops.scatter_at(examples.spread(x), places, new, node.attributes["mode"])]


def _as_int64(sd: Builder, own: list[Variable], indices: Sequence[Value], rank: int) -> list[Variable]:
    """One that is too large for int64 stays too large."""
    given = [aligned(index, rank) for index in indices]
    return own + [sd.as_variable(sd.math.minimum(x, 2**62) if x.dtype == "uint64" else x, "int64") for x in given]


def _convolution(examples: Examples, node: Node, values: Sequence[Value]) -> Results:
    form, (first, second), shape = node.spec.traits.form, values, examples.shape_of(node.outputs[0])
    assert isinstance(form, forms.Convolution)
    if form.result != "weight" and not second.is_mapped:  # the examples join its own batch
        (y,) = examples.reapplied(node, [first.variable.flatten(0, 1), second.variable])
        return [y.reshape((examples.size, *shape))]
    sd, region = examples.sd, Region(examples.sd)
    parameters = [region.parameter("operand", TensorType(x.variable.dtype, x.shape)) for x in values]
    with region.open():
        region.returns([_as_product(sd, form.result, parameters, shape, examples.attributes(node))])
    return [result.variable for result in examples.call(region.close(parameters), values)]


def _as_product(sd: Builder, result: str, operands: Sequence[Variable], shape: Shape, geometry: Any) -> Variable:
    """A convolution as a matrix product of patches, in which each example can have weights of its own."""
    first, second = operands
    stride, padding, dilation, groups = (geometry[name] for name in ("stride", "padding", "dilation", "groups"))
    rank, kernel = len(stride), (shape if result == "weight" else second.shape)[2:]

    def grouped(x: Variable) -> Variable:
        """(batch, *positions, channels...) as (groups, batch x positions, channels)."""
        rows, width = dims.product(x.shape[: 1 + rank]), dims.product(x.shape[1 + rank :]) // groups
        return sd.swapaxes(x.reshape((rows, groups, width)), 0, 1)

    def patches(x: Variable) -> Variable:
        windows = core(sd).ops.sliding_windows(pad_with(sd, x, [(0, 0), (0, 0), *padding]), kernel, stride, dilation)
        return grouped(sd.moveaxis(windows, 1, 1 + rank))

    if result == "weight":
        return sd.matmul(grouped(sd.moveaxis(second, 1, -1)), patches(first), trans_a=True).reshape(shape)
    filters = second.reshape((groups, second.shape[0] // groups, dims.product(second.shape[1:])))
    if result == "output":
        rows = sd.swapaxes(sd.matmul(patches(first), filters, trans_b=True), 0, 1)
        return sd.moveaxis(rows.reshape((shape[0], *shape[2:], shape[1])), -1, 1)
    rows = sd.swapaxes(grouped(sd.moveaxis(first, 1, -1)) @ filters, 0, 1)
    windows = sd.moveaxis(rows.reshape((shape[0], *first.shape[2:], shape[1], *kernel)), 1 + rank, 1)
    padded = tuple(size + before + after for size, (before, after) in zip(shape[2:], padding, strict=True))
    spans = [(before, before + size, 1) for size, (before, _) in zip(shape[2:], padding, strict=True)]
    added = core(sd).ops.overlap_add(windows, padded, stride, dilation)
    return core(sd).ops.strided_slice(added, [WHOLE, WHOLE, *spans]).reshape(shape)


def _one_at_a_time(examples: Examples, node: Node, values: Sequence[Value]) -> Results:
    """Nothing is known of a user's kernel."""

    def trip(_: None, items: list[Variable | None]) -> tuple[None, Results]:
        inputs = [value.variable if item is None else item for item, value in zip(items, values, strict=True)]
        return None, examples.reapplied(node, inputs)

    results: Results = examples.sd.scan(trip, None, [x.variable if x.is_mapped else None for x in values])[1]
    return results


_BY_FORM: dict[type, Callable[[Examples, Node, Sequence[Value]], Results]] = {
    forms.MatMul: _matmul,
    forms.Gather: _gather,
    forms.Scatter: _scatter,
    forms.Convolution: _convolution,
}
