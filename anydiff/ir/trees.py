"""Nested tuples, lists and dicts of variables, as loop and branch bodies take and return them."""

from __future__ import annotations

from collections.abc import Iterable
from numbers import Number
from typing import Any

from anydiff.ir.complex import Complex


def _is_plain_data(value: Any) -> bool:
    return isinstance(value, Number) or (isinstance(value, list) and bool(value) and all(map(_is_plain_data, value)))


def _children(tree: Any) -> list[Any] | None:
    """None for a leaf. A list of plain numbers is an array, and so a leaf."""
    if isinstance(tree, Complex):
        return [tree.real, tree.imag]
    if isinstance(tree, dict):
        return [tree[key] for key in sorted(tree)]
    if isinstance(tree, tuple | list) and not _is_plain_data(tree):
        return list(tree)
    return [] if tree is None else None


def leaves(tree: Any) -> list[Any]:
    children = _children(tree)
    return [tree] if children is None else [leaf for child in children for leaf in leaves(child)]


def outline(tree: Any) -> str:
    """Equal for trees of the same structure, and fit for an error message."""
    children = _children(tree)
    if children is None or tree is None:
        return "None" if tree is None else "v"
    if isinstance(tree, Complex):
        return "complex"
    if isinstance(tree, dict):
        return "{" + ", ".join(f"{key!r}: {outline(tree[key])}" for key in sorted(tree)) + "}"
    return f"({', '.join(map(outline, children))}{',' * (len(children) == 1)})"


def rebuild(tree: Any, values: Iterable[Any]) -> Any:
    """`tree` with `values` in place of its leaves."""
    remaining = iter(values)

    def rebuilt(node: Any) -> Any:
        children = _children(node)
        if children is None or node is None:
            return None if node is None else next(remaining)
        items = list(map(rebuilt, children))
        if isinstance(node, dict):
            return dict(zip(sorted(node), items, strict=True))
        return type(node)(*items) if isinstance(node, Complex) or hasattr(node, "_fields") else type(node)(items)

    return rebuilt(tree)
