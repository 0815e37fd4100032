"""What the solvers' `_bp` ops share."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TypeAlias

from anydiff.ir import Builder, Variable, core, dtypes
from anydiff.ir.node import Position

Gradients: TypeAlias = list[Variable | None]


def asked_for(wanted: Collection[Position] | None, **ports: Sequence[Variable]) -> dict[Position, Variable]:
    inputs = {(port, place): x for port, group in ports.items() for place, x in enumerate(group)}
    return {at: x for at, x in inputs.items() if dtypes.is_float(x.dtype) and (wanted is None or at in wanted)}


def gradients_of(
    sd: Builder,
    results: Sequence[Variable],
    dresults: Sequence[Variable | None],
    wanted: Collection[Position] | None,
    **ports: Sequence[Variable],
) -> list[Gradients]:
    """For each port, the gradients of those of its inputs that are `wanted`."""
    asked = asked_for(wanted, **ports)
    seeds = [(y, dy) for y, dy in zip(results, dresults, strict=True) if dy is not None]
    found = dict(zip(asked, core(sd).backpropagate(seeds, list(asked.values())), strict=True))
    return [[found.get((port, place)) for place in range(len(group))] for port, group in ports.items()]
