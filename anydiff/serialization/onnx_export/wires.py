"""An ONNX graph while it is written: its values, and its nodes so far."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from anydiff.executors.interpreter import NDArray
from anydiff.ir import DType, DTypeLike, Shape
from anydiff.ir.attributes import freeze, key_of
from anydiff.ir.dims import Symbol
from anydiff.ir.node import Node
from anydiff.ir.types import TensorType

_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")  # two of these are never the same value


@dataclass(frozen=True)
class Wire:
    """A value in the ONNX graph. A rule's inputs have their shapes, and what the rule makes has none."""

    number: int
    dtype: DType = field(compare=False)
    shape: Shape = field(default=None, compare=False)  # type: ignore[arg-type]

    @property
    def ndim(self) -> int:
        return len(self.shape)


class Words(NamedTuple):
    """The two int32 halves of a 64-bit integer: see `words.py`."""

    low: Wire
    high: Wire
    bits: int = 64  # the number is below 2 ** bits


@dataclass(eq=False)
class Written:
    """One node. `fault` is for one that stands for what cannot be written, which matters only if it is needed."""

    op_type: str
    inputs: Sequence[Wire | None]
    outputs: Sequence[Wire]
    attributes: dict[str, Any]
    metadata: dict[str, str] = field(default_factory=dict)
    fault: str | None = None


@dataclass(eq=False)
class Subgraph:
    inputs: Sequence[Wire]
    nodes: Sequence[Written]
    outputs: Sequence[Wire]


class Draft:
    """The main graph, or a subgraph that may use the values of its `outer` one."""

    def __init__(self, opset: int, training: bool, outer: Draft | None = None) -> None:
        self.opset, self.training = opset, training
        self.root: Draft = outer.root if outer else self
        self.nodes: list[Written] = []
        self._numbers: Iterator[int] = outer._numbers if outer else itertools.count()
        self.values: dict[Wire, NDArray] = outer.values if outer else {}
        self.constants: dict[Hashable, Wire] = {}  # each graph has its own, where shape inference can see them
        self.made: ChainMap[Hashable, Any] = outer.made.new_child() if outer else ChainMap()
        self.size_sources: dict[Symbol, tuple[Wire, int]] = outer.size_sources if outer else {}
        self.words: ChainMap[Wire, Words] = outer.words.new_child() if outer else ChainMap()
        # Only the root's count: see `precision.py`.
        self.own_nodes: set[Node] = set()
        self.has_float64 = False

    def wire(self, type_: TensorType) -> Wire:
        return Wire(next(self._numbers), *type_)

    def add(
        self, op_type: str, inputs: Sequence[Wire | None], results: Sequence[DType], attributes: dict[str, Any]
    ) -> list[Wire]:
        key = (op_type, *inputs, len(results), key_of(freeze(op_type, attributes)))
        if key not in self.made or op_type.startswith(_RANDOM):
            self.made[key] = [Wire(next(self._numbers), dtype) for dtype in results]
            self.nodes.append(Written(op_type, inputs, self.made[key], attributes))
        made: list[Wire] = self.made[key]
        return made

    def add_typed(self, node: Written, types: Sequence[TensorType]) -> list[Wire]:
        """Add a node as it is, with new outputs."""
        node.outputs = outputs = list(map(self.wire, types))
        self.nodes.append(node)
        return outputs

    def close(self, inputs: Sequence[Wire], outputs: Sequence[Wire]) -> Subgraph:
        """A subgraph's outputs must be its own, and distinct."""
        copies = [self.add_typed(Written("Identity", [y], (), {}), [TensorType(y.dtype, y.shape)])[0] for y in outputs]
        return Subgraph(inputs, self.nodes, copies)


class Writes(Protocol):
    """What sizes need of a `Writer`, which needs them in turn."""

    _draft: Draft

    def __init__(self, draft: Draft) -> None: ...
    def op(self, op_type: str, *inputs: Any, **attributes: Any) -> Wire: ...
    def constant(self, value: Any, dtype: DTypeLike | None = None) -> Wire: ...
    def cast(self, x: Wire, dtype: DTypeLike) -> Wire: ...


def draft_of(onnx: Writes) -> Draft:
    return onnx._draft
