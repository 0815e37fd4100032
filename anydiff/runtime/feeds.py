"""Turning what the user feeds into arrays, and finding the sizes of named dims in them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from anydiff.executors.interpreter import NDArray
from anydiff.executors.program import Bindings
from anydiff.ir import Builder, Dim, DType, DTypeLike, ShapeError, Variable, core, dtypes
from anydiff.ir.dims import Symbol
from anydiff.ir.operands import exact_cast, host_array, ready_for_dlpack
from anydiff.ir.registry import suggestion
from anydiff.ir.shapes import as_shape, is_int, plain
from anydiff.ir.types import TensorType
from anydiff.ir.variable import frame_of, is_fixed, source_of, type_of
from anydiff.support.errors import Error, FeedError, located

_DLPACK_CUDA = 2


def placeholder_type(shape: Any, dtype: DTypeLike) -> TensorType:
    shape = plain(shape)
    sizes = shape if isinstance(shape, tuple | list | range) else (shape,)
    if shape is None:
        raise ShapeError("shape must list the dims, since the rank is static: (None, None) is any matrix")
    sizes = [Dim() if size is None or (is_int(size) and size == -1) else size for size in sizes]
    type_ = TensorType(dtypes.as_dtype(dtype), as_shape(sizes))
    if any(symbol.from_data for symbol in type_.symbols):
        raise ShapeError("its shape cannot hold a dim that depends on data; use None")
    return type_


def read_feeds(sd: Builder, feeds: Any, may_stay_on_gpu: bool = False) -> dict[Variable, NDArray]:
    """Each fed placeholder's value, as an array of its dtype. One on the host is C-contiguous."""
    if feeds is None:
        return {}
    if not hasattr(feeds, "items"):
        raise FeedError(f"feeds must be a dict from placeholders or their names to arrays, not {feeds!r:.60}")
    arrays, graph = {}, core(sd)
    for key, value in feeds.items():
        placeholder = graph.names.get(key) if type(key) is str else key
        if (
            type(placeholder) is not Variable
            or placeholder.kind != "placeholder"
            or frame_of(placeholder) is not graph.root
        ):
            placeholder = find_placeholder(sd, key)
        if placeholder in arrays:
            raise about(placeholder, "it is fed twice, by name and as a variable")
        if type(value) is not np.ndarray or value.dtype != placeholder.dtype or not value.flags.carray:
            on_gpu = _kept_on_gpu(value, placeholder.dtype) if may_stay_on_gpu else None
            value = _converted(placeholder, value) if on_gpu is None else on_gpu
        arrays[placeholder] = value
    return arrays


def find_placeholder(sd: Builder, key: Any) -> Variable:
    if key is sd.training:
        raise FeedError("sd.training is not fed; pass training=True or training=False")
    if isinstance(key, str) and core(sd).names.get(key) is None:
        hint = suggestion(key, _placeholders_by_name(sd)) or _which_are_fed(sd)
        raise FeedError(f'a value is fed for "{key}", but no placeholder has that name{hint}')
    try:
        variable = core(sd).own(key)
    except Error as error:
        raise FeedError(f"a feed's key: {error}") from None
    if variable in getattr(core(sd), "defaults", ()):
        if is_fixed(variable):
            raise about(variable, "its value was built into the graph on import; to feed it, name it in shapes=")
    elif variable.kind != "placeholder":
        hint = "use sd.substitute to replace it" if variable.kind == "array" else "to change it, set its .value"
        raise about(variable, f"only placeholders are fed; {hint}{_which_are_fed(sd)}")
    return variable


def _placeholders_by_name(sd: Builder) -> dict[str, Variable]:
    return {variable.name: variable for variable in core(sd).names if variable.kind == "placeholder"}


def _which_are_fed(sd: Builder) -> str:
    return f"; the placeholders are: {', '.join(_placeholders_by_name(sd)) or 'none'}"


def _kept_on_gpu(value: Any, dtype: DType) -> Any:
    """The feed as a CuPy array, if it is on the GPU already and no cast needs its values checked."""
    from anydiff.executors.cupy.device import cupy

    if not hasattr(value, "__dlpack_device__") or value.__dlpack_device__()[0] != _DLPACK_CUDA:
        return None
    array = value if isinstance(value, cupy().ndarray) else cupy().from_dlpack(ready_for_dlpack(value))
    is_safe = array.dtype == dtype or (dtypes.is_float(array.dtype) and dtypes.is_float(dtype))
    if not is_safe:
        return None
    result = cupy().asarray(array, dtype)  # which also brings it to the current device
    may_have_overflowed = array.dtype != dtype != dtypes.float64 and cupy().isinf(result).any()
    return None if may_have_overflowed else result


def _converted(placeholder: Variable, value: Any) -> NDArray:
    try:
        array = exact_cast(host_array(value), placeholder.dtype, value)
    except Error as error:
        raise about(placeholder, f"the feed cannot be used: {error}") from None
    rest = [size for size in placeholder.shape[1:] if isinstance(size, int)]
    if isinstance(value, list | tuple) and not value and len(rest) == placeholder.ndim - 1:
        array = array.reshape(0, *rest)  # an empty list cannot show the shape of its items
    return np.require(array, requirements=("C_CONTIGUOUS", "ALIGNED"))


def about(variable: Variable, reason: str, *fed: str) -> FeedError:
    lines = [f"declared: {type_of(variable)}", *fed]
    return located(FeedError(reason), f'{variable.kind} "{variable.name}"', lines, source_of(variable))


def require_fed(needed: Iterable[Variable], arrays: Mapping[Variable, NDArray]) -> None:
    missing = [placeholder for placeholder in needed if placeholder not in arrays]
    if missing:
        others = ", ".join(f'"{placeholder.name}"' for placeholder in missing[1:])
        raise about(missing[0], "it is needed, but not fed" + (f"; nor are {others}" if others else ""))


def bind_sizes(sd: Builder, shapes: Mapping[Variable, Sequence[int]], needed: Iterable[Symbol]) -> Bindings:
    """The size of each dim, once every feed is seen to fit its placeholder."""
    sizes: Bindings = {}
    first_seen: dict[Symbol, Variable] = {}
    for placeholder, shape in shapes.items():
        if len(shape) != placeholder.ndim:
            raise _misfit(placeholder, shape, f"the feed has rank {len(shape)}, not {placeholder.ndim}")
        for declared, size in zip(placeholder.shape, shape, strict=True):
            if isinstance(declared, Dim) and declared.symbol is not None:
                other = first_seen.setdefault(declared.symbol, placeholder)
                if sizes.setdefault(declared.symbol, size) != size:
                    reason = f'the dim {declared} is fed {size} here, but {sizes[declared.symbol]} in "{other.name}"'
                    raise _misfit(placeholder, shape, reason)
    for placeholder, shape in shapes.items():
        for axis, (expected, size) in enumerate(zip(type_of(placeholder).substitute(sizes).shape, shape, strict=True)):
            if isinstance(expected, int) and expected != size:
                raise _misfit(placeholder, shape, f"axis {axis} of the feed has size {size}, not {expected}")
    for symbol in needed:
        if symbol not in sizes:
            holders = [v for v in core(sd).names if v.kind == "placeholder" and symbol.dim() in v.shape]
            if holders:
                raise about(holders[0], f"its dim {symbol} is needed, but it is not fed")
            raise FeedError(f"the dim {symbol} is needed, but no placeholder has it")
    return sizes


def _misfit(placeholder: Variable, shape: Sequence[int], reason: str) -> FeedError:
    return about(placeholder, reason, f"fed:      {TensorType(placeholder.dtype, tuple(shape))}")
