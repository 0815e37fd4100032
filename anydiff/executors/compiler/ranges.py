"""Planning for a range of sizes at once. Each size's range runs from a power of two to just below the next."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, TypeVar

from anydiff.executors.compiler.extents import Extent, Space, Values
from anydiff.executors.program import Bindings, Program, typical_size
from anydiff.support.errors import DeviceError, Error

Built = TypeVar("Built")

MAX_RANGE_PLANS = 64


class StalePlanError(Exception):
    """Stops work on a plan that will be made again."""


class SymbolicSizes(dict[Any, Any]):
    """Stands in for the sizes of a run, with extents."""

    def __init__(self, sizes: Bindings) -> None:
        self.space = Space()
        for number, (symbol, size) in enumerate(sizes.items()):
            low = 1 << size.bit_length() >> 1
            self[symbol] = self.space.size(number, Values(size, typical_size(size), low, max(2 * low - 1, 0)))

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


def planned_for_range(sizes: Bindings, build: Callable[[SymbolicSizes], Built]) -> Built:
    """`build` is repeated until it finds no more sizes that must be equal, or be known."""
    symbolic = SymbolicSizes(sizes)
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


def sizes_used(program: Program, sizes: Bindings) -> Bindings:
    """Those that the program depends on, in one order however they were fed."""
    return {symbol: sizes[symbol] for symbol in program.symbols if symbol in sizes}


class RangePlan(Protocol):
    def sized(self, sizes: Bindings) -> Any:
        """What runs at these sizes, which are in its ranges. None if they fail its guards."""


class PlansByRange:
    """The plans used most recently. No sizes pass the guards of two, so it does not matter which came first."""

    def __init__(self, program: Program, build: Callable[[Bindings], RangePlan]) -> None:
        self._program, self._build = program, build
        self._plans: list[tuple[list[int], RangePlan]] = []

    def sized(self, sizes: Bindings) -> Any:
        sizes = sizes_used(self._program, sizes)
        ranges = [*map(int.bit_length, sizes.values())]
        for position, (own, plan) in enumerate(self._plans):
            if own == ranges and (sized := plan.sized(sizes)) is not None:
                self._plans.insert(0, self._plans.pop(position))
                return sized
        plan = self._build(sizes)
        self._plans = [(ranges, plan), *self._plans[: MAX_RANGE_PLANS - 1]]
        return plan.sized(sizes)
