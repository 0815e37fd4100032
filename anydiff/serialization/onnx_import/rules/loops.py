"""Loop. It becomes a scan if its trips can be counted first, else a while loop, and is unrolled if shapes change."""

from __future__ import annotations

from typing import Any

from anydiff.ir import Builder, Variable, core, shapes, trees
from anydiff.serialization.onnx_import.rules.subgraphs import (
    MAX_UNROLLED_TRIPS,
    Body,
    call_as_declared,
    count_unrolled_trip,
    require_few_trips,
    stacked,
)
from anydiff.serialization.onnx_import.table import NeedsValue, OnnxNode, rule
from anydiff.support.errors import FormatError


@rule("Loop")
def loop(
    sd: Builder, node: OnnxNode, most: Variable | None, condition: Variable | None, *start: Any
) -> tuple[Any, ...]:
    if len(node["body"].output) <= len(start):
        raise FormatError(f"its body must give a condition and {len(start)} carried values")
    # Without a first condition the specification ignores the body's, but runtimes obey it, and exporters rely on that.
    return _Loop(sd, node, most, sd.as_variable(True) if condition is None else condition, list(start)).build()


class _Loop:
    def __init__(self, sd: Builder, node: OnnxNode, most: Variable | None, first: Variable, start: list[Any]) -> None:
        self._sd, self._node, self._start = sd, node, start
        self._most = None if most is None else sd.math.maximum(most.reshape(()), 0)
        self._first = first.reshape(())
        self._zero = sd.as_variable(0, "int64")

    def build(self) -> tuple[Any, ...]:
        try:
            with core(self._sd).transaction():
                body = Body(self._sd, self._trip, self._zero, self._start)
        except NeedsValue:
            return self._unrolled()
        is_counted = self._is_true(body.results[0])
        if is_counted and self._most is None:
            self._node.refuse("no trip count, and a condition that stays true,")
        if self._keeps_shapes(body):
            return self._as_scan(body, self._count()) if is_counted else self._as_while_loop(body)
        if is_counted:
            require_few_trips(self._node, *self._node.ints(self._count()))
        return self._unrolled()

    def _trip(self, trip: Variable, carry: list[Any]) -> tuple[Variable, list[Any], list[Variable]]:
        """Whether to go on, the next carry, and the outputs. Inside a trip, the condition is true."""
        goes_on, *results = call_as_declared(self._node, self._node["body"], [trip, self._sd.as_variable(True), *carry])
        return goes_on.reshape(()), results[: len(carry)], results[len(carry) :]

    def _is_true(self, flag: Variable) -> bool:
        return bool(self._node.peek(flag))

    def _count(self) -> Variable:
        assert self._most is not None
        return self._most if self._is_true(self._first) else self._sd.where(self._first, self._most, 0)

    def _keeps_shapes(self, body: Body) -> bool:
        _, carry, outputs = body.results
        if trees.outline(carry) != trees.outline(self._start) or not all(map(body.can_leave, outputs)):
            return False
        pairs = [(old.shape, new.shape) for old, new in zip(*map(trees.leaves, (self._start, carry)), strict=True)]
        if all(old == new for old, new in pairs):
            return True
        # If it is too long to unroll, sizes that may be equal are taken to be, and are checked when it runs.
        most = self._node.peek(self._count()) if self._is_true(body.results[0]) else None
        return (
            most is not None and most.item() > MAX_UNROLLED_TRIPS and not any(shapes.shapes_differ(*p) for p in pairs)
        )

    def _as_scan(self, body: Body, count: Variable) -> tuple[Any, ...]:
        def trip(state: Any, _: None) -> tuple[Any, Any]:
            _, carry, outputs = body(*state)
            return (state[0] + 1, carry), outputs

        (length,) = self._node.sizes(count)
        (_, last), outputs = self._sd.scan(trip, (self._zero, self._start), length=length)
        return *last, *outputs

    def _as_while_loop(self, body: Body) -> tuple[Any, ...]:
        def goes_on(trip: Variable, holds: Variable, carry: Any) -> Variable:
            return holds if self._most is None else holds & (trip < self._most)

        count, _, last = self._sd.while_loop(
            goes_on, lambda trip, _, carry: (trip + 1, *body(trip, carry)[:2]), (self._zero, self._first, self._start)
        )
        # A while loop cannot stack outputs, so it only counts the trips of a scan that does.
        return self._as_scan(body, count) if body.results[2] else tuple(last)

    def _unrolled(self) -> tuple[Any, ...]:
        sd, node = self._sd, self._node
        most = None if self._most is None else node.ints(self._most)[0]
        holds, carry = self._first, self._start
        rows: list[list[Variable]] = []
        while len(rows) != most and node.array(holds).item():
            count_unrolled_trip(sd, node)
            holds, carry, row = self._trip(sd.as_variable(len(rows), "int64"), carry)
            rows.append(row)
        return *carry, *stacked(sd, node["body"], rows, 1 + len(carry))
