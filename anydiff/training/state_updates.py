"""The new values of the states that ops keep up, such as batch norm's running moments."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from anydiff.ir import Builder, DTypeError, Variable, dtypes, forms
from anydiff.ir.cloning import call, expand
from anydiff.ir.node import Function, Node, map_slots, positions
from anydiff.ir.record import with_lists
from anydiff.ir.variable import describe, has_value, holds_state, is_literal, producer

Latest = dict[Variable, Variable]  # each state's newest value


def add_updates(sd: Builder, nodes: Sequence[Node], latest: Latest) -> None:
    """Run the updates of `nodes` in order, each starting from what the one before left in `latest`."""
    for node in nodes:
        states = list(dict.fromkeys(state for state in map(_state_behind, node.inputs) if state is not None))
        if not states or not _updates_anything(node):
            continue
        if node.spec.traits.updates is not None:
            _update(sd, node, latest)
        elif node.body is not None:
            add_updates(sd, expand(sd, node.body, node.inputs)[0], latest)
        else:
            latest.update(zip(states, _through_control(sd, node, states, latest), strict=True))


class Keeper(NamedTuple):
    """The stored values of one op that keeps states, frozen or not."""

    states: list[Variable]
    weights: list[Variable]


def keepers(nodes: Iterable[Node], outer: Mapping[Variable, Variable] | None = None) -> Iterator[Keeper]:
    """`outer` has what each parameter stands for, if the nodes are a body's."""
    for node in filter(_updates_anything, nodes):
        inputs = [(outer or {}).get(source, source) for source in map(_uncast, node.inputs)]
        if node.spec.traits.updates is not None:
            stored = [variable for variable in inputs[1:] if has_value(variable) and not is_literal(variable)]
            yield Keeper(list(filter(holds_state, stored)), [v for v in stored if not holds_state(v)])
            continue
        for body in [node.body] if node.body is not None else node.regions:
            yield from keepers(body.nodes, dict(zip(reversed(body.parameters), reversed(inputs), strict=False)))


def _uncast(variable: Variable) -> Variable:
    while (node := producer(variable)) is not None and isinstance(node.spec.traits.form, forms.Convert):
        variable = node.inputs[0]
    return variable


def _state_behind(variable: Variable) -> Variable | None:
    return source if (source := _uncast(variable)).kind == "state" else None


def _updates_anything(node: Node) -> bool:
    if node.spec.forward is not None:  # a derivative may repeat the forward op's work, but not its effects
        return False
    inner = [node.body] if node.body is not None else node.regions
    return node.spec.traits.updates is not None or any(_updates_anything(n) for f in inner for n in f.nodes)


def _update(sd: Builder, node: Node, latest: Latest) -> None:
    assert node.spec.traits.updates is not None
    if any(
        holds_state(source) and source.kind != "state" and has_value(source) for source in map(_uncast, node.inputs)
    ):
        return  # with one of them frozen, the op works as in inference
    states = {at: _state_behind(variable) for at, variable in positions(node.arguments)}

    def newest(at: Any, variable: Variable) -> Variable:
        state = states[at]
        return latest[state] if state is not None and state in latest and at[0] != first_port else variable

    first_port = next(iter(node.op.inputs))  # the data that the op saw is not a state that it keeps
    arguments = with_lists(map_slots(node.arguments, newest))
    for port, value in node.spec.traits.updates(sd, *arguments.values(), **node.attributes).items():
        if (state := states[port if isinstance(port, tuple) else (port, 0)]) is not None:
            if dtypes.is_float(value.dtype) and not dtypes.is_float(state.dtype):
                raise DTypeError(f'the running {port} of "{node.name}" cannot be kept in {describe(state)}')
            latest[state] = sd.as_variable(value, state.dtype)


def _through_control(sd: Builder, node: Node, states: list[Variable], latest: Latest) -> tuple[Variable, ...]:
    """Run the loop or branch again, with the states as further carries."""
    slots, bodies = node.arguments, node.regions
    start = tuple(latest.get(state, state) for state in states)

    def run(body: Function, inputs: Sequence[Variable], values: Sequence[Variable]) -> tuple[Any, Any]:
        copies, results = expand(sd, body, inputs)
        inner = dict(zip(states, values, strict=True))
        add_updates(sd, copies, inner)
        return tuple(results[: len(slots.get("init", ()))]), tuple(inner[state] for state in states)

    assert isinstance(node.spec.traits.form, forms.Control)
    if node.spec.traits.form.kind == "branch":
        final = sd.if_cond(slots["pred"], *(lambda b=body: run(b, slots["operands"], start)[1] for body in bodies))
    elif node.spec.traits.form.kind == "scan":
        (_, final), _ = sd.scan(
            lambda carry, items: (run(bodies[0], slots["constants"] + carry[0] + items, carry[1]), None),
            (slots["init"], start),
            slots["sequences"],
            length=node.attributes["length"],
            reverse=node.attributes["reverse"],
        )
    else:
        _, final = sd.while_loop(
            lambda carry, _: call(sd, bodies[0], slots["constants"] + carry)[0],
            lambda carry, values: run(bodies[1], slots["constants"] + carry, values),
            (slots["init"], start),
        )
    return tuple(final)
