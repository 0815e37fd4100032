"""A graph's variables by name, in the order in which they were made."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from anydiff.ir.registry import suggestion
from anydiff.ir.variable import Variable
from anydiff.support.errors import ArgumentError, UnknownNameError


class Names:
    def __init__(self) -> None:
        self.prefix = ""
        self.reserved: set[str] = set()  # names that a file being read will give, and so must not be generated
        self._in_order: list[Variable] = []
        self._by_name: dict[str, Variable] = {}
        self._generated: set[Variable] = set()

    def __len__(self) -> int:
        return len(self._in_order)

    def __iter__(self) -> Iterator[Variable]:
        return iter(self._in_order)

    def scoped(self, name: str) -> str:
        return self.prefix + _checked(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self._by_name.get(name, default)

    def find(self, name: str) -> Variable:
        if name not in self._by_name:
            raise UnknownNameError(f'no variable is named "{name}"{suggestion(name, self._by_name)}')
        return self._by_name[name]

    def holds(self, variable: Variable) -> bool:
        return self._by_name.get(variable._name) is variable

    def was_chosen(self, variable: Variable) -> bool:
        return self.holds(variable) and variable not in self._generated

    def add(self, variable: Variable, *, generated: bool = False) -> None:
        self._require_free(variable._name)
        self._by_name[variable._name] = variable
        self._in_order.append(variable)
        if generated:
            self._generated.add(variable)

    def add_unnamed(self, variable: Variable) -> None:
        """Name it after its op. The colon keeps such names away from those that people choose."""
        stem, number = self.prefix + variable._name, len(self._in_order)
        while f"{stem}:{number}" in self._by_name or f"{stem}:{number}" in self.reserved:
            number += 1
        variable._name = f"{stem}:{number}"
        self.add(variable, generated=True)

    def rename(self, variable: Variable, name: str) -> None:
        if _checked(name) != variable._name:
            self._require_free(name)
            self._by_name[name] = self._by_name.pop(variable._name)
            variable._name = name
        self._generated.discard(variable)

    def truncate(self, count: int) -> None:
        while len(self._in_order) > count:
            variable = self._in_order.pop()
            del self._by_name[variable._name]
            self._generated.discard(variable)

    def _require_free(self, name: str) -> None:
        if name in self._by_name:
            taken = self._by_name[name]
            where = f", built at {taken._source.place}" if taken._source else ""
            raise ArgumentError(f'the name "{name}" is taken by the {taken.kind} {taken._type}{where}')


def _checked(name: str) -> str:
    if not isinstance(name, str) or not name:
        raise ArgumentError(f"a name must be a string that is not empty, not {name!r:.60}")
    return name
