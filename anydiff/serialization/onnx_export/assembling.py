"""From written nodes to a `ModelProto`: dropping those that are not needed, naming, and placing the tensors."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from anydiff.executors.interpreter import NDArray
from anydiff.ir import Dim, DType, Size, dtypes
from anydiff.serialization.onnx_common import ELEMENT_TYPES, KIND_KEY
from anydiff.serialization.onnx_export.wires import Subgraph, Wire, Written
from anydiff.support.errors import ArgumentError
from anydiff.support.files import PathLike, as_path, raw_bytes, replacing

_MAX_BYTES = 2**31 - 2**20  # protobuf's limit, less room for the tensors' own fields
_MAX_INLINE_BYTES = 1024  # a larger constant is an initializer, and a larger initializer may be external
_EXTERNAL_ALIGNMENT = 4096  # so that runtimes can map the file


def _graphs(node: Written) -> list[Subgraph]:
    return [value for value in node.attributes.values() if isinstance(value, Subgraph)]


def needed_nodes(nodes: Sequence[Written], needed: set[Wire]) -> list[Written]:
    """The nodes that `needed` come from. It grows to hold every wire that they read."""
    kept = []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            kept.append(node)
            needed.update(filter(None, node.inputs))
            for graph in _graphs(node):
                needed.update(graph.outputs)
                graph.nodes = needed_nodes(graph.nodes, needed)
    return kept[::-1]


def walk(nodes: Iterable[Written]) -> Iterator[Written]:
    for node in nodes:
        yield node
        for graph in _graphs(node):
            yield from walk(graph.nodes)


def text(name: str) -> str:
    """ONNX holds UTF-8, which has no lone surrogates."""
    return name.encode(errors="backslashreplace").decode()


def _dim(size: Size) -> int | str | None:
    return size if not isinstance(size, Dim) else text(str(size)) if all(s.name for s in size.symbols) else None


class Assembler:
    """Without `has_float64`, what was written in that dtype becomes float32."""

    def __init__(self, names: Mapping[Wire, str], taken: Iterable[str], has_float64: bool) -> None:
        self._has_float64 = has_float64
        self._names, self._taken = dict(names), set(map(text, taken))
        chosen = set(names.values())
        for name in chosen:
            if text(name) != name and text(name) in chosen:
                raise ArgumentError(f"{name!r} and {text(name)!r} are one name in UTF-8; rename either")
        self.arrays: dict[str, tuple[NDArray, str]] = {}  # the initializers, with their kinds

    def name(self, wire: Wire | None, stem: str = "value") -> str:
        if wire is None:
            return ""
        if wire not in self._names:
            name = f"{stem}_{wire.number}"
            while name in self._taken:
                name += "_"
            self._names[wire] = name
        return text(self._names[wire])

    def value_info(self, wire: Wire) -> ValueInfoProto:
        code = ELEMENT_TYPES[self.in_file(wire.dtype)]
        return helper.make_tensor_value_info(self.name(wire), code, list(map(_dim, wire.shape)))

    def in_file(self, dtype: DType) -> DType:
        return dtypes.float32 if dtype == dtypes.float64 and not self._has_float64 else dtype

    @np.errstate(over="ignore")
    def _stored(self, array: NDArray) -> NDArray:
        return array.astype(self.in_file(array.dtype), copy=False)

    def add_initializer(self, name: str, array: NDArray, kind: str) -> None:
        self.arrays[text(name)] = self._stored(array), kind

    def graph(self, name: str, graph: Subgraph) -> GraphProto:
        inputs = list(map(self.value_info, graph.inputs))
        nodes = [proto for proto in map(self._node, graph.nodes) if proto is not None]
        return helper.make_graph(nodes, name, inputs, list(map(self.value_info, graph.outputs)))

    def _node(self, node: Written) -> NodeProto | None:
        outputs = [self.name(wire, node.op_type) for wire in node.outputs]
        if node.op_type == "Constant" and node.attributes["value"].nbytes > _MAX_INLINE_BYTES:
            self.add_initializer(outputs[0], node.attributes["value"], "constant")
            return None
        attributes = {key: self._attribute(f"{outputs[0]}/{key}", value) for key, value in node.attributes.items()}
        if node.op_type == "Cast":
            attributes["to"] = ELEMENT_TYPES[self.in_file(node.outputs[0].dtype)]
        proto = helper.make_node(node.op_type, list(map(self.name, node.inputs)), outputs, outputs[0], **attributes)
        for key, value in node.metadata.items():
            proto.metadata_props.add(key=key, value=value)
        return proto

    def _attribute(self, name: str, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            value = self._stored(value)
            tensor = TensorProto(raw_data=value.tobytes())
            _describe(tensor, value, "constant" if dtypes.is_float(value.dtype) and value.shape else None)
            return tensor
        return self.graph(name, value) if isinstance(value, Subgraph) else value

    def finish(self, model: ModelProto, path: PathLike | None, external_data: bool | None) -> None:
        """Add the initializers, and write the files."""
        is_large = model.ByteSize() + sum(array.nbytes for array, _ in self.arrays.values()) > _MAX_BYTES
        if is_large and (path is None or external_data is False):
            raise ArgumentError("a model of over 2 GB needs external data, and so a path")
        if external_data and path is None:
            raise ArgumentError("external data needs a path")
        with ExitStack() as files:
            file = None if path is None else files.enter_context(replacing(path))
            beside = None if path is None or not (is_large or external_data) else as_path(f"{as_path(path)}.data")
            data = None if beside is None else files.enter_context(replacing(beside))
            for name, (array, kind) in self.arrays.items():
                tensor = model.graph.initializer.add(name=name)
                _describe(tensor, array, kind)
                if beside is None or data is None or array.nbytes <= _MAX_INLINE_BYTES:
                    tensor.raw_data = array.tobytes()
                    continue
                data.write(bytes(-data.tell() % _EXTERNAL_ALIGNMENT))
                tensor.data_location = onnx.TensorProto.EXTERNAL
                for key, value in (("location", beside.name), ("offset", data.tell()), ("length", array.nbytes)):
                    tensor.external_data.add(key=key, value=str(value))
                data.write(raw_bytes(array))
            if file is not None:
                file.write(model.SerializeToString())
                file.flush()  # a full disk must show before the old data is replaced


def _describe(tensor: TensorProto, array: NDArray, kind: str | None) -> None:
    tensor.data_type = ELEMENT_TYPES[array.dtype]
    tensor.dims.extend(array.shape)
    if kind is not None:
        tensor.metadata_props.add(key=KIND_KEY, value=kind)
