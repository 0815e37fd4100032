"""A scan's derivative that keeps the carry of one trip in each chunk, and runs a chunk again when it gets there."""

from __future__ import annotations

from typing import Any

from anydiff.ir import Builder, Size, Variable, core, dims
from anydiff.ir.cloning import call
from anydiff.ir.node import Function, Node, positions, refill
from anydiff.ir.tracing import Region
from anydiff.ir.variable import holds_state, type_of
from anydiff.ops_bp.common.solvers import gradients_of
from anydiff.ops_bp.control import scan_bp


def can_be_chunked(node: Node) -> bool:
    """A gradient for the history has a row for each trip already."""
    return node.op is scan_bp and all(gradient is None for gradient in node.arguments["dhistory"])


def body_in_chunks(sd: Builder, node: Node, chunk: int) -> Function:
    """Another body for `node`, which does not read the history."""
    assert node.body is not None
    with core(sd).unlisted():
        region = Region(sd)
        parameters = [region.parameter(x.name, type_of(x), holds_state(x)) for x in node.body.parameters]
        given: Any = refill(node.arguments, parameters)
        ports = {port: given[port] for port in ("constants", "init", "sequences")}
        wanted = [(port.removeprefix("d"), place) for (port, place), _ in positions(node.results)]
        with region.open():
            results = _scan_in_chunks(sd, node, chunk, *ports.values())
            groups = gradients_of(sd, results, [*given["dcarry"], *given["dys"]], wanted, **ports)
            found = dict(zip(ports, groups, strict=True))
            pairs = ((found[port][place], ports[port][place]) for port, place in wanted)
            region.returns([sd.zeros_like(x) if gradient is None else gradient for gradient, x in pairs])
        return region.close(parameters)


def _scan_in_chunks(
    sd: Builder, node: Node, chunk: int, constants: list[Variable], init: list[Variable], sequences: list[Variable]
) -> list[Variable]:
    """The last trips are a scan of their own, whose derivative knows which carries nothing uses."""
    body, length, reverse = (node.attributes[name] for name in ("body", "length", "reverse"))

    def trip(carry: list[Variable], items: list[Variable]) -> Any:
        results = call(sd, body, [*constants, *carry, *items])
        return list(results[: len(init)]), list(results[len(init) :])

    def trips(count: Size) -> Any:
        return lambda carry, parts: sd.scan(trip, list(carry), parts, length=count, reverse=reverse)

    def rows(x: Variable, start: Size, shape: tuple[Size, ...]) -> Variable:
        return x[start : start + dims.product(shape)].reshape((*shape, *x.shape[1:]))

    count = dims.maximum(length - 1, 0) // chunk
    rest = length - count * chunk
    chunks = [rows(x, rest if reverse else 0, (count, chunk)) for x in sequences]
    carry, early = sd.scan(trips(chunk), list(init), chunks, length=count, reverse=reverse)
    carry, late = trips(rest)(carry, [rows(x, 0 if reverse else count * chunk, (rest,)) for x in sequences])
    pairs = ([first.flatten(0, 1), last] for first, last in zip(early, late, strict=True))
    return [*carry, *(sd.concat(pair[:: -1 if reverse else 1]) for pair in pairs)]
