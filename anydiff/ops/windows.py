"""Sliding windows over an array's last axes, and their adjoint. Pooling and patches are built on these."""

from __future__ import annotations

import itertools
from typing import Any

from anydiff.ir import NUMBERS, Array, Shape, ShapeError, Size, dims, forms, kernel_op, shapes
from anydiff.ir.forms import IndexMap
from anydiff.ops.reshaping import ONE_ARRAY


def window_count(size: Size, kernel: Size, stride: int, dilation: int) -> Size:
    extent = dilation * (kernel - 1) + 1
    spare = size - extent
    if dims.is_number(spare) and spare < 0:
        raise ShapeError(f"a window that spans {extent} does not fit an axis of size {size}, padding included")
    return spare // stride + 1


def require_steps(rank: int, *steps: Any) -> None:
    """Kernels turn strides and dilations into addresses, and a file may hold anything."""
    for each in steps:
        if not rank or len(each) != rank or not all(shapes.is_int(step) and step > 0 for step in each):
            raise ShapeError(f"expected {rank} strides and dilations, each at least 1, not {each!r:.60}")


def _windowed_shape(x: Shape, kernel: Shape, stride: tuple[int, ...], dilation: tuple[int, ...]) -> Shape:
    shapes.require_rank(x, "x", len(kernel), or_more=True)
    require_steps(len(kernel), stride, dilation)
    lead = len(x) - len(kernel)
    return (*x[:lead], *map(window_count, x[lead:], kernel, stride, dilation), *kernel)


def window_map(x: tuple[int, ...], kernel: Any, stride: Any, dilation: Any) -> IndexMap:
    lead = len(x) - len(kernel)
    axis_strides = [*enumerate([1] * lead), *enumerate(stride, lead), *enumerate(dilation, lead)]
    return IndexMap(tuple(axis_strides), (0,) * len(x))


def window_view(xp: Any, x: Array, kernel: Any, stride: Any, dilation: Any) -> Array:
    strides = [x.strides[axis] * step for axis, step in window_map(x.shape, kernel, stride, dilation).axis_strides]  # type: ignore[misc]
    return xp.lib.stride_tricks.as_strided(x, _windowed_shape(x.shape, kernel, stride, dilation), strides)


def add_windows(xp: Any, windows: Array, size: Any, stride: Any, dilation: Any) -> Array:
    rank = len(size)
    y = xp.zeros(windows.shape[: -2 * rank] + tuple(size), windows.dtype)
    for tap in itertools.product(*map(range, windows.shape[-rank:])):
        steps = zip(tap, dilation, stride, windows.shape[-2 * rank : -rank], strict=True)
        y[..., *(slice(t * d, t * d + s * count, s) for t, d, s, count in steps)] += windows[..., *tap]
    return y


@kernel_op(
    **ONE_ARRAY,
    shapes=lambda x, **geometry: [_windowed_shape(x, **geometry)],
    namespace="internal",
    form=forms.View(window_map),
)
def sliding_windows(xp: Any, x: Array, kernel: Any, stride: Any, dilation: Any) -> Array:
    """The windows over the last `len(kernel)` axes, shaped (..., *positions, *kernel)."""
    return window_view(xp, x, kernel, stride, dilation)


def _added_shape(x: Shape, size: Shape, stride: tuple[int, ...], dilation: tuple[int, ...]) -> list[Shape]:
    shapes.require_rank(x, "x", 2 * len(size), or_more=True)
    shape = x[: -2 * len(size)] + size
    if shapes.shapes_differ(x, _windowed_shape(shape, x[-len(size) :], stride, dilation)):
        raise ShapeError(f"shape {shapes.show(x)} does not hold the windows of an array of size {shapes.show(size)}")
    return [shape]


@kernel_op(
    inputs={"x": "T"},
    outputs={"y": "T"},
    dtypes={"T": NUMBERS},
    shapes=_added_shape,
    namespace="internal",
    form=forms.OverlapAdd(),
)
def overlap_add(xp: Any, x: Array, size: Any, stride: Any, dilation: Any) -> Array:
    """Each window added back at its place, in an array whose last axes are `size`."""
    return add_windows(xp, x, size, stride, dilation)
