"""A shorthand for the common kind of `_bp` op."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from anydiff.ir import FLOATS, Builder, Op, Shape, Variable, derivative
from anydiff.ops.common.families import annotated_inputs


def float_derivative(forward: Op, *outputs: str) -> Callable[[Callable[..., Any]], Op]:
    """A `_bp` op whose inputs are its parameters annotated `Variable`. They and `outputs` are floats of type T."""

    def declare(body: Callable[..., Any]) -> Op:
        types = {name.rstrip("?"): "T?" if name.endswith("?") else "T" for name in outputs}
        return derivative(forward, inputs=annotated_inputs(body), outputs=types, dtypes={"T": FLOATS})(body)

    return declare


def summed_to(sd: Builder, gradient: Variable, shape: Shape) -> Variable:
    return gradient if gradient.shape == shape else sd.sum_to(gradient, shape)
