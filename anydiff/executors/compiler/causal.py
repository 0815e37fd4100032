"""Finding that a causal mask hides part of a component from all of its sinks, so that the part need not be computed.

A hidden score is -inf, its weight is 0, and so is every derivative there. This follows such values through the maps.
As in fused attention, 0 times anything is 0: an infinity that a query cannot see does not reach it.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from anydiff.executors.compiler import tensors as t
from anydiff.executors.compiler.algebra import identity_of
from anydiff.executors.compiler.extents import Number, least
from anydiff.executors.compiler.regions import Axes, Component, axes_of_base
from anydiff.executors.compiler.tensors import Tensor, View
from anydiff.ir.scalars import COMPARISONS, Scalar

_OPERATORS: dict[str, Any] = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": np.divide, "exp": np.exp}
_OPERATORS |= {"&": operator.and_, "|": operator.or_, "^": operator.xor}
_OPERATORS |= {"==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le}
_OPERATORS |= {">": operator.gt, ">=": operator.ge}


class Hidden(NamedTuple):
    """The elements whose position along `columns` is more than `lead` past that along `rows`."""

    rows: int
    columns: int
    lead: Number = 0


class _Position(NamedTuple):
    """An iota along a logical axis."""

    axis: int
    start: Number


def hidden_part(component: Component, rows: int) -> Hidden | None:
    """One that adds nothing to any sink."""
    for columns in (axis for axis in range(len(component.shape)) if axis != rows):
        lead = component.shape[columns] - component.shape[rows]  # a cache of earlier keys
        for hidden in [Hidden(rows, columns), *([Hidden(rows, columns, lead)] if lead != 0 <= least(lead) else [])]:
            if least(component.shape[columns]) > 1 and all(_HiddenValues(hidden).leaves_alone(component)):
                return hidden
    return None


class _HiddenValues:
    """What each tensor holds in the hidden part: a number, a `_Position`, or None if it is not known."""

    def __init__(self, hidden: Hidden) -> None:
        self._hidden, self._known = hidden, dict[tuple[Tensor, Axes], Any]()

    def leaves_alone(self, component: Component) -> Iterator[bool]:
        for tensor in t.in_order(component.axes):  # in order, so that the recursion is shallow
            values = [self._of_view(view, component.axes[tensor]) for view in tensor.operands]
            if tensor in component.sinks:
                combiner = tensor.combiner if isinstance(tensor, t.Reduce) else "add"
                is_padded = self._hidden.columns not in component.reduced_axes(tensor)
                yield identity_of(combiner, tensor.dtype) in values and (combiner == "add" or not is_padded)

    def _of_view(self, view: View, axes: Axes) -> Any:
        base, moving = view.base, [dim for dim, stride in enumerate(view.axis_strides) if stride]
        if view.scalar is not None:
            return view.scalar
        if isinstance(base, t.Iota):
            is_line = len(moving) == len(base.shape) == 1 and view.axis_strides[moving[0]] == (0, 1)
            axis = axes[moving[0]] if is_line else None
            return None if axis is None else _Position(axis, view.starts[0])
        if not {self._hidden.rows, self._hidden.columns} <= {axes[dim] for dim in moving}:
            return self._of_line(view, axes)
        if isinstance(base, t.Constant):
            return self._of_constant(view, axes)
        own = axes_of_base(view, axes)
        if own is None or not isinstance(base, t.Map):
            return None
        if (base, own) not in self._known:
            self._known[base, own] = self._of(base.expression, [self._of_view(each, own) for each in base.operands])
        return self._known[base, own]

    def _of_line(self, view: View, axes: Axes) -> Any:
        """An iota may have been converted."""
        base = view.base
        if isinstance(base, t.Map) and base.expression.op == "cast" and base.dtype.itemsize >= 4:
            found = self._of_view(base.operands[0].reindex(*view[1:]), axes)
            return found if isinstance(found, _Position) and base.dtype.kind == "i" else None
        return None

    def _of_constant(self, view: View, axes: Axes) -> Any:
        """A mask that was made beforehand. All of it is looked at, since a plan serves a range of sizes."""
        assert isinstance(view.base, t.Constant)
        array, (rows, columns, lead) = view.base.array, self._hidden
        steps = [view.axis_strides[axes.index(axis)] for axis in (rows, columns)]
        if array.ndim != 2 or steps != [(0, 1), (1, 1)]:
            return None
        first = least(lead + view.starts[1] - view.starts[0]) + 1  # the first diagonal that may be hidden
        corner = array[0, -1]
        return corner if all((row[max(n + first, 0) :] == corner).all() for n, row in enumerate(array)) else None

    def _of(self, expression: Scalar, operands: Sequence[Any]) -> Any:
        op = expression.op
        if op == "operand":
            return operands[expression.value]
        if op == "constant":  # cast as in C, where -1 may be unsigned
            return np.array(expression.value).astype(expression.dtype)[()]
        values = [self._of(argument, operands) for argument in expression.arguments]
        if op in COMPARISONS and all(isinstance(value, _Position) for value in values):
            return self._compared(op, *values)
        values = [None if isinstance(value, _Position) else value for value in values]
        if op == "select":
            flag, chosen, otherwise = values
            return (chosen if chosen == otherwise else None) if flag is None else chosen if flag else otherwise
        if all(value is not None for value in values):
            function = operator.neg if op == "-" and len(values) == 1 else _OPERATORS.get(op)
            with np.errstate(all="ignore"):
                result = values[0] if op == "cast" else function and function(*values)
            return None if result is None or result != result else expression.dtype.type(result)
        if op in ("*", "&") and 0 in values:
            return expression.dtype.type(0)
        if op == "|" and expression.dtype.kind == "b":
            return np.True_ if True in values else None
        if (op == "/" and values[0] == 0) or (op in ("+", "-") and values[0] == -math.inf):
            return values[0]
        return values[1] if op == "+" and values[1] == -math.inf else None

    def _compared(self, op: str, a: _Position, b: _Position) -> Any:
        rows, columns, lead = self._hidden
        if {a.axis, b.axis} != {rows, columns}:
            return None
        column, row = (a, b) if a.axis == columns else (b, a)
        gap = least(lead + 1 + column.start - row.start)  # the least by which the column's value is greater
        is_clear = gap > 0 or (gap == 0 and op in (("<", ">=") if a is column else (">", "<=")))
        return np.bool_(_OPERATORS[op](*((1, 0) if a is column else (0, 1)))) if is_clear else None
