"""Updaters and schedules that users write."""

import dataclasses
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import anydiff as ad
from anydiff.training import updater as base
from tests.training.test_updaters import GRADIENTS, path


@dataclasses.dataclass(frozen=True)
class Lion(ad.Updater):
    betas: tuple[float, float] = (0.9, 0.99)
    moments = ("mean",)

    def change(self, sd, weight, gradient, moments, rate):
        ahead, mean = (beta * moments["mean"] + (1 - beta) * gradient for beta in self.betas)
        return rate * sd.math.sign(ahead), {"mean": mean}


class Langevin(ad.Updater):
    scalars = ("count",)

    def change(self, sd, weight, gradient, moments, rate):
        return rate * gradient + sd.random.normal(weight.shape) / moments["count"], {}


def graph():
    return ad.Graph(seed=0, executor="numpy", dtype="float64")


def quadratic(updater):
    sd = graph()
    sd.set_loss_variables(((sd.var("w", [1.0, -2.0]) - sd.placeholder("x", ("batch", 2))) ** 2).mean())
    sd.fit(DATA, updater, epochs=2)
    return sd


DATA = {"x": GRADIENTS[:, :2]}


def test_an_updater_has_the_common_settings(sd):
    w, mean, expected = np.ones(5), 0, []
    for count, gradient in enumerate(np.clip(GRADIENTS, -1, 1)):
        w = w - 0.1 / (1 + count) * (0.2 * w + np.sign(0.5 * mean + 0.5 * gradient))
        mean = 0.8 * mean + 0.2 * gradient
        expected.append(w)
    settings = {"clip_value": 1, "weight_decay": 0.2, "decoupled_weight_decay": True}
    lion = Lion(lambda count: 0.1 / (1 + count), groups={"w": {"betas": (0.5, 0.8)}}, **settings)
    assert_allclose(path(sd, lion, GRADIENTS, "float32", 1), expected, rtol=1e-5)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Lion(0.1, (0.5, 0.6), groups={"w": {"betas": (0.1, 0.2)}}),
        lambda: Langevin(0.1),
        lambda: ad.Adam(lambda t: 0.5**t, groups={"w": {"learning_rate": lambda t: 1 / (2 + t)}}),
    ],
)
def test_fit_carries_on_from_a_file(make, tmp_path):
    sd = quadratic(make())
    sd.save(tmp_path / "model")
    twins = [ad.load(tmp_path / "model", "numpy"), pickle.loads(pickle.dumps(sd)), sd.copy()]
    for each in (sd, *twins):
        each.fit(DATA, make(), epochs=2)
        assert list(each.steps) == ["fit"] and each["w"].value.tolist() == sd["w"].value.tolist()


def test_a_file_opens_without_its_updaters_class(tmp_path, monkeypatch):
    sd = quadratic(Lion(0.1, groups={"w": {"betas": (0.1, 0.2), "learning_rate": 0.3}}))
    sd.save(tmp_path / "model")
    with monkeypatch.context() as patch:
        patch.setattr(base, "_KINDS", {})
        loaded = ad.load(tmp_path / "model", "numpy")
        with pytest.raises(ad.UnsupportedOpError, match=r"define Lion, as it was, before ad\.load"):
            loaded.fit(DATA)
        loaded.save(tmp_path / "again")
    again = ad.load(tmp_path / "again", "numpy")
    again.fit(DATA), sd.fit(DATA)
    assert again["w"].value.tolist() == sd["w"].value.tolist()


def test_a_setting_that_is_code_is_not_saved(tmp_path):
    @dataclasses.dataclass(frozen=True)
    class Squashed(ad.Sgd):
        squash: object = abs

    with pytest.raises(ad.UnsupportedOpError, match="the squash of Squashed"):
        quadratic(Squashed()).save(tmp_path / "model")


def test_a_subclass_does_not_inherit_trust_in_its_changes():
    class Dividing(ad.Sgd):
        def change(self, sd, weight, gradient, moments, rate):
            return gradient / (weight - weight), {}

    with pytest.raises(ad.NotFiniteError, match='next value of "w"'):
        quadratic(Dividing())


@pytest.mark.parametrize(
    ("members", "error", "message"),
    [
        ({"change": lambda *given: given[3]}, ad.ArgumentError, "must return the change and a dict"),
        ({"moments": ("mean",)}, ad.ArgumentError, r"the moments \['mean'\], not \[\]"),
        ({"moments": "mean"}, ad.ArgumentError, "tuple of names"),
        ({"moments": ("master",)}, ad.ArgumentError, "another use"),
        ({"change": lambda *given: (given[3][:, None], {})}, ad.ShapeError, "the change that Own.change returns"),
        ({"__init__": lambda self: None}, ad.ArgumentError, "must be a @dataclass"),
        ({"__annotations__": {"beta": float}}, ad.ArgumentError, "must be a @dataclass"),
    ],
)
def test_a_mistake_in_an_updater_is_named(members, error, message):
    with pytest.raises(error, match=message):
        quadratic(type("Own", (ad.Updater,), {"change": lambda *given: (given[3], {})} | members)())


def halvings(count):
    return count.graph.while_loop(lambda n, _: n >= 3, lambda n, rate: (n - 3, rate / 2), (count, 0.3))[1]


T = np.arange(12)
TABLE = np.array([0.3, 0.1, 0.7])
FUNCTIONS = {
    "arithmetic": (lambda sd: lambda t: 0.1 * (t + 1) ** -0.5, 0.1 * (T + 1.0) ** -0.5),
    "a number": (lambda sd: lambda t: 0.1, np.full(12, 0.1)),
    "the graph's ops": (lambda sd: lambda t: sd.where(t < 4, 0.1, sd.math.exp(-t)), np.where(T < 4, 0.1, np.exp(-T))),
    "a branch": (lambda sd: lambda t: sd.if_cond(t < 4, lambda: 0.1, lambda: 1 / t), [0.1] * 4 + [*1 / T[4:]]),
    "a loop": (lambda sd: halvings, 0.3 / 2 ** (T // 3)),
    "a table": (lambda sd: lambda t: sd.take(TABLE, (t % 3).astype("int64")), TABLE[T % 3]),
    "a derivative": (lambda sd: lambda t: sd.grad(sd.math.log1p(t), t), 1 / (1 + T)),
    "restarts": (lambda sd: lambda t: ad.schedules.Cosine(0.2, 4)(t % 4), 0.1 + 0.1 * np.cos(np.pi * (T % 4) / 4)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_schedule_is_any_function_of_the_count(name, tmp_path):
    sd, (make, rates) = graph(), FUNCTIONS[name]
    updater = ad.Sgd(make(sd))
    assert not list(sd)
    assert_allclose([updater.learning_rate(count) for count in range(12)], rates, rtol=1e-14)
    assert_allclose(path(sd, updater, np.ones((11, 1)))[:, 0], -np.cumsum(rates)[:11], rtol=1e-14)
    sd.save(tmp_path / "model")
    step = ad.load(tmp_path / "model").steps["step"]
    step.learning_rate = 2
    assert step.updater == updater != ad.Sgd(lambda t: t) and step.scheduled_rate == pytest.approx(2 * rates[11])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda sd: ad.Sgd(lambda: 0.1), r"function of \(count\)"),
        (lambda sd: ad.Sgd(lambda t: None), "returned None"),
        (lambda sd: ad.Sgd(lambda t: t * np.ones(2)), "one number"),
        (lambda sd: ad.Sgd(lambda t: 0.1 if t < 5 else 0.2), r"sd\.where"),
        (lambda sd: ad.Sgd(lambda t: sd.random.uniform(()) * t), "count alone"),
        (lambda sd: ad.Sgd(lambda t: sd.where(sd.training, t, 0)), "count alone"),
        (lambda sd: ad.Sgd(lambda t, peak=sd.state("peak", 1.0): peak * t), 'count alone, but it reads "peak"'),  # noqa: B008
        (lambda sd: ad.Sgd(lambda t: t, groups={"w": {"learning_rate": 0.1}}), "no base rate"),
    ],
)
def test_a_mistake_in_a_schedule_is_named(make, message):
    with pytest.raises(ad.Error, match=message):
        make(graph())
