"""What must hold between passes. Extents are checked at the sizes that the plan was made for."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from anydiff.executors.compiler import plan as p
from anydiff.executors.compiler import tensors as t
from anydiff.executors.compiler.extents import actual


def _reach(start: int, steps: Iterable[tuple[int, int]]) -> tuple[int, int]:
    """The least and the greatest position, given each dim's size and stride."""
    moves = [(actual(size) - 1) * actual(stride) for size, stride in steps]
    return actual(start) + sum(min(move, 0) for move in moves), actual(start) + sum(max(move, 0) for move in moves)


def verify_tensors(block: t.Block) -> None:
    for tensor in t.reachable(block)[0]:
        assert 1 not in tensor.shape, "a tensor has a dim of size 1"
        for view in tensor.operands:
            assert view.base.scope.depth <= tensor.scope.depth, "a tensor reads one from an inner scope"
            assert len(view.starts) == len(view.base.shape) and len(view.axis_strides) == len(view.shape)
            for axis, size in enumerate(view.base.shape if actual(view.size) else ()):
                low, high = _reach(view.starts[axis], view.steps_along(axis))
                assert low >= 0 and high < actual(size), "a view leaves its tensor"
        if isinstance(tensor, t.Map):
            assert tensor.expression.dtype == tensor.dtype and all(x.shape == tensor.shape for x in tensor.operands)
            operands = (node for node in tensor.expression.nodes() if node.op == "operand")
            assert all(node.dtype == tensor.operands[node.value].dtype for node in operands), "dtypes differ"
        for inner in t.blocks_of(tensor):
            verify_tensors(inner)


def verify_plan(plan: p.Plan) -> None:
    _verify_block(plan.launches, set())
    if plan.buffers:
        _verify_allocation(plan)


def _verify_block(launches: Sequence[p.Launch], written: set[p.Buffer]) -> None:
    for launch in launches:
        for view in () if launch.blocks else launch.reads + launch.writes:
            if view.buffer.kind not in ("window", "iota") and all(map(actual, view.shape)):
                low, high = _reach(view.offset, zip(view.shape, view.strides, strict=True))
                assert low >= 0 and high < actual(view.buffer.size), "a view leaves its buffer"
        for view in () if isinstance(launch, p.TileLoop) else launch.reads:
            if isinstance(launch, p.Loop) and view is launch.flag:  # the loop's own test writes it
                continue
            storage = view.buffer.storage
            is_temporary = storage.kind in ("arena", "private") and actual(storage.size)
            assert storage in written or not is_temporary or launch.label, "a buffer is read before it is written"
        if isinstance(launch, p.FusedLoop):
            assert all(view.shape == launch.shape for view in launch.reads + launch.writes), "shapes differ"
            for number, value in enumerate(launch.values):
                assert max(value.operands, default=-1) < number, "a value is used before it is computed"
        for block in launch.blocks:
            _verify_block(block, written)
        written.update(view.buffer.storage for view in launch.writes)


def _verify_allocation(plan: p.Plan) -> None:
    """No buffer is read after another was written over it. A loop is gone through twice."""
    spans = {b: (actual(b.offset), actual(b.offset + b.nbytes)) for b in plan.buffers}
    assert all(end <= actual(plan.arena_bytes) for _, end in spans.values()), "a buffer leaves the arena"
    intact: set[p.Buffer] = set()

    def visit(launches: Sequence[p.Launch]) -> None:
        for launch in launches:
            if isinstance(launch, p.TileLoop):  # each tile may write over what it has read, so each starts afresh
                before = set(intact)
                visit(launch.last)
                intact.clear()
                intact.update(before)
                visit(launch.body)
                continue
            for block in [*launch.blocks] * (1 + isinstance(launch, p.Loop)):
                visit(block)
            for buffer in (view.buffer.storage for view in (() if launch.blocks or launch.label else launch.reads)):
                assert buffer in intact or not actual(buffer.size) or buffer not in spans, "live buffers overlap"
            for buffer in {view.buffer.storage for view in launch.writes} & spans.keys() - intact:
                low, high = spans[buffer]
                intact.difference_update([x for x in intact if spans[x][0] < high and low < spans[x][1]])
                intact.add(buffer)

    visit(plan.launches)
