"""Pooling, and the other layers that change an image's size."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from anydiff.ir import Builder, Ints, Variable, core, dims, dtypes, shapes
from anydiff.ops.patches import Windows, as_sizes
from anydiff.ops.pooling import pooling_windows
from anydiff.ops.resizing import plain_mode, target_sizes
from anydiff.serialization.onnx_export.rules.structure import (
    are_known,
    cropped,
    nan_where,
    onnx_pads,
    padded,
)
from anydiff.serialization.onnx_export.table import lowers, writes
from anydiff.serialization.onnx_export.wires import Wire
from anydiff.serialization.onnx_export.writer import Writer

_WINDOW_SETTINGS = ("kernel_size", "stride", "padding", "dilation", "ceil_mode")
_MODES = ("nearest", "nearest-exact", "linear", "cubic", "area")
_POOLED = (dtypes.float16, dtypes.float32)  # onnxruntime lacks most of these ops in other dtypes
_ABOVE_THE_LOWEST = np.nextafter(np.finfo("float32").min, np.float32(0))  # onnxruntime finds no winner among lower ones


def _are_images(x: Any, rank: int) -> bool:
    return x.ndim == rank + 2 and x.dtype in _POOLED and 0 not in x.shape


def _windows(x: Any, settings: dict[str, Any]) -> Windows:
    return pooling_windows(x, x.ndim - 2, *(settings[name] for name in _WINDOW_SETTINGS))


def _is_dense(windows: Windows) -> bool:
    return set(windows.dilation) == {1}


def _takes_pads(windows: Windows) -> bool:
    """Whether the padding can be an attribute: it is constant, and no window can lie wholly in it."""
    pads = onnx_pads(windows.padding)
    return are_known(pads) and (_is_dense(windows) or not any(pads))


def _geometry(windows: Windows) -> dict[str, Any]:
    return {
        "kernel_shape": windows.kernel,
        "strides": windows.stride,
        "dilations": None if _is_dense(windows) else windows.dilation,
        "pads": onnx_pads(windows.padding) if _takes_pads(windows) else None,
    }


def max_pool(onnx: Writer, x: Wire, **settings: Any) -> Wire:
    windows = _windows(x, settings)
    x = x if _takes_pads(windows) else padded(onnx, x, windows.padding, -np.inf)
    largest = onnx.op("MaxPool", x, **_geometry(windows))
    if not onnx.training:
        return largest
    # onnxruntime skips NaN, and turns -inf into the lowest finite number. So these two are pooled as 2 and 0.
    marks = onnx.op("Where", onnx.op("IsNaN", x), 2, onnx.cast(onnx.op("Greater", x, -np.inf), x.dtype))
    mark = onnx.op("MaxPool", marks, **_geometry(windows))
    return nan_where(onnx, onnx.op("Greater", mark, 1), onnx.op("Div", largest, mark))


def _has_indices(onnx: Writer, x: Variable, rank: int, **settings: Any) -> bool:
    return _are_images(x, rank) and _takes_pads(_windows(x, settings))


@writes("max_pool_indices", when=_has_indices)
def max_pool_indices(onnx: Writer, x: Wire, **settings: Any) -> Wire:
    pooled = functools.partial(onnx.op_outputs, 2, "MaxPool", **_geometry(_windows(x, settings)))
    _, flat = pooled(onnx.op("Max", onnx.cast(x, "float32"), _ABOVE_THE_LOWEST))
    if onnx.training:
        has_nan, of_nan = pooled(onnx.cast(onnx.op("IsNaN", x), "float32"))
        flat = onnx.op("Where", onnx.op("Greater", has_nan, 0), of_nan, flat)
    return onnx.op("Mod", flat, dims.product(x.shape[2:]))


def max_pool_bp(sd: Builder, x: Variable, y: Variable, dy: Variable, **settings: Any) -> Variable:
    """A scatter to each window's winner, where the body would make several arrays of all the windows."""
    planes, area = dims.product(x.shape[:2]), dims.product(x.shape[2:])
    starts = core(sd).ops.iota(x.shape[:2] + (1,) * (x.ndim - 2)) * area
    winners = starts + core(sd).ops.max_pool_indices(x, x.ndim - 2, **settings)
    return core(sd).ops.scatter_at(sd.zeros((planes * area,), x.dtype), [winners], dy, "add").reshape(x.shape)


def _counts_padding(x: Any, settings: dict[str, Any]) -> bool:
    asked = _windows(x, settings | {"ceil_mode": False})
    return bool(settings["count_include_pad"]) and asked.padded != asked.size


def _is_plain_average(x: Variable, rank: int, settings: dict[str, Any]) -> bool:
    if not _are_images(x, rank) or settings["divisor_override"] is not None:
        return False
    windows = _windows(x, settings)
    # What ceil_mode adds is written as padding, but must not be counted.
    counts_too_much = _counts_padding(x, settings) and windows != _windows(x, settings | {"ceil_mode": False})
    return _is_dense(windows) and _takes_pads(windows) and not counts_too_much


def avg_pool(onnx: Writer, x: Wire, **settings: Any) -> Wire:
    counted = int(_counts_padding(x, settings))
    return onnx.op("AveragePool", x, **_geometry(_windows(x, settings)), count_include_pad=counted)


def _is_global(x: Variable, rank: int, output_size: Any) -> bool:
    return _are_images(x, rank) and output_size in (1, (1,) * rank)


def _register_pools(rank: int) -> None:
    writes(f"max_pool{rank}d", when=lambda onnx, x, **_: _are_images(x, rank))(max_pool)
    lowers(f"max_pool{rank}d_bp", when=lambda onnx, x, y, dy, **rest: _has_indices(onnx, x, rank, **rest))(max_pool_bp)
    writes(f"avg_pool{rank}d", when=lambda onnx, x, **rest: _is_plain_average(x, rank, rest))(avg_pool)
    writes(f"adaptive_avg_pool{rank}d", when=lambda onnx, x, output_size: _is_global(x, rank, output_size))(
        lambda onnx, x, output_size: onnx.op("GlobalAveragePool", x)
    )


for _rank in (1, 2, 3):
    _register_pools(_rank)


def _whole_factors(x: Any, size: Any, scale_factor: Any) -> list[int] | None:
    """How many times longer each spatial axis gets, if all are whole numbers."""
    before = x.shape[2:]
    if size is None:
        factors = scale_factor if isinstance(scale_factor, tuple) else (scale_factor,) * len(before)
        return list(map(int, factors)) if all(factor == int(factor) for factor in factors) else None
    after = as_sizes(size, len(before), "size")
    times: list[Any] = [new // old for new, old in zip(after, before, strict=True)]
    return times if are_known(times) and after == tuple(n * t for n, t in zip(before, times, strict=True)) else None


def _enlarges(*modes: str, by: int) -> Callable[..., bool]:
    """A condition: every factor is a multiple of `by`. At others, runtimes round positions in their own ways."""

    def holds(onnx: Writer, x: Variable, size: Any, scale_factor: Any, mode: str, **flags: Any) -> bool:
        if mode not in modes or flags["align_corners"] or flags["antialias"] or not _are_images(x, x.ndim - 2):
            return False
        factors = _whole_factors(x, size, scale_factor)
        return factors is not None and all(factor % by == 0 for factor in factors) and (by == 1 or x.ndim in (4, 5))

    return holds


def _resized(onnx: Writer, x: Wire, factors: Any, **attributes: str) -> Wire:
    return onnx.op("Resize", x, None, np.array([1, 1, *factors], "float32"), **attributes)


@writes("resize", when=_enlarges("nearest", "nearest-exact", by=1))
def resize_nearest(onnx: Writer, x: Wire, size: Any, scale_factor: Any, **settings: object) -> Wire:
    factors = _whole_factors(x, size, scale_factor)
    return _resized(onnx, x, factors, mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor")


def _blends(onnx: Writer, x: Variable, size: Any, scale_factor: Any, mode: str, **flags: Any) -> bool:
    """Positions are continuous here, so rounding does no harm. But ONNX would round a size from a factor otherwise."""
    ranks = {"linear": (4, 5), "cubic": (4,)}.get(plain_mode(mode, *_MODES), ())
    has_sizes = bool(flags["align_corners"] or flags["recompute_scale_factor"]) or size is not None
    is_plain = not onnx.training and not flags["antialias"] and x.ndim in ranks and _are_images(x, x.ndim - 2)
    return is_plain and (has_sizes or _whole_factors(x, size, scale_factor) is not None)


@writes("resize", when=_blends)
def resize_blending(onnx: Writer, x: Wire, size: Any, scale_factor: Any, mode: str, **flags: Any) -> Wire:
    transform = "align_corners" if flags["align_corners"] else "half_pixel"
    settings = {"mode": plain_mode(mode, *_MODES), "coordinate_transformation_mode": transform}
    if (factors := _whole_factors(x, size, scale_factor)) is not None:
        return _resized(onnx, x, factors, **settings)
    return onnx.op(
        "Resize", x, None, None, [*x.shape[:2], *target_sizes(x.shape[2:], size, scale_factor)[0]], **settings
    )


@writes("resize", when=_enlarges("linear", "bilinear", "trilinear", by=2))
def resize_linear(onnx: Writer, x: Wire, size: Any, scale_factor: Any, **settings: object) -> Wire:
    """With even factors and the edges repeated, no weight is 0, so a runtime cannot make NaN of 0 times infinity."""
    factors: Any = _whole_factors(x, size, scale_factor)
    framed = onnx.op("Pad", x, onnx_pads([(0, 0)] * 2 + [(1, 1)] * len(factors)), mode="edge")
    larger = _resized(onnx, framed, factors, mode="linear")
    return cropped(onnx, larger, factors, [n * factor for n, factor in zip(x.shape[2:], factors, strict=True)])


def _has_square_blocks(onnx: Writer, x: Variable, block_size: Ints, mode: str) -> bool:
    return _are_images(x, 2) and len(set(shapes.as_ints(block_size, 2, "block_size"))) == 1


@writes("depth_to_space", when=_has_square_blocks)
def depth_to_space(onnx: Writer, x: Wire, block_size: Ints, mode: str) -> Wire:
    return onnx.op("DepthToSpace", x, blocksize=shapes.as_ints(block_size, 2, "block_size")[0], mode=mode)


@writes("space_to_depth", when=lambda onnx, x, **rest: rest["mode"] == "DCR" and _has_square_blocks(onnx, x, **rest))
def space_to_depth(onnx: Writer, x: Wire, block_size: Ints, mode: str) -> Wire:
    return onnx.op("SpaceToDepth", x, blocksize=shapes.as_ints(block_size, 2, "block_size")[0])
