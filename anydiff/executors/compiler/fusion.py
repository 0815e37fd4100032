"""Grouping a block's tensors into kernels, and ordering them.

An elementwise tensor is either a *root*, computed once, or cheap enough to be computed again in
each kernel that needs it. Roots and reductions over one shape share a kernel if they share data.
A root is written to memory only if something outside its kernel reads it.
"""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Sequence
from dataclasses import dataclass, field

from anydiff.executors.compiler import tensors as t
from anydiff.executors.compiler.extents import typical
from anydiff.executors.compiler.tensors import Extents, Tensor, View

_MAX_REPEATED_COST = 12
_MAX_REPEATED_READS = 2
_MAX_SCATTERED_COST = 28  # of updates that a scatter computes itself, since it may have no vectors or threads
# Limits on one kernel: past these the compiler slows down, and the caches have too many streams to follow.
_MAX_VALUES = 160
_MAX_STREAMS = 32
_SMALL = 2048
_COMPUTED, _FUSABLE = (t.Map, t.Gather), (t.Map, t.Gather, t.Reduce)


@dataclass(eq=False)
class FusedTensors:
    shape: Extents
    roots: list[Tensor] = field(default_factory=list)
    stored: set[Tensor] = field(default_factory=set)
    axes: Extents | None = None  # that its reductions run over


@dataclass
class _Expression:
    """What computing a tensor involves, when its operands that are not roots are computed with it."""

    cost: int = 0
    values: int = 1
    near: set[Tensor] = field(default_factory=set)  # roots that it could take from a register
    far: set[Tensor] = field(default_factory=set)  # tensors that it reads from memory
    streams: set[View] = field(default_factory=set)  # those of its reads that are as large as it is


def is_fusable(tensor: Tensor) -> bool:
    return isinstance(tensor, _FUSABLE)


def loop_shape(tensor: Tensor) -> Extents:
    return tensor.operands[0].shape if isinstance(tensor, t.Reduce) else tensor.shape


def uses(tensor: Tensor) -> list[tuple[View, bool]]:
    """Each operand, and whether `tensor` could take it from a register instead of from memory."""
    first = 1 if isinstance(tensor, t.Gather | t.Scatter) else 0 if is_fusable(tensor) else len(tensor.operands)
    return [
        (
            view,
            position >= first
            and isinstance(view.base, _COMPUTED)
            and view.base.scope is tensor.scope
            and view.is_whole,
        )
        for position, view in enumerate(tensor.operands)
    ]


def schedule(
    tensors: Sequence[Tensor], late: Container[Tensor], stored: Iterable[Tensor], fuses: bool
) -> list[Tensor | FusedTensors]:
    """Kernels in the order to run them. `tensors` are in topological order; those in `late` wait if they can.

    Those in `stored` are roots, whatever they cost.
    """
    expressions = _find_roots(tensors, set(stored))
    kernels = _FusionScheduler(expressions, late, _MAX_VALUES * fuses).run()
    homes = {root: kernel for kernel in kernels if isinstance(kernel, FusedTensors) for root in kernel.roots}
    for root, expression in expressions.items():
        elsewhere = (near for near in expression.near if homes[near] is not homes.get(root))
        for read in (*expression.far, *elsewhere):
            if read in homes:
                homes[read].stored.add(read)
    return kernels


def _find_roots(tensors: Sequence[Tensor], in_memory: set[Tensor]) -> dict[Tensor, _Expression]:
    users: dict[Tensor, set[Tensor]] = defaultdict(set)
    operands = {tensor: uses(tensor) for tensor in tensors}
    for tensor in tensors:
        for view, from_register in operands[tensor]:
            users[view.base].add(tensor)
            if not from_register:
                in_memory.add(view.base)
    roots: dict[Tensor, _Expression] = {}
    inlined: dict[Tensor, _Expression] = {}
    for tensor in tensors:
        own = _Expression(tensor.expression.cost if isinstance(tensor, t.Map) else _MAX_REPEATED_COST)
        for view, from_register in dict(reversed(operands[tensor])).items():
            if from_register and view.base in inlined:
                part = inlined[view.base]
                own.cost, own.values = own.cost + part.cost, own.values + part.values
                own.near, own.far, own.streams = own.near | part.near, own.far | part.far, own.streams | part.streams
            else:
                (own.near if from_register else own.far).add(view.base)
                own.streams.update([view] if all(view.axis_strides) and not isinstance(view.base, t.Iota) else ())
        costly = own.cost > _MAX_REPEATED_COST or len(own.streams) > _MAX_REPEATED_READS
        large = own.values > _MAX_VALUES // 4 or len(own.near | own.far) > _MAX_STREAMS // 3
        is_slow = own.cost > _MAX_SCATTERED_COST and any(isinstance(user, t.Scatter) for user in users[tensor])
        is_root = tensor in in_memory or large or is_slow or (costly and len(users[tensor]) > 1)
        (roots if is_root or not isinstance(tensor, _COMPUTED) else inlined)[tensor] = own
    return roots


class _FusionScheduler:
    """Runs first whatever cannot be fused, or is small, so that large kernels find as much ready as possible."""

    def __init__(self, roots: dict[Tensor, _Expression], late: Container[Tensor], max_values: int) -> None:
        self._roots, self._late, self._max_values = roots, late, max_values
        self._waiting = {root: {need for need in own.near | own.far if need in roots} for root, own in roots.items()}
        for earlier, later in itertools.pairwise(filter(t.calls_python, roots)):  # see `t.predecessors`
            self._waiting[later].add(earlier)
        self._risks = {root for root in roots if isinstance(root, t.RangeCheck | t.HostCall)}
        self._before_risks = set[Tensor](self._risks)
        for root in reversed(roots):
            self._before_risks.update(self._waiting[root] if root in self._before_risks else ())
        self._dependents: dict[Tensor, list[Tensor]] = defaultdict(list)
        self._readers: dict[View, dict[Tensor, None]] = defaultdict(dict)
        self._ready: list[tuple[int, int, Tensor]] = []
        for root, needs in self._waiting.items():
            for need in needs:
                self._dependents[need].append(root)
        for root, needs in self._waiting.items():
            if not needs:
                self._push(root)

    def _lateness(self, root: Tensor) -> int:
        """An update waits even for the late work that a check needs, or it could not be stored in place."""
        return 0 if root not in self._late else 1 if root in self._before_risks else 2

    def _push(self, root: Tensor) -> None:
        # By rank where it can be, so that another batch size gives the same kernels.
        large = is_fusable(root) and (len(loop_shape(root)) > 1 or (root in self._late and typical(root.size) > _SMALL))
        late = root in self._late and (large or not any(map(is_fusable, self._dependents[root])))
        heapq.heappush(self._ready, (1 + self._lateness(root) if late else int(large), root.serial, root))
        for stream in self._roots[root].streams if is_fusable(root) else ():
            self._readers[stream][root] = None

    def run(self) -> list[Tensor | FusedTensors]:
        kernels: list[Tensor | FusedTensors] = []
        while self._ready:
            root = heapq.heappop(self._ready)[2]
            if root in self._waiting:
                kernel = self._grow(root) if is_fusable(root) else root
                kernels.append(kernel)
                self._finish(kernel.roots if isinstance(kernel, FusedTensors) else [root])
        return kernels

    def _finish(self, done: Collection[Tensor]) -> None:
        self._risks.difference_update(done)
        for root in done:
            del self._waiting[root]
            for stream in self._roots[root].streams:
                self._readers[stream].pop(root, None)
        for root in done:
            for dependent in self._dependents[root]:
                needs = self._waiting.get(dependent)
                if needs is not None:
                    needs.remove(root)
                    if not needs:
                        self._push(dependent)

    def _grow(self, first: Tensor) -> FusedTensors:
        kernel, values = FusedTensors(loop_shape(first)), 0
        members: set[Tensor] = set()
        touched: set[Tensor] = set()
        helped: set[Tensor] = set()
        candidates = [first]
        for root in candidates:
            own = self._roots[root]
            if root in members or not is_fusable(root) or loop_shape(root) != kernel.shape:
                continue
            missing = self._waiting[root] - members
            if missing and missing <= own.near - own.far and root not in helped and len(helped) < _MAX_STREAMS:
                helped.add(root)  # if these join, it can too
                candidates += t.in_order(missing)
            if missing or not own.far.isdisjoint(members):
                continue
            if self._lateness(root) > self._lateness(first) and self._risks:
                continue  # it could not be stored in place, since a check might yet fail
            if isinstance(root, t.Reduce) and kernel.axes not in (None, root.axes):
                continue
            streams = touched | {view.base for view in own.streams} | {root}
            if members and (values + own.values > self._max_values or len(streams) > _MAX_STREAMS):
                break
            kernel.axes = root.axes if isinstance(root, t.Reduce) else kernel.axes
            kernel.roots.append(root)
            members.add(root)
            values, touched = values + own.values, streams
            candidates += self._dependents[root]
            siblings = {reader for stream in own.streams for reader in list(self._readers[stream])[:_MAX_STREAMS]}
            candidates += t.in_order(siblings)
        return kernel
