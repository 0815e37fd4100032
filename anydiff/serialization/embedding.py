"""The graph that an ONNX file was made from, kept in that file's metadata.

Plain ONNX cannot say that a batch norm may train, that a derivative was replaced, or which nodes were one op with
a stable derivative. So an export carries its graph in our own format, without the weights, and an import uses
that for as long as the file's nodes are the ones that were written.
"""

from __future__ import annotations

import base64
import hashlib
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto

from anydiff.executors.interpreter import NDArray
from anydiff.ir import Variable
from anydiff.ir.node import upstream
from anydiff.runtime.graph import BaseGraph
from anydiff.serialization.onnx_common import DERIVATIVES_KEY, GRAPH_KEY, metadata_of
from anydiff.serialization.saving import empty_tensor, parse_graph, schema
from anydiff.serialization.saving.reading import read_graph
from anydiff.serialization.saving.user_ops import users_rules
from anydiff.serialization.saving.writing import GraphWriter
from anydiff.support.errors import FormatError, UnsupportedOpError
from anydiff.support.files import raw_bytes
from anydiff.support.source import warn

_MAX_BYTES = 2**30


def _digest(model: ModelProto, initializers: Sequence[str]) -> str:
    digest, graph = hashlib.sha256(repr(sorted(initializers)).encode()), model.graph
    parts: list[Any] = [*model.opset_import, *model.functions, *graph.input, *graph.output, *graph.node]
    for part in parts:
        digest.update(part.SerializeToString(deterministic=True))
    return digest.hexdigest()


def embed(model: ModelProto, sd: BaseGraph, outputs: Sequence[Variable], initializers: Mapping[str, NDArray]) -> None:
    try:
        writer = GraphWriter(sd, outputs)
    except UnsupportedOpError:  # a kernel op has an attribute that only its ONNX rule understands
        return
    names = {id(array): name for name, array in initializers.items()}
    for tensor, array in zip(writer.message.tensors, writer.arrays, strict=True):
        if id(array) in names:
            tensor.initializer = names[id(array)]
        else:
            tensor.data = bytes(raw_bytes(array))
    packed = base64.b64encode(zlib.compress(writer.message.SerializeToString(deterministic=True))).decode()
    model.metadata_props.add(key=GRAPH_KEY, value=f"{schema.VERSION} {_digest(model, list(initializers))} {packed}")


def note_derivatives(model: ModelProto, sd: BaseGraph, outputs: Sequence[Variable]) -> None:
    """List the users' derivative ops, so that an import which cannot restore them can say so."""
    names = sorted({rule.name for rule in users_rules(sd, upstream(outputs))})
    if names:
        model.metadata_props.add(key=DERIVATIVES_KEY, value=", ".join(names))


def restore(sd: BaseGraph, model: ModelProto, read_initializer: Any) -> bool:
    """Fill `sd` with the embedded graph and the file's weights. If that fails, `sd` is spoilt."""
    metadata, tensors = metadata_of(model), {tensor.name: tensor for tensor in model.graph.initializer}
    version, digest, packed = [*str(metadata.get(GRAPH_KEY, "")).split(" ", 2), "", ""][:3]
    if version in map(str, range(1, schema.VERSION + 1)) and digest == _digest(model, list(tensors)):
        try:
            message = parse_graph(zlib.decompressobj().decompress(base64.b64decode(packed), _MAX_BYTES))
            arrays = [_array(tensor, tensors, read_initializer) for tensor in message.tensors]
            read_graph(sd, message, arrays)
            return True
        except (FormatError, UnsupportedOpError, KeyError, ValueError, zlib.error):
            pass  # the nodes are the model. If the fault is in them or in the weights, importing them will find it.
    return False


def warn_of_lost_derivatives(model: ModelProto) -> None:
    lost = metadata_of(model).get(DERIVATIVES_KEY)
    if lost:
        warn(f"the file's own nodes are imported, so their derivatives take the place of {lost!s:.200}")


def _array(tensor: Any, initializers: Mapping[str, Any], read_initializer: Any) -> NDArray:
    if not tensor.initializer:
        array = empty_tensor(tensor, len(tensor.data), "a tensor")
        raw = np.frombuffer(tensor.data, np.uint8)
        array[...] = (raw != 0 if array.dtype.kind == "b" else raw.view(array.dtype)).reshape(array.shape)
        return array
    found = read_initializer(initializers[tensor.initializer])
    array = empty_tensor(tensor, found.nbytes, "a tensor")
    if (array.dtype, array.shape) != (found.dtype, found.shape):
        raise FormatError("an initializer has changed its type")
    array[...] = found
    return array
