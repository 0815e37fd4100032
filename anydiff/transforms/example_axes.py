"""Following the examples' axis through a backward pass, to see whether they keep apart.

If they do, one ordinary pass gives a row of the Jacobian for every example at once. Where the pass would sum over the
examples, as for a weight's gradient, `PerExample` keeps the terms apart instead.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from anydiff.ir import Builder, Shape, Size, Variable, dims, forms
from anydiff.ir.node import Function, Node
from anydiff.ops.creation import positions_along
from anydiff.ops.slicing import WHOLE
from anydiff.transforms.batching import Batcher, can_be_inlined
from anydiff.transforms.examples import Value


class Rows(NamedTuple):
    """The examples lie along `axis`, which a reshape may have merged with sizes outside and inside them."""

    axis: int
    outer: Size = 1
    inner: Size = 1

    def moved(self, by: int) -> Rows:
        return self._replace(axis=self.axis + by)


AllRows: TypeAlias = Sequence[Rows | None]  # None for a value that does not depend on the seed


class MayMix(Exception):
    """It cannot be shown that the examples keep apart."""


class _Sums(MayMix):
    """A primitive sums over them."""


def rows_through(function: Function, given: AllRows, size: Size) -> list[Rows | None]:
    known = dict(zip(function.parameters, given, strict=True))
    for node in function.nodes:
        if any(rows := [known.get(x) for x in node.inputs]):
            known.update(zip(node.outputs, _rows_of(node, rows, size), strict=True))
    return [known.get(y) for y in function.results]


def _agreed(found: AllRows) -> Rows | None:
    distinct = {rows for rows in found if rows}
    if len(distinct) > 1:
        raise MayMix
    return next(iter(distinct), None)


def _rows_of(node: Node, given: AllRows, size: Size) -> AllRows:
    form = node.spec.traits.form
    if node.body is not None:
        return rows_through(node.body, given, size)
    if form == forms.Control("branch") and not given[0]:
        return [_agreed(pair) for pair in zip(*(rows_through(x, given[1:], size) for x in node.regions), strict=True)]
    if form == forms.Control("scan"):
        return _through_scan(node, given, size)
    if isinstance(form, forms.Barrier):
        return given[:1]
    if len(node.outputs) > 1 or isinstance(form, forms.Control):
        raise MayMix
    y, tracked = node.outputs[0], [(x, rows) for x, rows in zip(node.inputs, given, strict=True) if rows]
    found = _agreed([_through_primitive(node, given, x, rows, size) for x, rows in tracked])
    if found is None or y.shape[found.axis] != found.outer * size * found.inner:
        raise MayMix
    return [found]


def _through_scan(node: Node, given: AllRows, size: Size) -> AllRows:
    first, count = len(node.arguments["constants"]), len(node.arguments["init"])
    if any(rows and rows.axis == 0 for rows in given[first + count :]):
        raise MayMix
    carries, items = list(given[first : first + count]), [rows and rows.moved(-1) for rows in given[first + count :]]
    while True:
        results = rows_through(node.regions[0], [*given[:first], *carries, *items], size)
        before, carries = carries, list(map(_agreed, zip(carries, results, strict=False)))
        if carries == before:
            return [*carries, *(rows and rows.moved(1) for rows in [*results[count:], *carries])]


def _through_primitive(node: Node, given: AllRows, x: Variable, rows: Rows, size: Size) -> Rows | None:
    """None if the examples may mix."""
    form, attributes, y, axis = node.spec.traits.form, node.attributes, node.outputs[0], rows.axis
    from_the_end = rows.moved(y.ndim - x.ndim)
    if node.elementwise or (isinstance(form, forms.View) and "shape" in attributes):
        return from_the_end
    if isinstance(form, forms.Reshape):
        return _reshaped(x.shape, y.shape, rows, size)
    if "axes" in attributes and isinstance(form, forms.View):
        return rows._replace(axis=attributes["axes"].index(axis))
    if isinstance(form, forms.View | forms.Place) and "spans" in attributes:
        return _required(attributes["spans"][axis] == WHOLE, rows)
    if isinstance(form, forms.Place | forms.Cumulative):
        return _required(axis != attributes["axis"], rows)
    if isinstance(form, forms.View | forms.OverlapAdd):
        return _required(axis < min(x.ndim, y.ndim) - len(attributes["stride"]), rows)
    if isinstance(form, forms.Reduce):
        reduced = form.axes(x.shape, **attributes)
        if axis in reduced:
            raise _Sums
        return (
            from_the_end if "shape" in attributes or y.ndim == x.ndim else rows.moved(-sum(a < axis for a in reduced))
        )
    if sum(map(bool, given)) > 1 and not isinstance(form, forms.Scatter):
        raise MayMix
    if isinstance(form, forms.MatMul):
        return _multiplied(node, 0 if given[0] else 1, rows)
    if isinstance(form, forms.Convolution) and axis == 0:
        if form.result == "weight":
            raise _Sums
        return _required(bool(given[0]), rows)
    if isinstance(form, forms.Gather | forms.Scatter):
        indexed = len(node.arguments["indices"])
        if x is node.inputs[0] and not any(given[1 : 1 + indexed]):
            return _required(axis >= indexed, from_the_end)
        if x is node.inputs[-1] and isinstance(form, forms.Scatter) and not any(given[1:-1]):
            if from_the_end.axis < indexed and attributes["mode"] == "add" and not given[0]:
                raise _Sums
            return _required(from_the_end.axis >= indexed, from_the_end)
    is_solve = node.spec.builtin and node.op.name in ("solve", "triangular_solve") and not given[0]
    return _required(is_solve and x.ndim > 1 and axis != x.ndim - 2, from_the_end)


def _required(holds: bool, rows: Rows) -> Rows:
    if not holds:
        raise MayMix
    return rows


def _reshaped(old: Shape, new: Shape, rows: Rows, size: Size) -> Rows:
    before, after = dims.product(old[: rows.axis]) * rows.outer, dims.product(old[rows.axis + 1 :]) * rows.inner
    for axis, length in enumerate(new if 0 not in new else ()):
        leading, trailing = dims.product(new[:axis]), dims.product(new[axis + 1 :])
        outer, inner = before // leading, after // trailing
        if (outer * leading, inner * trailing, outer * size * inner) == (before, after, length):
            return Rows(axis, outer, inner)
    raise MayMix


def _multiplied(node: Node, side: int, rows: Rows) -> Rows:
    x, other, y = node.inputs[side], node.inputs[1 - side], node.outputs[0]
    is_transposed = node.attributes[("trans_a", "trans_b")[side]]
    if x.ndim == 1 or rows.axis == x.ndim - 1 - (side != is_transposed):
        raise _Sums
    if rows.axis < x.ndim - 2:
        return rows.moved(y.ndim + (other.ndim == 1) - x.ndim)
    return rows._replace(axis=y.ndim - 1 - (side == 0 and other.ndim > 1))


class PerExample(Batcher):
    """Copies a backward pass. A value with `rows` is left as it is, and one that sums over them becomes mapped."""

    def __init__(self, sd: Builder, size: Size, seed: Variable, is_small: Callable[[Size], bool]) -> None:
        """An example's term that is not small holds all of the examples again, so this way would gain nothing."""
        super().__init__(sd, size)
        self.rows, self._is_small = {seed: Rows(0)}, is_small

    def apply(self, node: Node, values: Sequence[Value]) -> list[Value]:
        given, inputs = [self.rows.get(value.variable) for value in values], [value.variable for value in values]
        if not any(given):
            return super().apply(node, values)
        try:
            if any(value.is_mapped for value in values):
                raise MayMix
            found = _rows_of(node, given, self.size)
        except MayMix as reason:
            if node.body is not None and can_be_inlined(self.sd, node):
                return self.call(node.body, values)
            if not isinstance(reason, _Sums) or node.body is not None or node.regions:
                raise MayMix from None
            return self.primitive(node, self._terms(node, inputs, given))
        outputs = self.copied(node, inputs)
        self.rows.update((y, rows) for y, rows in zip(outputs, found, strict=True) if rows)
        return list(map(Value, outputs))

    def primitive(self, node: Node, values: Sequence[Value]) -> list[Value]:
        if not all(self._is_small(y.size) for y in node.outputs):
            raise MayMix
        return super().primitive(node, values)

    def dense(self, value: Value) -> Variable:
        """With a first axis for the examples, of which each has zeros in the others' rows."""
        x, rows = value.variable, self.rows.get(value.variable)
        if rows is None:
            return self.spread(value)
        owners = positions_along(self.sd, x.shape[rows.axis], rows.axis, x.ndim) // rows.inner % self.size
        return self.sd.where(owners == self.numbers(x.ndim), x, 0)

    def _terms(self, node: Node, inputs: Sequence[Variable], given: AllRows) -> list[Value]:
        """The operands of a sum over the examples, with each example's part apart."""
        form, rows = node.spec.traits.form, _agreed(given)
        assert rows is not None
        axes: list[int | None] = [rows.axis if own else None for own in given]
        if isinstance(form, forms.MatMul):
            flags = node.attributes["trans_a"], not node.attributes["trans_b"]
            axes = [max(x.ndim - 1 - flag, 0) for x, flag in zip(inputs, flags, strict=True)]
        elif isinstance(form, forms.Convolution):
            axes = [0, 0]
        elif isinstance(form, forms.Scatter):
            trailing = inputs[-1].ndim - rows.axis - (inputs[0].ndim - len(inputs) + 2)
            places = ((x, x.ndim - trailing) for x in inputs[1:-1])
            axes[1:-1] = [axis if axis >= 0 and x.shape[axis] != 1 else None for x, axis in places]
        return [
            Value(x) if n is None else self._apart(x, rows._replace(axis=n)) for x, n in zip(inputs, axes, strict=True)
        ]

    def _apart(self, x: Variable, rows: Rows) -> Value:
        before, after = x.shape[: rows.axis], x.shape[rows.axis + 1 :]
        split = self.sd.moveaxis(x.reshape((*before, rows.outer, self.size, rows.inner, *after)), rows.axis + 1, 0)
        return Value(split.reshape((self.size, *before, rows.outer * rows.inner, *after)), True)
