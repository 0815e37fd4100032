"""Lowering a program's peak of memory, by dropping values before the peak and computing them again after it.

The instructions before the peak are cut into segments. Only what passes from one segment to the next is kept
(Chen et al., arXiv 1604.06174).
"""

from __future__ import annotations

import bisect
import dataclasses
import itertools
from collections.abc import Callable, Sequence

from anydiff.executors.capacity import bytes_of
from anydiff.executors.program import Bindings, Instruction, Program, Value
from anydiff.executors.pruning import prune
from anydiff.ir import forms
from anydiff.ir.node import Node

_VIEWS = (forms.Reshape, forms.View, forms.Barrier)


def is_repeatable(instruction: Instruction) -> bool:
    """A kernel with no form may print, or talk to other ranks."""
    inner = (each for body in instruction.bodies for each in body.instructions)
    return instruction.form is not None and not instruction.finds_sizes and all(map(is_repeatable, inner))


class Usage:
    """An estimate of the bytes that are held at each instruction. A back end fuses many of the values away."""

    def __init__(self, program: Program, sizes: Bindings) -> None:
        self.owners: dict[Value, Value] = {}  # the computed value whose memory each one shows
        self.born: dict[Value, int] = {}
        self.uses: dict[Value, list[int]] = {}
        for index, instruction in enumerate(program.instructions):
            self._use(instruction.inputs, index)
            for value in instruction.outputs:
                if not isinstance(instruction.form, _VIEWS):
                    self.owners[value], self.born[value], self.uses[value] = value, index, [index]
                elif instruction.inputs[0] in self.owners:
                    self.owners[value] = self.owners[instruction.inputs[0]]
        self._count = len(program.instructions)
        self._use(program.outputs, self._count)
        self.bytes = {value: bytes_of(value, sizes) for value in self.born}
        self.inside = [max((Usage(body, sizes).peak for body in x.bodies), default=0) for x in program.instructions]
        self.held = self.live(lambda value: self.uses[value][-1])
        self.peak: int = max(map(sum, zip(self.held, self.inside, strict=False)), default=0)

    def _use(self, values: Sequence[Value], index: int) -> None:
        for value in values:
            if value in self.owners:
                self.uses[self.owners[value]].append(index)

    def live(self, last_of: Callable[[Value], int]) -> list[int]:
        changes = [0] * (self._count + 2)
        for value, first in self.born.items():
            changes[first] += self.bytes[value]
            changes[last_of(value) + 1] -= self.bytes[value]
        return list(itertools.accumulate(changes))


def in_segments(program: Program, sizes: Bindings, count: int, barrier: Node) -> Program:
    """The same results in less memory, from `count` segments. `barrier` is any use of that op, after one value."""
    usage = Usage(program, sizes)
    instructions = [
        dataclasses.replace(x, bodies=tuple(in_segments(body, sizes, count, barrier) for body in x.bodies))
        if inside * count > usage.peak
        else x
        for x, inside in zip(program.instructions, usage.inside, strict=True)
    ]
    peak = min(usage.held.index(max(usage.held)), len(instructions))
    late = _Recomputer(instructions[:peak], _cuts(usage, peak, count), barrier)
    for instruction in instructions[peak:]:
        late.add(instruction)
    return prune(Program(program.inputs, (*instructions[:peak], *late.instructions), program.outputs))


def _cuts(usage: Usage, peak: int, count: int) -> list[int]:
    """Where each segment but the first begins: near equal shares of what the peak holds, and where little crosses."""

    def last_early_use(value: Value) -> int:
        uses = usage.uses[value]
        return max(uses[max(bisect.bisect_left(uses, peak) - 1, 0)] - 1, usage.born[value] - 1)

    crossing = usage.live(last_early_use)  # from each instruction to the next
    gained = [0] * peak
    for value, first in usage.born.items():
        if first < peak <= usage.uses[value][-1]:
            gained[first] += usage.bytes[value]
    totals, cuts = list(itertools.accumulate(gained)), set()
    for number in range(1, count if peak else 0):
        low, middle, high = (bisect.bisect_left(totals, totals[-1] * (number + x) / count) for x in (-0.3, 0, 0.3))
        cuts.add(1 + min((crossing[index], abs(index - middle), index) for index in range(low, high + 1))[2])
    return sorted(cuts)


class _Recomputer:
    """Takes the instructions from the peak on, and puts before each what it needs of the dropped values."""

    def __init__(self, early: Sequence[Instruction], cuts: Sequence[int], barrier: Node) -> None:
        self._early, self._barrier, self.instructions = early, barrier, list[Instruction]()
        self._segments = [bisect.bisect_right(cuts, index) for index in range(len(early))]
        self._dropped: dict[Value, int] = {}  # with the index of the instruction that makes each
        self._depths: dict[Value, int] = {}
        self._deepest: Value | None = None
        for index, instruction in enumerate(early):
            self._note_depth(instruction)
            for value in instruction.inputs:
                if value in self._dropped and self._segments[self._dropped[value]] != self._segments[index]:
                    del self._dropped[value]
            if self._segments[index] < len(cuts) and is_repeatable(instruction):
                self._dropped.update(dict.fromkeys(instruction.outputs, index))
        self._again: dict[tuple[int, Value], Value] = {}  # by segment
        self._waits: dict[int, Value] = {}

    def _note_depth(self, instruction: Instruction) -> None:
        """The value at the end of the longest chain so far says how far the backward pass has come."""
        depth = 1 + max((self._depths.get(value, 0) for value in instruction.inputs), default=0)
        self._depths.update(dict.fromkeys(instruction.outputs, depth))
        if instruction.outputs and (self._deepest is None or depth >= self._depths[self._deepest]):
            self._deepest = instruction.outputs[0]

    def add(self, instruction: Instruction) -> None:
        inputs = tuple(self._recomputed(value) if value in self._dropped else value for value in instruction.inputs)
        self.instructions.append(dataclasses.replace(instruction, inputs=inputs))
        self._note_depth(instruction)

    def _recomputed(self, value: Value) -> Value:
        segment, needed, pending = self._segments[self._dropped[value]], set[int](), [value]
        for each in pending:
            index = self._dropped.get(each)
            if index is not None and index not in needed and (segment, each) not in self._again:
                needed.add(index)
                pending += self._early[index].inputs
        for original in (self._early[index] for index in sorted(needed)):
            inputs = tuple(self._input(segment, each, original) for each in original.inputs)
            outputs = tuple(Value(each.type) for each in original.outputs)
            self.instructions.append(dataclasses.replace(original, inputs=inputs, outputs=outputs))
            self._again.update(((segment, old), new) for old, new in zip(original.outputs, outputs, strict=True))
        return self._again[segment, value]

    def _input(self, segment: int, value: Value, reader: Instruction) -> Value:
        """A kept value goes through a barrier, or the work on it would be merged with the first, or done too soon."""
        if value.constant is None and (segment, value) not in self._again:
            assert self._deepest is not None
            after, passed = self._waits.setdefault(segment, self._deepest), Value(value.type)
            symbols = value.type.symbols | after.type.symbols
            self.instructions.append(Instruction(self._barrier, reader.origin, (value, after), (passed,), symbols))
            self._again[segment, value] = passed
        return self._again.get((segment, value), value)
