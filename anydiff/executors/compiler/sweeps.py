"""Describing one fused kernel."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence

from anydiff.executors.compiler import tensors as t
from anydiff.executors.compiler.plan import Compute, Load, Offsets, Store, Strided, Sweep
from anydiff.executors.compiler.strides import coalesce, with_long_inner_dim
from anydiff.executors.compiler.tensors import Tensor, View
from anydiff.executors.program import Step


class SweepBuilder:
    """Collects a kernel's values. A tensor that is `in_memory` is loaded, and any other is computed."""

    def __init__(self, locate: Callable[[View], Strided], in_memory: Container[Tensor]) -> None:
        self._locate, self._in_memory = locate, in_memory
        self._numbers: dict[object, int] = {}
        self._values: list[Load | Compute] = []
        self._origins: dict[Step, None] = {}
        self._stores: list[Store] = []
        self._writes: list[Strided] = []
        self.reads: list[Strided] = []

    def _number(self, value: Load | Compute) -> int:
        self._values.append(value)
        return len(self._values) - 1

    def load(self, place: Strided, offsets: Offsets = ()) -> int:
        if (place, offsets) not in self._numbers:
            self.reads.append(place)
            self._numbers[place, offsets] = self._number(Load(len(self.reads) - 1, offsets, place.dtype))
        return self._numbers[place, offsets]

    def value(self, view: View) -> int:
        tensor = view.base
        if tensor in self._in_memory:
            return self.load(self._locate(view))
        if tensor not in self._numbers:
            self.note(tensor)
            if isinstance(tensor, t.Lookup):
                table, *indices = tensor.operands
                strides = self._locate(table._replace(shape=(2,) * len(indices), walks=tensor.walks)).strides
                offsets = tuple(zip(map(self.value, indices), strides, strict=True))
                self._numbers[tensor] = self.load(self._locate(table), offsets)
            else:
                assert isinstance(tensor, t.Map)
                operands = tuple(map(self.value, tensor.operands))
                self._numbers[tensor] = self._number(Compute(tensor.expression, operands, tensor.dtype))
        return self._numbers[tensor]

    def note(self, tensor: Tensor) -> None:
        if tensor.origin is not None:
            self._origins[tensor.origin] = None

    def store(self, place: Strided, store: Store) -> None:
        self._writes.append(place)
        self._stores.append(store)

    def finish(self, order: Sequence[int], reduced: Container[int] = (), *, scatters: bool = False) -> Sweep:
        flags = [dim in reduced for dim in order]
        places, kept = coalesce(_in_order(self.reads + self._writes, order), flags)
        order = range(len(kept)) if scatters else with_long_inner_dim(places)
        places, count = _in_order(places, order), len(self.reads)
        return Sweep(
            list(self._origins),
            places[:count],
            places[count:],
            places[0].shape,
            tuple(flags[kept[dim]] for dim in order),
            self._values,
            self._stores,
            scatters,
        )


def _in_order(places: list[Strided], order: Sequence[int]) -> list[Strided]:
    return places if list(order) == sorted(order) else [place.select(order) for place in places]


def copy(source: Strided, target: Strided, order: Sequence[int], owner: Tensor) -> Sweep:
    builder = SweepBuilder(lambda view: source, ())
    builder.note(owner)
    builder.store(target, Store(builder.load(source)))
    return builder.finish(order)
