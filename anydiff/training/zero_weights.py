"""Finding two stacked matrices of zeros. Each keeps the other's gradient at zero, so neither would ever learn."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from anydiff.executors.program import Program, Value
from anydiff.ir import ArgumentError, Variable, forms
from anydiff.ir.variable import has_value, serial_of
from anydiff.runtime.running import program_for

_MOVES = (forms.View, forms.Reshape, forms.Convert, forms.Place)
_PRODUCTS = (forms.MatMul, forms.Convolution, forms.Gather)

# For a value that varies with the data: the zero matrices that all of its paths from the data go through.
Behind = frozenset[Variable] | None


def refuse_stacked_zeros(losses: Sequence[Variable], weights: Sequence[Variable]) -> None:
    zeros = [weight for weight in weights if weight.ndim > 1 and weight.size and not weight.value.any()]
    if len(zeros) < 2:
        return
    program, leaves = program_for(losses, training=True)
    inputs = dict(zip(leaves, program.inputs, strict=True))
    matrices = {inputs[weight]: weight for weight in zeros if weight in inputs}
    behind: dict[Value, Behind] = {value: frozenset() for leaf, value in inputs.items() if not has_value(leaf)}
    pairs = list(_stacked(program, matrices, behind))
    for first, second in pairs:
        if first not in _learning(program, matrices, set(program.outputs)):
            raise ArgumentError(
                f'"{first.name}" and "{second.name}" are both all zeros, and one feeds the other, so neither would '
                "ever learn; give at least one of them init=, such as ad.init.Xavier()"
            )


def _stacked(
    program: Program, matrices: dict[Value, Variable], behind: dict[Value, Behind]
) -> Iterator[tuple[Variable, Variable]]:
    """Adds the views of `matrices` to them, and each value's to `behind`."""
    for instruction in program.instructions:
        read = [matrices[value] for value in instruction.inputs if value in matrices]
        if read and isinstance(instruction.form, _MOVES):
            matrices[instruction.outputs[0]] = read[0]
            continue
        for body in instruction.bodies:
            matrices.update(
                (inner, matrices[outer]) for outer, inner in instruction.passed_to(body) if outer in matrices
            )
            behind.update((inner, behind.get(outer)) for outer, inner in instruction.passed_to(body))
            yield from _stacked(body, matrices, behind)
        sources = [value for body in instruction.bodies for value in body.outputs] or instruction.inputs
        paths = [found for value in sources if (found := behind.get(value)) is not None]
        shared = frozenset.intersection(*paths) if paths else None
        if len(read) > (shared is None) and isinstance(instruction.form, _PRODUCTS):
            shared = (shared or frozenset()).union(read)
            yield from (
                (first, read[-1]) for first in sorted(shared - {read[-1]}, key=lambda weight: serial_of(weight))
            )
        behind.update(dict.fromkeys(instruction.outputs, shared))


def _learning(program: Program, matrices: dict[Value, Variable], reached: set[Value]) -> set[Variable]:
    """The matrices that a gradient comes to, by a product, without passing another product with zeros."""
    learning = set()
    for instruction in reversed(program.instructions):
        read = {matrices[value] for value in instruction.inputs if value in matrices}
        if reached.isdisjoint(instruction.outputs):
            continue
        if read and isinstance(instruction.form, _PRODUCTS):
            learning |= read if len(read) == 1 else set()
        elif instruction.bodies:
            for body in instruction.bodies:
                reached.update(body.outputs)
                learning |= _learning(body, matrices, reached)
                reached.update(outer for outer, inner in instruction.passed_to(body) if inner in reached)
        else:
            reached.update(instruction.inputs)
    return learning
