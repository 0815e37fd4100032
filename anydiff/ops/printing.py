"""Showing a value while the graph runs."""

from __future__ import annotations

from typing import Any

import numpy as np

from anydiff.ir import ALL_DTYPES, ArgumentError, Array, Builder, Operand, core, function, kernel_op, weak
from anydiff.ir.complex import Complex
from anydiff.ir.variable import twins_of
from anydiff.ops.conversion import same_liveness


@kernel_op(
    inputs={"x": "T"},
    outputs={"y": "T"},
    dtypes={"T": ALL_DTYPES},
    shapes=lambda x: [x],
    elementwise=True,
    namespace="internal",
    guard=same_liveness,
    prints=True,
)
def printed(xp: Any, x: Array, label: str) -> Array:
    """`x`, once it has been written to standard output."""
    start = f"{label}:\n" if x.ndim > 1 else f"{label}: "
    shown = x if xp is np else x.get()
    print(f"{start}{shown!s}\n", end="", flush=True)  # in one piece, since other threads may be printing too
    return x


def build_print(sd: Builder, x: Operand | Complex, label: str | None = None) -> Any:
    """`x` again. Each time that the result is computed, it is printed after `label`, which is by default its name.

    Like any op, it runs only if an output needs its result. In a loop it prints on each trip. Export leaves it out.
    A complex array is printed as its two parts.
    """
    if not isinstance(label, str | None):
        raise ArgumentError(f"label must be a string, not {label!r:.60}")
    if isinstance(x, Complex):
        return Complex(*(sd.print(getattr(x, part), label and f"{label}.{part}") for part in ("real", "imag")))
    value = sd.as_variable(x)
    label = value.name if label is None else label
    if twins_of(value):  # it would be computed, and so printed, in both of its dtypes
        return weak.rounded(core(sd).ops.printed(weak.widened(sd, value), label))
    return core(sd).ops.printed(value, label)


build_print.__name__ = "print"
function("sd")(build_print)
