"""Finding weights of zeros that keep each other from learning.

The gradients are worked out on patterns in place of arrays. Each weight takes on its gradient's pattern, until none
changes. What is still zero then, or still repeats along an axis, does so after any number of steps on any data.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from anydiff.executors.program import Instruction, Program, Value
from anydiff.ir import ArgumentError, Variable, forms
from anydiff.runtime.running import program_for
from anydiff.training.patterns import ZERO, Pattern, Prover, anything, either
from anydiff.transforms.derivatives import loss_gradients

_Patterns = dict[Variable, Pattern]  # a weight that is left out may be anything
_IDENTICAL = "the units between them would stay identical for ever"


def refuse_stacked_zeros(losses: Sequence[Variable], weights: Sequence[Variable]) -> None:
    zeros = [weight for weight in weights if weight.size and not weight.value.any()]
    if len(zeros) < 2 and not any(weight.ndim > 2 for weight in zeros):
        return
    training = _Training(losses, zeros)
    start = dict.fromkeys(training.zeros, ZERO)
    first, end = training.gradients(start), training.settled(start)
    for weight in training.zeros:
        if end[weight] == ZERO:
            if (other := training.blocker(weight, end)) is not None:
                raise _refusal(sorted([weight, other], key=training.place), "neither would ever learn")
        elif first[weight] == ZERO and end[weight].varies != anything(training.inputs[weight]).varies:
            # Its units repeat. That is a fault if they are hidden behind zeros, and only for that reason repeat.
            other = training.blocker(weight, start)
            is_hidden = other is not None and training.place(weight) < training.place(other)
            if is_hidden and training.settled(_without(start, other))[weight].varies != end[weight].varies:
                raise _refusal([weight, other], _IDENTICAL)
        if training.is_stack(weight) and ZERO in (first[weight], *first[weight].items):
            free = training.gradients(_without(end, weight))[weight]
            if end[weight] == ZERO != free:
                raise _refusal([weight], "none would ever learn")
            layers = zip(first[weight].items, end[weight].items, free.items, strict=False)
            if any(gradient == ZERO and last.varies < own.varies for gradient, last, own in layers):
                raise _refusal([weight], _IDENTICAL)


def _refusal(weights: Sequence[Any], outcome: str) -> ArgumentError:
    names = " and ".join(f'"{weight.name}"' for weight in weights)
    if len(weights) == 1:
        cause, whom = f"the layers in {names} are all zeros, and one feeds the next", "it"
    else:
        cause, whom = f"{names} are both all zeros, and one blocks the other's gradient", "at least one of them"
    return ArgumentError(f"{cause}, so {outcome}; give {whom} init=, such as ad.init.Xavier()")


def _without(patterns: _Patterns, weight: Variable | None) -> _Patterns:
    return {other: pattern for other, pattern in patterns.items() if other is not weight}


class _Training:
    def __init__(self, losses: Sequence[Variable], zeros: list[Variable]) -> None:
        gradients, _ = loss_gradients(zeros[0].graph, list(losses), zeros)
        self._program, leaves = program_for([*gradients, *losses], training=True)
        self._differentiated, self._prover = zeros, Prover()
        self.inputs = dict(zip(leaves, self._program.inputs, strict=True))
        self._anything = {leaf: anything(value) for leaf, value in self.inputs.items()}
        self._readers: dict[Variable, list[tuple[int, Instruction, Value]]] = {}
        standing = {self.inputs[weight]: weight for weight in zeros if weight in self.inputs}
        for place, instruction in enumerate(_instructions(self._program, standing)):
            for value in filter(standing.__contains__, instruction.inputs):
                self._readers.setdefault(standing[value], []).append((place, instruction, value))
        # Matrices come first, since it is they that need an initialiser.
        self.zeros = sorted(self._readers, key=lambda weight: sum(size != 1 for size in weight.shape) < 2)

    def gradients(self, patterns: _Patterns) -> _Patterns:
        found = self._prover.run(self._program, list((self._anything | patterns).values()))
        return dict(zip(self._differentiated, found, strict=False))

    def settled(self, patterns: _Patterns) -> _Patterns:
        while True:
            gradients, before = self.gradients(patterns), patterns
            patterns = {weight: either(pattern, gradients[weight]) for weight, pattern in patterns.items()}
            if patterns == before:
                return patterns

    def blocker(self, weight: Variable, patterns: _Patterns) -> Variable | None:
        """Another weight whose zeros leave this one with no gradient, whatever its own values."""
        others = _without(patterns, weight)
        if self.gradients({})[weight] == ZERO or self.gradients(others)[weight] != ZERO:
            return None
        kept: _Patterns = {}
        for other, pattern in others.items():
            kept[other] = pattern
            if self.gradients(kept)[weight] == ZERO:
                break
        return other

    def place(self, weight: Variable) -> int:
        """Of the first instruction that computes with it."""
        readers = self._readers[weight]
        moves = (forms.View, forms.Reshape, forms.Convert, forms.Control)
        return next((place for place, reader, _ in readers if not isinstance(reader.form, moves)), readers[0][0])

    def is_stack(self, weight: Variable) -> bool:
        """Whether its matrices are used one at a time."""
        return weight.ndim > 2 and any(_takes_one(reader, value) for _, reader, value in self._readers[weight])


def _takes_one(instruction: Instruction, stack: Value) -> bool:
    if instruction.bodies:
        return any(
            outer is stack and inner.type != stack.type for outer, inner in instruction.passed_to(instruction.bodies[0])
        )
    shape, whole = instruction.outputs[0].type.shape, stack.type.shape
    return isinstance(instruction.form, forms.View | forms.Gather) and whole != shape in (whole[1:], (1, *whole[1:]))


def _instructions(program: Program, standing: dict[Value, Variable]) -> Iterator[Instruction]:
    """In order, with those of bodies. Adds to `standing` the views of its values."""
    for instruction in program.instructions:
        yield instruction
        if (
            isinstance(instruction.form, forms.View | forms.Reshape | forms.Convert)
            and instruction.inputs[0] in standing
        ):
            standing[instruction.outputs[0]] = standing[instruction.inputs[0]]
        for body in instruction.bodies:
            standing.update(
                (inner, standing[outer]) for outer, inner in instruction.passed_to(body) if outer in standing
            )
            yield from _instructions(body, standing)
