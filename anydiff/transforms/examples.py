"""Values under `vmap`, and what its rules may ask of the batcher that calls them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from anydiff.ir import Builder, Shape, Size, Variable, core
from anydiff.ir.dims import Symbol
from anydiff.ir.node import Function, Node


class Value(NamedTuple):
    """If it is mapped, the variable has one more axis, the first, for the examples. Otherwise they share it."""

    variable: Variable
    is_mapped: bool = False

    @property
    def shape(self) -> Shape:
        """That of one example."""
        return self.variable.shape[self.is_mapped :]


def aligned(value: Value, rank: int) -> Variable:
    """So that it broadcasts against examples of that rank."""
    x, missing = value.variable, rank - len(value.shape)
    return x.reshape((x.shape[0], *[1] * missing, *value.shape)) if value.is_mapped and missing else x


class Examples(ABC):
    def __init__(self, sd: Builder, size: Size) -> None:
        self.sd, self.size = sd, size
        # Sizes that stand for the longest of each example's own, with those.
        self.lengths: dict[Symbol, Variable] = {}

    @abstractmethod
    def call(self, function: Function, values: Sequence[Value]) -> list[Value]: ...

    @abstractmethod
    def attributes(self, node: Node) -> dict[str, Any]: ...

    @abstractmethod
    def shape_of(self, old: Variable) -> Shape:
        """That of one example."""

    @abstractmethod
    def node_like(self, node: Node, inputs: Sequence[Variable], key: Variable | None = None, **changes: Any) -> Node:
        """The same op on other inputs, with `changes` to its attributes."""

    def reapplied(self, node: Node, inputs: Sequence[Variable], **changes: Any) -> Sequence[Variable]:
        return self.node_like(node, inputs, **changes).outputs

    def spread(self, value: Value) -> Variable:
        """With the axis of examples."""
        return value.variable if value.is_mapped else self.sd.broadcast_to(value.variable, (self.size, *value.shape))

    def numbers(self, rank: int = 0) -> Variable:
        """Each example's, shaped to broadcast against examples of that rank."""
        return core(self.sd).ops.iota((self.size, *[1] * rank))

    def length_as_value(self, node: Node) -> Value:
        size = self.attributes(node)["size"]
        (symbol,) = size.symbols
        return Value(self.sd.as_variable(self.lengths[symbol] + (size - symbol.dim()), node.outputs[0].dtype), True)
