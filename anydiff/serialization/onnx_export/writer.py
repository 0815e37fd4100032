"""Adding nodes to an ONNX graph. This is the `onnx` that an export rule is given."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from anydiff.executors.interpreter import NDArray
from anydiff.ir import DType, DTypeLike, Size, dtypes
from anydiff.ir.attributes import key_of
from anydiff.ir.dims import Symbolic
from anydiff.ir.types import TensorType
from anydiff.serialization.onnx_common import ELEMENT_TYPES, NEWEST_OPSET, dtype_of, type_name
from anydiff.serialization.onnx_export import runtimes, sizes
from anydiff.serialization.onnx_export.wires import Draft, Wire, Written
from anydiff.support.errors import ArgumentError, DTypeError, UnsupportedOpError

_MAX_COMPARED_BYTES = 4096


class Writer:
    """`opset` is the file's, and `training` is the value that `sd.training` has in it."""

    def __init__(self, draft: Draft) -> None:
        self.opset, self.training, self._draft = draft.opset, draft.training, draft

    def op(self, op_type: str, *inputs: Any, **attributes: Any) -> Wire:
        """Add a standard ONNX node, and return its first output.

        An input is a wire, None if absent, or a number, dim or list, which takes the dtype that the op expects there.
        Where ONNX or onnxruntime lacks an input's dtype, the node computes in a wider one and is cast back.
        """
        return self.op_outputs(1, op_type, *inputs, **attributes)[0]

    def op_outputs(self, count: int, op_type: str, *inputs: Any, **attributes: Any) -> list[Wire]:
        """`op`, for a node with `count` outputs."""
        try:
            schema = _schema(op_type, self.opset)
        except onnx.defs.SchemaError:
            raise _refusal(_later(op_type, self.opset), f"ONNX has no {op_type}") from None
        attributes = {name: value for name, value in attributes.items() if value is not None}
        for name in attributes.keys() - schema.attributes.keys():
            having = [later for later in _later(op_type, self.opset) if name in later.attributes]
            raise _refusal(having, f"{op_type} has no attribute {name} at opset {self.opset}")
        formals = [_formal(schema.inputs, place) for place in range(len(inputs))]
        bound = _bind(op_type, formals, inputs)
        wires = [self._operand(x, bound.get(f.type_str), f) for f, x in zip(formals, inputs, strict=True)]
        bound = _bind(op_type, formals, wires)
        wires = [x and self.cast(x, _working_dtype(schema, place, x.dtype)) for place, x in enumerate(wires)]
        working, results = _bind(op_type, formals, wires), [_formal(schema.outputs, place) for place in range(count)]
        made = self._draft.add(op_type, wires, [_output_dtype(f, working, attributes) for f in results], attributes)
        return [self.cast(y, bound.get(formal.type_str, y.dtype)) for y, formal in zip(made, results, strict=True)]

    def constant(self, value: Any, dtype: DTypeLike | None = None) -> Wire:
        """A constant from an array, a number, a dim or a formula of dims."""
        if isinstance(value, Symbolic):
            return self.cast(sizes.scalar(self, value), dtype or dtypes.int64)
        array = np.asarray(value, None if dtype is None else dtypes.as_dtype(dtype))
        is_small = array.nbytes <= _MAX_COMPARED_BYTES
        key, owner = (key_of(array), self._draft) if is_small else (id(array), self._draft.root)
        if key not in owner.constants:
            wire = owner.constants[key] = self._draft.wire(TensorType(dtypes.as_dtype(array.dtype), array.shape))
            owner.nodes.append(Written("Constant", (), [wire], {"value": array}))
            self._draft.values[wire] = array
        return owner.constants[key]

    def value_of(self, wire: Wire) -> NDArray | None:
        """The value of a constant, and None for any other wire."""
        return self._draft.values.get(wire)

    def sizes(self, shape: Sequence[Size]) -> Wire:
        """An int64 vector of numbers and dims."""
        runs = itertools.groupby(shape, key=lambda size: isinstance(size, Symbolic))
        pieces = [
            piece
            for is_dim, run in runs
            for piece in (
                [self.op("Unsqueeze", self.constant(size), [0]) for size in run]
                if is_dim
                else [self.constant(list(run), "int64")]
            )
        ] or [self.constant([], "int64")]
        return pieces[0] if len(pieces) == 1 else self.op("Concat", *pieces, axis=0)

    def cast(self, x: Wire, dtype: DTypeLike) -> Wire:
        dtype = dtypes.as_dtype(dtype)
        if x.dtype == dtype:
            return x
        return Wire(self._draft.add("Cast", [x], [dtype], {"to": ELEMENT_TYPES[dtype]})[0].number, dtype, x.shape)

    def reshape(self, x: Wire, shape: Sequence[Size]) -> Wire:
        """`x` in a shape of numbers and dims, any of which may be 0."""
        shape = tuple(shape)
        if x.shape == shape:
            return x
        if 0 in shape and self.opset < 14:  # before `allowzero`, a 0 meant the operand's size
            return self.expand(x, shape)
        open_axes = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
        if len(open_axes) == 1 and 0 not in shape:  # a constant operand lets runtimes plan ahead
            reshaped = self.op("Reshape", x, [-1 if axis in open_axes else size for axis, size in enumerate(shape)])
        else:
            may_be_empty = self.opset >= 14 and (bool(open_axes) or 0 in shape)
            reshaped = self.op("Reshape", x, self.sizes(shape), allowzero=1 if may_be_empty else None)
        return Wire(reshaped.number, x.dtype, shape)

    def expand(self, x: Wire, shape: Sequence[Size]) -> Wire:
        """`x` broadcast to a shape of numbers and dims."""
        if x.shape == tuple(shape):
            return x
        if 0 in shape:  # onnxruntime's optimiser drops an Expand from 1 to 0
            x = self.constant(np.empty([int(size != 0) for size in shape], x.dtype))
        return Wire(self.op("Expand", x, self.sizes(shape)).number, x.dtype, tuple(shape))

    def _operand(self, value: Any, dtype: DType | None, formal: Any) -> Wire | None:
        if value is None or isinstance(value, Wire):
            return value
        if isinstance(value, np.ndarray | np.generic):
            return self.constant(value, dtype)
        if dtype is None:
            choices = (dtypes.int64, dtypes.float32, *dtypes.ALL_DTYPES)
            dtype = next(choice for choice in choices if type_name(choice) in formal.types)
        if isinstance(value, list | tuple) and any(isinstance(item, Symbolic) for item in value):
            return self.cast(self.sizes(value), dtype)
        return self.constant(value, dtype)


def inner_writer(outer: Writer) -> Writer:
    return Writer(Draft(outer.opset, outer.training, outer._draft))


@functools.cache
def _schema(op_type: str, opset: int) -> Any:
    return onnx.defs.get_schema(op_type, opset)


@functools.cache
def _later(op_type: str, opset: int) -> list[Any]:
    """The op's schemas in the opsets after `opset`."""
    history = onnx.defs.get_all_schemas_with_history()
    return [schema for schema in history if schema.name == op_type and opset < schema.since_version <= NEWEST_OPSET]


def _refusal(able: Sequence[Any], otherwise: str) -> UnsupportedOpError:
    """`able` are the later schemas that could do what was asked."""
    return UnsupportedOpError(f"it needs opset {min(s.since_version for s in able)}" if able else otherwise)


def _bind(op_type: str, formals: Sequence[Any], inputs: Sequence[Any]) -> dict[str, DType]:
    """The dtype of each of the schema's type variables."""
    bound: dict[str, DType] = {}
    for formal, x in zip(formals, inputs, strict=True):
        is_variable = not formal.type_str.startswith("tensor(")
        if isinstance(x, Wire) and is_variable and bound.setdefault(formal.type_str, x.dtype) != x.dtype:
            raise DTypeError(f"ONNX's {op_type} takes one dtype, not {bound[formal.type_str]} and {x.dtype}")
    return bound


@functools.lru_cache(maxsize=4096)
def _working_dtype(schema: Any, place: int, dtype: DType) -> DType:
    formal = _formal(schema.inputs, place)
    working = runtimes.working_dtype(schema.name, formal.types, dtype)
    if working is None:
        operands = ((later, f) for later in _later(schema.name, schema.since_version) for f in later.inputs)
        able = [later for later, f in operands if f.name == formal.name and type_name(dtype) in f.types]
        raise _refusal(able, f"ONNX's {schema.name} does not take {dtype}")
    return working


def _formal(formals: Sequence[Any], place: int) -> Any:
    return formals[min(place, len(formals) - 1)]  # the last may be a list


def _output_dtype(formal: Any, bound: dict[str, DType], attributes: dict[str, Any]) -> DType:
    if formal.type_str in bound:
        return bound[formal.type_str]
    if code := attributes.get("to") or attributes.get("dtype") or attributes.get("output_datatype"):
        return dtype_of(code)
    if "value" in attributes:
        return dtypes.as_dtype(attributes["value"].dtype)
    choices = (dtypes.float32, dtypes.int64, *dtypes.ALL_DTYPES)
    for choice in (choice for choice in choices if type_name(choice) in formal.types):
        return choice
    raise ArgumentError(f"the output {formal.name} is not a tensor of numbers")
