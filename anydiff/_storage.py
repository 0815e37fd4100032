"""The values of variables, states and constants."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from anydiff.executors.interpreter import NDArray
from anydiff.ir import ArgumentError, Builder, DType, DTypeLike, ShapeError, Variable, dtypes, shapes
from anydiff.ir.errors import Error, UnknownNameError
from anydiff.ir.operands import default_dtype, exact_cast, host_array, is_python_data

_ALIGNMENT = 64  # a cache line, and the widest vector


def aligned_empty(shape: tuple[int, ...], dtype: DType) -> NDArray:
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def initial_value(
    value: Any,
    shape: Any,
    dtype: DTypeLike | None,
    init: Any,
    *,
    trainable: bool,
    make_generator: Callable[[], np.random.Generator],
) -> NDArray:
    """A new array from the arguments of `sd.var`."""
    chosen = None if dtype is None else dtypes.as_dtype(dtype)
    sizes: Any = None if shape is None else shapes.as_shape(shape)
    if sizes is not None and not all(isinstance(size, int) for size in sizes):
        raise ShapeError(f"a stored value needs a shape of numbers, not {shapes.show(sizes)}")
    if value is not None and init is not None:
        raise ArgumentError("give either a value or init=, not both")
    if value is None:
        if sizes is None:
            raise ArgumentError("give a value, or shape=")
        value, chosen = 0 if init is None else _drawn(init, sizes, make_generator()), chosen or dtypes.float32
    array = host_array(value)
    if sizes is not None and array.shape not in (sizes, ()):
        raise ShapeError(f"the value has shape {shapes.show(array.shape)}, but shape={shapes.show(sizes)}")
    if chosen is None:
        chosen = dtypes.float32 if trainable and is_python_data(value) else default_dtype(value, array)
    stored = aligned_empty(array.shape if sizes is None else sizes, chosen)
    stored[...] = exact_cast(array, chosen)
    return stored


def _drawn(init: Any, shape: tuple[int, ...], generator: np.random.Generator) -> Any:
    if not callable(init) or isinstance(init, type):
        raise ArgumentError(f"init must be an initialiser such as ad.init.Xavier(), not {init!r:.60}")
    try:
        return init(shape, generator)
    except TypeError as error:
        raise ArgumentError(f"init(shape, generator) failed for {init!r:.60}: {error}") from error


def stored_array(variable: Variable) -> NDArray:
    if variable._array is None:
        raise Error(f'"{variable.name}" is {_article(variable.kind)} and has no stored value; use .eval(feeds)')
    return variable._array


def store(arrays: Mapping[Variable, NDArray]) -> None:
    """In place, because compiled plans hold the arrays' addresses."""
    for variable, array in arrays.items():
        if not variable._is_fixed:
            stored_array(variable)[...] = array


def _article(kind: str) -> str:
    return "an op's output" if kind == "array" else f"a {kind}"


def checked_values(
    sd: Builder, values: Mapping[Any, Any], required: list[Variable], strict: bool
) -> tuple[dict[Variable, NDArray], list[str], list[str]]:
    """The new arrays, the `required` names that are missing, and the names that are unknown."""
    shapes.require_mapping(values, "mapping")
    arrays, unknown = {}, []
    for key, value in values.items():
        variable = sd._names.get(key) if isinstance(key, str) else sd._own(key)
        if variable is None or (variable._array is None and isinstance(key, str)):
            unknown.append(key)
        elif variable in arrays:
            raise ArgumentError(f'nothing was set; "{variable.name}" is given twice, by name and as a variable')
        else:
            arrays[variable] = new_value(variable, value)
    missing = [variable.name for variable in required if variable not in arrays]
    if strict and (missing or unknown):
        lists = [f"{what}: {', '.join(names)}" for what, names in (("missing", missing), ("unknown", unknown)) if names]
        raise UnknownNameError(f"nothing was set; {'; '.join(lists)} (strict=False sets those that match)")
    return arrays, missing, unknown


def new_value(variable: Variable, value: Any) -> NDArray:
    stored = stored_array(variable)
    try:
        if variable._is_literal:
            raise ArgumentError("it is a number written in an op; use sd.constant for one that can change")
        array = exact_cast(host_array(value), variable.dtype)
        if array.shape != stored.shape:
            raise ShapeError(f"the new value has shape {shapes.show(array.shape)}, not {shapes.show(stored.shape)}")
        if variable._is_fixed and array.tobytes() != stored.tobytes():
            raise ArgumentError("its value was built into the graph on import, so it cannot change")
    except Error as error:
        raise error._locate(
            f'{variable.kind} "{variable.name}"', [f"declared: {variable._type}"], variable._source
        ) from None
    return array
