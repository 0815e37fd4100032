"""Keeping only the rows that an embedding's gradient touches.

That gradient is an array of zeros as large as the table, with a few rows added in. Here the rows are summed in a small
array, whose first row stays zero, and whatever reads the gradient gathers from that. The values are the same.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from anydiff.executors.compiler import tensors as t
from anydiff.executors.compiler.algebra import Algebra
from anydiff.executors.compiler.extents import typical, typical_product
from anydiff.executors.compiler.target import Target
from anydiff.executors.compiler.tensors import Block, Tensor, View
from anydiff.ir import dtypes

_MIN_SPARSITY = 3  # the table's rows over the updates
_MIN_ROW, _LONG_ROW = 16, 64  # elements. Each row costs a look-up, so short ones pay only in a larger table


def compact_sparse_rows(block: Block, algebra: Algebra, target: Target) -> None:
    tensors = t.reachable(block)[0]
    readers, replacements = t.readers_of(tensors), {}
    for tensor in filter(_adds_rows, tensors):
        chain = [tensor]
        while _adds_rows((start := chain[0].operands[0]).base) and start.is_whole and len(readers[start.base]) == 1:
            chain.insert(0, start.base)
        touched = sum(typical(scatter.operands[1].size) for scatter in chain)
        share = min(typical_product(tensor.shape[1:]) / _LONG_ROW, 1)
        is_large = share * typical(tensor.size) * tensor.dtype.itemsize >= target.uncached_bytes
        is_fused = all(isinstance(reader, t.Map) and view.is_whole for reader, view in readers[tensor])
        if start.scalar is not None and is_large and is_fused and _MIN_SPARSITY * touched <= typical(tensor.size):
            algebra.scope, algebra.origin = block.scope, tensor.origin
            replacements[tensor] = algebra.as_tensor(_compacted(algebra, chain))
    if replacements:
        t.redirect(block, replacements)


def _adds_rows(tensor: Tensor) -> bool:
    if not isinstance(tensor, t.Scatter) or tensor.mode != "add" or tensor.index_axes != (0,):
        return False
    picks_rows = tensor.where.starts[0] == 0 and all(step[0] for step in tensor.where.axis_strides if step)
    return picks_rows and typical_product(tensor.shape[1:]) >= _MIN_ROW


def _compacted(algebra: Algebra, chain: Sequence[Tensor]) -> View:
    """The last scatter's result. Of the updates that meet in a row of it, the last lends its number to their sum."""
    (rows, *row), indices = chain[0].shape, [scatter.operands[2] for scatter in chain]
    moving = [[dim for dim, step in enumerate(index.axis_strides) if step] for index in indices]
    places, count = algebra.filled((rows,), 0, dtypes.int64), 1
    for index in map(View.select, indices, moving):
        numbers = algebra.combine("add", [algebra.iota(index.shape), algebra.number(count).broadcast(index.shape)])
        places, count = algebra.scatter(places, [index], numbers, "set"), count + index.size
    sums = chain[0].operands[0].select([]).broadcast((count, *row))
    for scatter, index, dims in zip(chain, indices, moving, strict=True):
        place = algebra.gather(places, [index.select(dims)]).spread(dims, index.shape)
        operands = sums, scatter.operands[1], place
        sums = algebra.fresh(dataclasses.replace(scatter, shape=sums.shape, operands=operands)).whole
    return algebra.gather(sums, [places])
