"""Where an instruction moves its operand's axes, whatever the sizes that are known only at run time."""

from __future__ import annotations

import itertools
import math
import operator

from anydiff.executors.program import Instruction, Value
from anydiff.ir import forms

_ANY_SIZE = 720_720  # large and divisible, so that no size that is made from it is 1 by chance


def typical_shape(value: Value) -> tuple[int, ...]:
    return value.type.substitute(dict.fromkeys(value.type.symbols, _ANY_SIZE)).shape  # type: ignore[return-value]


def source_axes(instruction: Instruction) -> list[set[int]]:
    """For each axis of a view or a reshape, the operand's axes that a step along it can move on."""
    old, new = typical_shape(instruction.inputs[0]), typical_shape(instruction.outputs[0])
    if isinstance(instruction.form, forms.View):
        index_map = instruction.form.index_map(
            old, **instruction.attributes(dict.fromkeys(instruction.symbols, _ANY_SIZE))
        )
        return [set() if stride is None else {stride[0]} for stride in index_map.axis_strides]
    # A reshape mixes axes only between the places where both shapes have the same number of elements so far.
    starts, ends = (list(itertools.accumulate(shape, operator.mul, initial=1)) for shape in (old, new))
    cuts = set(starts) & set(ends) if math.prod(old) == math.prod(new) else set()
    groups = [[sum(cut <= start for cut in cuts) for start in own[:-1]] for own in (starts, ends)]
    return [
        {axis for axis, own in enumerate(groups[0]) if own == group and 1 not in (size, old[axis])}
        for size, group in zip(new, groups[1], strict=True)
    ]
