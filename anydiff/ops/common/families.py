"""Shorthands for the common kinds of op."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from anydiff.ir import FLOATS, DType, Op, Shape, dtypes, forms, kernel_op, op, shapes
from anydiff.ir.scalars import Expression

Declare = Callable[[Callable[..., Any]], Op]


def _positional_parameters(definition: Callable[..., Any]) -> list[str]:
    parameters = list(inspect.signature(definition).parameters.values())[1:]
    return [p.name for p in parameters if p.default is p.empty and p.kind is not p.KEYWORD_ONLY]


def annotated_inputs(body: Callable[..., Any]) -> dict[str, str]:
    """The parameters that are annotated as variables, each of type T."""
    marks = {"Variable": "T", "Variable | None": "T?", "list[Variable]": "T*"}
    return {p.name: marks[p.annotation] for p in inspect.signature(body).parameters.values() if p.annotation in marks}


def broadcast_rule(*operands: Shape) -> list[Shape]:
    return [shapes.broadcast_shapes(*operands)]


def pointwise(
    expression: Expression | Mapping[str, Expression],
    accepts: tuple[DType, ...] = FLOATS,
    *,
    result: str = "T",
    specialize: Callable[..., Expression | None] | None = None,
    flat: bool = False,
    namespace: str = "math",
    **options: Any,
) -> Declare:
    """An elementwise primitive: its operands are all of type T, and its result is `y`.

    The decorated function is the array kernel and `expression` is the compiled form. `flat` says that the
    result is constant between jumps, so that no operand has a gradient.
    """

    def declare(kernel: Callable[..., Any]) -> Op:
        operands = _positional_parameters(kernel)
        return kernel_op(
            inputs=dict.fromkeys(operands, "T"),
            outputs={"y": result},
            dtypes={"T": accepts},
            shapes=broadcast_rule,
            no_gradient=operands if flat or result != "T" else (),
            elementwise=True,
            namespace=namespace,
            form=forms.Pointwise(expression, specialize),
            **options,
        )(kernel)

    return declare


def composite(namespace: str, accepts: tuple[DType, ...] = FLOATS, *, result: str = "T", **options: Any) -> Declare:
    """An op with a body, whose inputs are its parameters annotated `Variable`, all of type T."""

    def declare(body: Callable[..., Any]) -> Op:
        inputs = annotated_inputs(body)
        settings = {"no_gradient": () if result.startswith("T") else tuple(inputs), **options}
        return op(inputs=inputs, outputs={"y": result}, dtypes={"T": accepts}, namespace=namespace, **settings)(body)

    return declare


def to_float(dtype: DType) -> DType:
    """For `promote=`: integers and bool are computed in float64, as NumPy's `/` and `mean` do."""
    return dtype if dtypes.is_float(dtype) else dtypes.float64


def to_wide_integer(dtype: DType) -> DType:
    """For `promote=`: integers and bool are summed in 64 bits, as NumPy does."""
    if dtypes.is_float(dtype):
        return dtype
    return dtypes.uint64 if dtypes.kind_of(dtype) == "uint" else dtypes.int64


def special(xp: Any) -> Any:
    """SciPy's special functions for `xp`'s arrays. Imported on first use, since that is slow."""
    import importlib

    return importlib.import_module("scipy.special" if xp.__name__ == "numpy" else "cupyx.scipy.special")
