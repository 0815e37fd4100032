"""Data-parallel training over MPI. Every rank holds the whole graph, and takes its share of each batch."""

from __future__ import annotations

import atexit
import dataclasses
import functools
import itertools
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from anydiff._running import Runner
from anydiff.ir import FLOATS, ArgumentError, Builder, Op, Variable, dtypes, shapes
from anydiff.ir.declare import make_op
from anydiff.ir.errors import DeviceError, FeedError, NotFiniteError
from anydiff.ir.inference import infer_from_shapes
from anydiff.ir.types import TensorType
from anydiff.training.batches import Batch, DataSet, share_size
from anydiff.training.fitting import Team
from anydiff.training.listeners import Run, is_best_figure
from anydiff.training.reductions import which_are_sums
from anydiff.training.step import TrainStep
from anydiff.training.updating import Pass, Update, build_update

_RANK_KEY_GAP = 2**48  # between two ranks' random keys; no run takes that many steps
_MOST_BYTES_IN_A_MESSAGE = 2**30


def _import_mpi() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise DeviceError(f"distributed training needs mpi4py and an MPI, which the extra `mpi` has: {error}") from None
    return MPI


def _all_reduce_op(team: Ranks) -> Op:
    """It is not registered, since it belongs to one communicator and is never saved."""

    def all_reduce(xp: Any, x: Any) -> Any:
        return team.summed(xp, x)

    op = make_op(all_reduce, {"x": "T"}, {"y": "T"}, {"T": FLOATS}, "x")
    op._kernel, op._infer = all_reduce, infer_from_shapes(op, lambda x: [x])
    return op


class Ranks(Team):
    """`reduction` says how the loss combines a batch's examples: "mean", "sum", or None to find out."""

    def __init__(self, communicator: Any, reduction: str | None) -> None:
        self._mpi = _import_mpi()
        shapes.require_choice(reduction, "reduction", None, "mean", "sum")
        self._comm = self._mpi.COMM_WORLD if communicator is True else communicator
        if not isinstance(self._comm, self._mpi.Intracomm):
            raise ArgumentError(f"distributed must be True, False or an MPI communicator, not {communicator!r:.60}")
        self.share = self._comm.rank, self._comm.size
        self._reduction = reduction
        self._built: tuple[int, Runner, Update, Variable] | None = None
        self._are_sums: list[bool] = []
        self._shared_error: NotFiniteError | None = None
        self._nccl_sum: Callable[[Any], Any] | None = None
        _abort_on_uncaught_errors(self._mpi.COMM_WORLD)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self._comm.size == 1 or error is self._shared_error:
                raise
            print(f"Rank {self._comm.rank} failed, which ends all ranks:\n{traceback.format_exc()}", file=sys.stderr)
            _abort(self._comm)

    def summed(self, xp: Any, array: Any) -> Any:
        if xp is not np:
            return self._nccl_sum(array) if self._nccl_sum else xp.asarray(self.summed(np, array.get()))
        result, piece = np.empty(array.shape, array.dtype), _MOST_BYTES_IN_A_MESSAGE // array.itemsize
        for start in range(0, array.size, piece):
            self._comm.Allreduce(np.array(array[start : start + piece]), result[start : start + piece])
        return result

    def _require_same(self, value: Any, complaint: str) -> None:
        values = self._comm.allgather(value)
        if any(other != values[0] for other in values):
            raise FeedError(complaint.format(values))

    def begin(self, step: TrainStep, data: DataSet) -> None:
        sd, world = step._sd, self._mpi.COMM_WORLD
        if self._comm.size == world.size and not _roll_call(self._mpi).allreduce(True, self._mpi.LAND):
            raise DeviceError("another rank has exited, so it cannot take part in fit")
        layout = [(v.name, str(v._type)) for v in sd._names if v._array is not None and not is_best_figure(v)]
        self._require_same((layout, step.name, repr(step.updater)), "the ranks' graphs or updaters differ")
        self._require_same(data.examples, "each rank must be given all of the data, but they have {} examples")
        if self._comm.allreduce(sd.executor == "cupy", self._mpi.LAND):
            from anydiff.executors.cupy import ranks

            ranks.share_out_devices(self._mpi, self._comm)
            self._nccl_sum = ranks.nccl_sum(self._mpi, self._comm)
        sd._seed, sd._runs, place = self._comm.bcast((sd._seed, sd._runs, dataclasses.asdict(step._place)))
        vars(step._place).update(place)
        sd._edits += 1  # the steps' keys follow from the seed
        self._share_values(step._sd)

    def _share_values(self, sd: Any) -> None:
        """And kinds. Values that only some ranks hold, such as a listener's own, are left as they are."""
        own = {v.name: v for v in sd._names if v._array is not None and not v._is_fixed}
        listed = self._comm.allgather({name: (v.kind, str(v._type)) for name, v in own.items()})
        for name, (kind, type_) in listed[0].items():
            if any(name not in other or other[name][1] != type_ for other in listed):
                continue
            variable = own[name] if own[name].kind == kind else sd._convert(own[name], kind)
            array = variable.value
            data = array.reshape(-1).view(np.uint8)
            for start in range(0, data.size, _MOST_BYTES_IN_A_MESSAGE):
                self._comm.Bcast(data[start : start + _MOST_BYTES_IN_A_MESSAGE])
            variable.value = array

    def in_step(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        for batch in itertools.chain(batches, [None]):
            complaint = "each rank must be given the same batches, but the next ones have the sizes {}"
            self._require_same(batch and batch.size, complaint)
            yield from () if batch is None else [batch]

    def on_first(self, run: Run, action: Callable[[], None]) -> None:
        before = run.sd._writes, run.sd._revision()
        if self._comm.rank == 0:
            action()
        changes = run.sd._writes != before[0], run.sd._revision() != before[1]
        run._stopped, figures, (has_written, has_edited) = self._comm.bcast((run._stopped, run.figures, changes))
        run.figures.update(figures)
        if has_written or has_edited:
            self._share_values(run.sd)
        if has_edited:
            self._built = None  # all must build again together

    def take_step(self, step: TrainStep, batch: Batch) -> float:
        if self._built is None or self._built[0] != step._sd._revision():
            self._built = self._build(step, batch)
        _, runner, update, share = self._built
        feeds = {**batch.arrays, share: np.array(share_size(batch.size, *self.share) / batch.size)}
        try:
            return float(step._run(runner, update, feeds)[0])
        except NotFiniteError as error:
            self._shared_error = error  # all ranks see the same sum, so all raise this at the same step
            raise

    def _build(self, step: TrainStep, batch: Batch) -> tuple[int, Runner, Update, Variable]:
        sd = step._sd
        share = Variable(sd, "<share of the batch>", "placeholder", TensorType(dtypes.float64, ()), sd._root)
        reduction = self._reduction if self._comm.size > 1 else "mean"
        are_sums = self._are_sums = self._are_sums or self._comm.bcast(
            which_are_sums(step, batch, reduction) if self._comm.rank == 0 else None
        )

        def combine(own: Pass) -> Pass:
            moving = {state: new for state, new in own.states.items() if dtypes.is_float(state.dtype)}
            changes = [(new - state) * share.astype(state.dtype) for state, new in moving.items()]
            sums = iter(self._summed_together(sd, [*own.losses, *own.gradients.values(), *changes], share > 0))
            losses = [next(sums) for _ in own.losses]
            gradients = {weight: next(sums) for weight in own.gradients}
            return Pass(losses, gradients, own.states | {state: state + next(sums) for state in moving})

        with sd._unlisted():
            wide = [sd.as_variable(loss, dtypes.widened(loss.dtype)).sum() for loss in step._losses]
            scaled = [
                loss if is_sum else loss * share.astype(loss.dtype) for loss, is_sum in zip(wide, are_sums, strict=True)
            ]
        update = build_update(step, losses=scaled, combine=combine)
        return sd._revision(), step._runner_of(update, [update.loss], self._comm.rank * _RANK_KEY_GAP), update, share

    def _summed_together(self, sd: Builder, values: list[Variable], counts: Variable) -> list[Variable]:
        """The sum of each value over the ranks where `counts` holds, through one flat buffer."""
        dtype = dtypes.common_dtype([dtypes.float32, *(value.dtype for value in values)])
        flat = sd.concat([sd.where(counts, sd.as_variable(value, dtype), 0).flatten() for value in values])
        ends = list(itertools.accumulate(int(value.size) for value in values))
        pieces = sd.split(sd.apply(_all_reduce_op(self), flat), ends[:-1])
        return [sd.as_variable(piece.reshape(v.shape), v.dtype) for piece, v in zip(pieces, values, strict=True)]


@functools.cache
def _roll_call(mpi: Any) -> Any:
    """A communicator on which ranks say true in each `fit`, and false at exit, since no hook sees `sys.exit`."""
    comm = mpi.COMM_WORLD.Dup()
    atexit.register(lambda: mpi.Is_finalized() or comm.allreduce(False, mpi.LAND))
    return comm


def _abort(communicator: Any) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    time.sleep(0.1)  # the launcher drops output that it has not read yet
    communicator.Abort(1)


def _abort_on_uncaught_errors(world: Any) -> None:
    """Otherwise a rank that fails between two calls of `fit` would wait at exit for the others, and they for it."""
    shown = sys.excepthook
    if world.size == 1 or getattr(shown, "aborts", False):
        return

    def hook(*error: Any) -> None:
        shown(*error)
        _abort(world)

    hook.aborts = True  # type: ignore[attr-defined]
    sys.excepthook = hook
