"""Scaling a weight's first values by its fans, which only the op that first multiplies by it can tell."""

from __future__ import annotations

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from anydiff.executors.axes import source_axes, typical_shape
from anydiff.executors.program import Instruction, Program, Value, flatten
from anydiff.ir import Builder, Variable, core, dtypes, forms
from anydiff.ir.node import Function, Node
from anydiff.ir.variable import has_value, is_fixed, is_literal, producer
from anydiff.runtime.storage import require_stored
from anydiff.support.files import raw_bytes

Fans = tuple[int, int]  # in, and out
_MOVES = (forms.View, forms.Reshape, forms.Convert)


class ScaledByFans(ABC):
    """An initialiser that can be told its weight's fans, unless `in_axis` has settled them."""

    in_axis: int | None

    @abstractmethod
    def __call__(self, shape: tuple[int, ...], generator: Any, fans: Fans | None = None) -> Any: ...


class _Draw(NamedTuple):
    init: ScaledByFans
    seed: int
    checksum: int


class _Part(NamedTuple):
    """How a value holds a weight."""

    shares: tuple[float, ...]  # of each axis; less than 1 where others were joined to it
    is_mixed: bool = False  # with what may be a mask or an update, but may also be data


_Parts: TypeAlias = dict[Variable, _Part]
ByName: TypeAlias = tuple[dict[str, _Draw], dict[str, dict[str, _Part]]]


class Unscaled:
    """The weights that no product has used yet, and how to draw each again."""

    def __init__(self) -> None:
        self._waiting: dict[Variable, _Draw] = {}
        self._parts: dict[Variable, _Parts] = {}  # of each variable that holds some, rearranged, joined or masked

    def add(self, weight: Variable, init: ScaledByFans, seed: int) -> None:
        self._waiting[weight] = _Draw(init, seed, _checksum(weight))
        self._parts[weight] = {weight: _Part((1,) * weight.ndim)}

    def by_name(self) -> ByName:
        """What a copy of the graph needs, in a form that can be pickled."""
        held = {v: self._held_by(v) for v in self._parts if core(v.graph).names.get(v.name) is v}
        return (
            {weight.name: draw for weight, draw in self._waiting.items() if weight in held},
            {v.name: {weight.name: part for weight, part in parts.items()} for v, parts in held.items() if parts},
        )

    def restore(self, sd: Builder, saved: ByName) -> None:
        find = core(sd).own
        self._waiting = {find(name): draw for name, draw in saved[0].items()}
        self._parts = {find(name): {find(w): part for w, part in parts.items()} for name, parts in saved[1].items()}

    def _held_by(self, variable: Variable) -> _Parts:
        return {weight: part for weight, part in self._parts.get(variable, {}).items() if weight in self._waiting}

    def see(self, node: Node) -> None:
        if not any(map(self._held_by, node.inputs)):
            return
        leaves = tuple(v for v in dict.fromkeys(node.inputs) if not is_literal(v) and v is not v.graph.training)
        program = flatten(Function(leaves, (node,), node.outputs), True)
        pairs = list(zip(leaves, program.inputs, strict=True))
        parts = {value: held for leaf, value in pairs if (held := self._held_by(leaf))}
        stored = {value: source for leaf, value in pairs if has_value(source := _unmoved(leaf))}
        for weight, fans in _uses(program, parts, stored):
            draw = self._waiting.pop(weight, None)
            if draw and fans and draw.checksum == _checksum(weight):  # it has been neither set nor trained
                _set_with_copies(
                    weight, draw.init(require_stored(weight).shape, np.random.default_rng(draw.seed), fans)
                )
        made = zip(node.outputs, program.outputs, strict=True)
        self._parts.update((output, parts[value]) for output, value in made if value in parts)


def _checksum(weight: Variable) -> int:
    return zlib.crc32(raw_bytes(weight.value))


def _unmoved(variable: Variable) -> Variable:
    while (node := producer(variable)) is not None and isinstance(node.spec.traits.form, _MOVES):
        variable = node.inputs[0]
    return variable


def _set_with_copies(weight: Variable, values: Any) -> None:
    """A stored value that equals the weight is a copy, such as a target network's, and must stay one."""
    old = weight.value
    weight.value = values
    new = weight.value
    if np.array_equal(old, new):
        return
    for other in core(weight.graph).names:
        if other.kind in ("array", "placeholder") or other.shape != old.shape or other is weight:
            continue
        if dtypes.is_float(other.dtype) and not is_fixed(other):
            starts_alike = require_stored(other).flat[0] == old.flat[0].astype(other.dtype)  # spares reading it all
            if starts_alike and np.array_equal(other.value, old.astype(other.dtype)):
                other.value = new


def _uses(
    program: Program, parts: dict[Value, _Parts], stored: dict[Value, Variable]
) -> Iterator[tuple[Variable, Fans | None]]:
    """Each weight that a product reads. Adds to `parts` and `stored` the values that are made from theirs."""
    for instruction in program.instructions:
        for body in instruction.bodies:
            for outer, inner in instruction.passed_to(body):
                stored.update({inner: stored[outer]} if outer in stored else {})
                dropped = len(outer.type.shape) - len(inner.type.shape)  # a sequence's first axis
                for weight, part in parts.get(outer, {}).items():
                    parts.setdefault(inner, {})[weight] = part._replace(shares=part.shares[dropped:])
            yield from _uses(body, parts, stored)
            if instruction.form == forms.Control("branch"):
                for inner, outer in zip(body.outputs, instruction.outputs, strict=True):
                    parts[outer] = parts.get(inner, {}) | parts.get(outer, {})
        if isinstance(instruction.form, _MOVES) and instruction.inputs[0] in stored:
            stored[instruction.outputs[0]] = stored[instruction.inputs[0]]
        for place, value in enumerate(instruction.inputs):
            others = [other for other in instruction.inputs if other is not value]
            for weight, part in parts.get(value, {}).items():
                if isinstance(instruction.form, forms.MatMul | forms.Convolution):
                    # Such as a position embedding that was added to the data: the layer's weight is the other operand.
                    is_data = part.is_mixed and any(v in stored and stored[v].kind == "variable" for v in others)
                    yield weight, None if is_data else _fans_in(instruction, place, part)
                elif (shares := _shares_after(instruction, place, part.shares)) is not None:
                    mixes = isinstance(instruction.form, forms.Pointwise | forms.Place) and any(
                        v.constant is None and v not in stored and v not in parts for v in others
                    )
                    parts.setdefault(instruction.outputs[0], {})[weight] = _Part(shares, part.is_mixed or mixes)


def _shares_after(instruction: Instruction, place: int, shares: tuple[float, ...]) -> tuple[float, ...] | None:
    """A weight's shares of the result, given those of an operand. None if the result is no longer a weight."""
    if instruction.bodies:
        return None
    form, old, new = instruction.form, typical_shape(instruction.inputs[place]), typical_shape(instruction.outputs[0])
    if not math.prod(new):
        return None
    if isinstance(form, forms.Pointwise | forms.Convert) or instruction.node.op.name == "broadcast_to":
        return (1,) * (len(new) - len(old)) + shares if new[-2:] == old[-2:] else None
    if isinstance(form, forms.Place):
        return tuple(share * own / whole for share, own, whole in zip(shares, old, new, strict=True))
    if isinstance(form, forms.Scatter) and place == 0:
        return shares
    if isinstance(form, forms.Gather) and place == 0:  # whole matrices of a stack, and not an embedding's rows
        kept = shares[len(instruction.inputs) - 1 :]
        return (1,) * (len(new) - len(kept)) + kept if len(kept) > 1 or len(kept) == len(new) else None
    if isinstance(form, forms.View):
        extents = [math.prod(shares[axis] * old[axis] for axis in axes) for axes in source_axes(instruction)]
        return tuple(min(extent / size, 1) for extent, size in zip(extents, new, strict=True))
    if isinstance(form, forms.Reshape):  # where an axis is split, the pieces lie along the outermost that they fit
        left, result = list(shares), []
        for axes, size in zip(source_axes(instruction), new, strict=True):
            share = math.prod(left[axis] for axis in axes)
            result.append(max(share, 1 / size))
            for number, axis in enumerate(axes):
                left[axis] = 1 if number else share / result[-1]
        return tuple(result)
    return None


def _fans_in(instruction: Instruction, place: int, part: _Part) -> Fans | None:
    value = instruction.inputs[place]
    if len(part.shares) < 2 or not all(isinstance(size, int) for size in value.type.shape[-2:]):
        return None
    shape = [round(size * share) for size, share in zip(typical_shape(value), part.shares, strict=True)]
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
