"""What `profile` returns."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from anydiff.ir.printer import printable, table

_MAX_NAMES = 4


class KernelTime(NamedTuple):
    """`seconds` is for one call, over all of a loop's trips. `names` are the variables that the kernel works for."""

    kind: str
    shape: str
    names: tuple[str, ...]
    seconds: float


class Profile:
    """The time of each kernel, the slowest first. Print it for a table."""

    def __init__(self, kernels: Iterable[KernelTime]) -> None:
        self.kernels = sorted(kernels, key=lambda kernel: -kernel.seconds)

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    def __iter__(self) -> Iterator[KernelTime]:
        return iter(self.kernels)

    def __repr__(self) -> str:
        rows, overall = [("ms", "share", "kernel", "over", "for")], self.seconds
        for kind, shape, names, seconds in self.kernels:
            share = f"{seconds / (overall or 1):6.1%}"
            rows.append((f"{seconds * 1e3:8.3f}", share, kind, printable(shape), list_names(names)))
        return f"{table(rows)}\n\n{len(self.kernels)} kernels take {overall * 1e3:.3f} ms"


def list_names(names: tuple[str, ...]) -> str:
    return ", ".join([*map(printable, names[:_MAX_NAMES]), *["..."] * (len(names) > _MAX_NAMES)])
