"""Scaling a weight's first values by its fans, which only the op that first multiplies by it can tell."""

from __future__ import annotations

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

from anydiff.executors.program import Instruction, Program, Value, flatten
from anydiff.ir import Variable, forms
from anydiff.ir.node import Function, Node
from anydiff.ir.variable import has_value, is_literal
from anydiff.support.files import raw_bytes

Fans = tuple[int, int]  # in, and out


class ScaledByFans(ABC):
    """An initialiser that can be told its weight's fans, unless `in_axis` has settled them."""

    in_axis: int | None

    @abstractmethod
    def __call__(self, shape: tuple[int, ...], generator: Any, fans: Fans | None = None) -> Any: ...


class Unscaled:
    """The weights that no product has used yet, each with a function from its fans to its values."""

    def __init__(self) -> None:
        self._waiting: dict[Variable, tuple[Callable[[Fans], Any], int]] = {}
        self._weights: dict[Variable, Variable] = {}  # of each variable that is one, rearranged or masked

    def add(self, weight: Variable, draw: Callable[[Fans], Any]) -> None:
        self._waiting[weight], self._weights[weight] = (draw, _checksum(weight)), weight

    def see(self, node: Node) -> None:
        if not any(self._weights.get(value) in self._waiting for value in node.inputs):
            return
        leaves = tuple(v for v in dict.fromkeys(node.inputs) if not is_literal(v) and v is not v.graph.training)
        program = flatten(Function(leaves, (node,), node.outputs), True)
        pairs = list(zip(leaves, program.inputs, strict=True))
        weights = {value: self._weights[leaf] for leaf, value in pairs if leaf in self._weights}
        for weight, fans in _uses(program, weights, {value for leaf, value in pairs if has_value(leaf)}):
            draw, checksum = self._waiting.pop(weight, (None, None))
            if draw and fans and checksum == _checksum(weight):  # it has been neither set nor trained
                weight.value = draw(fans)
        made = zip(node.outputs, program.outputs, strict=True)
        self._weights.update((output, weights[value]) for output, value in made if value in weights)


def _checksum(weight: Variable) -> int:
    return zlib.crc32(raw_bytes(weight.value))


def _uses(
    program: Program, weights: dict[Value, Variable], stored: set[Value]
) -> Iterator[tuple[Variable, Fans | None]]:
    for instruction in program.instructions:
        for body in instruction.bodies:
            weights.update((inner, weights[outer]) for outer, inner in instruction.passed_to(body) if outer in weights)
            yield from _uses(body, weights, stored)
        for place, value in enumerate(instruction.inputs):
            if value in weights and isinstance(instruction.form, forms.MatMul | forms.Convolution):
                yield weights[value], _fans_in(instruction, place)
            elif value in weights and _is_still_a_weight(instruction, value, stored):
                weights[instruction.outputs[0]] = weights[value]


def _is_still_a_weight(instruction: Instruction, value: Value, stored: set[Value]) -> bool:
    others, shape = [other for other in instruction.inputs if other is not value], value.type.shape
    if isinstance(instruction.form, forms.Pointwise):
        are_settings = all(v.constant is not None or v in stored or v.type.shape != shape for v in others)
        return are_settings and instruction.outputs[0].type.shape == shape
    if isinstance(instruction.form, forms.Gather):  # one of a stack, and not an embedding's rows
        return not any(index.type.shape for index in others)
    is_broadcast = instruction.node.op.name == "broadcast_to" and instruction.outputs[0].type.shape[-2:] != shape[-2:]
    return isinstance(instruction.form, forms.View | forms.Reshape | forms.Convert) and not is_broadcast


def _fans_in(instruction: Instruction, place: int) -> Fans | None:
    shape: Any = instruction.inputs[place].type.shape
    if len(shape) < 2 or not all(isinstance(size, int) for size in shape[-2:]):
        return None
    if isinstance(instruction.form, forms.MatMul):
        is_inner_last = instruction.node.attributes[("trans_a", "trans_b")[place]] == bool(place)
        return (shape[-1], shape[-2]) if is_inner_last else (shape[-2], shape[-1])
    assert isinstance(instruction.form, forms.Convolution)
    if place != 1 or instruction.form.result == "weight":
        return None
    first, second = (size * math.prod(shape[2:]) for size in shape[:2])
    return (
        (second, first)
        if instruction.form.result == "output"
        else (first // instruction.node.attributes["groups"], second)
    )
