"""`vmap`: tracing a function of one example, and batching it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from anydiff.ir import ArgumentError, Builder, Size, Variable, core, dtypes, shapes, trees, weak
from anydiff.ir.callbacks import require_function
from anydiff.ir.node import Function
from anydiff.ir.tracing import Region
from anydiff.ir.types import TensorType
from anydiff.ir.variable import twins_of
from anydiff.ops.control import closed
from anydiff.ops.conversion import with_shape
from anydiff.support.errors import Error, details
from anydiff.transforms.batching import Batcher
from anydiff.transforms.examples import Value


def vmap(sd: Builder, fn: Callable[..., Any], in_axes: Any, out_axes: Any) -> Callable[..., Any]:
    require_function(fn, "fn")

    @functools.wraps(fn, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        with core(sd).transaction():
            try:
                return _mapped(sd, fn, args, kwargs, in_axes, out_axes)
            except Error as error:
                raise error if details(error).subject else core(sd).located(error, "vmap", None, {}) from None

    return mapped


def _with_axes(tree: Any, axes: Any, what: str, change: Callable[[Any, int | None], Any]) -> Any:
    """`axes` has the structure of `tree`, or stops short of it: one axis then serves for all that is below."""
    if axes is None or shapes.is_int(axes):
        return change(tree, axes)
    if isinstance(axes, dict) and isinstance(tree, dict) and axes.keys() == tree.keys():
        return {key: _with_axes(tree[key], axes[key], what, change) for key in tree}
    if isinstance(axes, tuple | list) and isinstance(tree, tuple | list) and len(axes) == len(tree):
        items = [_with_axes(item, axis, what, change) for item, axis in zip(tree, axes, strict=True)]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    raise ArgumentError(
        f"{what} must be an int, None, or a structure of those like {trees.outline(tree)}, not {axes!r}"
    )


def _mapped(sd: Builder, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], in_axes: Any, out_axes: Any) -> Any:
    region, fed = Region(sd), dict[Variable, Variable]()

    def example_of(array: Any, axis: int) -> Variable:
        x = sd.as_variable(array)
        shapes.require_rank(x.shape, "a mapped argument", 1, or_more=True)
        axis = shapes.as_axis(axis, x.ndim, "in_axes")
        stand_ins = []
        for each in [x, *([weak.widened(sd, x)] if twins_of(x) else [])]:
            stand_ins.append(region.parameter("example", TensorType(each.dtype, x.shape[:axis] + x.shape[axis + 1 :])))
            fed[stand_ins[-1]] = sd.moveaxis(each, axis, 0) if axis else each
        return weak.marked(*stand_ins) if twins_of(x) else stand_ins[0]

    def examples_of(tree: Any, axis: int | None) -> Any:
        if axis is None:
            return sd.as_variable(tree) if hasattr(tree, "__array__") and not isinstance(tree, Variable) else tree
        return trees.rebuild(tree, [example_of(leaf, axis) for leaf in trees.leaves(tree)])

    args, kwargs = _with_axes(args, in_axes, "in_axes", examples_of), examples_of(kwargs, 0)
    if not fed:
        raise ArgumentError("no argument is mapped, so the number of examples is not known")
    size = functools.reduce(
        lambda a, b: shapes.same_size(a, b, "the mapped axes' sizes"), (x.shape[0] for x in fed.values())
    )
    fed = {key: with_shape(sd, x, (size, *key.shape), "a mapped argument") for key, x in fed.items()}
    with region.open():
        returned = fn(*args, **kwargs)
        given = [sd.as_variable(leaf) for leaf in trees.leaves(returned)]
        exact = [weak.widened(sd, y) if twins_of(y) else y for y in given]
    batcher = Batcher(sd, size)
    results = batcher.call(*closed_over(sd, region, exact, fed, size))

    def placed(result: _Result, axis: int | None) -> Variable:
        if axis is None and result.value.is_mapped:
            raise ArgumentError("out_axes is None for a result that differs between examples")
        y = result.value.variable if axis is None else batcher.spread(result.value)
        y = sd.moveaxis(y, 0, shapes.as_axis(axis, y.ndim, "out_axes")) if axis else y
        return weak.rounded(y) if result.is_weak else y

    def all_placed(tree: Any, axis: int | None) -> Any:
        return trees.rebuild(tree, [placed(found[id(leaf)], axis) for leaf in trees.leaves(tree)])

    found = {
        id(leaf): _Result(value, twins_of(y) is not None)
        for leaf, y, value in zip(trees.leaves(returned), given, results, strict=True)
    }
    return _with_axes(returned, out_axes, "out_axes", all_placed)


class _Result(NamedTuple):
    value: Value
    is_weak: bool


def closed_over(
    sd: Builder, region: Region, results: Sequence[Variable], fed: dict[Variable, Variable], size: Size
) -> tuple[Function, list[Value]]:
    """The region as a function, and its operands. `fed` has all examples of each parameter. Each draws its own."""
    captured = region.returns(results)
    if region.key is not None:
        numbers = core(sd).ops.iota((size,)).astype(dtypes.uint64)
        fed = fed | {region.key: core(sd).ops.random_bits(core(sd).fresh_key(), numbers)}
    return closed(region, [*captured, *fed]), [*map(Value, captured), *(Value(x, True) for x in fed.values())]
