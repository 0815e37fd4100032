"""Where values live, when the host waits, and that a plan can be run again."""

import importlib
import re
import signal
import sys

import numpy as np
import pytest

import anydiff as ad
from anydiff.cli import main

X = np.random.default_rng(0).standard_normal((6, 3)).astype("float32")


def regression(executor="cupy"):
    sd = ad.Graph(0, executor)
    x, rows = sd.placeholder("x", ("batch", 3)), sd.placeholder("rows", (None,), "int64")
    y = sd.matmul(sd.nn.dropout(x[rows]), sd.var("w", np.ones((3, 2), "float32")), name="y")
    return sd, sd.train_step((y**2).mean(), ad.Adam(0.1))


FEEDS = {"x": X, "rows": [0, 5, 2, 2]}


def test_feeds_from_either_side_and_results_on_either():
    cupy, (sd, _) = importlib.import_module("cupy"), regression()
    expected = X[FEEDS["rows"]] @ np.ones((3, 2))
    strided = cupy.asarray(np.ascontiguousarray(X.T, "float64")).T
    for feeds in ({"x": cupy.asarray(X)}, {"x": strided, "rows": cupy.asarray(np.int32(FEEDS["rows"]))}):
        np.testing.assert_allclose(sd["y"].eval(FEEDS | feeds), expected, rtol=1e-5)
    kept = sd.compile("y")(FEEDS, on_device=True)["y"]
    assert isinstance(kept, cupy.ndarray)
    with pytest.raises(ad.FeedError, match="does not fit int64"):
        sd["y"].eval(FEEDS | {"rows": cupy.asarray(np.float32([0.5]))})
    sd.executor = "numpy"
    np.testing.assert_allclose(sd["y"].eval(FEEDS | {"x": strided}), kept.get(), rtol=1e-5)


def test_state_follows_the_executor_and_files_do_not_depend_on_it(tmp_path):
    (sd, step), (other, reference) = regression(), regression("numpy")
    for sd.executor in ("cupy", "cupy", "native", "cupy"):
        assert step(FEEDS).loss == pytest.approx(reference(FEEDS).loss, rel=1e-5)
    for graph in (sd, other):
        graph["step/w/mean"].value = np.zeros((3, 2))
    step(FEEDS), step.profile(FEEDS, 1), reference(FEEDS)
    sd.save(tmp_path / "graph")
    for twin in (ad.load(tmp_path / "graph", "numpy"), sd.copy(), ad.from_onnx(sd.to_onnx(outputs="y"), "cupy")):
        np.testing.assert_allclose(twin["w"].value, other["w"].value, rtol=1e-5)
    assert step.count == 5


def test_a_bad_index_is_the_same_error_and_stores_nothing():
    messages = []
    for sd, step in map(regression, ("cupy", "numpy")):
        with pytest.raises(ad.IndexRangeError) as caught:
            step(FEEDS | {"rows": [1, -7]})
        messages.append(str(caught.value))
        assert step.count == 0 and (sd["w"].value == 1).all() and not sd["step/w/mean"].value.any()
    assert messages[0] == messages[1]


def test_what_has_no_cupy_function_says_so():
    sd = ad.Graph(0, "cupy")
    with pytest.warns(UserWarning, match="lu, so that runs on the CPU"):
        sd.linalg.lu(sd.var("a", X))[0].eval()


def test_ctrl_c_waits_for_the_whole_step(request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    @ad.kernel_op(inputs={"x": "T"}, outputs={"y": "T"}, dtypes={"T": ad.FLOATS}, shapes=lambda x: [x], no_gradient="x")
    def interrupting(xp, x):
        signal.raise_signal(signal.SIGINT)
        return xp.ones_like(x)

    sd = ad.Graph(0, "cupy")
    w = sd.var("w", 1.0)
    step = sd.train_step(w * interrupting(w), ad.Sgd(1))
    with pytest.raises(KeyboardInterrupt):
        step()
    assert (w.value, step.count) == (0, 1) and signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_kernel_cannot_change_a_stored_value():
    @ad.kernel_op(inputs={"x": "T"}, outputs={"y": "T"}, dtypes={"T": ad.FLOATS}, shapes=lambda x: [x])
    def doubling_in_place(xp, x):
        x *= 2
        return x

    x = ad.Graph(0, "cupy").var("x", [1.0, 2.0])
    assert [doubling_in_place(x).eval().tolist() for _ in range(2)] == [[2, 4], [2, 4]]


def test_a_missing_cupy_names_the_extras(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ad.DeviceError, match=r"needs CuPy, which is not installed.*cuda12"):
        ad.Graph(executor="cupy")


def test_selftest(capsys):
    assert main(["selftest", "--executor", "cupy"]) == 0, capsys.readouterr().out


def test_a_plan_follows_its_feeds_and_leaves_earlier_results_alone():
    cupy, sd = importlib.import_module("cupy"), ad.Graph(0, "cupy")
    x = sd.placeholder("x", (None, 3))
    function, kept = sd.compile([sd.identity(x - x.mean(0), name="y"), sd.sum(x @ x.T, 0, name="z")]), cupy.asarray(X)
    unaligned = cupy.asarray(np.float32([0, *X.flat]))[1:].reshape(X.shape)
    feeds = [kept] * 3 + [cupy.asarray(X * 2), X * 3, unaligned, np.tile(X, (200, 1)), kept, X[:2], kept, kept]
    for on_device in (False, True):
        results = [function({"x": feed}, on_device=on_device) for feed in feeds]
        for feed, result in zip(feeds, results, strict=True):
            array, y, z = (a.get() if isinstance(a, cupy.ndarray) else a for a in (feed, result["y"], result["z"]))
            np.testing.assert_allclose(y, array - array.mean(0, "float64"), atol=1e-5)
            np.testing.assert_allclose(z, array @ array.sum(0, "float64"), rtol=1e-4, atol=1e-4)
        kept += 1
        np.testing.assert_allclose(function({"x": kept})["z"], (X + 1) @ (X + 1).sum(0), rtol=1e-5)
        kept.set(X)


def test_a_failed_run_stores_nothing_and_the_next_goes_on():
    (sd, step), (other, reference) = regression(), regression("numpy")
    for _ in range(3):
        for _ in range(2):
            assert step(FEEDS).loss == pytest.approx(reference(FEEDS).loss, rel=1e-4)
        with pytest.raises(ad.IndexRangeError, match="-7"):
            step(FEEDS | {"rows": [0, -7, 2, 2]})
    np.testing.assert_allclose(sd["w"].value, other["w"].value, rtol=1e-4)
    assert step.count == 6


def test_loops_and_branches_can_be_run_again():
    def build(executor):
        sd = ad.Graph(0, executor)
        x = sd.placeholder("x", (6, 3), "float64")
        (doubled,) = sd.while_loop(lambda y: abs(y).sum() < 500, lambda y: (2 * y + y.mean(0),), (x,))
        chosen = sd.if_cond(x.sum() > 0, lambda: x - x.max(0), lambda: x / abs(x).sum())
        ordered = sd.scan(lambda total, row: (total + sd.sort(row - row.mean()), total.sum()), x[0], x)
        return sd.compile(
            [doubled, chosen, *ordered, sd.scan(lambda h, row: (sd.math.tanh(h @ x[:3] + row), h), x[0], x)[1]]
        )

    ours, theirs = build("cupy"), build("numpy")
    for scale in (1, 1, -1, 30, 0.01, -2, 1):
        for got, expected in zip(ours({"x": X * scale}).values(), theirs({"x": X * scale}).values(), strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-10, atol=1e-12)


def test_steps_on_two_streams_do_not_race():
    cupy, (sd, step), (other, reference) = importlib.import_module("cupy"), regression(), regression("numpy")
    function, streams = sd.compile(sd["w"] * 2), [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]
    for stream in streams * 3:
        with stream:
            step(FEEDS, on_device=True), reference(FEEDS)
            (doubled,) = function(on_device=True).values()
    np.testing.assert_allclose(doubled.get(), 2 * other["w"].value, rtol=1e-4)


@pytest.mark.double_only
def test_a_graph_follows_the_current_device(device, monkeypatch):
    cupy, (sd, step), (other, reference) = importlib.import_module("cupy"), regression(), regression("numpy")
    feeds, distinct = FEEDS | {"x": cupy.asarray(X)}, sd.unique(sd.sort(sd["w"]))
    for number in (0, 0, 1, 1, 0, 1):
        monkeypatch.setattr(device, "current", number)
        assert step(feeds).loss == pytest.approx(reference(FEEDS).loss, rel=1e-4)
        assert sd.output({}, distinct, on_device=True)[distinct].block.device == number
    np.testing.assert_allclose(sd["w"].value, other["w"].value, rtol=1e-4)


@pytest.mark.double_only
def test_a_step_waits_once_and_transfers_nothing(device):
    cupy, (_, step) = importlib.import_module("cupy"), regression()
    on_device = {name: cupy.asarray(np.asarray(array)) for name, array in FEEDS.items()}
    step(on_device)
    device.counts.clear()
    step(on_device)
    counts = [device.counts[key] for key in ("waits", "compilations", "uploads", "downloads")]
    assert counts == [1, 0, 1, 0]  # up goes the random key


def test_running_tasks_early_takes_little_memory():
    """The products could all be computed at once, but together they would take 1.6 GB."""
    sd = ad.Graph(0, "cupy")
    x = sd.placeholder("x", (2_048, 2))
    results = [sd.cumsum((x + n) @ x.T, 0)[-1] for n in range(100)]
    arena = re.search(r"an arena of ([\d,]+) bytes", sd.compile(results).explain())
    assert int(arena[1].replace(",", "")) < 2**28


@pytest.mark.double_only
def test_the_double_is_strict(device):
    cupy = importlib.import_module("cupy")
    array = cupy.asarray(X)
    for misuse in (
        lambda: array + X,
        lambda: np.asarray(array),
        lambda: array.max(initial=0),
        lambda: cupy.add(array, 1, where=True),
    ):
        with pytest.raises(TypeError):
            misuse()
    with pytest.raises(ValueError, match=r"a must have \(..., M, M\) shape"):  # NumPy would broadcast
        cupy.linalg.solve(array[:3], array.reshape(2, 3, 3))


@pytest.mark.double_only
@pytest.mark.parametrize(("status", "message"), [(35, "no NVIDIA driver"), (100, "sees no GPU")])
def test_a_missing_driver_or_device_is_named(device, monkeypatch, status, message):
    def fail():
        raise device.real.cuda.runtime.CUDARuntimeError(status)

    monkeypatch.setattr(device.modules["cupy"].cuda.runtime, "getDeviceCount", fail)
    with pytest.raises(ad.DeviceError, match=message):
        ad.Graph(executor="cupy")
