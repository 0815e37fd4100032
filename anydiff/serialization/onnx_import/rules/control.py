"""Branches and scans. Where shapes depend on the way taken, the way is found first, and only that is built."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from anydiff.ir import Builder, Variable, core, shapes, trees
from anydiff.ops.conversion import with_shape
from anydiff.ops.gathering import in_range
from anydiff.serialization.onnx_import.rules.subgraphs import (
    call_as_declared,
    count_unrolled_trip,
    require_few_trips,
    stacked,
)
from anydiff.serialization.onnx_import.table import NeedsValue, OnnxNode, rule
from anydiff.support.errors import FormatError, ShapeError


@rule("If")
def branch(sd: Builder, node: OnnxNode, condition: Variable) -> tuple[Any, ...]:
    seen: set[Any] = set()

    def traced(name: str) -> tuple[Any, ...]:
        results = tuple(call_as_declared(node, node[name], []))
        seen.add((trees.outline(results), *(result.shape for result in trees.leaves(results))))
        if len(seen) > 1:
            raise ShapeError("the branches' shapes may differ")
        return results

    known = node.peek(condition)
    if known is None:
        try:
            with core(sd).transaction():
                return tuple(sd.if_cond(condition, lambda: traced("then_branch"), lambda: traced("else_branch")))
        except (ShapeError, FormatError, NeedsValue):  # a branch may make sense only when it is taken
            known = node.array(condition)
    return tuple(node.call(node["then_branch" if known.item() else "else_branch"], []))


def _scanned(
    sd: Builder, node: OnnxNode, start: Sequence[Variable], sequences: Sequence[Variable], steps: Variable | None = None
) -> tuple[Sequence[Variable], Sequence[Variable]]:
    """The final states and the outputs of a scan along the first axes. After `steps` trips, the outputs are 0."""
    graph, count = node["body"], len(start)

    def trip(states: Any, items: Any) -> tuple[list[Variable], list[Variable]]:
        if steps is None:
            results = call_as_declared(node, graph, [*states, *items])
            return results[:count], results[count:]
        counts = items[-1] < steps
        results = call_as_declared(node, graph, [*states, *(sd.where(counts, x, sd.zeros_like(x)) for x in items[:-1])])
        others = [*states, *map(sd.zeros_like, results[count:])]
        results = [sd.where(counts, *pair) for pair in zip(results, others, strict=True)]
        return results[:count], results[count:]

    length = functools.reduce(lambda a, b: shapes.same_size(a, b, "the lengths"), (x.shape[0] for x in sequences))
    sequences = [with_shape(sd, x, (length, *x.shape[1:]), "a scan input") for x in sequences]
    sequences += [] if steps is None else [sd.arange(length)]
    try:
        last, outputs = sd.scan(trip, list(start), sequences)
        return last, outputs
    except (ShapeError, NeedsValue):
        (trips,) = node.ints(sd.size(sequences[0], 0))
    require_few_trips(node, trips)
    rows = []
    for place in range(trips):
        count_unrolled_trip(sd, node)
        start, row = trip(start, [x[place] for x in sequences])
        rows.append(row)
    return start, stacked(sd, graph, rows, count)


def _each(node: OnnxNode, attribute: str, count: int) -> tuple[int, ...]:
    values: tuple[int, ...] = node.get(attribute, (0,) * count)
    if len(values) != count:
        raise FormatError(f"its attribute {attribute} has {len(values)} values, but must have {count}")
    return values


def _states_and_sequences(node: OnnxNode, operands: Sequence[Any]) -> tuple[Sequence[Variable], Sequence[Variable]]:
    count = node["num_scan_inputs"]
    shapes.require_range(count, "num_scan_inputs", 1, len(operands))
    return operands[:-count], operands[-count:]


def _batched_scan(sd: Builder, node: OnnxNode, lengths: Variable | None, *operands: Variable) -> tuple[Variable, ...]:
    """At opset 8 every operand has a batch axis, and each sample may have its own length."""
    start, sequences = _states_and_sequences(node, operands)
    if lengths is not None:
        lengths = in_range(sd, lengths, sequences[0].shape[1] + 1, "sequence_lens")
    sequences = [
        x if not backward else sd.flip(x, 1) if lengths is None else sd.reverse_sequence(x, lengths)
        for x, backward in zip(sequences, _each(node, "directions", len(sequences)), strict=True)
    ]
    try:
        _, results = sd.scan(lambda _, sample: (None, _scanned(sd, node, *sample)), None, (start, sequences, lengths))
    except NeedsValue:
        node.ints(sd.shape(sequences[0]))  # with numbers for its sizes, the scan of a sample may be unrolled
        node.refuse("a body whose shapes depend on the data, at opset 8,")
    return tuple(trees.leaves(results))


@rule("Scan")
def scan(sd: Builder, node: OnnxNode, *operands: Any) -> tuple[Variable, ...]:
    if node.opset < 9:
        return _batched_scan(sd, node, *operands)

    def layouts(side: str, arrays: Sequence[Variable]) -> Any:
        axes, directions = (_each(node, f"scan_{side}_{what}", len(arrays)) for what in ("axes", "directions"))
        return zip(arrays, axes, directions, strict=True)

    start, sequences = _states_and_sequences(node, operands)
    sequences = [sd.moveaxis(sd.flip(x, axis) if back else x, axis, 0) for x, axis, back in layouts("input", sequences)]
    last, outputs = _scanned(sd, node, start, sequences)
    return *last, *(sd.moveaxis(sd.flip(y, 0) if back else y, 0, axis) for y, axis, back in layouts("output", outputs))
