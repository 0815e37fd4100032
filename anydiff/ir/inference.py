"""The types of a primitive's outputs, from its shape rule and its declared dtypes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from anydiff.ir.dtypes import DType, as_dtype, is_dtype_name, list_dtypes
from anydiff.ir.node import Slots, positions
from anydiff.ir.record import ANY, Op, allowed_dtypes
from anydiff.ir.shapes import as_size
from anydiff.ir.types import TensorType
from anydiff.support.errors import DTypeError, SignatureError


def bind_dtypes(op: Op, arguments: Slots) -> dict[str, DType]:
    """The dtype that each of the op's type variables has here. Refuses what the op does not declare."""
    bound: dict[str, DType] = {}
    for (name, _), value in positions(arguments):
        port = op.inputs[name]
        if value.dtype not in allowed_dtypes(op, port):
            accepted = list_dtypes(allowed_dtypes(op, port))
            raise DTypeError(f"{name} is {value.dtype.name}, but must be one of: {accepted}")
        if port.base != ANY and bound.setdefault(port.base, value.dtype) != value.dtype:
            raise DTypeError(f"{name} is {value.dtype.name}, but must be {bound[port.base].name} here")
    return bound


def infer_from_shapes(op: Op, rule: Callable[..., Sequence[Any]]) -> Callable[[Slots, Mapping[str, Any]], Slots]:
    """Wrap a `shapes=` rule as a function from the inputs' types to the outputs'."""
    if not callable(rule):
        raise SignatureError("shapes must be a function from the inputs' shapes to a list of the outputs'")
    parameters = list(inspect.signature(rule).parameters.values())
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    passed = [name for name in op.attributes if takes_all or any(p.name == name for p in parameters)]
    try:
        inspect.Signature(parameters).bind(*op.inputs, **dict.fromkeys(passed))
    except TypeError as error:
        raise SignatureError(
            f"shapes= must take the shapes of ({', '.join(op.inputs)}), then attributes: {error}"
        ) from None
    input_types = {port.base for port in op.inputs.values() if not port.optional}
    for name, port in op.outputs.items():
        free = port.base not in input_types and not is_dtype_name(port.base) and port.base != ANY
        if free and "dtype" not in op.attributes:
            raise SignatureError(f"nothing sets the dtype of {name}: give it an input's type, or take dtype=")

    def infer(arguments: Slots, attributes: Mapping[str, Any]) -> Slots:
        bound = bind_dtypes(op, arguments)
        shapes = [
            [item.shape for item in slot] if type(slot) is tuple else None if slot is None else slot.shape
            for slot in arguments.values()
        ]
        results = rule(*shapes, **{name: attributes[name] for name in passed})
        if not isinstance(results, list | tuple) or len(results) != len(op.outputs):
            raise SignatureError(f"shapes= must return a list of {len(op.outputs)} shapes, not {results!r}")
        types: Slots = {}
        for (name, port), result in zip(op.outputs.items(), results, strict=True):
            if port.base == ANY:
                types[name] = tuple(result) if port.variadic else result  # the rule gives whole types
                continue
            dtype = bound.get(port.base)
            if dtype is None:
                dtype = as_dtype(port.base if is_dtype_name(port.base) else attributes["dtype"])
                if dtype not in allowed_dtypes(op, port):
                    raise DTypeError(f"dtype is {dtype}, but must be one of: {list_dtypes(allowed_dtypes(op, port))}")
            if port.variadic:
                types[name] = tuple(_tensor_type(dtype, shape) for shape in result)
            else:
                types[name] = None if result is None and port.optional else _tensor_type(dtype, result)
        return types

    return infer


def _tensor_type(dtype: DType, shape: Any) -> TensorType:
    if not isinstance(shape, tuple | list):
        raise SignatureError(f"shapes= must return a list of shapes, but one of its items is {shape!r}")
    # None stays for now: the builder makes it a symbol, and at run time the kernel's result decides.
    return TensorType(dtype, tuple(size if size is None else as_size(size) for size in shape))  # type: ignore[misc]
