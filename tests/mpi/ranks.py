"""What each rank runs: `python ranks.py SCENARIO FOLDER`."""

import contextlib
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from mpi4py import MPI

import anydiff as ad

RANK = MPI.COMM_WORLD.rank
X = np.random.default_rng(0).standard_normal((23, 3))
DATA = {"x": X, "y": np.sin(X.sum(1))}


def regression(reduction="mean", normalized=False):
    sd = ad.Graph(seed=RANK)  # so that the ranks begin with different weights
    x, y = sd.placeholder("x", ("batch", 3), "float64"), sd.placeholder("y", ("batch",), "float64")
    w, v = (sd.var(n, shape=s, dtype="float64", init=ad.init.Xavier()) for n, s in (("w", (3, 5)), ("v", (5, 1))))
    if normalized:
        x = sd.nn.dropout(sd.nn.batch_norm(x, sd.state("mean", np.zeros(3)), sd.state("variance", np.ones(3))))
    error = sd.loss.mean_squared_error((sd.math.tanh(x @ w) @ v)[:, 0], y, reduction=reduction)
    sd.set_loss_variables(error, 0.1 * (w**2).sum())
    return sd


def record(sd, folder, **more):
    stored = {v.name: v.value for v in sd.variables() if v.kind in ("variable", "state")}
    np.savez(folder / f"{RANK}.npz", **stored, **more)


def uneven(folder):
    results = {}
    batches = [{name: array[start : start + 11] for name, array in DATA.items()} for start in (0, 11, 22)]
    for reduction, data, size in [("mean", DATA, 11), ("sum", DATA, 11), ("none", batches, None)]:
        sd = regression(reduction)
        history = sd.fit(data, ad.Nesterovs(0.01, clip_norm=3), epochs=3, batch_size=size, distributed=True)
        results |= {f"{reduction} loss": history.loss, f"{reduction} w": sd["w"].value}
    np.savez(folder / f"{RANK}.npz", **results)


def _nccl_over_mpi(device, real):
    """Like the real one, it refuses two ranks on one device."""

    def communicator(*arguments):
        size, name, rank = arguments
        assert (size, name, rank) == (MPI.COMM_WORLD.size, b"name", RANK)
        assert len(set(MPI.COMM_WORLD.allgather(device.current))) == size
        return SimpleNamespace(allReduce=all_reduce)

    def all_reduce(source, result, count, type_, op, stream):
        assert (type_, op, stream) == (real.NCCL_FLOAT64, real.NCCL_SUM, device.stream.ptr)
        blocks = [(device.block_at(address, 8 * count), address) for address in (source, result)]
        source, result = (np.ndarray(count, "float64", block.bytes, at - block.start) for block, at in blocks)
        MPI.COMM_WORLD.Allreduce(source.copy(), result)
        device.counts["NCCL sums"] += 1

    return SimpleNamespace(**vars(real), available=True, get_unique_id=lambda: b"name", NcclCommunicator=communicator)


def on_gpus(folder):
    """The stand-in has two."""
    import pytest

    from tests.cuda.double import install

    device = install(folder, pytest.MonkeyPatch())
    sys.modules["cupy.cuda.nccl"] = _nccl_over_mpi(device, SimpleNamespace(NCCL_SUM=0, NCCL_FLOAT32=7, NCCL_FLOAT64=8))
    sd = regression()
    sd.executor = "cupy"
    sd.output({}, sd["w"] * 2)  # so the weights begin on device 0
    history = sd.fit(DATA, ad.Nesterovs(0.01, clip_norm=3), epochs=3, batch_size=11, distributed=True)
    record(sd, folder, loss=history.loss, device=device.current, sums=device.counts["NCCL sums"])


def listening(folder):
    def slow_down_and_stop(run):
        print("epoch", run.epoch)
        run.step.learning_rate /= 2
        if run.epoch == 2:
            run.stop()

    sd = regression(normalized=True)
    listeners = [slow_down_and_stop, ad.CsvLog(folder / "log.csv"), ad.Checkpoint(folder / "checkpoint")]
    history = sd.fit(
        DATA, ad.Adam(0.04), epochs=9, validation=DATA, listeners=listeners, progress=True, distributed=True
    )
    record(sd, folder, validation=history.validation_loss)


def failing_inside(folder):
    def batches():
        yield DATA
        if RANK == 1:
            raise OSError("the disk of rank 1 is gone")
        yield DATA

    regression().fit(batches, ad.Sgd(0.1), distributed=True)


def failing_between(folder):
    sd = regression()
    sd.fit(DATA, ad.Sgd(0.1), distributed=True)
    assert RANK == 0, "rank 1 trips"
    sd.fit(DATA, distributed=True)


def exiting_between(folder):
    sd = regression()
    sd.fit(DATA, ad.Sgd(0.1), distributed=True)
    if RANK == 1:
        sys.exit(0)
    sd.fit(DATA, distributed=True)


def failing_listener(folder):
    def listener(run):
        raise ad.NotFiniteError("only the listener saw it")

    with contextlib.suppress(ad.NotFiniteError):
        regression().fit(DATA, ad.Sgd(0.1), listeners=[listener], distributed=True)


def freezing(folder):
    def freeze(run):
        if run.epoch == 1:
            run.sd.convert_to_constant("v")
            run.sd.state("only_here", run.sd["v"].value)

    sd = regression("sum")
    sd.fit(DATA, ad.Sgd(0.01), epochs=3, listeners=[freeze], distributed=True, reduction="sum")
    record(sd, folder, frozen=sd["v"].value)


def other_data(folder):
    regression().fit({name: array[RANK:] for name, array in DATA.items()}, ad.Sgd(0.1), distributed=True)


def mixed_loss(folder):
    sd = regression("sum")
    sd.set_loss_variables(sum(sd.loss_variables))
    sd.fit(DATA, ad.Sgd(0.1), distributed=True)


def not_finite(folder):
    sd, poisoned = regression(), X.copy()
    poisoned[-1] = np.nan
    try:
        sd.fit(DATA | {"x": poisoned}, ad.Sgd(0.1), distributed=True)
    except ad.NotFiniteError as error:
        record(sd, folder, error=str(error))


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
