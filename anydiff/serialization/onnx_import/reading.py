"""Parsing a model, and refusing one whose structure is broken before any of it is built."""

from __future__ import annotations

import graphlib
import heapq
import os
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, NodeProto

from anydiff.serialization.onnx_common import (
    NEWEST_OPSET,
    STANDARD_DOMAINS,
    UPGRADE_ADVICE,
    all_nodes,
    defined_names,
    names_read,
    subgraphs,
)
from anydiff.support.errors import ArgumentError, FormatError
from anydiff.support.files import MAGIC, open_to_read

MAX_NESTING = 24  # of subgraphs and of function calls
# What Python and NumPy raise when they are given attributes or operands that make no sense.
NONSENSE = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, MemoryError)
_MAX_INLINED_BYTES = 2**28
_MAX_INLINED_NODES = 1_000_000


def read_model(source: Any) -> tuple[ModelProto, Path | None]:
    """The model, and its path if it came from one."""
    if isinstance(source, ModelProto):
        return source, None
    path = None
    if isinstance(source, str | os.PathLike):
        path = Path(source).absolute()
        with open_to_read(source) as file:
            if os.fstat(file.fileno()).st_size >= 2**31:
                raise FormatError("it is over 2 GB, which no ONNX file is; larger weights go in external data")
            source = file.read()
    elif hasattr(source, "read"):
        source = source.read()
    if not isinstance(source, bytes | bytearray | memoryview):
        raise ArgumentError(f"expected a path, bytes or an onnx.ModelProto, not {source!r:.60}")
    data = bytes(source)
    if data.startswith(MAGIC):
        raise FormatError("it is in anydiff's own format, not ONNX; open it with ad.load")
    if data.startswith(b"version https://git-lfs"):
        raise FormatError("it is a Git LFS pointer, not the model itself")
    try:
        return ModelProto.FromString(data), path
    except (DecodeError, RecursionError) as error:
        if any(word in str(error).lower() for word in ("depth", "recursion")):
            raise FormatError("it is nested too deeply") from None
        raise FormatError("it is truncated or corrupt, or is not an ONNX file") from None


def opset_of(imports: Sequence[Any]) -> int | None:
    return max((entry.version for entry in imports if entry.domain in STANDARD_DOMAINS), default=None)


def check_structure(model: ModelProto) -> None:
    if not model.HasField("graph") or not model.opset_import:
        missing = "opset" if model.HasField("graph") else "graph"
        raise FormatError(f"it has no {missing}: it is truncated or empty, or is not an ONNX file")
    if model.ir_version > onnx.IR_VERSION:
        raise FormatError(
            f"it is too new: its IR version is {model.ir_version}, and the newest is {onnx.IR_VERSION}{UPGRADE_ADVICE}"
        )
    opset = opset_of(model.opset_import)
    if opset is not None and opset > NEWEST_OPSET:
        raise FormatError(
            f"it is too new: its opset is {opset}, and the newest that is known is {NEWEST_OPSET}{UPGRADE_ADVICE}"
        )
    _check_depth([model.graph, *model.functions])


def _check_depth(bodies: list[Any]) -> None:
    for _ in range(MAX_NESTING + 1):
        for body in bodies:  # protobuf hands over text that is not UTF-8 as bytes
            names = [name for node in body.node for name in (node.op_type, node.domain, *node.input, *node.output)]
            names += defined_names(body) if isinstance(body, GraphProto) else ()
            for name in (name for name in names if not isinstance(name, str)):
                raise FormatError(f"it is corrupt: the name {name!r:.60} is not UTF-8")
        bodies = [graph for body in bodies for node in body.node for graph in subgraphs(node)]
    if bodies:
        raise FormatError(f"it is nested too deeply: over {MAX_NESTING} subgraphs lie one inside another")


def function_key(message: Any) -> tuple[str, str, str]:
    """Equal for a local function and the nodes that call it."""
    return message.domain, message.op_type if isinstance(message, NodeProto) else message.name, message.overload


def with_functions_inlined(model: ModelProto) -> ModelProto:
    """Weights are told from constants by what reads them, which may be inside a function."""
    if not model.functions:
        return model
    bodies = {function_key(function): function for function in model.functions}
    calls = {key: [k for k in map(function_key, all_nodes(f.node)) if k in bodies] for key, f in bodies.items()}
    costs: dict[Any, tuple[int, int, int]] = {}  # depth, nodes and bytes, once inlined

    def cost(callees: list[Any], nodes: int, size: int) -> tuple[int, int, int]:
        depths, counts, sizes = zip((0, nodes, size), *(costs[key] for key in callees), strict=True)
        return max(depths) + 1, sum(counts), sum(sizes)

    try:
        for key in graphlib.TopologicalSorter(calls).static_order():
            costs[key] = cost(calls[key], len(list(all_nodes(bodies[key].node))), bodies[key].ByteSize())
    except graphlib.CycleError as error:
        raise FormatError(f'its functions are cyclic: "{error.args[1][0][1]}" calls itself') from None
    depth, nodes, size = cost([k for k in map(function_key, all_nodes(model.graph.node)) if k in bodies], 0, 0)
    if depth > MAX_NESTING:
        raise FormatError(f"it is nested too deeply: over {MAX_NESTING} functions call one another")
    if nodes > _MAX_INLINED_NODES or size > _MAX_INLINED_BYTES + sum(f.ByteSize() for f in model.functions):
        raise FormatError(f"its functions expand too far: to {nodes:,} nodes, of {size:,} bytes")
    try:
        inlined: ModelProto = onnx.inliner.inline_local_functions(_with_default_attributes(model, bodies))
    except Exception as error:  # the C++ side raises several kinds
        raise FormatError(f"its functions cannot be expanded: {error}") from None
    _check_depth([inlined.graph])
    return inlined


def _with_default_attributes(model: ModelProto, functions: dict[Any, Any]) -> ModelProto:
    """ONNX's inliner drops an attribute that a call leaves to the function's default."""
    if not any(function.attribute_proto for function in functions.values()):
        return model
    copy = ModelProto()
    copy.CopyFrom(model)
    for node in all_nodes([*copy.graph.node, *(node for function in copy.functions for node in function.node)]):
        if function_key(node) in functions:
            given = {attribute.name for attribute in node.attribute}
            node.attribute.extend(a for a in functions[function_key(node)].attribute_proto if a.name not in given)
    return copy


def in_order(nodes: Sequence[NodeProto], outer: Container[str]) -> list[NodeProto]:
    """The nodes in the file's order, except that each comes after those that it reads from."""
    makers: dict[str, int] = {}
    for place, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in makers:
                raise FormatError(f'"{name}" is made by two nodes')
            makers[name] = place
    sorter: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
    for place, node in enumerate(nodes):
        read = names_read(node)
        for name in (name for name in read if name not in makers and name not in outer):
            raise FormatError(f'{describe(node)} reads "{name}", which nothing makes')
        sorter.add(place, *(makers[name] for name in read if name in makers))
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        raise FormatError(f"the graph is cyclic: {describe(nodes[error.args[1][0]])} depends on itself") from None
    ordered, ready = [], list[int]()
    while sorter.is_active():
        for place in sorter.get_ready():
            heapq.heappush(ready, place)
        ordered.append(heapq.heappop(ready))
        sorter.done(ordered[-1])
    return [nodes[place] for place in ordered]


def describe(node: NodeProto) -> str:
    return f'{node.op_type} "{node.name or next(iter(node.output), "")}"'
