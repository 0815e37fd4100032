"""What can be proved about a program's values without data: which are one number, and along which axes they repeat."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from anydiff.executors.axes import source_axes
from anydiff.executors.interpreter import split_loop_inputs
from anydiff.executors.program import Instruction, Program, Value
from anydiff.ir import dtypes, forms
from anydiff.ir.record import kernel_of

_MAX_TRIPS = 1024  # of a scan whose trips are told apart
_ZERO_WITH = {"multiply": (0, 1), "logical_and": (0, 1), "divide": (0,), "scaled_power": (0,)}  # these operands at 0


class Pattern(NamedTuple):
    number: float | None = None  # that every element is
    varies: frozenset[int] = frozenset()  # the axes along which elements may differ, counted from the end
    items: tuple[Pattern, ...] = ()  # along the first axis, if a scan has told them apart


ZERO = Pattern(0)


def anything(value: Value) -> Pattern:
    return _varying(value, range(-len(value.type.shape), 0))


def _varying(value: Value, axes: Iterable[int]) -> Pattern:
    return Pattern(None, frozenset(axis for axis in axes if value.type.shape[axis] != 1))


def either(a: Pattern, b: Pattern) -> Pattern:
    """What holds for both."""
    if a == b:
        return a
    count = max(len(a.items), len(b.items))
    items = [own.items or (own,) * count for own in (a, b) if own.items or not own.varies]
    return Pattern(None, a.varies | b.varies, tuple(map(either, *items)) if len(items) == 2 else ())


def _filled(array: Any) -> Pattern:
    number = array.astype(np.float64).item() if dtypes.is_float(array.dtype) else array.item()
    return Pattern(number if math.isfinite(number) else None)


class Prover:
    """It takes what it does not know to be finite, so that zero times that is zero."""

    def __init__(self) -> None:
        self._known: dict[tuple[Program | Instruction, tuple[Pattern, ...]], list[Pattern]] = {}
        self._literal = functools.cache(_literal)

    def run(self, program: Program, inputs: Sequence[Pattern]) -> list[Pattern]:
        if (key := (program, tuple(inputs))) in self._known:
            return self._known[key]
        found = dict(zip(program.inputs, inputs, strict=True))

        def pattern_of(value: Value) -> Pattern:
            return found[value] if value.constant is None else self._literal(value)

        for instruction in program.instructions:
            given = tuple(map(pattern_of, instruction.inputs))
            if (instruction, given) not in self._known:
                self._known[instruction, given] = self._results(instruction, given)
            found.update(zip(instruction.outputs, self._known[instruction, given], strict=True))
        return self._known.setdefault(key, list(map(pattern_of, program.outputs)))

    def _results(self, instruction: Instruction, given: Sequence[Pattern]) -> list[Pattern]:
        if not isinstance(instruction.form, forms.Control):
            result = _result(instruction, given) if instruction.node.spec.builtin else None
            return list(map(anything, instruction.outputs)) if result is None else [result]
        if instruction.form.kind != "branch":
            return self._loop(instruction, given)
        if given[0].number is not None:
            return self.run(instruction.bodies[not given[0].number], given[1:])
        return list(map(either, *(self.run(body, given[1:]) for body in instruction.bodies)))

    def _loop(self, instruction: Instruction, given: Sequence[Pattern]) -> list[Pattern]:
        (constants, carry, sequences), count = split_loop_inputs(instruction, given), instruction.carries
        body, length = instruction.bodies[-1], instruction.node.attributes.get("length")
        items = [
            Pattern(own.number, own.varies - {-len(value.type.shape)})
            for own, value in zip(sequences, split_loop_inputs(instruction, instruction.inputs)[2], strict=True)
        ]
        if isinstance(length, int) and 0 < length <= _MAX_TRIPS:
            order, trips = -1 if instruction.node.attributes["reverse"] else 1, []
            for trip in range(length)[::order]:
                now = [own.items[trip] if own.items else item for own, item in zip(sequences, items, strict=True)]
                trips.append(self.run(body, [*constants, *carry, *now]))
                carry = trips[-1][:count]
            stacks = list(zip(*trips[::order], strict=True))[count:]
            return carry + list(map(_stacked, instruction.outputs[count:], stacks))
        while True:
            results = self.run(body, [*constants, *carry, *items])
            carry, before = list(map(either, carry, results)), carry
            if carry == before:
                stacks = [(result,) for result in results[count:]] or [(Pattern(),)]  # a while loop's count of trips
                return carry + [own._replace(items=()) for own in map(_stacked, instruction.outputs[count:], stacks)]


def _stacked(value: Value, items: tuple[Pattern, ...]) -> Pattern:
    whole = functools.reduce(either, items)
    if whole.number is not None or not value.type.shape:
        return whole
    return _varying(value, whole.varies | {-len(value.type.shape)})._replace(items=items)


def _literal(value: Value) -> Pattern:
    array = value.constant
    assert array is not None
    return _filled(array.flat[0]) if array.size and (array == array.flat[0]).all() else anything(value)


def _result(instruction: Instruction, given: Sequence[Pattern]) -> Pattern | None:
    form, output = instruction.form, instruction.outputs[0]
    if isinstance(form, forms.Pointwise | forms.Convert):
        return _pointwise(instruction, given)
    if isinstance(form, forms.Scatter):
        given = (given[0], given[-1])
    numbers = [own.number for own in given]
    if isinstance(form, forms.View | forms.Reshape | forms.Gather) and numbers[0] is not None:
        return given[0]
    if isinstance(form, forms.MatMul | forms.Convolution) and 0 in numbers:
        return ZERO
    keeps_zeros = (forms.Place, forms.Scatter, forms.Reduce, forms.Cumulative, forms.OverlapAdd)
    if isinstance(form, keeps_zeros) and set(numbers) == {0}:
        return ZERO
    axes = _varying_axes(instruction, given)
    return None if axes is None else _varying(output, axes)


def _pointwise(instruction: Instruction, given: Sequence[Pattern]) -> Pattern:
    op, dtype = instruction.node.op, instruction.outputs[0].type.dtype
    if op.name == "where" and given[0].number is not None:
        return given[1 if given[0].number else 2]._replace(items=())
    if op.name == "where" and given[1].number is not None and given[1] == given[2]:
        return given[1]
    if all(own.number is not None for own in given):
        types = (dtypes.widened(value.type.dtype) for value in instruction.inputs)
        arrays = [np.array([own.number], own_type) for own, own_type in zip(given, types, strict=True)]
        with np.errstate(all="ignore"):
            named = dict(zip(op.inputs, arrays, strict=True))
            return _filled(np.asarray(kernel_of(op)(np, **named, **instruction.node.attributes)).astype(dtype))
    if any(given[place].number == 0 for place in _ZERO_WITH.get(op.name, ())):
        return ZERO
    return Pattern(None, frozenset().union(*(own.varies for own in given)))


def _varying_axes(instruction: Instruction, given: Sequence[Pattern]) -> Iterable[int] | None:
    form, attributes, shape = instruction.form, instruction.node.attributes, instruction.outputs[0].type.shape
    axes, shapes = range(-len(shape), 0), [value.type.shape for value in instruction.inputs]
    varies = frozenset[int]().union(*(own.varies for own in given))
    if isinstance(form, forms.Fill):
        return None if shape else ()
    if isinstance(form, forms.View | forms.Reshape):
        own = {axis + len(shapes[0]) for axis in varies}
        return [axis for axis, sources in zip(axes, source_axes(instruction), strict=True) if own & sources]
    if isinstance(form, forms.Place):
        return varies.union(axis for axis in axes if any(own[axis] != shape[axis] for own in shapes))
    if isinstance(form, forms.Reduce):
        if "shape" in attributes or attributes["keepdims"]:  # the axes keep their places from the end
            return varies.intersection(axes)
        kept = [axis - len(shapes[0]) for axis in range(len(shapes[0])) if axis not in attributes["axis"]]
        return [axis for axis, source in zip(axes, kept, strict=True) if source in varies]
    if isinstance(form, forms.Gather | forms.Scatter):
        whole = len(shapes[0]) - (len(shapes) - 1 - isinstance(form, forms.Scatter))  # the axes that no index picks
        copied = given[0].varies if isinstance(form, forms.Gather) else varies
        return [axis for axis in axes if axis < -whole or axis in copied]
    if isinstance(form, forms.MatMul) and min(map(len, shapes)) > 1:
        rows, columns = (-1 if attributes["trans_a"] else -2), (-2 if attributes["trans_b"] else -1)
        matrix = {-2: rows in given[0].varies, -1: columns in given[1].varies}
        return [axis for axis in axes if matrix.get(axis, axis in varies)]
    if isinstance(form, forms.Convolution) and attributes["groups"] == 1:
        # For each of the result's first two axes, the operand and the axis that it comes from.
        origins = {"output": ((0, 0), (1, 0)), "input": ((0, 0), (1, 1)), "weight": ((1, 1), (0, 1))}[form.result]
        leading = [axes[n] for n, (operand, axis) in enumerate(origins) if axes[axis] in given[operand].varies]
        return [*leading, *axes[2:]]
    return None
