"""The values of variables, states and constants."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from anydiff.executors.interpreter import NDArray
from anydiff.ir import ArgumentError, Builder, DType, DTypeLike, ShapeError, Variable, core, dtypes, shapes
from anydiff.ir.operands import exact_cast, host_array, is_python_data
from anydiff.ir.variable import Kind, has_value, holds_state, is_fixed, is_literal, source_of, stored_array, type_of
from anydiff.support.alignment import aligned_empty
from anydiff.support.errors import DTypeError, Error, UnknownNameError, located
from anydiff.support.machine import require_memory


class Mismatches(NamedTuple):
    """What `set_values` left alone."""

    missing: list[str]
    unknown: list[str]


def initial_value(
    value: Any,
    shape: Any,
    dtype: DTypeLike | None,
    init: Any,
    *,
    trainable: bool,
    default: DType,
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
        chosen = chosen or default
        require_memory(math.prod(sizes) * chosen.itemsize, "it")
        value = 0 if init is None else _drawn(init, sizes, make_generator())
    array = host_array(value)
    if sizes is not None and array.shape not in (sizes, ()):
        raise ShapeError(f"the value has shape {shapes.show(array.shape)}, but shape={shapes.show(sizes)}")
    if chosen is None:
        chosen = default if is_python_data(value) and (trainable or dtypes.is_float(array.dtype)) else array.dtype
    stored = aligned_empty(array.shape if sizes is None else sizes, chosen)
    stored[...] = exact_cast(array, chosen, value)
    return stored


def _drawn(init: Any, shape: tuple[int, ...], generator: np.random.Generator) -> Any:
    if not callable(init) or isinstance(init, type):
        raise ArgumentError(f"init must be an initialiser such as ad.init.Xavier(), not {init!r:.60}")
    try:
        return init(shape, generator)
    except TypeError as error:
        raise ArgumentError(f"init(shape, generator) failed for {init!r:.60}: {error}") from error


def reused(existing: Variable, kind: Kind, value: Any, shape: Any, dtype: DTypeLike | None) -> Variable:
    """`existing`, if it is what these arguments of `sd.var` or `sd.state` describe."""
    sizes = np.shape(value) if shape is None and value is not None else shape
    if not has_value(existing) or (kind == "state") != holds_state(existing):
        raise ArgumentError(f"it cannot reuse the {existing.kind} of that name")
    if sizes is not None and shapes.as_shape(sizes) != existing.shape:
        raise ShapeError(f"it is reused with shape {shapes.show(shapes.as_shape(sizes))}, but is {type_of(existing)}")
    if dtype is not None and dtypes.as_dtype(dtype) != existing.dtype:
        raise DTypeError(f"it is reused with dtype {dtypes.as_dtype(dtype)}, but is {type_of(existing)}")
    return existing


def require_stored(variable: Variable) -> NDArray:
    array = stored_array(variable)
    if array is None:
        raise Error(f'"{variable.name}" is {_article(variable.kind)} and has no stored value; use .eval(feeds)')
    return array


def _article(kind: str) -> str:
    return "an op's output" if kind == "array" else f"a {kind}"


def checked_values(
    sd: Builder, values: Mapping[Any, Any], required: list[Variable], strict: bool
) -> tuple[dict[Variable, NDArray], Mismatches]:
    """The new arrays, the `required` names that are missing, and the names that are unknown."""
    shapes.require_mapping(values, "mapping")
    arrays, unknown = {}, []
    for key, value in values.items():
        variable = core(sd).names.get(key) if isinstance(key, str) else core(sd).own(key)
        if variable is None or (not has_value(variable) and isinstance(key, str)):
            unknown.append(key)
        elif variable in arrays:
            raise ArgumentError(f'nothing was set; "{variable.name}" is given twice, by name and as a variable')
        else:
            arrays[variable] = new_value(variable, value)
    missing = [variable.name for variable in required if variable not in arrays]
    if strict and (missing or unknown):
        lists = [f"{what}: {', '.join(names)}" for what, names in (("missing", missing), ("unknown", unknown)) if names]
        raise UnknownNameError(f"nothing was set; {'; '.join(lists)} (strict=False sets those that match)")
    return arrays, Mismatches(missing, unknown)


def new_value(variable: Variable, value: Any) -> NDArray:
    stored = require_stored(variable)
    try:
        if is_literal(variable):
            raise ArgumentError("it is a number written in an op; use sd.constant for one that can change")
        array = exact_cast(host_array(value), variable.dtype, value)
        if array.shape != stored.shape:
            raise ShapeError(f"the new value has shape {shapes.show(array.shape)}, not {shapes.show(stored.shape)}")
        if is_fixed(variable) and array.tobytes() != stored.tobytes():
            raise ArgumentError("its value was built into the graph on import, so it cannot change")
    except Error as error:
        raise located(
            error, f'{variable.kind} "{variable.name}"', [f"declared: {type_of(variable)}"], source_of(variable)
        ) from None
    return array
