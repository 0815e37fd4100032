"""Where values live, when the host waits, and that the stand-in finds the faults that it is there for."""

import importlib
import signal
import sys

import numpy as np
import pytest

import anydiff as ad
from anydiff._cli import main
from anydiff._op_checking import check_executors_agree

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


@pytest.mark.parametrize(
    ("shape", "axis"), [((70_001,), 0), ((3, 20_001), 1), ((9_001, 3), 0), ((5, 301, 37), (0, 2)), ((1_001, 70), 0)]
)
def test_long_reductions(shape, axis):
    sd = ad.Graph(0)
    x = sd.random.uniform(shape)
    check_executors_agree(sd, [x.sum(axis), x.max(axis), (x > 0.5).sum(axis), x * 2], None, other="cupy")


def test_colliding_updates_are_applied_in_order():
    sd = ad.Graph(0)
    x, places, updates = sd.zeros((1_500, 2)), np.arange(5_000) ** 2 % 1_500, sd.random.uniform((5_000, 2))
    check_executors_agree(sd, [x.at[places].set(updates), x.at[places].add(updates)], None, other="cupy")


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


@pytest.mark.double_only
def test_weights_stay_on_the_device_and_a_plan_is_one_module(device):
    cupy, (_, step) = importlib.import_module("cupy"), regression()
    device.counts.clear()
    step(FEEDS)
    assert device.counts["modules"] == 1
    on_device = {name: cupy.asarray(np.asarray(array)) for name, array in FEEDS.items()}
    device.counts.clear()
    step(on_device)
    # Up goes the random key. Down come the status of the checks, the counter and the loss.
    assert (device.counts["modules"], device.counts["uploads"], device.counts["downloads"]) == (0, 1, 3)


@pytest.mark.double_only
def test_tf32_is_off_unless_asked_for(device):
    (sd, _), settings, before = regression(), device.real._core._routines_linalg, device.compute_type
    for expected in (settings.COMPUTE_TYPE_DEFAULT, settings.COMPUTE_TYPE_TF32):
        device.compute_types_used.clear()
        sd["y"].eval(FEEDS)
        assert device.compute_types_used == {expected} and device.compute_type == before
        sd.tf32 = True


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


@pytest.mark.double_only
@pytest.mark.parametrize(
    ("removed", "kept"),
    [
        ("half /= 2) {\n__syncthreads();", "half /= 2) {"),
        ("__syncthreads(); }", "}"),
        ("lane == 0 && is_inside", "lane == 0"),
        ("at < n", "at < 256 + n"),
    ],
    ids=["barrier in the tree", "barrier between trees", "guard of a reduction", "guard of a map"],
)
def test_removing_a_barrier_or_a_guard_is_found(device, monkeypatch, removed, kept):
    def check():
        for backward in (False, True):
            monkeypatch.setattr(device, "backward", backward)
            sd = ad.Graph(0)
            x = sd.var("x", np.arange(120, dtype="float32").reshape(3, 40))
            check_executors_agree(sd, [x.sum(1), x.max(1), (x > 50).any(1), x.T + 1], None, other="cupy")

    check()
    monkeypatch.setattr(device, "edit_source", lambda code: code.replace(removed, kept))
    with pytest.raises((ad.Error, AssertionError), match=r"but NumPy gives|beyond an allocation"):
        check()


@pytest.mark.double_only
@pytest.mark.parametrize(("status", "message"), [(35, "no NVIDIA driver"), (100, "sees no GPU")])
def test_a_missing_driver_or_device_is_named(device, monkeypatch, status, message):
    def fail():
        raise device.real.cuda.runtime.CUDARuntimeError(status)

    monkeypatch.setattr(device.modules["cupy"].cuda.runtime, "getDeviceCount", fail)
    with pytest.raises(ad.DeviceError, match=message):
        ad.Graph(executor="cupy")
