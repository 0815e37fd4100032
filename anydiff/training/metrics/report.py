"""What the results of an evaluation share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from anydiff.training.metrics.rows import Array

MAX_LINES = 20


@dataclass(frozen=True, eq=False, kw_only=True)
class Report:
    count: int
    loss: float | None = None

    _headline: ClassVar[tuple[str, ...]]

    def scalars(self) -> dict[str, float]:
        """The metrics that are one number each, by name. `loss` is among them if there is one."""
        values = {name: getattr(self, name) for name in ("loss", *self._headline)}
        return {name: float(value) for name, value in values.items() if value is not None}

    def _summary(self) -> str:
        scalars = self.scalars()
        return table(list(scalars), [list(scalars.values())])

    def __repr__(self) -> str:
        scalars = ", ".join(f"{name}={value:.4g}" for name, value in self.scalars().items())
        return f"{type(self).__name__}(count={self.count}, {scalars})"


def table(heads: Sequence[object], rows: Sequence[Sequence[object]]) -> str:
    cells = [[f"{cell:#.4g}" if isinstance(cell, float) else str(cell) for cell in row] for row in (heads, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in cells)


def breakdown(what: str, numbers: Sequence[int], columns: Mapping[str, Array]) -> str:
    """A table of the first classes or columns among `numbers`."""
    rows = [[number, *(column[number].item() for column in columns.values())] for number in numbers[:MAX_LINES]]
    more = f"\nand {len(numbers) - MAX_LINES:,} more" if len(numbers) > MAX_LINES else ""
    return table([what, *columns], rows) + more
