"""Planning for a range of sizes at once."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, TypeVar

from anydiff.executors.compiler.extents import Extent, Space, Values, range_of
from anydiff.executors.program import Bindings, Program
from anydiff.ir.dims import Dim, Symbol
from anydiff.support.errors import DeviceError, Error

Built = TypeVar("Built")

Ranges = dict[Symbol, Values]

MAX_RANGE_PLANS = 64
_MAX_LIGHT = 1 << 20  # elements in an array


class StalePlanError(Exception):
    """Stops work on a plan that will be made again."""


class SymbolicSizes(dict[Any, Any]):
    """Stands in for the sizes of a run, with extents."""

    def __init__(self, ranges: Ranges) -> None:
        self.space = Space()
        for number, (symbol, values) in enumerate(ranges.items()):
            self[symbol] = self.space.size(number, values)

    def pin_all(self) -> bool:
        """False if there was nothing left to pin."""
        self.space.pin(frozenset().union(*map(self.space.unknowns_of, self.values())))
        return self.space.is_stale


def is_symbolic(sizes: Bindings) -> bool:
    return Extent in map(type, sizes.values())


def checking(sizes: Bindings) -> AbstractContextManager[None]:
    """See `Space.checking`."""
    return sizes.space.checking() if isinstance(sizes, SymbolicSizes) else nullcontext()


def require_fresh(sizes: Bindings) -> None:
    if isinstance(sizes, SymbolicSizes) and sizes.space.is_stale:
        raise StalePlanError


def planned_for_range(ranges: Ranges, build: Callable[[SymbolicSizes], Built]) -> Built:
    """`build` is repeated until it finds no more sizes that must be equal, or be known."""
    symbolic = SymbolicSizes(ranges)
    while True:
        try:
            built = build(symbolic)
            require_fresh(symbolic)
            return built
        except DeviceError:  # the compiler's or the memory's, which would be no different
            if not symbolic.space.is_stale:
                raise
        except (Error, ArithmeticError):  # it may be of these sizes alone, and its message should have plain numbers
            if not symbolic.space.is_stale and not symbolic.pin_all():
                raise
        except Exception:
            if not symbolic.space.is_stale:
                raise
        symbolic.update({symbol: symbolic.space.simplified(size) for symbol, size in symbolic.items()})
        symbolic.space.is_stale = False


def ranges_for(program: Program, sizes: Bindings) -> Ranges:
    """Several sizes have many combinations of ranges, so those are wide where a plan takes far longer than a run."""
    sizes = _sizes_used(program, sizes)
    middle = {symbol: range_of(size, is_wide=True).typical for symbol, size in sizes.items()}
    is_wide = sum(size > 1 for size in sizes.values()) > 1 and _is_light(program, middle)
    return {symbol: range_of(size, is_wide) for symbol, size in sizes.items()}


def _is_light(program: Program, sizes: Bindings) -> bool:
    try:
        varying = (shape for shape in program.shapes if Dim in map(type, shape))
        counts = [math.prod(x.substitute(sizes) if isinstance(x, Dim) else x for x in shape) for shape in varying]
    except (Error, ArithmeticError):  # the program need not work at the middle of a range
        return False
    return all(count <= _MAX_LIGHT for count in counts if isinstance(count, int))


def _sizes_used(program: Program, sizes: Bindings) -> Bindings:
    """Those that the program depends on, in one order however they were fed."""
    return {symbol: sizes[symbol] for symbol in program.symbols if symbol in sizes}


class RangePlan(Protocol):
    def sized(self, sizes: Bindings) -> Any:
        """What runs at these sizes, which are in its ranges. None if they fail its guards."""


class PlansByRange:
    """The plans used most recently. No sizes pass the guards of two, so it does not matter which came first."""

    def __init__(self, program: Program, build: Callable[[Ranges], RangePlan]) -> None:
        self._program, self._build = program, build
        self._plans: list[tuple[list[range], RangePlan]] = []

    def sized(self, sizes: Bindings) -> Any:
        sizes = _sizes_used(self._program, sizes)
        for position, (own, plan) in enumerate(self._plans):
            is_inside = len(own) == len(sizes) and all(map(range.__contains__, own, sizes.values()))
            if is_inside and (sized := plan.sized(sizes)) is not None:
                self._plans.insert(0, self._plans.pop(position))
                return sized
        ranges = ranges_for(self._program, sizes)
        plan, own = self._build(ranges), [range(x.low, x.high + 1) for x in ranges.values()]
        self._plans = [(own, plan), *self._plans[: MAX_RANGE_PLANS - 1]]
        return plan.sized(sizes)
