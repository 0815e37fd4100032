"""Loops and branches. A body is traced once, so a graph's size does not depend on the number of trips."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anydiff.ir import (
    ArgumentError,
    Builder,
    Dim,
    DTypeError,
    Operand,
    Shape,
    ShapeError,
    Size,
    Variable,
    core,
    dtypes,
    forms,
    function,
    kernel_op,
    operands,
    shapes,
    trees,
    weak,
)
from anydiff.ir.callbacks import require_callable
from anydiff.ir.node import Function
from anydiff.ir.tracing import KEY_TYPE, Region
from anydiff.ir.types import TensorType
from anydiff.ir.variable import serial_of, twins_of, type_of
from anydiff.ops.common.families import Declare
from anydiff.ops.convergence import goes_on
from anydiff.ops.conversion import with_shape


def _scan_types(
    constants: list[Shape], init: list[Shape], sequences: list[Shape], body: Function, length: Size
) -> list[list[TensorType]]:
    for shape in sequences:
        shapes.same_size(length, shape[0], "the lengths of the sequences")
    types = [type_of(result) for result in body.results]
    stacked = [TensorType(type_.dtype, (length, *type_.shape)) for type_ in types]
    return [types[: len(init)], stacked[len(init) :], stacked[: len(init)]]


def _control(kind: Any, inputs: dict[str, str], outputs: dict[str, str], rule: Any) -> Declare:
    return kernel_op(inputs=inputs, outputs=outputs, shapes=rule, form=forms.Control(kind))


# These three have no kernels: each executor runs their bodies itself.


@_control(
    "scan",
    {"constants": "any*", "init": "any*", "sequences": "any*"},
    {"carry": "any*", "ys": "any*", "history": "any*"},
    _scan_types,
)
def scan(xp: Any, constants: Any, init: Any, sequences: Any, *, body: Function, length: Size, reverse: bool) -> None:
    """`body` maps (constants, carry, items) to (carry, ys). `history` holds the carry that each trip began with."""


@_control(
    "branch",
    {"pred": "bool", "operands": "any*"},
    {"results": "any*"},
    lambda pred, operands, then_body: [[type_of(result) for result in then_body.results]],
)
def if_cond(xp: Any, pred: Any, operands: Any, *, then_body: Function, else_body: Function) -> None:
    """Both bodies take all the operands, and only the one chosen is run."""


@_control(
    "while",
    {"constants": "any*", "init": "any*"},
    {"carry": "any*", "trips": "int64"},
    lambda constants, init, body: [[type_of(result) for result in body.results], ()],
)
def while_loop(xp: Any, constants: Any, init: Any, *, condition: Function, body: Function) -> None:
    """Both bodies take (constants, carry). The count of `trips` lets the loop be run again as a scan."""


SCAN, IF_COND, WHILE_LOOP = scan, if_cond, while_loop


class _WiderCarry(Exception):
    """A carry that began as a Python number must be traced again, in the dtype that the body gave it."""


def _with_settled_carry(sd: Builder, init: Any, build: Callable[[list[Variable], Any], Any]) -> Any:
    """Call `build(start, fit)`, where `fit` checks what the body returned as the next carry."""
    given = trees.leaves(init)
    chosen: list[Any] = [None] * len(given)

    def started(value: Any, dtype: Any) -> Variable:
        return operands.unify(sd, [value, 0.0])[0] if dtype is float else sd.as_variable(value, dtype)

    def fit(returned: Any, start: list[Variable]) -> list[Variable]:
        if trees.outline(returned) != trees.outline(init):
            raise ArgumentError(f"the carry starts as {trees.outline(init)}, but becomes {trees.outline(returned)}")
        carry = []
        for place, (value, first) in enumerate(zip(trees.leaves(returned), start, strict=True)):
            new = operands.unify(sd, [first, value])[1] if not isinstance(value, Variable) else core(sd).resolve(value)
            if new.dtype != first.dtype:
                if not twins_of(first) and (not operands.is_python_data(given[place]) or chosen[place] is not None):
                    raise DTypeError(f"carry {place} starts as {first.dtype}, but becomes {new.dtype}")
                chosen[place] = float if twins_of(new) else new.dtype
                raise _WiderCarry
            carry.append(with_shape(sd, new, first.shape, f"after a trip, carry {place}"))
        return carry

    while True:
        try:
            with core(sd).transaction():
                return build(list(map(started, given, chosen)), fit)
        except _WiderCarry:
            continue


def _parameters_for(region: Region, name: str, values: Sequence[Variable], first_axis: int = 0) -> list[Variable]:
    """A parameter for each value, or for its items. That of a weak value is weak."""
    parameters = []
    for place, value in enumerate(values):
        label, shape = f"{name} {place}", value.shape[first_axis:]
        parameters.append(region.parameter(label, TensorType(value.dtype, shape)))
        if twins_of(value):
            weak.marked(parameters[-1], region.parameter(label, TensorType(dtypes.float64, shape)))
    return parameters


def _carry_exact_values(
    sd: Builder, start: list[Variable], new: list[Variable], *parameters: list[Variable]
) -> dict[int, int]:
    """Add a float64 carry for each weak one that needs it. Returns its place, for those that stay weak."""
    exact = {
        place: weak.widened(sd, value) for place, value in enumerate(new) if twins_of(value) and twins_of(start[place])
    }
    places = {place: len(new) + number for number, place in enumerate(exact)}
    for place, value in enumerate(new):
        if place in places:
            new[place] = exact[place].astype(dtypes.float32)
        elif any((twins := twins_of(own[place])) and twins.widened is not None for own in parameters):
            exact[place] = value.astype(dtypes.float64)
    start += [weak.widened(sd, start[place]) for place in exact]
    new += exact.values()
    for own in parameters:
        own += [twins_of(own[place]).exact for place in exact]  # type: ignore[union-attr, misc]
    return places


def _with_twins(results: Sequence[Variable], places: dict[int, int]) -> list[Variable]:
    return [weak.marked(value, results[places[n]]) if n in places else value for n, value in enumerate(results)]


def closed(region: Region, parameters: Sequence[Variable]) -> Function:
    body = region.close(parameters)
    if any(not type_of(result).symbols.isdisjoint(body.new_symbols) for result in body.results):
        raise ShapeError("a result's shape depends on data inside the body, so it cannot leave the body")
    return body


def _predicate(sd: Builder, value: Operand, what: str) -> Variable:
    flag = sd.as_variable(value)
    if flag.dtype != dtypes.bool_:
        raise DTypeError(f"{what} must be bool, not {flag.dtype}")
    if shapes.differ(flag.size, 1):
        raise ShapeError(f"{what} must be a single value, not of shape {shapes.show(flag.shape)}")
    return flag.reshape(()) if flag.shape else flag


def _union(*groups: Sequence[Variable]) -> list[Variable]:
    return sorted(set().union(*groups), key=lambda variable: serial_of(variable))


def build_scan(
    sd: Builder,
    fn: Callable[..., Any],
    init: Any,
    xs: Any = None,
    *,
    length: Size | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Run `fn(carry, x) -> (carry, y)` over the first axis of `xs`. Returns the last carry and the stacked `y`s.

    Each of them may be a variable, `None`, or tuples, lists and dicts of them. Without `xs`, give
    `length`. `reverse` goes from the last item to the first, and each `y` stays at its item's place.
    `fn` is called once, to trace it, and may use outer variables.
    """
    require_callable(fn, "fn", "carry", "x")
    sequences = [sd.as_variable(sequence) for sequence in trees.leaves(xs)]
    for sequence in sequences:
        shapes.require_rank(sequence.shape, "each of xs", 1, or_more=True)
    lengths = [sequence.shape[0] for sequence in sequences] + [
        shapes.as_size(n, "length") for n in [length] if n is not None
    ]
    if not lengths:
        raise ArgumentError("without xs, length is required")
    trips = functools.reduce(lambda a, b: shapes.same_size(a, b, "the lengths of the sequences"), lengths)

    def build(start: list[Variable], fit: Any) -> tuple[Any, Any]:
        region = Region(sd)
        carry = _parameters_for(region, "carry", start)
        items = _parameters_for(region, "item", sequences, first_axis=1)
        with region.open():
            returned = fn(trees.rebuild(init, carry), trees.rebuild(xs, items))
            if not isinstance(returned, tuple | list) or len(returned) != 2:
                raise ArgumentError(f"fn must return (carry, y), not {trees.outline(returned)}")
            new, ys = fit(returned[0], carry), [sd.as_variable(y) for y in trees.leaves(returned[1])]
            exact_ys = dict(zip((place for place, y in enumerate(ys) if twins_of(y)), itertools.count(len(ys))))
            ys += [weak.widened(sd, ys[place]) for place in exact_ys]
            exact = _carry_exact_values(sd, start, new, carry)
            captured = region.returns(new + ys)
        added = []  # the float64 values of the weak sequences that need them, and the keys
        for item, sequence in zip(items[:], sequences, strict=True):
            if (twins := twins_of(item)) and twins.exact is not None and twins.widened is not None:
                items.append(twins.exact)
                added.append(weak.widened(sd, sequence))
        if region.key is not None:
            items.append(region.key)
            added.append(core(sd).ops.random_bits(core(sd).fresh_key(), core(sd).ops.iota((trips,)).astype("uint64")))
        body = closed(region, captured + carry + items)
        last, ys, _ = sd.apply(SCAN, captured, start, sequences + added, body=body, length=trips, reverse=bool(reverse))
        return trees.rebuild(init, _with_twins(last, exact)), trees.rebuild(returned[1], _with_twins(ys, exact_ys))

    result: tuple[Any, Any] = _with_settled_carry(sd, init, build)
    return result


def build_if_cond(sd: Builder, pred: Operand, then_fn: Callable[[], Any], else_fn: Callable[[], Any]) -> Any:
    """The result of `then_fn()` if the boolean `pred` holds, else that of `else_fn()`. Only that branch is run.

    Both are called once, to trace them. They may use outer variables, and must return the same
    structure and shapes.
    """
    require_callable(then_fn, "then_fn")
    require_callable(else_fn, "else_fn")
    flag = _predicate(sd, pred, "pred")
    regions, returned = (Region(sd), Region(sd)), []
    for region, branch in zip(regions, (then_fn, else_fn), strict=True):
        with region.open():
            returned.append(branch())
    if trees.outline(returned[0]) != trees.outline(returned[1]):
        raise ArgumentError(f"then_fn returns {trees.outline(returned[0])}, but else_fn {trees.outline(returned[1])}")
    results: tuple[list[Variable], list[Variable]] = ([], [])
    are_weak = set[int]()
    for place, pair in enumerate(zip(*map(trees.leaves, returned), strict=True)):
        strong = [value.dtype for value in pair if isinstance(value, Variable) and dtypes.is_float(value.dtype)]
        with regions[0].open():
            first = sd.as_variable(pair[0])
        with regions[1].open():
            second = sd.as_variable(pair[1])
        dtype = dtypes.common_dtype(strong or [first.dtype, second.dtype])
        if twins_of(first) and twins_of(second):
            are_weak.add(place)
            dtype = dtypes.float64
        for region, value, collected in zip(regions, pair, results, strict=True):
            with region.open():
                collected.append(with_shape(sd, sd.as_variable(value, dtype), first.shape, f"else_fn's result {place}"))
    captured = _union(*(region.returns(values) for region, values in zip(regions, results, strict=True)))
    key = [core(sd).fresh_key()] if any(region.key is not None for region in regions) else []
    then_body, else_body = (closed(region, captured + _key_parameters(region, key)) for region in regions)
    chosen = sd.apply(IF_COND, flag, captured + key, then_body=then_body, else_body=else_body)
    return trees.rebuild(returned[0], [weak.rounded(v) if n in are_weak else v for n, v in enumerate(chosen)])


def _key_parameters(region: Region, keys: Sequence[Variable]) -> list[Variable]:
    return [region.parameter("key", KEY_TYPE) if region.key is None else region.key for _ in keys]


def _trip_limit(sd: Builder, max_trips: Operand) -> Variable:
    if not isinstance(max_trips, Variable | str | Dim):
        max_trips = shapes.as_ints(max_trips, 1, "max_trips", least=0)[0]
    limit = sd.as_variable(max_trips)
    if limit.dtype not in dtypes.INTEGERS or limit.shape:
        raise ArgumentError(f"max_trips must be a single integer, not {type_of(limit)}")
    return sd.as_variable(limit, dtypes.int64)


def build_while_loop(
    sd: Builder,
    cond_fn: Callable[..., Any],
    body_fn: Callable[..., Any],
    init: Sequence[Any],
    *,
    max_trips: Operand | None = None,
) -> Any:
    """Replace the tuple `init` with `body_fn(*items)` for as long as `cond_fn(*items)` holds, and return it.

    Both are called once, to trace them, and may use outer variables. If the condition still holds after `max_trips`
    trips, which is an integer, a dim or an integer variable, running it is a `ConvergenceError`.
    """
    if not isinstance(init, tuple | list):
        raise ArgumentError("init must be a tuple, whose items cond_fn and body_fn take")
    items, limit = tuple(init), None if max_trips is None else _trip_limit(sd, max_trips)
    for what, fn in (("cond_fn", cond_fn), ("body_fn", body_fn)):
        require_callable(fn, what, *(f"init[{place}]" for place in range(len(items))))

    def build(start: list[Variable], fit: Any) -> Any:
        test, trip = Region(sd), Region(sd)
        tested, carry = (_parameters_for(region, "carry", start) for region in (test, trip))
        with test.open():
            flag = _predicate(sd, cond_fn(*trees.rebuild(items, tested)), "cond_fn's result")
        with trip.open():
            returned = body_fn(*trees.rebuild(items, carry))
            results = fit(tuple(returned) if isinstance(returned, tuple | list) else (returned,), carry)
            exact = _carry_exact_values(sd, start, results, tested, carry)
        if limit is not None:  # the count is one more carry
            start = [*start, sd.as_variable(0, dtypes.int64)]
            for region, parameters in ((test, tested), (trip, carry)):
                parameters.append(region.parameter("count", type_of(start[-1])))
            with test.open():
                shown = f"={max_trips}" if shapes.is_int(max_trips) else ""
                needs = {f"its condition still holds after max_trips{shown} trips": tested[-1] < limit}
                flag = goes_on(sd, "while_loop", flag, needs)
            with trip.open():
                results.append(carry[-1] + 1)
        for drawing in (test, trip):  # each that draws has its key as a carry, which moves on every trip
            if drawing.key is not None:
                start = [*start, core(sd).fresh_key()]
                for region, parameters in ((test, tested), (trip, carry)):
                    parameters.append(drawing.key if region is drawing else region.parameter("key", KEY_TYPE))
                with trip.open():
                    results.append(core(sd).ops.random_bits(carry[-1], np.uint64(0)))
        captured = _union(test.returns([flag]), trip.returns(results))
        condition, body = closed(test, captured + tested), closed(trip, captured + carry)
        last, _ = sd.apply(WHILE_LOOP, captured, start, condition=condition, body=body)
        return trees.rebuild(items, _with_twins(last, exact))

    return _with_settled_carry(sd, items, build)


for _build in (build_scan, build_if_cond, build_while_loop):
    _build.__name__ = _build.__name__.removeprefix("build_")
    function("sd")(_build)
