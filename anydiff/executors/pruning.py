"""Dropping the instructions that no output needs, and the parts of loops and branches that none does."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Iterable, Sequence
from typing import TypeVar

from anydiff.executors.program import Instruction, Program, Value
from anydiff.ir import forms
from anydiff.ir.dims import Symbol

Item = TypeVar("Item")


def prune(program: Program) -> Program:
    return _pruned(program, range(len(program.outputs)))[0]


def _pick(items: Sequence[Item], indices: Iterable[int]) -> tuple[Item, ...]:
    return tuple(items[index] for index in indices)


def _pruned(program: Program, outputs: Iterable[int]) -> tuple[Program, set[int]]:
    """The program for some of its outputs, and which of its inputs that reads."""
    results = _pick(program.outputs, outputs)
    needed: set[Value] = set(results)
    sizes: set[Symbol] = set()
    kept = []
    for instruction in reversed(program.instructions):
        if needed.isdisjoint(instruction.outputs) and sizes.isdisjoint(instruction.node.new_symbols):
            continue
        if isinstance(instruction.form, forms.Control):
            instruction = (
                _pruned_branch(instruction, needed)
                if instruction.form.kind == "branch"
                else _pruned_loop(instruction, needed)
            )
        needed.update(instruction.inputs)
        sizes.update(instruction.symbols)
        kept.append(instruction)
    read = {index for index, value in enumerate(program.inputs) if value in needed}
    return Program(program.inputs, tuple(reversed(kept)), results), read


def _with_inputs(programs: Iterable[Program], indices: Sequence[int]) -> tuple[Program, ...]:
    return tuple(Program(_pick(p.inputs, indices), p.instructions, p.outputs) for p in programs)


def _pruned_branch(instruction: Instruction, needed: Container[Value]) -> Instruction:
    outputs = [index for index, value in enumerate(instruction.outputs) if value in needed]
    bodies, reads = zip(*(_pruned(body, outputs) for body in instruction.bodies), strict=True)
    inputs = sorted(set().union(*reads))
    return dataclasses.replace(
        instruction,
        inputs=(instruction.inputs[0], *_pick(instruction.inputs[1:], inputs)),
        outputs=_pick(instruction.outputs, outputs),
        bodies=_with_inputs(bodies, inputs),
    )


def _pruned_loop(instruction: Instruction, needed: Container[Value]) -> Instruction:
    *conditions, whole_body = instruction.bodies
    tests = [_pruned(condition, [0]) for condition in conditions]
    outputs = {index for index, value in enumerate(instruction.outputs[: len(whole_body.outputs)]) if value in needed}
    while True:  # a carry that a trip reads must be computed by the trip before
        body, read = _pruned(whole_body, sorted(outputs))
        read = read.union(*(test_read for _, test_read in tests))
        carried = {
            index - instruction.constants for index in read if 0 <= index - instruction.constants < instruction.carries
        }
        if carried <= outputs:
            break
        outputs |= carried
    carries = [index for index in outputs if index < instruction.carries]
    inputs = sorted(read.union(instruction.constants + index for index in carries))
    return dataclasses.replace(
        instruction,
        inputs=_pick(instruction.inputs, inputs),
        outputs=_pick(instruction.outputs, sorted(outputs)) + instruction.outputs[len(whole_body.outputs) :],
        bodies=_with_inputs([*(test for test, _ in tests), body], inputs),
        constants=sum(index < instruction.constants for index in inputs),
        carries=len(carries),
    )


def split_at_input(program: Program, moving: Value) -> tuple[Program, Program]:
    """What does not depend on the input `moving`, and a program of (`moving`, the first's outputs) for the rest."""
    values, sizes = {moving}, set[Symbol]()
    fixed, rest = [], []
    for instruction in program.instructions:
        if values.isdisjoint(instruction.inputs) and sizes.isdisjoint(instruction.symbols):
            fixed.append(instruction)
        else:
            rest.append(instruction)
            values.update(instruction.outputs)
            sizes.update(instruction.node.new_symbols)
    read = dict.fromkeys([*(value for instruction in rest for value in instruction.inputs), *program.outputs])
    handed = tuple(value for value in read if value not in values and value.constant is None)
    return Program(program.inputs, tuple(fixed), handed), Program((moving, *handed), tuple(rest), program.outputs)
