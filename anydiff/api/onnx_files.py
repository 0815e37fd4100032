"""Importing ONNX, and users' rules for its ops. The work is in `serialization`, which is slow to import."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from anydiff.api.graph import Graph
from anydiff.ir import DTypeLike, Op, dtypes
from anydiff.ir.record import spec
from anydiff.ir.registry import find_op
from anydiff.ir.shapes import require_mapping
from anydiff.support.errors import ArgumentError, SignatureError
from anydiff.support.forking import importing

Rule = TypeVar("Rule", bound=Callable[..., Any])


def onnx_rule(op: Op | str) -> Callable[[Rule], Rule]:
    """Declare how your op is exported: `f(onnx, *inputs, **attributes)` adds ONNX nodes and returns the outputs.

    `onnx.op("Mul", x, x)` adds a standard node, `onnx.constant(value, dtype)` a constant, and `onnx.opset` is
    the file's. An op with a body needs no rule.
    """
    target = find_op(op)
    if spec(target).builtin:
        raise SignatureError(f"{target.name} is built in, and its ONNX form cannot be replaced")

    def declare(write: Rule) -> Rule:
        try:
            inspect.signature(write).bind("onnx", *target.inputs, **dict.fromkeys(target.attributes))
        except TypeError:
            expected = ", ".join(["onnx", *target.inputs, *target.attributes])
            raise SignatureError(f"the ONNX rule of {target.name} must be a function of ({expected})") from None
        spec(target).onnx_rule = write
        return write

    return declare


def onnx_import(domain: str, op_type: str) -> Callable[[Rule], Rule]:
    """Declare how an ONNX op that we lack is imported: `f(sd, *inputs, **attributes)` returns its outputs.

    An absent input is None. Attributes come as numbers, text, tuples and arrays, and only if the node has them.
    """
    if not isinstance(domain, str) or not isinstance(op_type, str) or not op_type:
        raise ArgumentError(f'expected a domain and an op type, as in ("com.example", "Warp"), not {(domain, op_type)}')
    with importing():
        from anydiff.serialization.onnx_import import add_rule

    def declare(build: Rule) -> Rule:
        if not callable(build):
            raise SignatureError(f"the rule for {op_type} must be a function of (sd, *inputs, **attributes)")
        add_rule(domain, op_type, build)
        return build

    return declare


def from_onnx(
    path_or_model: Any,
    executor: str = "auto",
    *,
    seed: int | None = None,
    shapes: Mapping[str, Any] | None = None,
    dtype: DTypeLike | None = None,
) -> Graph:
    """A graph from an ONNX file, its bytes or a `ModelProto`, with `sd.inputs` and `sd.outputs` set.

    Variables have the file's names, or PyTorch's where the file holds them. Weights are trainable, and running
    statistics are states. `shapes` replaces the declared shapes of some inputs, as in `{"x": ("batch", 3, 224, 224)}`.
    `dtype`, "float32" or "float64", widens narrower floats and dequantises weights, so that all of them train.
    """
    with importing():
        from anydiff.serialization.onnx_import import import_model

    require_mapping(shapes or {}, "shapes")
    wide = None if dtype is None else dtypes.as_dtype(dtype)
    if wide is not None and wide not in (dtypes.float32, dtypes.float64):
        raise ArgumentError(f'dtype must be "float32" or "float64", since it only widens, not {wide}')
    return import_model(
        lambda: Graph(seed, executor), path_or_model, is_seeded=seed is not None, shapes=shapes, dtype=wide
    )
