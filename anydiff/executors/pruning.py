"""Dropping the steps that no output needs, and the parts of loops and branches that none does."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Iterable, Sequence
from typing import TypeVar

from anydiff.executors.program import Program, Step, Value
from anydiff.ir import forms
from anydiff.ir.dims import Symbol

Item = TypeVar("Item")


def prune(program: Program) -> Program:
    return _pruned(program, range(len(program.outputs)))[0]


def _pick(items: Sequence[Item], places: Iterable[int]) -> tuple[Item, ...]:
    return tuple(items[place] for place in places)


def _pruned(program: Program, outputs: Iterable[int]) -> tuple[Program, set[int]]:
    """The program for some of its outputs, and which of its inputs that reads."""
    results = _pick(program.outputs, outputs)
    needed: set[Value] = set(results)
    sizes: set[Symbol] = set()
    kept = []
    for step in reversed(program.steps):
        if needed.isdisjoint(step.outputs) and sizes.isdisjoint(step.node.new_symbols):
            continue
        if isinstance(step.form, forms.Control):
            step = _pruned_branch(step, needed) if step.form.kind == "branch" else _pruned_loop(step, needed)
        needed.update(step.inputs)
        sizes.update(step.symbols)
        kept.append(step)
    read = {place for place, value in enumerate(program.inputs) if value in needed}
    return Program(program.inputs, tuple(reversed(kept)), results), read


def _with_inputs(programs: Iterable[Program], places: Sequence[int]) -> tuple[Program, ...]:
    return tuple(Program(_pick(p.inputs, places), p.steps, p.outputs) for p in programs)


def _pruned_branch(step: Step, needed: Container[Value]) -> Step:
    outputs = [place for place, value in enumerate(step.outputs) if value in needed]
    bodies, reads = zip(*(_pruned(body, outputs) for body in step.bodies), strict=True)
    inputs = sorted(set().union(*reads))
    return dataclasses.replace(
        step,
        inputs=(step.inputs[0], *_pick(step.inputs[1:], inputs)),
        outputs=_pick(step.outputs, outputs),
        bodies=_with_inputs(bodies, inputs),
    )


def _pruned_loop(step: Step, needed: Container[Value]) -> Step:
    *conditions, whole_body = step.bodies
    tests = [_pruned(condition, [0]) for condition in conditions]
    outputs = {place for place, value in enumerate(step.outputs[: len(whole_body.outputs)]) if value in needed}
    while True:  # a carry that a trip reads must be computed by the trip before
        body, read = _pruned(whole_body, sorted(outputs))
        read = read.union(*(test_read for _, test_read in tests))
        carried = {place - step.constants for place in read if 0 <= place - step.constants < step.carries}
        if carried <= outputs:
            break
        outputs |= carried
    carries = [place for place in outputs if place < step.carries]
    inputs = sorted(read.union(step.constants + place for place in carries))
    return dataclasses.replace(
        step,
        inputs=_pick(step.inputs, inputs),
        outputs=_pick(step.outputs, sorted(outputs)) + step.outputs[len(whole_body.outputs) :],
        bodies=_with_inputs([*(test for test, _ in tests), body], inputs),
        constants=sum(place < step.constants for place in inputs),
        carries=len(carries),
    )


def split_at_input(program: Program, moving: Value) -> tuple[Program, Program]:
    """What does not depend on the input `moving`, and a program of (`moving`, the first's outputs) for the rest."""
    values, sizes = {moving}, set[Symbol]()
    fixed, rest = [], []
    for step in program.steps:
        if values.isdisjoint(step.inputs) and sizes.isdisjoint(step.symbols):
            fixed.append(step)
        else:
            rest.append(step)
            values.update(step.outputs)
            sizes.update(step.node.new_symbols)
    read = dict.fromkeys([*(value for step in rest for value in step.inputs), *program.outputs])
    handed = tuple(value for value in read if value not in values and value.constant is None)
    return Program(program.inputs, tuple(fixed), handed), Program((moving, *handed), tuple(rest), program.outputs)
