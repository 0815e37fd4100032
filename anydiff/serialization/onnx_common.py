"""What ONNX import and export agree on: dtypes, the opsets known, metadata keys, and walks over graphs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto

from anydiff.ir import ALL_DTYPES, DType
from anydiff.support.errors import FormatError, UnsupportedOpError

# A newer opset may change what an op means, so it is refused until the rules have been checked against it.
_CHECKED_OPSET = 29
NEWEST_OPSET = min(_CHECKED_OPSET, onnx.defs.onnx_opset_version())
UPGRADE_ADVICE = (
    f" (onnx {onnx.__version__} is installed; a newer one allows opsets up to {_CHECKED_OPSET})"
    if NEWEST_OPSET < _CHECKED_OPSET
    else ""
)
STANDARD_DOMAINS = ("", "ai.onnx")
MICROSOFT = "com.microsoft"
OWN_DOMAIN = "anydiff"  # of nodes that the importer makes for itself

KIND_KEY = "anydiff.kind"  # on an initializer
OP_KEY = "anydiff.op"  # on an Identity that stands for stop_gradient
FIXED_MODE_KEY = "anydiff.fixed_mode"  # on a dropout or a batch norm that does not follow sd.training
PADDING_KEY = "anydiff.padding_idx"  # on a Gather that is an embedding
GRAPH_KEY = "anydiff.graph"  # on a model: the graph that it was made from
DERIVATIVES_KEY = "anydiff.derivatives"  # on a model: the derivatives that plain ONNX cannot express

ELEMENT_TYPES: dict[DType, int] = {dtype: onnx.helper.np_dtype_to_tensor_dtype(dtype) for dtype in ALL_DTYPES}
_DTYPES = {code: dtype for dtype, code in ELEMENT_TYPES.items()}
NIBBLE_TYPES: dict[int, DType] = {TensorProto.INT4: np.dtype("int8"), TensorProto.UINT4: np.dtype("uint8")}


def dtype_of(code: int) -> DType:
    if code in _DTYPES:
        return _DTYPES[code]
    if code == TensorProto.UNDEFINED or code not in TensorProto.DataType.values():
        raise FormatError(f"{code} is not one of ONNX's element types")
    raise UnsupportedOpError(f"tensors of {TensorProto.DataType.Name(code).lower()} are not supported")


def type_name(dtype: DType) -> str:
    """As ops' schemas write it."""
    return f"tensor({TensorProto.DataType.Name(ELEMENT_TYPES[dtype]).lower()})"


def metadata_of(message: Any) -> dict[str, str]:
    return {entry.key: entry.value for entry in message.metadata_props}


def qualified_name(node: NodeProto) -> str:
    return node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [graph for a in node.attribute for graph in ([a.g] if a.HasField("g") else a.graphs)]


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """The nodes, each after those of its subgraphs."""
    for node in nodes:
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)
        yield node


def defined_names(graph: GraphProto) -> set[str]:
    names = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
    names.update(sparse.values.name for sparse in graph.sparse_initializer)
    return names.union(*(node.output for node in graph.node))


def names_read(node: NodeProto) -> list[str]:
    """The node's inputs, and what its subgraphs take from around it."""
    names = list(node.input)
    for graph in subgraphs(node):
        inner = defined_names(graph)
        read = [name for each in graph.node for name in names_read(each)] + [value.name for value in graph.output]
        names += [name for name in read if name not in inner]
    return [name for name in dict.fromkeys(names) if name]
