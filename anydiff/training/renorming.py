"""Weights that an op changes before a step updates them, as an embedding with `max_norm` does its rows."""

from __future__ import annotations

from collections.abc import Sequence

from anydiff.ir import Builder, Variable, core
from anydiff.ir.node import Node, upstream
from anydiff.ir.variable import type_of
from anydiff.ops.layers import renormed_rows
from anydiff.training.state_updates import add_updates
from anydiff.transforms.substitution import substitute


def renormed_tables(sd: Builder, results: Sequence[Variable], weights: Sequence[Variable]) -> dict[Variable, Variable]:
    """The values that computing `results` leaves in those of `weights` that it may change."""
    nodes = upstream(results)
    if not any(map(_renorms, nodes)):
        return {}
    # Ops keep up only states, in whatever loop or branch they are, so each matrix passes for one here.
    matrices = (weight for weight in weights if weight.ndim == 2)
    states = {weight: Variable(sd, weight.name, "state", type_of(weight), core(sd).root) for weight in matrices}
    latest: dict[Variable, Variable] = {}
    add_updates(sd, list(filter(_renorms, upstream(substitute(sd, results, states)))), latest)
    changed = {weight: latest[state] for weight, state in states.items() if state in latest}
    values = substitute(sd, list(changed.values()), {state: weight for weight, state in states.items()})
    return dict(zip(changed, values, strict=True))


def _renorms(node: Node) -> bool:
    if node.spec.forward is not None:  # a derivative repeats the work, but not its effects
        return False
    bodies = [node.body] if node.body is not None else node.regions
    return node.op is renormed_rows or any(_renorms(inner) for body in bodies for inner in body.nodes)
