"""Making tensors, and changing their shapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anydiff.ir import Builder, Size, Variable, core, dims, dtypes, shapes
from anydiff.ops.conversion import with_shape
from anydiff.ops.creation import positions_along
from anydiff.serialization.torch_import.rules.elementwise import cast
from anydiff.serialization.torch_import.sizes import as_size
from anydiff.serialization.torch_import.table import Call, rule


def shape_of(sd: Builder, sizes: Sequence[Any]) -> tuple[Size, ...]:
    return tuple(as_size(sd, size) for size in sizes)


@rule("full full_like fill.Scalar fill.Tensor copy")
def fill(sd: Builder, call: Call, like: Any, value: Any, *ignored: object) -> Variable:
    shape = like.shape if isinstance(like, Variable) else shape_of(sd, like)
    return sd.broadcast_to(cast(sd, call.dtype, value)[0], shape)


@rule("empty.memory_format empty_strided empty_permuted empty_like")
def empty(sd: Builder, call: Call, like: Any, *layout: object) -> Any:
    return fill(sd, call, like, 0)


@rule("scalar_tensor")
def scalar(sd: Builder, call: Call, value: Any) -> Any:
    return cast(sd, call.dtype, value)[0]


@rule("arange.start_step")
def arange(sd: Builder, call: Call, start: Any, stop: Any, step: Any) -> Variable:
    return sd.arange(start, stop, step, call.dtype)


@rule("rand rand_like randn randn_like")
def draw(sd: Builder, call: Call, like: Any) -> Variable:
    shape = like.shape if isinstance(like, Variable) else shape_of(sd, like)
    return (sd.random.normal if call.name.startswith("randn") else sd.random.uniform)(shape, dtype=call.dtype)


@rule("uniform normal_functional")
def redraw(sd: Builder, call: Call, like: Variable, a: float, b: float) -> Variable:
    return (sd.random.uniform if call.name == "uniform" else sd.random.normal)(like.shape, a, b, dtype=call.dtype)


@rule("bernoulli bernoulli.p bernoulli.Tensor")
def bernoulli(sd: Builder, call: Call, like: Variable, p: Any = None) -> Variable:
    return sd.random.bernoulli(like.shape, sd.stop_gradient(like) if p is None else p)


@rule("randint randint.low")
def integers(sd: Builder, call: Call, *arguments: Any) -> Variable:
    *_, low, high, shape = 0, *arguments
    return sd.math.floor(sd.random.uniform(shape_of(sd, shape), low, high, "float64"))


@rule("randperm")
def permutation(sd: Builder, call: Call, count: Any) -> Variable:
    return sd.argsort(sd.random.uniform(shape_of(sd, [count]), dtype="float64"))


@rule("view _unsafe_view")
def view(sd: Builder, call: Call, x: Variable, shape: list[Any]) -> Variable:
    return x.reshape(shape_of(sd, shape))


@rule("expand")
def expand(sd: Builder, call: Call, x: Variable, shape: list[Any]) -> Variable:
    own = (1,) * (len(shape) - x.ndim) + x.shape
    wanted = tuple(old if new == -1 else new for old, new in zip(own, shape_of(sd, shape), strict=True))
    return x if wanted == x.shape else sd.broadcast_to(x, wanted)


@rule("permute")
def permute(sd: Builder, call: Call, x: Variable, axes: list[int]) -> Variable:
    return sd.transpose(x, axes)


@rule("squeeze.dim squeeze.dims")
def squeeze(sd: Builder, call: Call, x: Variable, axes: Any) -> Variable:
    theirs = call.node.all_input_nodes[0].meta["val"].shape
    asked = shapes.as_axes(axes, x.ndim) if x.ndim else ()
    return sd.squeeze(x, tuple(axis for axis in asked if isinstance(theirs[axis], int) and theirs[axis] == 1))


@rule("unsqueeze")
def unsqueeze(sd: Builder, call: Call, x: Variable, axis: int) -> Variable:
    return x.expand_dims(axis)


@rule("cat")
def concatenate(sd: Builder, call: Call, arrays: list[Variable], axis: int) -> Variable:
    """An empty vector goes with any shape."""
    return sd.concat(cast(sd, call.dtype, *([x for x in arrays if x.shape != (0,)] or arrays)), axis)


@rule("repeat")
def repeat(sd: Builder, call: Call, x: Variable, counts: list[Any]) -> Variable:
    return sd.tile(x, shape_of(sd, counts))


@rule("repeat_interleave.Tensor")
def repeated_places(sd: Builder, call: Call, counts: Variable) -> Variable:
    return sd.repeat(sd.arange(counts.shape[0]), counts)


@rule("flip")
def flip(sd: Builder, call: Call, x: Variable, axes: list[int]) -> Variable:
    return sd.flip(x, axes)


@rule("roll")
def roll(sd: Builder, call: Call, x: Variable, shifts: list[Any], axes: list[int]) -> Variable:
    return sd.roll(x, shifts, axes) if axes else sd.roll(x, shifts[0])


@rule("diagonal")
def diagonal(sd: Builder, call: Call, x: Variable, offset: int, first: int, second: int) -> Variable:
    return sd.linalg.diagonal(x, offset, first, second)


@rule("unfold")
def unfold(sd: Builder, call: Call, x: Variable, axis: int, size: int, step: int) -> Variable:
    axis = shapes.as_axis(axis, x.ndim)
    return sd.moveaxis(core(sd).ops.sliding_windows(sd.moveaxis(x, axis, -1), (size,), (step,), (1,)), -2, axis)


@rule("as_strided")
def as_strided(sd: Builder, call: Call, x: Variable, shape: list[Any], strides: list[Any], offset: Any) -> Variable:
    theirs = call.node.all_input_nodes[0].meta["val"]
    if theirs.storage_offset() or not theirs.is_contiguous():
        call.refuse("an input that is itself a strided view")
    steps = (positions_along(sd, size, axis, len(shape)) * strides[axis] for axis, size in enumerate(shape))
    return sd.take(x, sum(steps, sd.as_variable(offset or 0, dtypes.int64)))


@rule("pad constant_pad_nd")
def pad(sd: Builder, call: Call, x: Variable, widths: list[Any], *settings: Any) -> Variable:
    """The widths begin at the last axis, and a negative one crops."""
    mode, value = settings if call.name == "pad" else ("constant", *settings)
    sizes = shape_of(sd, widths)
    pairs = [(0, 0)] * (x.ndim - len(sizes) // 2) + list(zip(sizes[-2::-2], sizes[::-2], strict=True))
    added = [(dims.maximum(before, 0), dims.maximum(after, 0)) for before, after in pairs]
    mode = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    cuts = [(a - c, b - d) for (a, b), (c, d) in zip(added, pairs, strict=True)]

    def cropped(y: Variable) -> Variable:
        kept = tuple(slice(before, size - after) for size, (before, after) in zip(y.shape, cuts, strict=True))
        return y if added == pairs else y[kept]

    y = (
        sd.pad(cropped(x), added, mode)
        if mode == "wrap"
        else cropped(sd.pad(x, added, mode, *cast(sd, x.dtype, value or 0)))
    )
    return with_shape(sd, y, tuple(size + sum(pair) for size, pair in zip(x.shape, pairs, strict=True)), "the result")
