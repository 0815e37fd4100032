"""Ops that keep a value but change its dtype, or what is known about it."""

from __future__ import annotations

from typing import Any

from anydiff.ir import (
    ALL_DTYPES,
    Array,
    Builder,
    DTypeLike,
    Shape,
    ShapeError,
    ShapeLike,
    Variable,
    dtypes,
    forms,
    kernel_op,
    shapes,
)
from anydiff.ops.common.families import composite


def canonical_dtype(*inputs: object, dtype: DTypeLike, **others: object) -> dict[str, Any]:
    return {"dtype": dtypes.as_dtype(dtype)}


def canonical_shape(*inputs: object, shape: ShapeLike, **others: object) -> dict[str, Any]:
    return {"shape": shapes.as_shape(shape)}


def same_liveness(sd: Builder, live: Variable | None, port: str, x: Variable, **others: object) -> Variable | None:
    return live


@kernel_op(
    inputs={"x": "T"},
    outputs={"y": "D"},
    dtypes={"T": ALL_DTYPES, "D": ALL_DTYPES},
    shapes=lambda x: [x],
    elementwise=True,
    namespace="sd",
    prepare=canonical_dtype,
    form=forms.Convert(),
)
def cast(xp: Any, x: Array, dtype: DTypeLike) -> Array:
    """`x` in another dtype. A float loses its fraction, and one that the integer cannot hold is undefined."""
    return x.astype(dtype)


@composite("sd", ALL_DTYPES, elementwise=True)
def identity(sd: Builder, x: Variable) -> Variable:
    """`x` again, as a variable of its own."""
    return x


@kernel_op(
    inputs={"x": "T"},
    outputs={"y": "T"},
    dtypes={"T": ALL_DTYPES},
    shapes=lambda x: [x],
    no_gradient="x",
    elementwise=True,
    namespace="sd",
    form=forms.Reshape(blocks_gradient=True),
)
def stop_gradient(xp: Any, x: Array) -> Array:
    """`x`, treated as a constant by every derivative."""
    return x


def _ensured_shape(x: Shape, shape: Shape, what: str) -> list[Shape]:
    if shapes.shapes_differ(x, shape):
        raise ShapeError(f"{what} must have shape {shapes.show(shape)}, not {shapes.show(x)}")
    return [shape]


@kernel_op(
    inputs={"x": "T"},
    outputs={"y": "T"},
    dtypes={"T": ALL_DTYPES},
    shapes=_ensured_shape,
    namespace="sd",
    prepare=canonical_shape,
    form=forms.Reshape(),
    guard=same_liveness,
)
def ensure_shape(xp: Any, x: Array, shape: ShapeLike, what: str = "x") -> Array:
    """`x`, known from here on to have `shape`. If it has not, the error calls it `what`."""
    return x


def with_shape(sd: Builder, x: Variable, shape: Shape, what: str) -> Variable:
    """`ensure_shape`, unless the shapes are provably equal."""
    return x if x.shape == shape else sd.ensure_shape(x, shape, what)
