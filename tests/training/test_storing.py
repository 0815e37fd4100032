"""What a step stores: nothing that is not finite, and every change that it computes."""

import numpy as np
import onnxruntime
import pytest

import anydiff as ad

UPDATERS = [getattr(ad, name) for name in ad.training.updaters.__all__]


def stored(sd):
    return {v.name: v.value.tolist() for v in sd.variables("variable") + sd.variables("state")}


def slope(sd, updater, start=1.0, dtype="float32", **options):
    return sd.train_step((sd.var("w", [start], dtype=dtype) * sd.placeholder("g", (), dtype)).sum(), updater, **options)


def test_a_gradient_whose_square_overflows_is_not_stored(sd):
    step = slope(sd, ad.Adam(0.1))
    step({"g": 1})
    before = stored(sd)
    with pytest.raises(ad.NotFiniteError, match='an infinity that reached the next value of "step/w/square"'):
        step({"g": 1e21})
    assert stored(sd) == before
    step({"g": 1})
    assert sd["w"].value == pytest.approx(0.8)


@pytest.mark.parametrize("updater", UPDATERS)
@pytest.mark.parametrize("settings", [{}, {"weight_decay": 1e20}, {"learning_rate": 1e37}, {"accumulate": 2}])
def test_whatever_the_gradients_all_that_is_stored_is_finite(updater, settings):
    sd = ad.Graph(0, "numpy")
    step, taken = slope(sd, updater(**settings), 1e-3), 0
    for gradient in [0, 1, 1e11, 1e15, 1e19, 1e21, 1e30, 3e38, 3e38, 3e38, 1, 0, 0, 1e-30]:
        before = stored(sd)
        try:
            step({"g": gradient})
            taken += 1
        except ad.NotFiniteError:
            assert stored(sd) == before
        assert all(np.isfinite(value).all() for value in stored(sd).values())
    assert step.count == taken


def test_a_huge_gradient_is_applied_if_it_can_be(sd):
    slope(sd, ad.Sgd(1e-30))({"g": 1e30})
    assert sd["w"].value == pytest.approx(0, abs=1e-6)


def test_zero_over_zero_in_an_updater_is_not_stored(sd):
    with pytest.raises(ad.NotFiniteError, match='"update of w": it made a NaN'):
        slope(sd, ad.Adam(epsilon=0))({"g": 0})


def test_updates_are_checked_but_may_keep_an_infinity(sd):
    g, peak = sd.placeholder("g", (2,)), sd.state("peak", [-np.inf, 0])
    step = sd.train_step(sd.var("w", 1.0) * g.sum(), ad.Sgd(1), updates={peak: sd.math.log(g)})
    step({"g": [0, 1]})
    with pytest.raises(ad.NotFiniteError, match='next value of "peak"'):
        step({"g": [1, 0]})
    assert (peak.value.tolist(), sd["w"].value) == ([-np.inf, 0], 0)


def test_an_exported_step_keeps_its_values_and_checks_its_sizes():
    sd = ad.Graph(0)
    x, y, z = sd.placeholder("x", ("batch", 2)), sd.placeholder("y", ("batch",)), sd.placeholder("z", (None,))
    guess = x @ sd.var("w", [1.0, 2])
    model = sd.train_step(((guess - y) ** 2).mean() + sd.loss.mean_squared_error(guess, z), ad.Adam(0.5)).to_onnx()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [output.name for output in session.get_outputs()]
    feeds = {"x": np.ones((3, 2), "float32"), "y": np.zeros(3, "float32"), "z": np.zeros(3, "float32")}
    good, bad = (dict(zip(names, session.run(None, feeds | {"x": feeds["x"] * n}), strict=True)) for n in (1, np.nan))
    assert names[-1] == "step/skipped" and not good["step/skipped"] and bad["step/skipped"]
    np.testing.assert_allclose(good["w.next"], [0.5, 1.5], rtol=1e-5)
    for name in names[1:-1]:
        np.testing.assert_array_equal(bad[name], sd[name.removesuffix(".next")].value)
    for short in "yz":
        with pytest.raises(Exception, match="out of data bounds"):
            session.run(None, feeds | {short: np.zeros(1, "float32")})


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_small_changes_add_up_in_a_narrow_weight(sd, dtype):
    step = slope(sd, ad.Adam(1e-3), dtype=dtype)
    for start in (1, 8):
        sd["w"].value = [start]
        for _ in range(200):
            step({"g": 1})
        assert sd["w"].value == np.asarray([start - 0.2], sd["w"].dtype)


def test_each_weight_counts_its_own_updates(sd):
    late = sd.var("late", 0.0)
    step = sd.train_step(sd.var("w", 0.0) + late, ad.Adam(1e-3))
    for convert, count in [
        (sd.convert_to_constant, 5_000 if sd.executor == "native" else 50),
        (sd.convert_to_variable, 100),
    ]:
        convert(late)
        for _ in range(count):
            step()
    assert late.value == pytest.approx(-0.1, rel=1e-4)


@pytest.mark.parametrize("place", ["alone", "in a scan", "under a derivative"])
def test_a_frozen_batch_norm_uses_its_stored_statistics(sd, place):
    x, w = sd.placeholder("x", ("batch", 1)), sd.var("w", 1.0)
    moments = sd.state("mean", [1.0]), sd.state("variance", [4.0])

    def normalized(x):
        return sd.nn.batch_norm(x, *moments, epsilon=0)

    y = sd.scan(lambda c, _: (normalized(c), None), x * w, length=1)[0] if place == "in a scan" else normalized(x * w)
    y = sd.grad(y**2, x) if place == "under a derivative" else y
    feeds, step, function = {"x": [[3], [7]]}, sd.train_step(y.sum(), ad.Sgd(1)), sd.compile(y, training=True)
    np.testing.assert_allclose(y.eval(feeds, training=True).sum(), 0, atol=1e-6)
    for moment in moments:
        sd.convert_to_constant(moment)
    for got in (y.eval(feeds, training=True), function(feeds)[y]):
        np.testing.assert_allclose(got, [[1], [3]])
    assert step(feeds).loss == 4 and w.value == (-8 if place == "under a derivative" else -4)


def two_layers(sd, x, **second):
    return sd.nn.linear(sd.nn.sigmoid(x @ sd.var("first", shape=(3, 3))), sd.var("second", shape=(3, 3), **second))


def recurrent(sd, x):
    return sd.rnn.lstm(x[:, None], sd.var("first", shape=(12, 3)), sd.var("state", shape=(12, 3)))[0]


@pytest.mark.parametrize(
    "model",
    [
        two_layers,
        lambda sd, x: x + x @ sd.var("first", shape=(3, 2)) @ sd.var("second", shape=(2, 3)),
        lambda sd, x: x - sd.var("first", shape=(2, 2)) @ sd.var("second", shape=(2, 3)),
        lambda sd, x: sd.var("first", shape=(9, 2))[x.argmax(1)] @ sd.var("second", shape=(2, 3)),
        lambda sd, x: recurrent(sd, x) @ sd.var("second", shape=(3, 3)),
    ],
)
def test_two_stacked_matrices_of_zeros_are_refused(model):
    sd, feeds = ad.Graph(0, "numpy"), {"x": np.ones((2, 3))}
    step = sd.train_step(((model(sd, sd.placeholder("x", (2, 3))) - 2) ** 2).mean(), ad.Sgd(1))
    with pytest.raises(ad.ArgumentError, match=r'"first" and "second" are both all zeros.*init='):
        step(feeds)
    sd["second"].value = np.ones(sd["second"].shape)
    step(feeds)
    assert sd["first"].value.any()


@pytest.mark.parametrize(
    "model",
    [
        lambda sd, x: two_layers(sd, x, init=ad.init.He()),
        lambda sd, x: x @ sd.var("first", shape=(3, 3)) + x @ sd.var("second", shape=(3, 3)),
        lambda sd, x: (h := x + x @ sd.var("first", shape=(3, 3))) + h @ sd.var("second", shape=(3, 3)),
        lambda sd, x: (h := x @ sd.var("first", shape=(3, 3))) + h @ sd.var("second", shape=(3, 3)),
        recurrent,
    ],
)
def test_matrices_of_zeros_that_can_learn_do(model):
    sd = ad.Graph(0, "numpy")
    sd.train_step(((model(sd, sd.placeholder("x", (2, 3))) - 2) ** 2).mean(), ad.Sgd(1))({"x": np.ones((2, 3))})
    assert sd["first"].value.any()


def test_strict_loading_needs_the_models_states_but_not_a_steps():
    sd = ad.Graph(0)
    sd.state("mean", [0.0]), slope(sd, ad.Adam(accumulate=2))
    assert sd.set_values({"w": [2]}, strict=False).missing == ["mean"]
    with pytest.raises(ad.UnknownNameError, match="missing: mean"):
        sd.set_values({"w": [2]})
    assert sd.set_values({"w": [2], "mean": [1]}) == ([], [])


@pytest.mark.parametrize(
    ("name", "advice"), [("lr", "write learning_rate="), ("eps", "write epsilon="), ("a", "betas")]
)
def test_another_librarys_setting_is_given_our_name(name, advice):
    with pytest.raises(ad.ArgumentError, match=f"Adam has no setting {name}=.*{advice}"):
        ad.Adam(**{name: 0.1})
