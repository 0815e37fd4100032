"""Derivatives of `ops.control`."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from anydiff.ir import Builder, Size, Variable, core, derivative, dtypes
from anydiff.ir.cloning import call
from anydiff.ir.node import Function, Position, positions
from anydiff.ir.variable import producer
from anydiff.ops import control as ops
from anydiff.ops.conversion import identity
from anydiff.ops.gathering import scatter_at
from anydiff.ops.reshaping import transpose
from anydiff.ops.scattering import scatter, scatter_nd

Gradients = list[Variable | None]


def _influences(sd: Builder, body: Function) -> list[frozenset[int]]:
    """For each result, the parameters that a gradient can reach from it."""
    reach = {v: frozenset([place]) for place, v in enumerate(body.parameters) if dtypes.is_float(v.dtype)}
    for node in body.nodes:
        used = [v for (port, _), v in positions(node.arguments) if port in core(sd).gradient_ports(node.op)]
        sources = frozenset().union(*(reach.get(v, ()) for v in used))
        reach.update((output, sources) for output in node.outputs if dtypes.is_float(output.dtype))
    return [reach.get(result, frozenset()) for result in body.results]


def _needing_gradients(
    sd: Builder, body: Function, carries: range, asked: set[int], seeded: set[int], direct: set[int]
) -> set[int]:
    """The parameters on a path, over any number of trips, from those `asked` for to the `seeded` results."""
    influences = _influences(sd, body)
    active, reached = set(asked), set(direct)
    while True:
        before = len(active), len(reached)
        active |= {carry for place, carry in enumerate(carries) if influences[place] & active}
        live = seeded | {place for place, carry in enumerate(carries) if carry in reached}
        reached = reached.union(*(influences[place] for place in live))
        if before == (len(active), len(reached)):
            return active & reached


def _is_handed_on(body: Function, parameter: int, result: int) -> bool:
    value = body.results[result]
    while (node := producer(value)) is not None and node.op is identity:  # as imported loops write it
        (value,) = node.inputs
    return value is body.parameters[parameter]


def _is_scattered(value: Variable) -> bool:
    """Then no guard would get further, and applying one would cost a pass over all of it."""
    node = producer(value)
    while node is not None and node.op is transpose:
        node = producer(node.inputs[0])
    return node is not None and node.op in (scatter_at, scatter, scatter_nd)


def _given(gradients: Sequence[Variable | None], first: int = 0) -> dict[int, Variable]:
    return {first + place: gradient for place, gradient in enumerate(gradients) if gradient is not None}


def _asked(wanted: Collection[Position] | None, **groups: Sequence[Variable]) -> set[int]:
    """The wanted inputs, numbered as the body's parameters are."""
    inputs = [((port, place), v) for port, group in groups.items() for place, v in enumerate(group)]
    return {n for n, (at, v) in enumerate(inputs) if dtypes.is_float(v.dtype) and (wanted is None or at in wanted)}


def _gradients_at(sd: Builder, seeds: Any, inputs: Sequence[Variable], asked: Collection[int]) -> dict[int, Any]:
    numbers = sorted(asked)
    return dict(zip(numbers, core(sd).backpropagate(list(seeds), [inputs[n] for n in numbers]), strict=True))


def _in_groups(gradients: dict[int, Any], *groups: Sequence[Variable]) -> tuple[Gradients, ...]:
    numbers = iter(range(sum(map(len, groups))))
    return tuple([gradients.get(next(numbers)) for _ in group] for group in groups)


@derivative(
    ops.SCAN,
    inputs=dict.fromkeys(["constants", "init", "sequences", "history", "dcarry", "dys", "dhistory"], "any*"),
    outputs=dict.fromkeys(["dconstants", "dinit", "dsequences"], "any*"),
)
def scan_bp(
    sd: Builder,
    constants: list[Variable],
    init: list[Variable],
    sequences: list[Variable],
    history: list[Variable],
    dcarry: Gradients,
    dys: Gradients,
    dhistory: Gradients,
    *,
    body: Function,
    length: Size,
    reverse: bool,
    wanted: Collection[Position] | None = None,
) -> tuple[Gradients, ...]:
    """A scan in the other direction, which runs each trip again from its history and differentiates it."""
    carries = range(len(constants), len(constants) + len(init))
    final, stacked = _given(dcarry, carries.start), _given(dys, len(init))
    direct = _given(dhistory, carries.start)
    asked = _asked(wanted, constants=constants, init=init, sequences=sequences)
    needed = _needing_gradients(sd, body, carries, asked, set(stacked), {*final, *direct})
    outer = [*constants, *init]
    # A carry that is handed on unchanged is a constant too. A constant's gradient is a sum, so is added in float64.
    fixed = {*range(carries.start), *(n for n in carries if _is_handed_on(body, n, n - carries.start))}
    start = {n: final[n] if n in final else sd.zeros_like(outer[n]) for n in needed if n < carries.stop}
    start |= {n: sd.as_variable(start[n], dtypes.float64) for n in needed & fixed}

    def trip(carried: Any, item: Any) -> Any:
        carry, items, dy, dentry, has_begun = item
        inputs = [outer[n] if n in fixed else x for n, x in enumerate([*constants, *carry, *items])]
        results = call(sd, body, inputs)
        seeds = [(results[place], gradient) for place, gradient in dy.items()]
        for n in needed.intersection(carries) - fixed:
            # If nothing uses the final carry, the last trip's NaN there must not reach a gradient.
            result = results[n - carries.start]
            seeds.append(
                (result if n in final or _is_scattered(result) else sd.where(has_begun, result, 0), carried[n])
            )
        found = _gradients_at(sd, seeds, inputs, needed)
        found = {n: sd.zeros_like(inputs[n]) if gradient is None else gradient for n, gradient in found.items()}
        found |= {n: core(sd).ops.accumulate(carried[n], found[n]) for n in needed & fixed}
        found |= {n: found[n] + gradient for n, gradient in dentry.items() if n in needed}
        return {n: found[n] for n in carried}, {n: found[n] for n in needed if n >= carries.stop}

    is_later = sd.arange(length) != (0 if reverse else length - 1)
    xs = (tuple(history), tuple(sequences), stacked, direct, is_later)
    totals, per_item = sd.scan(trip, start, xs, length=length, reverse=not reverse)
    totals = {n: sd.as_variable(total, outer[n].dtype) for n, total in totals.items()}
    return _in_groups(totals | per_item, constants, init, sequences)


@derivative(
    ops.IF_COND,
    inputs={"pred": "bool", "operands": "any*", "dresults": "any*"},
    outputs={"doperands": "any*"},
)
def if_cond_bp(
    sd: Builder,
    pred: Variable,
    operands: list[Variable],
    dresults: Gradients,
    *,
    then_body: Function,
    else_body: Function,
    wanted: Collection[Position] | None = None,
) -> Gradients:
    """The same branch, taken again and differentiated."""
    seeded, asked = _given(dresults), _asked(wanted, operands=operands)
    needed = set().union(
        *(_needing_gradients(sd, b, range(0), asked, set(seeded), set()) for b in (then_body, else_body))
    )

    def branch(body: Function) -> dict[int, Variable]:
        results = call(sd, body, operands)
        found = _gradients_at(sd, ((results[place], g) for place, g in seeded.items()), operands, needed)
        return {n: sd.zeros_like(operands[n]) if gradient is None else gradient for n, gradient in found.items()}

    return _in_groups(sd.if_cond(pred, lambda: branch(then_body), lambda: branch(else_body)), operands)[0]


@derivative(
    ops.WHILE_LOOP,
    inputs={"constants": "any*", "init": "any*", "trips": "int64", "dcarry": "any*"},
    outputs={"dconstants": "any*", "dinit": "any*"},
)
def while_loop_bp(
    sd: Builder,
    constants: list[Variable],
    init: list[Variable],
    trips: Variable,
    dcarry: Gradients,
    *,
    body: Function,
    wanted: Collection[Position] | None = None,
) -> tuple[Gradients, ...]:
    """The derivative of a scan that makes as many trips as the loop did."""
    last, _ = sd.scan(
        lambda carry, _: (tuple(call(sd, body, [*constants, *carry])), None),
        tuple(init),
        core(sd).ops.count_up(trips),
    )
    seeds = [(last[place], gradient) for place, gradient in _given(dcarry).items()]
    found = _gradients_at(sd, seeds, [*constants, *init], _asked(wanted, constants=constants, init=init))
    return _in_groups(found, constants, init)
