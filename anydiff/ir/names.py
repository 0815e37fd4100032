"""A graph's variables by name, in the order in which they were made, and the patterns that select them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any

from anydiff.ir.registry import suggestion
from anydiff.ir.variable import Variable
from anydiff.support.errors import ArgumentError, UnknownNameError

_SEPARATORS = "./"  # of scopes: PyTorch's modules have dots, and `name_scope` has slashes


class Names:
    def __init__(self) -> None:
        self.prefix = ""
        self.reserved: set[str] = set()  # names that a file being read will give, and so must not be generated
        self.frozen: set[Variable] = set()  # the constants that were weights
        self._in_order: list[Variable] = []
        self._by_name: dict[str, Variable] = {}
        self._generated: set[Variable] = set()

    def __len__(self) -> int:
        return len(self._in_order)

    def __iter__(self) -> Iterator[Variable]:
        return iter(self._in_order)

    def scoped(self, name: str) -> str:
        return self.prefix + _checked(name)

    @contextmanager
    def unscoped(self) -> Iterator[None]:
        """For names that are full already."""
        outer, self.prefix = self.prefix, ""
        try:
            yield
        finally:
            self.prefix = outer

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
            self._forget(self._in_order.pop())

    def remove(self, variables: Iterable[Variable]) -> None:
        for variable in filter(self.holds, variables):
            self._forget(variable)
        self._in_order = list(filter(self.holds, self._in_order))

    def _forget(self, variable: Variable) -> None:
        del self._by_name[variable._name]
        self._generated.discard(variable)
        self.frozen.discard(variable)

    def _require_free(self, name: str) -> None:
        if name in self._by_name:
            taken = self._by_name[name]
            where = f", built at {taken._source.place}" if taken._source else ""
            raise ArgumentError(f'the name "{name}" is taken by the {taken.kind} {taken._type}{where}')


def in_scope(scope: str, among: Iterable[Variable]) -> list[Variable]:
    if not isinstance(scope, str):
        raise ArgumentError(f"scope must be a string, not {scope!r:.60}")
    prefixes = tuple(scope.rstrip(_SEPARATORS) + separator for separator in _SEPARATORS)
    return [variable for variable in among if variable._name.startswith(prefixes)]


def matching(pattern: str, among: Sequence[Variable]) -> list[Variable]:
    """The one of that name; or else those whose names fit the shell pattern; or else those in scopes that fit it."""
    if not isinstance(pattern, str) or not pattern:
        raise ArgumentError(f"expected a variable, or a name, scope or pattern, not {pattern!r:.60}")

    def fits(name: str) -> bool:
        return name == pattern.rstrip(_SEPARATORS) or fnmatchcase(name, pattern.rstrip(_SEPARATORS))

    return (
        [variable for variable in among if variable._name == pattern]
        or [variable for variable in among if fnmatchcase(variable._name, pattern)]
        or [variable for variable in among if any(map(fits, _scopes(variable._name)))]
    )


def no_match(pattern: str, what: str, among: Iterable[Variable]) -> UnknownNameError:
    known = dict.fromkeys(name for v in among for name in (v._name, *_scopes(v._name)))
    within = f"*{pattern}"
    hint = f'; did you mean "{within}"?' if any(fnmatchcase(name, within) for name in known) else ""
    return UnknownNameError(f'"{pattern}" matches no {what}{hint or suggestion(pattern, known)}')


def _scopes(name: str) -> Iterator[str]:
    return (name[: found.start()] for found in re.finditer(f"[{_SEPARATORS}]", name))


def _checked(name: str) -> str:
    if not isinstance(name, str) or not name:
        raise ArgumentError(f"a name must be a string that is not empty, not {name!r:.60}")
    return name
