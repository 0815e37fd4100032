"""What `vmap` makes of an op that must stay one op, for its hand-written derivative or the states that it keeps."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from anydiff.ir import Builder, Size, Variable, core, op
from anydiff.ir.cloning import Cloner
from anydiff.ir.node import Function, Position, positions
from anydiff.ir.record import with_lists
from anydiff.ir.tracing import Region
from anydiff.ir.variable import holds_state, type_of

_PORTS: dict[str, Any] = {"inputs": {"operands": "any*"}, "outputs": {"results": "any*"}}


@op(**_PORTS)
def batched(sd: Builder, operands: list[Variable], *, use: Function, mapped: tuple[bool, ...], size: Size) -> Any:
    """`use`, which holds one node, for each of `size` examples. Those lie along the first axis of what is `mapped`."""
    (node,) = use.nodes
    assert node.body is not None
    return core(sd).batch(node.body, operands, mapped, size)


def _mean_updates(
    sd: Builder, operands: list[Variable], *, use: Function, mapped: tuple[bool, ...], size: Size
) -> Mapping[Position, Variable]:
    """Each example proposes new states, and their mean is kept."""
    region = Region(sd)
    parameters = [region.parameter(x.name, type_of(x), holds_state(x)) for x in use.parameters]
    with region.open():
        node = Cloner(sd, dict(zip(use.parameters, parameters, strict=True))).copy(use.nodes[0])
        updates = node.spec.traits.updates
        found = updates(sd, *with_lists(node.arguments).values(), **node.attributes) if updates else {}
    places = {at: place for place, (at, _) in enumerate(positions(node.arguments))}
    changed = [("operands", places[at if isinstance(at, tuple) else (at, 0)]) for at in found]
    region.returns(list(found.values()))
    proposals = core(sd).batch(region.close(parameters), operands, mapped, size)
    return {at: values.mean(0) for at, values in zip(changed, proposals, strict=True)}


@op(**_PORTS, updates=_mean_updates)
def batched_with_states(
    sd: Builder, operands: list[Variable], *, use: Function, mapped: tuple[bool, ...], size: Size
) -> Any:
    """`batched`, of an op such as batch norm or of its derivative."""
    return core(sd).batch(use.nodes[0].body, operands, mapped, size)  # type: ignore[arg-type]
