"""Running a list of passes. For hunting a fault, the environment can name passes to skip or to print after."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from anydiff.support.errors import ArgumentError

# Some are part of another (see `_PART_OF`), and the last four are the CPU's.
OPTIONAL = (
    "sparse_updates",
    "outer_products",
    "hoisting",
    "residuals",
    "dead_results",
    "pruned_transforms",
    "partial_sorts",
    "sparse_rows",
    "logical_tiling",
    "causal",
    "fusion",
    "factoring",
    "copy_elision",
    "winograd",
    "tiling",
    "accumulation",
    "packing",
)
REQUIRED = ("lowering", "layout", "cuda", "allocation")
_PART_OF = dict.fromkeys(OPTIONAL[:4], "lowering") | {"causal": "logical_tiling", "fusion": "layout"}


class Pass(NamedTuple):
    name: str
    run: Callable[[Any], object] | None = None  # changes what it is given; None for the pass that made that


def _named(variable: str, known: tuple[str, ...]) -> tuple[str, ...]:
    names = tuple(os.environ.get(variable, "").replace(",", " ").split())
    for unknown in set(names) - {*known, "all"}:
        raise ArgumentError(f'{variable} names {unknown!r}; it takes "all" or any of {", ".join(known)}')
    return known if "all" in names else names


class Pipeline:
    def __init__(self) -> None:
        self.skipped = _named("ANYDIFF_SKIP_PASSES", OPTIONAL)
        self._printed = _named("ANYDIFF_PRINT_PASSES", OPTIONAL + REQUIRED)
        self._printed += tuple(_PART_OF[name] for name in self._printed if name in _PART_OF)
        self._verifies = bool(os.environ.get("ANYDIFF_VERIFY"))

    def run(
        self, passes: Iterable[Pass], subject: Any, show: Callable[[Any], str], verify: Callable[[Any], None]
    ) -> None:
        for name, run in passes:
            if run is not None and name not in self.skipped:
                run(subject)
            if name in self._printed:
                print(f"After {name}:\n{show(subject)}\n", file=sys.stderr)
            if self._verifies:
                try:
                    verify(subject)
                except AssertionError as error:
                    error.add_note(f"after the pass {name}")
                    raise
