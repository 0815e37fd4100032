"""Data-parallel training over MPI. Every rank holds the whole graph, and takes its share of each batch."""

from __future__ import annotations

import atexit
import functools
import itertools
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from anydiff.ir import ArgumentError, Op, Variable, core, dtypes, shapes
from anydiff.ir.declare import make_op
from anydiff.ir.inference import infer_from_shapes
from anydiff.ir.record import spec
from anydiff.ir.variable import has_value, is_fixed, type_of
from anydiff.runtime.graph import BaseGraph
from anydiff.support.errors import DeviceError, FeedError, NotFiniteError
from anydiff.training.batch_dims import BatchDims
from anydiff.training.batches import Batch, Columns, DataSet, Share, share_size
from anydiff.training.completing import Sharing, complete
from anydiff.training.fingerprints import EXAMPLES, Digest, Fingerprint, checksum, differing
from anydiff.training.fitting import Team
from anydiff.training.launcher import abort_job, abort_on_uncaught_errors
from anydiff.training.listeners import Run, is_best_figure, run_state
from anydiff.training.runners import Runners
from anydiff.training.step import TrainStep, state_of

_MAX_BYTES_IN_A_MESSAGE = 2**30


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

    op = make_op(all_reduce, {"x": "T"}, {"y": "T"}, {"T": (dtypes.float32, dtypes.float64, dtypes.int64)}, "x")
    spec(op).kernel, spec(op).infer = all_reduce, infer_from_shapes(op, lambda x: [x])
    return op


class Ranks(Team):
    """A `reduction` says that the loss is a "mean" or a "sum" of terms that each depend on one example."""

    def __init__(self, communicator: Any, reduction: str | None) -> None:
        self._mpi = _import_mpi()
        shapes.require_choice(reduction, "reduction", None, "mean", "sum")
        self._comm = self._mpi.COMM_WORLD if communicator is True else communicator
        if not isinstance(self._comm, self._mpi.Intracomm):
            raise ArgumentError(f"distributed must be True, False or an MPI communicator, not {communicator!r:.60}")
        self.share = Share(self._comm.rank, self._comm.size, self._agreed if self._comm.size > 1 else iter)
        self._reduction = reduction
        self._runners: Runners | None = None
        self._has_examples = True
        self._shared_error: NotFiniteError | None = None
        self._nccl_sum: Callable[[Any], Any] | None = None
        if self._mpi.COMM_WORLD.size > 1:
            abort_on_uncaught_errors()

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self._comm.size == 1 or error is self._shared_error:
                raise
            print(f"Rank {self._comm.rank} failed, which ends all ranks:\n{traceback.format_exc()}", file=sys.stderr)
            abort_job()

    def summed(self, xp: Any, array: Any) -> Any:
        array = array if self._has_examples else xp.zeros_like(array)
        if xp is not np:
            return self._nccl_sum(array) if self._nccl_sum else xp.asarray(self.summed(np, array.get()))
        result, piece = np.empty(array.shape, array.dtype), _MAX_BYTES_IN_A_MESSAGE // array.itemsize
        for start in range(0, array.size, piece):
            self._comm.Allreduce(np.array(array[start : start + piece]), result[start : start + piece])
        return result

    def _require_same(self, value: Any, complaint: str) -> None:
        values = self._comm.allgather(value)
        if any(other != values[0] for other in values):
            raise FeedError(complaint.format(values))

    def begin(self, step: TrainStep, data: DataSet, settings: dict[str, Any]) -> None:
        sd, own, world = state_of(step).sd, state_of(step).place, self._mpi.COMM_WORLD
        graph = core(sd)
        if self._comm.size == world.size and not _roll_call(self._mpi).allreduce(True, self._mpi.LAND):
            raise DeviceError("another rank has exited, so it cannot take part in fit")
        layout = [(v.name, str(type_of(v))) for v in graph.names if has_value(v) and not is_best_figure(v)]
        self._require_same((layout, step.name, repr(step.updater)), "the ranks' graphs or updaters differ")
        self._require_same(data.examples, "each rank must be given all of the data, but they have {} examples")
        self._sd = sd
        self._require_same(data.examples and data.checksum, "each rank must be given the same data, in the same order")
        self._require_same(
            settings | {"batch_size": data.batch_size}, "each rank must call fit alike, but they have {}"
        )
        if self._comm.allreduce(sd.executor == "cupy", self._mpi.LAND):
            from anydiff.executors.cupy import ranks

            ranks.share_out_devices(self._mpi, self._comm)
            self._nccl_sum = ranks.nccl_sum(self._mpi, self._comm)
        graph.seed, graph.runs, place = self._comm.bcast((graph.seed, graph.runs, vars(own) | {"notes": None}))
        vars(own).update(place, notes=own.notes)  # those are the listeners' own
        graph.edits += 1  # the steps' keys follow from the seed
        self._share_values(sd)

    def _share_values(self, sd: BaseGraph) -> None:
        """And kinds. Values that only some ranks hold, such as a listener's own, are left as they are."""
        own = {v.name: v for v in core(sd).names if has_value(v) and not is_fixed(v)}
        listed = self._comm.allgather({name: (v.kind, str(type_of(v))) for name, v in own.items()})
        for name, (kind, type_) in listed[0].items():
            if any(name not in other or other[name][1] != type_ for other in listed):
                continue
            variable = own[name] if own[name].kind == kind else core(sd).convert(own[name], kind)
            array = variable.value
            data = array.reshape(-1).view(np.uint8)
            for start in range(0, data.size, _MAX_BYTES_IN_A_MESSAGE):
                self._comm.Bcast(data[start : start + _MAX_BYTES_IN_A_MESSAGE])
            variable.value = array

    def _agreed(self, batches: Iterator[Columns]) -> Iterator[Columns]:
        """Rank 0's, where loaders shuffle or augment each in their own way. But they must hold the same examples."""
        own, has_differed = Fingerprint(0), False
        for columns in itertools.chain(batches, [None]):
            samples = {} if columns is None else columns.samples()
            found = self._comm.allgather((columns is None, checksum(samples)))
            if len({has_ended for has_ended, _ in found}) > 1:
                raise FeedError("each rank must be given all of the data, but some have more batches than others")
            if columns is not None:
                own.add(samples)
                is_alike = len(set(found)) == 1
                has_differed |= not is_alike
                yield columns if is_alike else Columns(self._sd, self._comm.bcast(columns.by_name()), "the data", ())
        digests = self._comm.allgather(own.digest()) if has_differed else []
        if any(not _share_examples(digests[0], other) for other in digests):
            raise FeedError(
                "each rank must be given all of the data, since fit shares out each batch itself, but theirs differ. "
                "Use no DistributedSampler, and seed random data alike on every rank"
            )

    def of_first(self, value: Any) -> Any:
        return self._comm.bcast(value)

    def on_first(self, run: Run, action: Callable[[], None]) -> None:
        graph, state = core(run.sd), run_state(run)
        before = graph.values.writes, graph.revision()
        if self._comm.rank == 0:
            action()
        changes = graph.values.writes != before[0], graph.revision() != before[1]
        state.is_stopped, figures, (has_written, has_edited) = self._comm.bcast(
            (state.is_stopped, run.figures, changes)
        )
        run.figures.update(figures)
        if has_written or has_edited:
            self._share_values(run.sd)
        if has_edited:
            self._runners = None  # all must build again together

    def take_step(self, step: TrainStep, batch: Batch) -> None:
        state = state_of(step)
        if self._runners is None or self._runners.revision != state.revision():
            axes = Columns(state.sd, batch.arrays, "the data", ()).axes
            dims = BatchDims(key.shape[axis] for key, axis in axes.items() if isinstance(key, Variable))
            sharing = Sharing(state.sd, dims, _all_reduce_op(self), *self.share[:2], self._reduction is not None)
            self._runners = Runners(state, functools.partial(complete, sharing) if self._comm.size > 1 else None)
        self._has_examples = share_size(batch.size, *self.share[:2]) > 0
        try:
            self._runners(batch.arrays)
        except NotFiniteError as error:
            self._shared_error = error  # all ranks see the same sums, so all raise this at the same step
            raise


def _share_examples(a: Digest, b: Digest) -> bool:
    """Whether some array holds the same in both, as labels do when only the images are augmented."""
    same = a.keys() - differing(a, b)
    return EXAMPLES in same or any(np.allclose(a[name][2], b[name][2], rtol=1e-9) for name in same)


@functools.cache
def _roll_call(mpi: Any) -> Any:
    """A communicator on which ranks say true in each `fit`, and false at exit, since no hook sees `sys.exit`."""
    comm = mpi.COMM_WORLD.Dup()
    atexit.register(lambda: mpi.Is_finalized() or comm.allreduce(False, mpi.LAND))
    return comm
