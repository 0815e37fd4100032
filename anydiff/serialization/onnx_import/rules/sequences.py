"""Sequences and optionals. Inside a graph a sequence is a list, and an optional is its element or None."""

from __future__ import annotations

import itertools
from typing import Any

from anydiff.ir import Builder, Variable, shapes
from anydiff.ops.conversion import with_shape
from anydiff.serialization.onnx_import.table import OnnxNode, rule
from anydiff.support.errors import FormatError

_MAX_PIECES = 4096  # each is a node of its own


def _require_sequence(value: Any) -> list[Variable]:
    if not isinstance(value, list):
        raise FormatError("its first input is not a sequence")
    return value


def _place(node: OnnxNode, position: Variable | None, length: int, *, last: int) -> int:
    (place,) = (last,) if position is None else node.ints(position)
    if not -length <= place <= last:
        raise FormatError(f"the position {place} is outside a sequence of {length} tensors")
    return place + length if place < 0 else place


@rule("SequenceConstruct", "SequenceEmpty")
def construct(sd: Builder, node: OnnxNode, *tensors: Variable) -> list[Variable]:
    return list(tensors)


@rule("SequenceLength")
def length(sd: Builder, node: OnnxNode, sequence: Any) -> Variable:
    return sd.as_variable(len(_require_sequence(sequence)), "int64")


@rule("SequenceAt")
def at(sd: Builder, node: OnnxNode, sequence: Any, position: Variable) -> Variable:
    tensors = _require_sequence(sequence)
    if node.peek(position) is None and len({tensor.shape for tensor in tensors}) == 1:
        return sd.take(sd.stack(tensors), position.reshape(()), 0)
    return tensors[_place(node, position, len(tensors), last=len(tensors) - 1)]


@rule("SequenceInsert")
def insert(sd: Builder, node: OnnxNode, sequence: Any, tensor: Variable, position: Variable | None) -> list[Variable]:
    tensors = _require_sequence(sequence)
    place = _place(node, position, len(tensors), last=len(tensors))
    return [*tensors[:place], tensor, *tensors[place:]]


@rule("SequenceErase")
def erase(sd: Builder, node: OnnxNode, sequence: Any, position: Variable | None) -> list[Variable]:
    tensors = _require_sequence(sequence)
    place = _place(node, position, len(tensors), last=len(tensors) - 1)
    return tensors[:place] + tensors[place + 1 :]


@rule("SplitToSequence")
def split(sd: Builder, node: OnnxNode, x: Variable, sizes: Variable | None) -> list[Variable]:
    axis = shapes.as_axis(node["axis"], x.ndim)
    lengths: Any
    if sizes is not None and sizes.ndim:
        _require_few(node, node.ints(sd.size(sizes))[0])
        lengths = node.sizes(sizes)
        x = with_shape(sd, x, shapes.with_size(x.shape, axis, sum(lengths)), "the tensor that split adds up to")
    else:
        (total,), (step,) = node.ints(sd.size(x, axis)), (1,) if sizes is None else node.ints(sizes)
        shapes.require_range(step, "split", 1)
        _require_few(node, -(-total // step))
        lengths = [min(step, total - start) for start in range(0, total, step)]
    pieces = []
    for end, size in zip(itertools.accumulate(lengths), lengths, strict=True):
        piece = x[(*[slice(None)] * axis, slice(end - size, end))]
        pieces.append(with_shape(sd, piece, shapes.with_size(x.shape, axis, size), "a piece"))
    return pieces if sizes is not None or node["keepdims"] else [sd.squeeze(piece, axis) for piece in pieces]


def _require_few(node: OnnxNode, pieces: int) -> None:
    if pieces > _MAX_PIECES:
        node.refuse(f"{pieces:,} pieces, which is over {_MAX_PIECES:,},")


@rule("ConcatFromSequence")
def concat(sd: Builder, node: OnnxNode, sequence: Any) -> Variable:
    return (sd.stack if node["new_axis"] else sd.concat)(_require_sequence(sequence), node["axis"])


@rule("SequenceMap")
def each(sd: Builder, node: OnnxNode, first: Any, *others: Any) -> tuple[list[Variable], ...]:
    count = len(_require_sequence(first))
    columns = [other if isinstance(other, list) else [other] * count for other in others]
    if any(len(column) != count for column in columns):
        raise FormatError("its sequences differ in length")
    rows = [node.call(node["body"], inputs) for inputs in zip(first, *columns, strict=True)]
    return tuple([row[place] for row in rows] for place in range(len(node["body"].output)))


@rule("Optional")
def optional(sd: Builder, node: OnnxNode, element: Any) -> Any:
    return element


@rule("OptionalHasElement")
def has_element(sd: Builder, node: OnnxNode, element: Any) -> Variable:
    return sd.as_variable(element is not None)


@rule("OptionalGetElement")
def get_element(sd: Builder, node: OnnxNode, element: Any) -> Any:
    if element is None:
        raise FormatError("its input is empty")
    return element
