"""Finding sorts of which only a few results at one end are read, as in `top_k`."""

from __future__ import annotations

from anydiff.executors.compiler import tensors as t
from anydiff.executors.compiler.extents import least, most, typical
from anydiff.executors.compiler.tensors import Block

_MIN_LENGTH = 24  # a shorter row is sorted whole as quickly


def find_partial_sorts(block: Block) -> None:
    tensors = t.reachable(block)[0]
    for inner in (inner for tensor in tensors for inner in t.blocks_of(tensor)):
        find_partial_sorts(inner)
    for call in filter(_is_sort, tensors):
        assert isinstance(call, t.HostCall)
        (result,), (shape,), axis = call.results, call.shapes, call.instruction.node.attributes["axis"]
        readers = [(tensor, view) for tensor in tensors for view in tensor.operands if view.base is result]
        if typical(shape[axis]) < _MIN_LENGTH or any(
            isinstance(x, t.Gather) and x.operands[0] is view for x, view in readers
        ):
            continue
        reaches = [view.reach(t.long_dims(shape).index(axis)) for _, view in readers]
        first = max(most(high + 1) for _, high in reaches)
        last = max(most(shape[axis] - low) for low, _ in reaches)
        if min(first, last) <= least(shape[axis]) // 4:
            call.wanted = first if first <= last else -last


def _is_sort(tensor: t.Tensor) -> bool:
    node = tensor.instruction.node if isinstance(tensor, t.HostCall) else None
    return node is not None and node.spec.builtin and node.op.name == "stable_order"
