"""How much memory the NumPy executor needs, so that a run which cannot fit is refused."""

from __future__ import annotations

import math

from anydiff.executors.program import Bindings, Program, Value
from anydiff.ir import forms
from anydiff.support.errors import ShapeError

# The kernels of the other forms may return views, which take no room however large they are.
_ALLOCATING = (
    forms.Pointwise,
    forms.Convert,
    forms.MatMul,
    forms.Convolution,
    forms.Gather,
    forms.Scatter,
    forms.Place,
    forms.Iota,
)


def bytes_of(value: Value, sizes: Bindings) -> int:
    try:
        shape = value.type.substitute(sizes).shape
    except ShapeError:  # the interpreter will say where
        return 0
    return math.prod(size if isinstance(size, int) else 0 for size in shape) * value.type.dtype.itemsize


def min_bytes_interpreted(program: Program, sizes: Bindings) -> int:
    """What the NumPy executor is sure to hold at once. Kernels' temporaries and bodies come on top of it."""
    live: dict[Value, int] = {}
    held = peak = 0
    for instruction, finished in zip(program.instructions, program.last_uses, strict=True):
        allocates = isinstance(instruction.form, _ALLOCATING) or instruction.form == forms.Control("scan")
        for value in instruction.outputs[instruction.carries :] if allocates else ():
            live[value] = bytes_of(value, sizes)
            held += live[value]
        peak = max(peak, held)
        held -= sum(live.pop(value, 0) for value in finished)
    return max(peak, held + sum(bytes_of(value, sizes) for value in program.outputs))  # results are copied
