"""Importing ONNX, and users' rules for exporting it. The work is in `serialization`, which is slow to import."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from anydiff.api.graph import Graph
from anydiff.ir import Op
from anydiff.ir.record import spec
from anydiff.ir.registry import find_op
from anydiff.ir.shapes import require_mapping
from anydiff.support.errors import SignatureError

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


def from_onnx(
    path_or_model: Any, executor: str = "auto", *, seed: int | None = None, shapes: Mapping[str, Any] | None = None
) -> Graph:
    """A graph from an ONNX file, its bytes or a `ModelProto`, with `sd.inputs` and `sd.outputs` set.

    Variables have the file's names. Weights are trainable, and running statistics are states. `shapes`
    replaces the declared shapes of some inputs, as in `{"x": ("batch", 3, 224, 224)}`.
    """
    from anydiff.serialization.onnx_import import import_model

    require_mapping(shapes or {}, "shapes")
    return import_model(lambda: Graph(seed, executor), path_or_model, seed is not None, shapes or {})
