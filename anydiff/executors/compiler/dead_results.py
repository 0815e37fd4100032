"""Dropping what a scan stacks, if nothing reads it any more: a later scan may have been given residuals instead."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from anydiff.executors.compiler import tensors as t
from anydiff.executors.compiler.tensors import Block, Tensor, View


def drop_dead_results(block: Block) -> None:
    tensors = t.reachable(block)[0]
    readers: dict[Tensor, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        for view in tensor.operands:
            readers[view.base].append(tensor)
    for tensor in tensors:
        if isinstance(tensor, t.ScanOrWhile) and tensor.test is None:
            _trim(tensor, readers)
        for inner in t.blocks_of(tensor):
            drop_dead_results(inner)


def _reads(history: Tensor, readers: dict[Tensor, list[Tensor]]) -> Iterator[tuple[Tensor, View]]:
    return ((reader, view) for reader in readers[history] for view in reader.operands if view.base is history)


def _trim(loop: t.ScanOrWhile, readers: dict[Tensor, list[Tensor]]) -> None:
    count, last = len(loop.carries[0]), 0 if loop.reverse else loop.trips
    live = [n for n, result in enumerate(loop.results) if n < count or result in readers]
    loop.results, loop.body.outputs = [loop.results[n] for n in live], [loop.body.outputs[n] for n in live]

    for n in list(loop.with_history):
        history = loop.results[n]
        if all(_is_of_row(last, *read) for read in _reads(history, readers)):
            loop.with_history = [each for each in loop.with_history if each != n]
            history.shape = history.shape[1:]
            for reader in dict.fromkeys(readers[history]):
                if isinstance(reader, t.Gather) and reader.operands[0].base is history:
                    reader.axis_strides = _without_trips(history.whole._replace(axis_strides=reader.axis_strides))[2]
                reader.operands = tuple(_without_trips(x) if x.base is history else x for x in reader.operands)


def _is_of_row(row: int, reader: Tensor, view: View) -> bool:
    indexed = reader.axis_strides if isinstance(reader, t.Gather) and view is reader.operands[0] else ()
    return view.starts[0] == row and all(not stride or stride[0] for stride in view.axis_strides + indexed)


def _without_trips(view: View) -> View:
    axis_strides = tuple(stride and (stride[0] - 1, stride[1]) for stride in view.axis_strides)
    return View(view.base, view.shape, axis_strides, view.starts[1:])
