"""`v[...]` and `v.at[...]`: NumPy's indexing, taken apart into slices and gathers."""

from __future__ import annotations

from typing import Any

import numpy as np

from anydiff.ir import (
    ArgumentError,
    Builder,
    Dim,
    DTypeError,
    Operand,
    Shape,
    ShapeError,
    Variable,
    core,
    dims,
    dtypes,
    function,
    operands,
    shapes,
)
from anydiff.ir.variable import is_literal, stored_array
from anydiff.ops.conversion import with_shape
from anydiff.ops.gathering import checked
from anydiff.ops.slicing import WHOLE, Span, fill_slice
from anydiff.support.errors import IndexRangeError

_COMBINE = {"add": "add", "mul": "multiply", "min": "minimum", "max": "maximum"}


class _Index:
    """An index applied in three stages: slice, reshape (to add and drop axes), and gather."""

    def __init__(self, sd: Builder, x: Variable, index: Any) -> None:
        items = [_as_item(sd, item) for item in (index if isinstance(index, tuple) else (index,))]
        advanced = any(isinstance(item, Variable) for item in items)
        picking = [place for place, item in enumerate(items) if isinstance(item, Variable | int | Dim)]
        self.spans: list[Span] = []
        self.arrays: dict[int, Variable] = {}  # by axis of the reshaped array
        sizes: list[dims.Size] = []
        for item in _without_ellipsis(items, x.ndim):
            axis = len(self.spans)
            if item is None:
                sizes.append(1)
            elif isinstance(item, slice):
                self.spans.append(_as_span(item))
                sizes.append(dims.slice_length(x.shape[axis], *self.spans[-1]))
            elif isinstance(item, int) and not advanced and isinstance(x.shape[axis], int):
                start = int(checked(np, np.asarray(item), x.shape[axis]))
                self.spans.append((start, start + 1, 1))
            else:
                covered = x.shape[axis : axis + _axes_used(item)]
                self.spans += [WHOLE] * len(covered)
                for array, size in zip(_index_arrays(sd, item, covered), covered or (1,), strict=True):
                    self.arrays[len(sizes)] = array
                    sizes.append(size)
        self.sliced: Shape = tuple(dims.slice_length(n, *span) for n, span in zip(x.shape, self.spans, strict=True))
        self.reshaped: Shape = tuple(sizes)
        self.order = [*self.arrays, *(axis for axis in range(len(sizes)) if axis not in self.arrays)]
        # NumPy leaves the indexed axes in place if nothing stands between their indices, else puts them first.
        together = bool(self.arrays) and picking[-1] - picking[0] == len(picking) - 1
        picked = shapes.broadcast_shapes(*(array.shape for array in self.arrays.values()))
        first = self.order[0] if together else 0
        self.moved = tuple(range(len(picked))), tuple(range(first, first + len(picked)))
        rest = [sizes[axis] for axis in self.order[len(self.arrays) :]]
        self.result: Shape = (*rest[:first], *picked, *rest[first:])

    @property
    def slices(self) -> bool:
        return any(span != WHOLE for span in self.spans)

    def before_gather(self, sd: Builder, x: Variable) -> Variable:
        x = core(sd).ops.strided_slice(x, self.spans) if self.slices else x
        return _transposed(x if x.shape == self.reshaped else x.reshape(self.reshaped), self.order)


def _as_item(sd: Builder, item: Any) -> Any:
    if item is None or item is Ellipsis or isinstance(item, slice | Dim):
        return item
    if shapes.is_int(item):
        if abs(int(item)) >= 2**63:
            raise IndexRangeError(f"index {item} is out of range for any axis")
        return int(item)
    array = sd.as_variable(item)
    if operands.is_python_data(item) and is_literal(array) and array.size == 0:
        return sd.as_variable(item, "int64")  # an empty list has no dtype of its own
    if dtypes.is_float(array.dtype):
        raise DTypeError(f"an index must be integer or bool, not {array.dtype}")
    return array


def _axes_used(item: Any) -> int:
    if isinstance(item, Variable) and item.dtype == dtypes.bool_:
        return item.ndim
    return int(item is not None and item is not Ellipsis)


def _without_ellipsis(items: list[Any], rank: int) -> list[Any]:
    spare = rank - sum(map(_axes_used, items))
    places = [place for place, item in enumerate(items) if item is Ellipsis]
    if len(places) > 1:
        raise ArgumentError("an index may hold only one ellipsis")
    if spare < 0:
        raise ShapeError(f"{rank - spare} indices are too many for rank {rank}")
    place = places[0] if places else len(items)
    return [*items[:place], *[slice(None)] * spare, *items[place + 1 :]]


def _as_span(item: slice) -> Span:
    parts = (item.start, item.stop, 1 if item.step is None else item.step)
    if not all(part is None or shapes.is_int(part) or isinstance(part, Dim) for part in parts):
        raise ArgumentError(
            f"a slice holds integers and dims, not {item}; for a computed start, write v[start + sd.arange(length)]"
        )
    if parts[2] == 0:
        raise ArgumentError("a slice's step must not be 0")
    return tuple(int(part) if shapes.is_int(part) else part for part in parts)  # type: ignore[return-value]


def _index_arrays(sd: Builder, item: Any, sizes: Shape) -> list[Variable]:
    array = sd.as_variable(item)
    if array.dtype == dtypes.bool_:
        mask = with_shape(sd, array, sizes, "the mask")
        if is_literal(array) and mask is array:  # then the result's size is known
            return [sd.as_variable(places) for places in np.nonzero(np.atleast_1d(stored_array(array)))]  # type: ignore[arg-type]
        return sd.nonzero(mask if sizes else mask.reshape(1))
    if is_literal(array) and isinstance(sizes[0], int):
        return [sd.as_variable(checked(np, stored_array(array), sizes[0]))]
    return [
        core(sd).ops.check_index(array, sizes[0]) if array.dtype == dtypes.uint64 else sd.as_variable(array, "int64")
    ]


def _transposed(x: Variable, order: Any) -> Variable:
    return x if list(order) == list(range(x.ndim)) else x.transpose(order)


@function("internal")
def getitem(sd: Builder, x: Operand, index: Any) -> Variable:
    """`x[index]`."""
    source = sd.as_variable(x)
    parsed = _Index(sd, source, index)
    y = parsed.before_gather(sd, source)
    if parsed.arrays:
        y = core(sd).ops.gather_at(y, list(parsed.arrays.values()))
        y = y if parsed.moved[0] == parsed.moved[1] else sd.moveaxis(y, *parsed.moved)
    return y


@function("internal")
def update_at(sd: Builder, x: Operand, index: Any, updates: Operand, mode: str) -> Variable:
    """`x.at[index].set(updates)`, and its kin."""
    target, new = operands.unify(sd, [x, updates])
    parsed = _Index(sd, target, index)
    while new.ndim > len(parsed.result) and new.shape[0] == 1:
        new = new.squeeze(0)
    new = new if new.shape == parsed.result else sd.broadcast_to(new, parsed.result)
    if parsed.arrays:
        new = new if parsed.moved[0] == parsed.moved[1] else sd.moveaxis(new, *reversed(parsed.moved))
        part = core(sd).ops.scatter_at(parsed.before_gather(sd, target), list(parsed.arrays.values()), new, mode)
        part = _transposed(part, np.argsort(parsed.order).tolist())
    elif mode == "set":
        part = new
    else:
        part = getattr(sd.math, _COMBINE[mode])(parsed.before_gather(sd, target), new)
    part = part if part.shape == parsed.sliced else part.reshape(parsed.sliced)
    return fill_slice(sd, target, part, target.shape, parsed.spans) if parsed.slices else part
