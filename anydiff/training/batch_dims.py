"""Which of a graph's dims count examples."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from anydiff.ir import Builder, Dim, Shape, ShapeError, Variable, dtypes
from anydiff.ir.dims import Formula, Symbol, Symbolic, terms_of
from anydiff.ir.node import symbols_in

BATCH_NAMES = ("batch", "batch_size")


def dim_names(shape: Shape) -> list[str | None]:
    return [size.name if isinstance(size, Dim) else None for size in shape]


def example_axes(declared: Sequence[Shape]) -> list[int]:
    """For each shape: the axis named "batch", or the one named dim that all share, or else the first."""
    names = [set(dim_names(shape)) - {None} for shape in declared]
    shared = set.intersection(*names) if len(names) > 1 else set()
    wanted = set().union(*names).intersection(BATCH_NAMES) or (shared if len(shared) == 1 else set())
    return [next((axis for axis, name in enumerate(dim_names(shape)) if name in wanted), 0) for shape in declared]


class BatchDims:
    """The sizes that grow with the batch. One that is found in per-example data is added to `symbols` when it is."""

    def __init__(self, sizes: Iterable[object]) -> None:
        self.symbols: set[Symbol] = set(symbols_in(tuple(sizes)))

    @classmethod
    def of(cls, placeholders: Iterable[Variable]) -> BatchDims:
        declared = [placeholder.shape for placeholder in placeholders if placeholder.shape]
        return cls(shape[axis] for shape, axis in zip(declared, example_axes(declared), strict=True))

    def are_in(self, value: object) -> bool:
        """In a size, a shape or a tuple of attributes."""
        return not self.symbols.isdisjoint(symbols_in(value))

    def axes(self, shape: Shape) -> list[int]:
        return [axis for axis, size in enumerate(shape) if self.are_in(size)]

    def adds_up(self, size: Dim) -> bool:
        """Whether its value for a batch is the sum of its values for the batch's parts."""
        others = dict.fromkeys(size.symbols, 1_001)
        try:
            one, *more = (size.substitute(others | dict.fromkeys(self.symbols, count)) for count in (1, 2, 7, 10**6))
        except ShapeError:
            return False
        return more == [2 * one, 7 * one, 10**6 * one]

    def as_ops(self, sd: Builder, value: object, count: Callable[[Dim], Variable]) -> Variable | None:
        """A size or a formula in float64, from `count` of each size in it that adds up. None if it cannot be."""
        if not isinstance(value, Symbolic) or not self.are_in(value):
            return sd.as_variable(value, dtypes.float64)  # type: ignore[arg-type]
        if isinstance(value, Formula):
            left, right = (self.as_ops(sd, part, count) for part in value.arguments)
            return None if left is None or right is None else value.function(left, right)
        assert isinstance(value, Dim)
        rest = terms_of(value).get((), 0)
        return (count(value - rest) + rest if rest else count(value)) if self.adds_up(value - rest) else None
