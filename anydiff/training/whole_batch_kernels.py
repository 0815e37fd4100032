"""Running a user's kernel op on the whole batch, on every rank. The graph cannot tell how it treats the examples."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from anydiff.executors.program import Instruction, Program
from anydiff.ir import dtypes
from anydiff.ir.node import Node, present, refill, symbols_in
from anydiff.ir.record import variant, with_lists
from anydiff.training.batch_dims import BatchDims


def is_users_kernel(instruction: Instruction) -> bool:
    return instruction.form is None and not instruction.node.spec.builtin


def kernels_keep_examples(batch: BatchDims, program: Program) -> bool:
    """Whether no user's kernel combines the examples into something without the batch's dim."""
    return all(
        all(batch.are_in(value.type.shape) for value in instruction.outputs)
        if is_users_kernel(instruction) and any(batch.are_in(value.type.shape) for value in instruction.inputs)
        else all(kernels_keep_examples(batch, body) for body in instruction.bodies)
        for instruction in program.instructions
    )


def on_whole_batch(
    node: Node, batch: BatchDims, summed: Callable[[Any, Any], Any], rank: int, ranks: int
) -> Node | None:
    """A node that gathers the ranks' shares, runs the kernel, and keeps its own share. None if that cannot be told.

    `summed` adds up the ranks' flat arrays.
    """
    inputs, outputs = ([_batch_axis(batch, v.shape) for v in group] for group in (node.inputs, node.outputs))
    # For each of the batch's sizes, an input that has it.
    holders = {symbols_in(node.inputs[n].shape[axis]): n for n, axis in enumerate(inputs) if axis is not None}
    sources = [
        None if at is None else holders.get(symbols_in(v.shape[at]))
        for v, at in zip(node.outputs, outputs, strict=True)
    ]
    if batch.are_in(tuple(node.attributes.values())) or sources.count(None) != outputs.count(None):
        return None
    kernel = node.spec.kernel
    assert kernel is not None

    def gathered(xp: Any, share: Any, axis: int) -> tuple[Any, int]:
        """And where this rank's share starts."""
        counts = summed(xp, (xp.arange(ranks, dtype=dtypes.int64) == rank) * share.shape[axis]).tolist()
        start, rows = sum(counts[:rank]), xp.moveaxis(share, axis, 0)
        whole = xp.zeros((sum(counts), *rows.shape[1:]), share.dtype if dtypes.is_float(share.dtype) else dtypes.int64)
        whole[start : start + counts[rank]] = rows[: counts[rank]]
        return xp.moveaxis(summed(xp, whole.ravel()).reshape(whole.shape), 0, axis).astype(share.dtype), start

    def run(xp: Any, **arguments: Any) -> Any:
        given = {port: arguments.pop(port) for port in node.arguments}
        shares = present({port: tuple(slot) if type(slot) is list else slot for port, slot in given.items()})
        wholes = [(x, 0) if axis is None else gathered(xp, x, axis) for x, axis in zip(shares, inputs, strict=True)]
        returned = kernel(xp, **with_lists(refill(node.arguments, (x for x, _ in wholes))), **arguments)

        def own(result: Any, axis: Any, source: Any) -> Any:
            if axis is None:
                return result
            (whole, start), along = wholes[source], inputs[source]
            scale = result.shape[axis] / max(whole.shape[along], 1)
            return xp.take(result, round(start * scale) + xp.arange(round(shares[source].shape[along] * scale)), axis)

        if not isinstance(returned, tuple | list):
            return own(returned, outputs[0], sources[0])
        return type(returned)(map(own, returned, outputs, sources))

    return dataclasses.replace(node, op=variant(node.op, kernel=run))


def _batch_axis(batch: BatchDims, shape: Sequence[Any]) -> int | None:
    return next(iter(batch.axes(tuple(shape))), None)
