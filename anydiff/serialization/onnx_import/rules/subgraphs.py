"""What branches and loops share: the shapes of a subgraph's outputs, a body that is built once, and unrolling."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from onnx import GraphProto, ValueInfoProto

from anydiff.ir import Builder, Size, Variable, core, trees
from anydiff.ir.cloning import call
from anydiff.ir.tracing import Region
from anydiff.ir.variable import type_of
from anydiff.ops.conversion import with_shape
from anydiff.serialization.onnx_common import dtype_of
from anydiff.serialization.onnx_import.table import OnnxNode
from anydiff.support.errors import FormatError

# For all the loops of a model together, since those that lie one inside another multiply.
MAX_UNROLLED_TRIPS = 1024


def count_unrolled_trip(sd: Builder, node: OnnxNode) -> None:
    core(sd).unrolled_trips += 1
    require_few_trips(node, core(sd).unrolled_trips)


def require_few_trips(node: OnnxNode, trips: int) -> None:
    if trips > MAX_UNROLLED_TRIPS:
        node.refuse(f"shapes that change from trip to trip, for over {MAX_UNROLLED_TRIPS:,} trips in the model,")


def _declared_sizes(declared: ValueInfoProto, value: Any) -> list[int | str | None] | None:
    """A number, a name or None for each axis, if the declaration fits the value's rank."""
    tensor = declared.type.tensor_type
    if not isinstance(value, Variable) or len(tensor.shape.dim) != value.ndim:
        return None
    return [dim.dim_value if dim.dim_value > 0 else dim.dim_param.strip("?") or None for dim in tensor.shape.dim]


def call_as_declared(node: OnnxNode, graph: GraphProto, inputs: Sequence[Any]) -> list[Any]:
    """`node.call`, where a size that could not be worked out is the one that the subgraph declares, if it does.

    That is a number, or a name that one of its inputs has too. It is checked when the graph runs.
    """
    named: dict[Any, Size] = {}
    for declared, value in zip(graph.input, inputs, strict=False):
        for axis, name in enumerate(_declared_sizes(declared, value) or ()):
            named.setdefault(name, value.shape[axis])
    results = node.call(graph, inputs)
    for place, (declared, result) in enumerate(zip(graph.output, results, strict=True)):
        sizes = _declared_sizes(declared, result)
        if sizes:
            shape = tuple(
                found
                if size is None or not _is_from_data(result, found)
                else size
                if isinstance(size, int)
                else named.get(size, found)
                for size, found in zip(sizes, result.shape, strict=True)
            )
            results[place] = with_shape(result.graph, result, shape, f'the output "{declared.name}"')
    return results


def _is_from_data(result: Variable, size: Size) -> bool:
    """Whether the size is found in the body that is being built."""
    return not isinstance(size, int) and not size.symbols.isdisjoint(core(result.graph).frame.size_sources)


def stacked(sd: Builder, graph: GraphProto, trips: Sequence[Sequence[Variable]], first: int) -> list[Variable]:
    """Each of the outputs from `first` on, from all the trips of an unrolled loop."""
    if trips:
        return [sd.stack(column) for column in zip(*trips, strict=True)]
    tensors = [declared.type.tensor_type for declared in graph.output[first:]]
    if not all(tensor.elem_type for tensor in tensors):
        raise FormatError("it makes no trips, and its body does not declare the types of its outputs")
    return [sd.zeros((0, *(max(dim.dim_value, 0) for dim in t.shape.dim)), dtype_of(t.elem_type)) for t in tensors]


class Body:
    """`build`, traced once on stand-ins for `like`, so that its results can be looked at before it is used."""

    def __init__(self, sd: Builder, build: Callable[..., Any], *like: Any) -> None:
        self._sd, region = sd, Region(sd)
        parameters = [region.parameter(f"input {place}", type_of(x)) for place, x in enumerate(trees.leaves(like))]
        with region.open():
            self.results = build(*trees.rebuild(like, parameters))
        self._captured = region.returns(trees.leaves(self.results))
        self._function = region.close([*self._captured, *parameters, *([region.key] if region.key is not None else [])])
        self._key = core(sd).fresh_key() if region.key is not None else None

    def can_leave(self, result: Variable) -> bool:
        """Whether its shape is known outside the body."""
        return type_of(result).symbols.isdisjoint(self._function.new_symbols)

    def __call__(self, trip: Variable, *others: Any) -> Any:
        """Its draws depend on `trip`, the first input, alone. So a second pass sees the same ones."""
        sd = self._sd
        keys = [] if self._key is None else [core(sd).ops.random_bits(self._key, trip.astype("uint64"))]
        results = call(sd, self._function, [*self._captured, trip, *trees.leaves(others), *keys])
        return trees.rebuild(self.results, results)
