"""`sd.checkpoint` and `memory_limit` give the same numbers as keeping everything, in less memory."""

import re

import numpy as np
import pytest

import anydiff as ad

RNG = np.random.default_rng(0)


def arena_bytes(report):
    return int(re.search(r"arena of ([\d,]+) bytes", report)[1].replace(",", ""))


def residual_network(executor, layers=24, width=16, wrap=lambda sd, block: block):
    sd = ad.Graph(seed=0, executor=executor)
    h = sd.placeholder("x", ("n", width))
    for depth in range(layers):
        up, down = (sd.var(f"{name}{depth}", shape=(width, width), init=ad.init.Normal(0, 0.1)) for name in "ab")
        h = wrap(sd, lambda h, up=up, down=down: h + sd.math.tanh(h @ up) @ down)(h)
    return sd, sd.mean(h * h, name="loss")


def rows(count, width=16):
    return {"x": np.random.default_rng(count).normal(size=(count, width)).astype(np.float32)}


def test_a_checkpoint_has_the_derivatives_of_its_function_with_the_same_draws(sd):
    x, w = sd.placeholder("x", (50,), "float64"), sd.var("w", np.float64(0.7))
    y, kept = sd.checkpoint(lambda v: (sd.math.sin(w * v) * (kept := sd.nn.dropout(sd.ones_like(v), 0.5)), kept))(x)
    orders = [y]
    for _ in range(3):
        orders.append(sd.grad(orders[-1].sum(), x))
    by_weight, given = sd.grad(orders[1].sum(), w), RNG.normal(size=50)
    got = sd.output({x: given}, [kept, by_weight, *orders], training=True)
    assert 0 < np.count_nonzero(got[kept]) < 50
    for order, value in enumerate(orders):
        np.testing.assert_allclose(got[value], got[kept] * 0.7**order * np.sin(0.7 * given + order * np.pi / 2), 1e-12)
    expected = (got[kept] * (np.cos(0.7 * given) - 0.7 * given * np.sin(0.7 * given))).sum()
    np.testing.assert_allclose(got[by_weight], expected, 1e-12)


def test_a_checkpoints_inner_values_are_not_kept():
    def arena(wrap):
        sd, loss = residual_network("native", layers=8, width=128, wrap=wrap)
        return arena_bytes(sd.compile(sd.grad(loss, sd.variables("variable"))).explain(rows(2048, 128)))

    def thrice(block):
        return lambda h: block(block(block(h)))

    assert arena(lambda sd, block: sd.checkpoint(thrice(block))) < 0.4 * arena(lambda sd, block: thrice(block))


def test_a_checkpoint_updates_batch_norms_statistics_once_and_saves(sd, tmp_path):
    x, norm = sd.placeholder("x", (4, 2)), ad.layers.BatchNorm(momentum=0.5, name="norm")
    sd.train_step(sd.checkpoint(lambda v: norm(v) ** 3)(x).sum(), ad.Sgd(0.1), name="step")
    sd.save(tmp_path / "file")
    sd, given = ad.load(tmp_path / "file"), np.float32([[0, 1], [2, 1], [10, 1], [12, 5]])
    sd.steps["step"]({"x": given})
    np.testing.assert_allclose(sd["norm.running_mean"].value, given.mean(0) / 2, 1e-6)


@pytest.mark.optimised
@pytest.mark.cpu_only
def test_a_deep_network_trains_alike_in_a_fraction_of_the_memory(executor_name):
    usual = arena_bytes(residual_step("native", 32, 128).explain(rows(2000, 128)))
    steps = [residual_step(executor_name, 32, 128, memory_limit=limit) for limit in (None, usual * 0.4)]
    for count in (2000, 10, 1700):
        whole, limited = (step(rows(count, 128)).loss for step in steps)
        assert limited == pytest.approx(whole, rel=1e-5)
    whole, limited = (step.explain(rows(2000, 128)) for step in steps)
    assert "barrier" in limited if executor_name == "numpy" else arena_bytes(limited) <= 0.5 * arena_bytes(whole)


def residual_step(executor, layers, width=16, **options):
    sd, loss = residual_network(executor, layers, width)
    return sd.train_step(loss, ad.Sgd(1e-4), **options)


def test_a_limit_holds_for_a_gradient_penalty_with_dropout(executor_name):
    def penalty_gradient(limit):
        sd, loss = residual_network(executor_name, wrap=lambda sd, block: lambda h: sd.nn.dropout(block(h), 0.1))
        penalty = (sd.grad(loss, "x") ** 2).sum()
        function = sd.compile(sd.grad(penalty, "a0"), training=True, memory_limit=limit)
        return next(iter(function(rows(1024)).values()))

    expected = penalty_gradient(None)
    np.testing.assert_allclose(penalty_gradient(1024 * 16 * 4 * 80), expected, atol=1e-5 * abs(expected).max())


def recurrence(executor, length, reverse, limit):
    sd = ad.Graph(seed=0, executor=executor)
    w, xs = (
        sd.var("w", np.linalg.qr(np.sin(np.arange(1024.0).reshape(32, 32) ** 2))[0]),
        sd.placeholder("xs", (length,), "float64"),
    )
    first = sd.var("first", np.ones((4, 32)))
    last, ys = sd.scan(lambda h, x: (sd.math.tanh(h @ w + x), h.mean()), first, xs, reverse=reverse)
    return sd.compile(sd.grad(last.sum() + (ys * xs).sum(), [w, xs, first]), memory_limit=limit)


@pytest.mark.parametrize("length", [400, "trips"])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_long_scan_differentiates_in_chunks(executor_name, length, reverse):
    whole, limited = (recurrence(executor_name, length, reverse, limit) for limit in (None, 250_000))
    for trips in [400] if length == 400 else [400, 401, 381, 1, 0]:
        feeds = {"xs": RNG.normal(size=trips) / 10}
        for got, expected in zip(limited(feeds).values(), whole(feeds).values(), strict=True):
            np.testing.assert_allclose(got, expected, 1e-9, 1e-12)


def test_a_scans_memory_grows_as_the_root_of_its_length():
    def arena(length):
        sd = ad.Graph(executor="native")
        w = sd.var("w", np.eye(64, dtype=np.float32))
        last = sd.scan(lambda h, _: (sd.math.tanh(h @ w), None), sd.ones((16, 64)), length=length)[0]
        return arena_bytes(sd.compile(sd.grad(last.sum(), w), memory_limit=2 * 10**7).explain({}))

    assert arena(1_000_000) < 11 * arena(10_000)


def test_a_while_loops_gradient_keeps_to_the_limit(sd):
    w, trips = sd.var("w", np.full(500, 1.0001)), sd.placeholder("trips", (), "int64")
    _, last = sd.while_loop(lambda n, _: n < trips, lambda n, v: (n + 1, v * w), (0, sd.ones((500,), "float64")))
    gradient = sd.grad(last.sum(), w)
    got = sd.compile(gradient, memory_limit=1_500_000)({trips: 1000})[gradient]
    np.testing.assert_allclose(got, 1000 * 1.0001**999, 1e-10)


@pytest.mark.cpu_only
@pytest.mark.optimised
def test_a_plan_too_large_for_the_machine_is_recomputed_before_it_is_refused(executor_name, monkeypatch):
    expected = residual_step("numpy", 24, 128)(rows(1500, 128)).loss
    step = residual_step(executor_name, 24, 128)
    monkeypatch.setattr("anydiff.support.machine.memory_limit", lambda: 30 * 2**20)
    assert step(rows(1500, 128)).loss == pytest.approx(expected, rel=1e-5)
    with pytest.raises(ad.DeviceError, match=r"may use 30\.0 MiB of memory, even if it computes values again"):
        step(rows(20_000, 128))
    assert step.count == 1


def test_a_limit_that_cannot_be_kept_is_refused_and_a_step_keeps_its_limit(executor_name, tmp_path):
    sd, loss = residual_network(executor_name, layers=3)
    sd.set_loss_variables(loss)
    with pytest.raises(ad.DeviceError, match=r"memory_limit is 1\.0 KiB"):
        sd.fit(rows(1000), ad.Sgd(0.1), memory_limit=1024)
    sd.save(tmp_path / "file")
    for graph in (ad.load(tmp_path / "file"), sd.copy()):
        with pytest.raises(ad.DeviceError, match="memory_limit"):
            graph.fit(rows(1000))
        assert np.isfinite(graph.fit(rows(1000), memory_limit=1e9).loss[0])


@pytest.mark.parametrize("limit", [0, -1, "1GB", True, np.nan, np.inf])
def test_a_bad_limit_is_refused(limit):
    sd, loss = residual_network("numpy", layers=1)
    with pytest.raises(ad.ArgumentError, match="memory_limit must be a positive number of bytes"):
        sd.compile(loss, memory_limit=limit)
