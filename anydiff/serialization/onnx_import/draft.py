"""A model that is being rewritten before it is built. The caller's model is never changed, nor are weights copied."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, get_args

from onnx import GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto, helper, numpy_helper

from anydiff.executors.interpreter import NDArray
from anydiff.ir import dtypes
from anydiff.ir.variable import Kind
from anydiff.serialization.onnx_common import (
    ELEMENT_TYPES,
    KIND_KEY,
    NIBBLE_TYPES,
    OWN_DOMAIN,
    all_nodes,
    defined_names,
    metadata_of,
    subgraphs,
)
from anydiff.serialization.onnx_import.reading import opset_of
from anydiff.serialization.onnx_import.tensors import Tensors
from anydiff.support.errors import FormatError

_FLOATS = {ELEMENT_TYPES[dtype] for dtype in dtypes.FLOATS}


@dataclass(frozen=True)
class Stored:
    """An initializer of the main graph, which is read only when it is needed. `kind` is None unless it is known."""

    element_type: int
    shape: tuple[int, ...]
    load: Callable[[], NDArray]
    kind: Kind | None = None
    is_ours: bool = False  # whether our own exporter noted the kind

    @classmethod
    def of(cls, array: NDArray, kind: Kind | None) -> Stored:
        return cls(ELEMENT_TYPES[array.dtype], array.shape, lambda: array, kind)

    @property
    def is_float(self) -> bool:
        return self.element_type in _FLOATS

    def changed(self, change: Callable[[NDArray], NDArray], **fields: Any) -> Stored:
        return replace(self, load=lambda: change(self.load()), **fields)


def declared_kind(tensor: Any) -> Kind | None:
    """What our own exporter noted."""
    kind: Any = metadata_of(tensor).get(KIND_KEY) if isinstance(tensor, TensorProto) else None
    is_valid = kind in get_args(Kind)[1:4] and (kind != "variable" or tensor.data_type in _FLOATS)
    return kind if is_valid else None


class Links:
    """What makes and what reads each name in one graph, as it was when this was made."""

    def __init__(self, graph: GraphProto) -> None:
        self.makers = {name: node for node in graph.node for name in node.output if name}
        self.readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in all_nodes(graph.node):
            for name in node.input:
                self.readers[name].append(node)

    def maker(self, name: str, *op_types: str) -> NodeProto | None:
        node = self.makers.get(name)
        return node if node is not None and node.op_type in op_types else None

    def only_reader(self, name: str, *op_types: str) -> NodeProto | None:
        readers = self.readers[name]
        return readers[0] if len(readers) == 1 and readers[0].op_type in op_types else None


class Draft:
    """`model` has no initializers in its main graph: they are in `stored`."""

    def __init__(self, model: ModelProto, tensors: Tensors) -> None:
        source, self.tensors = model.graph, tensors
        self.model = ModelProto(opset_import=model.opset_import, functions=model.functions)
        self.graph = self.model.graph
        for field in ("node", "input", "output", "value_info", "metadata_props"):
            getattr(self.graph, field).extend(getattr(source, field))
        self.producer = model.producer_name
        self.opset = opset_of(model.opset_import) or 0
        self.stored: dict[str, Stored] = {}
        only_dequantized = _only_dequantized(source)
        initializers: list[Any] = [*source.initializer, *source.sparse_initializer]
        for tensor in initializers:
            values = tensor.values if isinstance(tensor, SparseTensorProto) else tensor
            if values.name in self.stored:
                raise FormatError(f'there are two tensors named "{values.name}"')
            code = values.data_type
            read: Callable[[Any], NDArray] = tensors.array
            if code in NIBBLE_TYPES and values.name in only_dequantized and values is tensor:
                code, read = ELEMENT_TYPES[NIBBLE_TYPES[code]], tensors.nibbles
            load, kind = functools.partial(read, tensor), declared_kind(tensor)
            self.stored[values.name] = Stored(code, tuple(tensor.dims), load, kind, kind is not None)
        self._taken = set(self.stored).union(*map(defined_names, self.graphs()))
        self._prunable = self.names_read() - {""}

    def graphs(self) -> list[GraphProto]:
        """Each subgraph comes before the graph that holds it, so that their nodes can be replaced in this order."""
        return [*(graph for node in all_nodes(self.graph.node) for graph in subgraphs(node)), self.graph]

    def names_read(self) -> set[str]:
        read = {name for node in all_nodes(self.graph.node) for name in node.input}
        return read | {value.name for graph in self.graphs() for value in graph.output}

    def is_taken(self, name: str) -> bool:
        return name in self._taken

    def fresh(self, name: str) -> str:
        """`name` if it is free, and else one like it. It is then taken."""
        candidates = itertools.chain([name], (f"{name}:{number}" for number in itertools.count(1)))
        free = next(candidate for candidate in candidates if candidate not in self._taken)
        self._taken.add(free)
        return free

    def store(self, name: str, stored: Stored) -> str:
        name = self.fresh(name)
        self.stored[name] = stored
        self._prunable.add(name)
        return name

    def rename_stored(self, names: Mapping[str, str]) -> None:
        self._taken -= names.keys()
        self._prunable -= names.keys()
        moved = {old: self.stored.pop(old) for old in names}
        renamed = {old: self.store(names[old], stored) for old, stored in moved.items()}
        for node in all_nodes(self.graph.node):
            node.input[:] = [renamed.get(name, name) for name in node.input]

    def node(self, op_type: str, inputs: Iterable[str], name: str, **attributes: Any) -> NodeProto:
        """A node that is in no graph yet, whose output has a fresh name like `name`."""
        name = self.fresh(name)
        self._prunable.add(name)
        return helper.make_node(op_type, list(inputs), [name], **attributes)

    def prepend(self, op_type: str, inputs: Iterable[str], name: str, **attributes: Any) -> str:
        """Add a node that reads only stored values, or such nodes, to the main graph. Returns its output."""
        node = self.node(op_type, inputs, name, **attributes)
        self.graph.node.insert(0, node)
        return node.output[0]

    def literal(self, name: str, array: NDArray) -> str:
        """Numbers that are no part of the model's state."""
        return self.prepend("Literal", [], name, value=numpy_helper.from_array(array), domain=OWN_DOMAIN)

    def may_prune(self, names: Iterable[str]) -> None:
        self._prunable.update(names)

    def prune(self) -> None:
        """Drop what the rewrites left unread. What the file itself left unread stays."""
        inputs = {value.name for value in self.graph.input}
        while True:
            read, count = self.names_read(), 0
            for graph in self.graphs():
                for place in reversed(range(len(graph.node))):
                    outputs = graph.node[place].output
                    if read.isdisjoint(filter(None, outputs)) and not self._prunable.isdisjoint(outputs):
                        self._taken.difference_update(outputs if graph is self.graph else ())
                        del graph.node[place]
                        count += 1
            if not count:
                break
        for name in (self._prunable - read - inputs) & self.stored.keys():
            del self.stored[name]
            self._taken.discard(name)


def _only_dequantized(graph: GraphProto) -> set[str]:
    """The tensors that mean the same in a wider integer. Quantising to one would saturate otherwise."""
    names: dict[bool, set[str]] = defaultdict(set)
    for node in all_nodes(graph.node):
        names[node.op_type == "DequantizeLinear"].update(node.input)
    return names[True] - names[False]


def replace_nodes(graph: GraphProto, replacement: Callable[[NodeProto], list[NodeProto] | None]) -> None:
    """`replacement` gives None for a node that stays."""
    found = [(place, nodes) for place, node in enumerate(graph.node) if (nodes := replacement(node)) is not None]
    for place, nodes in reversed(found):
        del graph.node[place]
        for node in reversed(nodes):
            graph.node.insert(place, node)


def attributes_of(node: NodeProto) -> Mapping[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def input_at(node: NodeProto, place: int) -> str:
    """The empty name for one that is absent."""
    return node.input[place] if place < len(node.input) else ""
