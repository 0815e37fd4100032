"""Which stored values stand for matrices: float ones for themselves, and quantised ones for what they decode to."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from anydiff.ir import Variable, dtypes
from anydiff.ir.node import Node
from anydiff.ir.variable import has_value, producer
from anydiff.runtime.storage import require_stored

_MOVES = ("transpose", "cast", "identity", "ensure_shape", "strided_slice")


def is_matrix(variable: Variable) -> bool:
    sizes = variable.shape
    return len(sizes) == 2 and dtypes.is_float(variable.dtype) and all(isinstance(n, int) and n for n in sizes)


def decoded_matrices(nodes: Sequence[Node], adapters: Collection[Variable]) -> dict[Variable, list[Variable]]:
    """For each stored array of bytes, the float matrices that are made mostly of it, and that then meet other data."""
    sources: dict[Variable, Variable | None] = {}  # of what is computed from stored values alone: the largest of those
    found: dict[Variable, dict[Variable, None]] = {}

    def is_fixed(variable: Variable) -> bool:
        return variable in sources or (has_value(variable) and variable not in adapters)

    for node in nodes:
        if all(map(is_fixed, node.inputs)):
            stored = (source for source in (sources.get(v, v) for v in node.inputs) if source is not None)
            sources.update(dict.fromkeys(node.outputs, max(stored, key=_size, default=None)))
            continue
        for variable in filter(is_matrix, node.inputs):
            source = sources.get(variable)
            if source is not None and source.dtype.name in ("int8", "uint8"):
                found.setdefault(source, {})[_unmoved(variable)] = None
    return {source: list(matrices) for source, matrices in found.items()}


def _size(variable: Variable) -> int:
    return math.prod(require_stored(variable).shape)


def _unmoved(matrix: Variable) -> Variable:
    """Back through views, so that a matrix which is used in two layouts is one."""
    while (node := producer(matrix)) is not None and node.op.name in _MOVES and is_matrix(node.inputs[0]):
        matrix = node.inputs[0]
    return matrix
