"""Copies of a computation, from other inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from anydiff.ir import ArgumentError, Builder, Dim, DTypeError, ShapeError, Size, Variable, core, dtypes, shapes
from anydiff.ir.cloning import Cloner
from anydiff.ir.dims import Symbol
from anydiff.ir.node import free_variables, upstream
from anydiff.ir.variable import describe, frame_of, is_literal, type_of


def substitute(sd: Builder, outputs: Sequence[Variable], replacements: Mapping[Any, Any]) -> list[Variable]:
    pairs = {core(sd).resolve(old): new for old, new in replacements.items()}
    pairs = {old: _replacement(sd, old, new) for old, new in pairs.items()}
    nodes = upstream(outputs, stop_at=pairs)
    kept = [leaf for leaf in free_variables(outputs, nodes) if leaf not in pairs]
    sizes = _new_sizes(pairs, frozenset().union(*(type_of(leaf).symbols for leaf in kept)))
    for old, new in pairs.items():
        shape = type_of(old).substitute(sizes).shape
        if new.shape != shape:
            pairs[old] = sd.ensure_shape(new, shape, f'the replacement for "{old.name}"')
    cloner = Cloner(sd, pairs, sizes)
    for node in nodes:
        if cloner.resizes(node) or any(variable in cloner.values for variable in node.inputs):
            with core(sd).setting(source=node.source):
                cloner.copy(node)
    return [cloner(output) for output in outputs]


def _replacement(sd: Builder, old: Variable, value: Any) -> Variable:
    if frame_of(old) is None:  # bodies read these directly, and would go on reading the old one
        hint = "wrap it in sd.identity first" if is_literal(old) else "pass training= to the call"
        raise ArgumentError(f"{describe(old)} cannot be replaced; {hint}")
    given = core(sd).resolve(value) if isinstance(value, Variable | str) else None
    if given is not None and dtypes.is_float(given.dtype) and not dtypes.is_float(old.dtype):
        raise DTypeError(f"{describe(old)} cannot be replaced by {describe(given)}")
    new = sd.as_variable(value, old.dtype)
    if shapes.shapes_differ(old.shape, new.shape):
        raise ShapeError(f"{describe(old)} cannot be replaced by {describe(new)}; name the dims that may change")
    return new


def _new_sizes(pairs: Mapping[Variable, Variable], still_used: frozenset[Symbol]) -> dict[Symbol, Size]:
    """What each dim of the replaced variables becomes. One that another input has too cannot change."""
    sizes: dict[Symbol, Size] = {}
    for old, new in pairs.items():
        for before, after in zip(old.shape, new.shape, strict=True):
            if isinstance(before, Dim) and before.symbol is not None and before.symbol not in still_used:
                sizes.setdefault(before.symbol, after)
    return {symbol: size for symbol, size in sizes.items() if size != symbol.dim()}
