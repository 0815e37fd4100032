"""What each rank runs: `python ranks.py SCENARIO FOLDER`."""

import contextlib
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from mpi4py import MPI

import anydiff as ad
from anydiff.runtime.running import program_for
from anydiff.training.batch_dims import BatchDims
from anydiff.training.completing import Sharing, complete
from anydiff.training.distributed import _all_reduce_op
from tests.training.losses_in_parts import COUPLED, MIXING, SEPARABLE, graph
from tests.training.losses_in_parts import DATA as BATCH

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
    sd.fit(DATA, ad.Sgd(0.01), epochs=3, listeners=[freeze], distributed=True)
    record(sd, folder, frozen=sd["v"].value)


def other_data(folder):
    regression().fit({name: array[RANK:] for name, array in DATA.items()}, ad.Sgd(0.1), distributed=True)


def like_one_process(folder):
    """Batches of 5, 5 and 1, so that some ranks get no example. Rank 0 also trains alone."""
    for name, calls in [*((name, 1) for name in SEPARABLE | COUPLED), ("two means and a penalty", 3), ("root", 3)]:
        for executor in ["numpy", "native"] if name in ("slope of batch norm", "normalised in a scan") else ["numpy"]:
            ours, alone, options = graph(name, executor), graph(name), {"batch_size": 5, "epochs": 2}
            history = ours.fit(BATCH, ad.Sgd(0.05, accumulate=calls), distributed=True, **options)
            expected = alone.fit(BATCH, ad.Sgd(0.05, accumulate=calls), **options)
            np.testing.assert_allclose(history.loss, expected.loss, rtol=1e-9, err_msg=name)
            for variable in alone.variables("variable") + alone.variables("state"):
                np.testing.assert_allclose(ours[variable.name].value, variable.value, 1e-9, 1e-12, err_msg=name)
    for name in MIXING if RANK == 0 else ():
        sd = graph(name)
        program = program_for(sd.loss_variables, True)[0]
        with pytest.raises(ad.ArgumentError, match="mixes the batch's examples"):
            complete(Sharing(sd, BatchDims.of(sd.inputs), _all_reduce_op(None), 0, 2, False), program)
    record(ours, folder)


def by_hand(folder):
    results = {}
    for name, labels, weights in [
        ("rows", [[0] * 9, [1] + [-100] * 8], None),
        ("classes", [[0], [0], [0], [1]], [1, 9]),
    ]:
        sd = ad.Graph(0)
        targets = sd.placeholder("labels", ("batch", None), "int64")
        scores = sd.broadcast_to(sd.var("w", [0, 0]), (*targets.shape, 2))
        sd.set_loss_variables(sd.loss.sparse_softmax_cross_entropy(scores, targets, weights=weights, axis=-1))
        sd.fit({"labels": labels}, ad.Sgd(1), distributed=True)
        results[name] = sd["w"].value
    sd = ad.Graph(0)
    moments = sd.state("mean", [0.0]), sd.state("variance", [1.0])
    sd.set_loss_variables(sd.nn.batch_norm(sd.placeholder("x", ("batch", 1)), *moments, sd.var("w", [1]), momentum=1))
    sd.fit({"x": [[0], [2], [10], [12]]}, ad.Sgd(1), distributed=True)
    record(sd, folder, **results)


def kernel_loss(folder):
    declared = {"dtypes": {"T": ad.FLOATS}}

    @ad.kernel_op(inputs={"x": "T", "dy": "T"}, outputs={"dx": "T"}, shapes=lambda x, dy: [x], **declared)
    def slope(xp, x, dy):
        return 2 * x * dy / len(x)

    @ad.kernel_op(inputs={"x": "T"}, outputs={"y": "T"}, shapes=lambda x: [()], **declared)
    def mean_square(xp, x):
        return (x**2).mean()

    @ad.derivative(mean_square, inputs={"x": "T", "dy": "T"}, outputs={"dx": "T"})
    def mean_square_bp(sd, x, dy):
        return slope(x, dy)

    @ad.kernel_op(inputs={"x": "T"}, outputs={"y": "T"}, shapes=lambda x: [x], **declared)
    def running_sum(xp, x):
        return x.cumsum()

    @ad.kernel_op(inputs={"x": "T"}, outputs={"y": "T"}, shapes=lambda x: [x], **declared)
    def doubled(xp, x):
        seen.append(len(x))
        return 2 * x

    results, seen = {}, []
    for name, loss, reduction, size in [
        ("declared", lambda w, x: mean_square(w - x), "mean", 3),
        ("mean", lambda w, x: mean_square(w - x), None, 3),
        ("mixing", lambda w, x: (w * running_sum(x)).sum(), None, 2),
        ("separable", lambda w, x: (w * doubled(x)).sum(), "sum", 3),
    ]:
        sd = ad.Graph(0, dtype="float64")
        sd.set_loss_variables(loss(sd.var("w", 0), sd.placeholder("x", ("batch",))))
        sd.fit({"x": [1, 2, 6]}, ad.Sgd(1), batch_size=size, shuffle=False, distributed=True, reduction=reduction)
        results[name] = sd["w"].value
    record(sd, folder, seen=seen, **results)


def misaligned(folder):
    sd = ad.Graph(0)
    x, w = sd.placeholder("x", ("batch",)), sd.var("w", 0)
    is_real = (sd.arange(2 * x.shape[0]) < x.shape[0]).astype("float32")
    sd.set_loss_variables(sd.loss.sigmoid_cross_entropy(w * sd.concat([x, -x]), is_real))
    sd.fit({"x": [1, 2, 3, 4]}, ad.Sgd(1), distributed=True)


def counting(ids):
    sd = ad.Graph(0, "numpy")
    sd.set_loss_variables(-sd.var("w", shape=(12,))[sd.placeholder("ids", ("batch",), "int64")].sum())
    sd.fit([{"ids": part} for part in ids.reshape(-1, 3)], ad.Sgd(1), distributed=True)
    return sd


def own_shuffle(folder):
    record(counting(np.random.default_rng(RANK).permutation(12)), folder)


def own_half(folder):
    counting(np.arange(RANK, 12, 2))


def exiting_first(folder):
    if RANK == 1:
        sys.exit("no data here")
    regression().fit(DATA, ad.Sgd(0.1), distributed=True)


def mixing(folder):
    graph("pairs").fit(BATCH, ad.Sgd(1), distributed=True)


def only_first_listens(folder):
    def stop(run):
        if run.epoch == 2:
            run.stop()

    sd, best = regression(), ad.Checkpoint(folder / "best", monitor="validation_loss")
    options = {"listeners": [stop, best, ad.EarlyStopping(restore_best=True)], "validation": DATA} if RANK == 0 else {}
    histories = [sd.fit(DATA, ad.Sgd(0.01), epochs=3, distributed=True, **options) for _ in range(2)]
    np.savez(folder / f"{RANK}.npz", w=sd["w"].value, epochs=[len(history.validation_loss) for history in histories])


def other_epochs(folder):
    regression().fit(DATA, ad.Sgd(0.1), epochs=1 + RANK, distributed=True)


def failing_first(folder):
    assert RANK == 0, "rank 1 trips at once"
    regression().fit(DATA, ad.Sgd(0.1), distributed=True)


def not_finite(folder):
    sd, poisoned = regression(), X.copy()
    poisoned[-1] = np.nan
    try:
        sd.fit(DATA | {"x": poisoned}, ad.Sgd(0.1), distributed=True)
    except ad.NotFiniteError as error:
        record(sd, folder, error=str(error))


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
    (Path(sys.argv[2]) / f"{RANK} went on").touch()
