"""Keeping a run within its memory, by trying programs that compute more and more of their values again."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from anydiff.executors.interpreter import NDArray
from anydiff.executors.profiling import KernelTime
from anydiff.executors.program import Bindings, BodyOf, Program, typical_size
from anydiff.executors.recomputation import Usage, in_segments
from anydiff.executors.requests import CompileRequest, Executable
from anydiff.ir import ArgumentError, Builder, core, dtypes, shapes
from anydiff.ir.node import Function, Node
from anydiff.ir.tracing import Region
from anydiff.ir.types import TensorType
from anydiff.ir.variable import producer
from anydiff.support.errors import DeviceError, TooLargeError
from anydiff.transforms.chunking import body_in_chunks, can_be_chunked

_SEGMENTS = (2, 4, 8, 16, 32)
_MIN_TRIPS, _UNKNOWN_TRIPS = 9, 4096
_WORTH_SEARCHING = 1.5  # times the limit, for the smallest so far
_MAX_REMEMBERED = 256


def checked_limit(limit: Any) -> int | None:
    if limit is not None and not ((shapes.is_int(limit) or isinstance(limit, float)) and 1 <= limit < 2**63):
        raise ArgumentError(f"memory_limit must be a positive number of bytes or None, not {limit!r:.60}")
    return None if limit is None else int(limit)


@dataclasses.dataclass(eq=False)
class _Choice:
    program: Program
    estimate: int
    executable: Executable | None = None


class WithinMemory:
    """An executable. Which program runs depends on the sizes alone, and not on the runs before.

    `program_with` builds the request's program again with other bodies, or gives None if it cannot.
    """

    def __init__(
        self,
        sd: Builder,
        request: CompileRequest,
        make: Callable[[CompileRequest], Executable],
        program_with: Callable[[BodyOf], Program | None],
    ) -> None:
        self._sd, self._request, self._make, self._program_with = sd, request, make, program_with
        self._plain = make(request)
        self._choices: dict[Hashable, list[_Choice]] = {}  # by range of sizes
        self._fitting: dict[Hashable, Executable] = {}  # by sizes, where the plain one does not

    def run(self, feeds: Sequence[NDArray], sizes: Bindings) -> list[NDArray]:
        return self._call("run", sizes, feeds)  # type: ignore[no-any-return]

    def run_to_host(self, feeds: Sequence[NDArray], sizes: Bindings) -> list[NDArray]:
        return self._call("run_to_host", sizes, feeds)  # type: ignore[no-any-return]

    def profile(self, feeds: Sequence[NDArray], sizes: Bindings) -> list[KernelTime]:
        return self._call("profile", sizes, feeds)  # type: ignore[no-any-return]

    def explain(self, sizes: Bindings) -> str:
        return self._call("explain", sizes)  # type: ignore[no-any-return]

    def _call(self, method: str, sizes: Bindings, *given: Any) -> Any:
        executable = self._fitting.get(frozenset(sizes.items()), self._plain) if self._fitting else self._plain
        try:
            return getattr(executable, method)(*given, sizes)
        except TooLargeError as error:
            smallest = latest = error.with_traceback(None)
        tried, *others = self._choices_for(sizes)
        untried = list(others)
        while untried:
            # An estimate is good only beside another, and an executable that has been tried shows the scale.
            likely = [choice for choice in untried if choice.estimate * latest.share <= tried.estimate]
            if not likely and others[-1] not in untried and smallest.share > _WORTH_SEARCHING:
                break
            untried.remove(tried := likely[0] if likely else untried[-1])
            tried.executable = tried.executable or self._made(tried.program)
            try:
                result = getattr(tried.executable, method)(*given, sizes)
            except TooLargeError as error:
                latest = error.with_traceback(None)
                smallest = latest if latest.share < smallest.share else smallest
                continue
            if not any(symbol.from_data for symbol in tried.program.symbols):
                _remember(self._fitting, frozenset(sizes.items()), tried.executable)
            return result
        raise DeviceError(f"{smallest}, even if it computes values again" if others else str(smallest))

    def _made(self, program: Program) -> Executable:
        return self._make(dataclasses.replace(self._request, program=program))

    def _choices_for(self, sizes: Bindings) -> list[_Choice]:
        """The plain program, and then each that is clearly smaller than the one before."""
        typical = {symbol: typical_size(size) for symbol, size in sizes.items()}
        key = frozenset(typical.items())
        if key not in self._choices:
            typical = {x: _UNKNOWN_TRIPS for x in self._request.program.symbols if x.from_data} | typical
            choices: list[_Choice] = []
            for program in self._programs(typical):
                estimate = Usage(program, typical).peak
                if not choices or estimate < 0.95 * choices[-1].estimate:
                    choices.append(_Choice(program, estimate))
            _remember(self._choices, key, choices)
        return self._choices[key]

    def _programs(self, sizes: Bindings) -> Iterator[Program]:
        """Roughly in the order of the work that they add."""
        barrier, chunked, made = _barrier(self._sd), dict[Node, Function](), set[Node]()

        def body_of(node: Node) -> Function | None:
            if can_be_chunked(node) and node not in chunked and node not in made:
                length = TensorType(dtypes.bool_, (node.attributes["length"],)).substitute(sizes).shape[0]
                trips = length if isinstance(length, int) else _UNKNOWN_TRIPS
                if trips >= _MIN_TRIPS:
                    chunked[node] = body_in_chunks(self._sd, node, math.isqrt(trips))
                    made.update(_all_nodes(chunked[node]))
            return chunked.get(node, node.body)

        yield self._request.program
        in_chunks = self._program_with(body_of)
        bases = [self._request.program, *([in_chunks] if chunked and in_chunks else [])]
        for base in bases:
            yield base
            yield from (segmented := [in_segments(base, sizes, count, barrier) for count in _SEGMENTS])
        least = min(segmented, key=lambda program: Usage(program, sizes).peak)
        for _ in range(3):  # the peak is elsewhere now: in a derivative of higher order, or inside a segment
            again = (in_segments(least, sizes, count, barrier) for count in _SEGMENTS[::2])
            yield (least := min(again, key=lambda program: Usage(program, sizes).peak))


def _all_nodes(function: Function) -> Iterator[Node]:
    for node in function.nodes:
        yield node
        for inner in node.regions if node.body is None else [node.body]:
            yield from _all_nodes(inner)


def _remember(known: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    if len(known) >= _MAX_REMEMBERED:
        known.clear()
    known[key] = value


def _barrier(sd: Builder) -> Node:
    region = Region(sd)
    x = region.parameter("x", TensorType(dtypes.bool_, ()))
    with core(sd).unlisted(), region.open():
        node = producer(core(sd).ops.barrier(x, [x]))
    assert node is not None
    return node
