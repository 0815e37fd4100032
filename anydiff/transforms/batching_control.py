"""Batching loops and branches.

Examples that have left a loop, or take the other branch, are still computed with the rest. They repeat work that is
known to be valid: their own last trip, or another example's. So they raise no error, and give no NaN to a gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from anydiff.ir import Dim, Variable, core
from anydiff.ir.node import Node
from anydiff.ir.tracing import Region
from anydiff.ir.types import TensorType
from anydiff.ops.control import SCAN, WHILE_LOOP
from anydiff.ops.conversion import with_shape
from anydiff.transforms.examples import Examples, Value, aligned

Values = Sequence[Value]


class _MoreAreMapped(Exception):
    """A trip makes carries differ between examples that began alike. The argument has a flag for each carry."""


def _settled(examples: Examples, init: Values, build: Callable[[Values], list[Value]]) -> list[Value]:
    while True:
        try:
            with core(examples.sd).transaction():
                return build(init)
        except _MoreAreMapped as found:
            pairs = zip(init, *found.args, strict=True)
            init = [Value(examples.spread(x), True) if is_mapped else x for x, is_mapped in pairs]


def _next_carry(examples: Examples, old: Values, new: Values) -> list[Variable]:
    if any(after.is_mapped and not before.is_mapped for before, after in zip(old, new, strict=True)):
        raise _MoreAreMapped([value.is_mapped for value in new])
    pairs = zip(old, new, strict=True)
    given = [examples.spread(after) if before.is_mapped else after.variable for before, after in pairs]
    return [with_shape(examples.sd, y, x.variable.shape, "a carry") for x, y in zip(old, given, strict=True)]


def _stand_ins(region: Region, values: Values, first_axis: int = 0) -> list[Value]:
    types = (TensorType(x.variable.dtype, x.variable.shape[first_axis:]) for x in values)
    return [Value(region.parameter("carry", type_), x.is_mapped) for x, type_ in zip(values, types, strict=True)]


def _variables(values: Values) -> list[Variable]:
    return [value.variable for value in values]


def _swapped(examples: Examples, value: Value) -> Value:
    """Between (examples, trips, ...) and (trips, examples, ...)."""
    return Value(examples.sd.swapaxes(value.variable, 0, 1), True) if value.is_mapped else value


def _selected(examples: Examples, flags: Variable, chosen: Values, others: Values) -> list[Value]:
    pairs = zip(chosen, others, strict=True)
    where = examples.sd.where
    return [Value(where(aligned(Value(flags, True), len(a.shape)), a.variable, b.variable), True) for a, b in pairs]


def _borrowed(examples: Examples, takes_part: Variable, values: Values) -> list[Value]:
    """With the values of one example that takes part, in place of those of each that does not."""
    sd, own = examples.sd, examples.numbers()
    lender = sd.pad(sd.where(takes_part, own, 0), (0, 1)).max()
    sources = sd.where(takes_part, own, lender)
    return [Value(x.variable[sources], True) if x.is_mapped else x for x in values]


def _scanned(
    examples: Examples, trip: Callable[[Values, Values], Values], init: Values, sequences: Values, **attributes: Any
) -> list[Value]:
    """The last carries, the stacked values and the history. The sequences have their trips first."""

    def build(init: Values) -> list[Value]:
        region = Region(examples.sd)
        carry, items = _stand_ins(region, init), _stand_ins(region, sequences, first_axis=1)
        with region.open():
            results = trip(carry, items)
            ys = results[len(init) :]
            captured = region.returns(_next_carry(examples, carry, results[: len(init)]) + _variables(ys))
        body = region.close(captured + _variables([*carry, *items]))
        last, *stacks = examples.sd.apply(
            SCAN, captured, _variables(init), _variables(sequences), body=body, **attributes
        )
        pairs = zip([*stacks[0], *stacks[1]], [*ys, *init], strict=True)
        stacked = [_swapped(examples, Value(stack, like.is_mapped)) for stack, like in pairs]
        return [Value(x, like.is_mapped) for x, like in zip(last, init, strict=True)] + stacked

    return _settled(examples, init, build)


def _split(node: Node, values: Values) -> tuple[Values, Values, Values]:
    first = len(node.arguments["constants"])
    end = first + len(node.arguments["init"])
    return values[:first], values[first:end], values[end:]


def _scan(examples: Examples, node: Node, values: Values) -> list[Value]:
    (constants, init, sequences), attributes = _split(node, values), dict(examples.attributes(node))
    body, length = attributes.pop("body"), attributes["length"]
    if isinstance(length, Dim) and length.symbol in examples.lengths:
        return _ragged_scan(examples, node, values, examples.lengths[length.symbol])

    def trip(carry: Values, items: Values) -> Values:
        return examples.call(body, [*constants, *carry, *items])

    return _scanned(examples, trip, init, [_swapped(examples, x) for x in sequences], **attributes)


def _ragged_scan(examples: Examples, node: Node, values: Values, counts: Variable) -> list[Value]:
    """Each example makes only the first `counts` of the trips."""
    sd, attributes, init = examples.sd, dict(examples.attributes(node)), _split(node, values)[1]
    body, count = attributes.pop("body"), len(init)
    own = Value(counts, True)
    *borrowed, (limits, _) = _borrowed(examples, counts > 0, [*values, own])
    constants, start, sequences = _split(node, borrowed)
    positions = core(sd).ops.iota((attributes["length"],))
    rows = sd.math.minimum(positions[:, None], limits - 1)
    clamped = [Value(x[examples.numbers(), rows] if is_mapped else x[rows], True) for x, is_mapped in sequences]

    def trip(carry: Values, items: Values) -> Values:
        (position, _), valid, kept = items[0], carry[:count], carry[count:]
        results = examples.call(body, [*constants, *valid, *items[1:]])
        new = results[:count]
        valid = _selected(examples, position + (not attributes["reverse"]) < limits, new, valid)
        return [*valid, *_selected(examples, position < counts, new, kept), *results[count:]]

    results = _scanned(examples, trip, [*start, *init], [Value(positions), *clamped], **attributes)
    return results[count : len(results) - count]


def _looped(
    examples: Examples, condition: Callable[[Values], Variable], trip: Callable[[Values], Values], init: Values
) -> list[Value]:
    """The last carries, and the count of trips."""

    def build(init: Values) -> list[Value]:
        test, step = Region(examples.sd), Region(examples.sd)
        tested, carry = _stand_ins(test, init), _stand_ins(step, init)
        with step.open():
            captured = step.returns(_next_carry(examples, carry, trip(carry)))
        with test.open():
            captured = list(dict.fromkeys(captured + test.returns([condition(tested)])))
        bodies: Any = {
            "condition": test.close(captured + _variables(tested)),
            "body": step.close(captured + _variables(carry)),
        }
        last, trips = examples.sd.apply(WHILE_LOOP, captured, _variables(init), **bodies)
        return [*(Value(x, like.is_mapped) for x, like in zip(last, init, strict=True)), Value(trips)]

    return _settled(examples, init, build)


class _OwnTrips(Exception):
    """The condition differs between examples."""


def _while(examples: Examples, node: Node, values: Values) -> list[Value]:
    (constants, init, _), (condition, body) = _split(node, values), node.regions

    def shared_flag(carry: Values) -> Variable:
        (flag,) = examples.call(condition, [*constants, *carry])
        if flag.is_mapped:
            raise _OwnTrips
        return flag.variable

    try:
        return _looped(examples, shared_flag, lambda carry: examples.call(body, [*constants, *carry]), init)
    except _OwnTrips:
        pass
    sd, count = examples.sd, len(init)
    begins = examples.spread(examples.call(condition, values)[0])
    constants, start, _ = _split(node, _borrowed(examples, begins, values))

    def trip(carry: Values) -> Values:
        (is_going, _), (trips, _), valid, kept = carry[0], carry[1], carry[2 : 2 + count], carry[2 + count :]
        new = examples.call(body, [*constants, *valid])
        goes_on = is_going & examples.call(condition, [*constants, *new])[0].variable
        progress = Value(goes_on, True), Value(trips + is_going.astype("int64"), True)
        return [*progress, *_selected(examples, goes_on, new, valid), *_selected(examples, is_going, new, kept)]

    progress = Value(begins, True), Value(sd.zeros((examples.size,), "int64"), True)
    _, trips, *last, _ = _looped(examples, lambda carry: carry[0].variable.any(), trip, [*progress, *start, *init])
    return [*last[count:], trips]


def _branch(examples: Examples, node: Node, values: Values) -> list[Value]:
    sd, ((flag, is_mapped), *operands) = examples.sd, values

    def taken(number: int, operands: Values) -> list[Variable]:
        results = map(examples.spread, examples.call(node.regions[number], operands))
        shapes = ((examples.size, *examples.shape_of(y)) for y in node.outputs)
        return [with_shape(sd, y, shape, "a branch's result") for y, shape in zip(results, shapes, strict=True)]

    def by_some(number: int, takes: Variable) -> Values:
        results = sd.if_cond(
            takes.any(),
            lambda: taken(number, _borrowed(examples, takes, operands)),
            lambda: [sd.zeros((examples.size, *examples.shape_of(y)), y.dtype) for y in node.outputs],
        )
        return [Value(y, True) for y in results]

    if is_mapped:
        return _selected(examples, flag, by_some(0, flag), by_some(1, ~flag))
    return [Value(y, True) for y in sd.if_cond(flag, lambda: taken(0, operands), lambda: taken(1, operands))]


RULES: dict[str, Callable[[Examples, Node, Values], list[Value]]] = {"scan": _scan, "while": _while, "branch": _branch}
