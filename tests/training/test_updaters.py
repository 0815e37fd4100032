import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose

import anydiff as ad
from anydiff.training import updaters
from anydiff.training.updaters import (
    AdaBelief,
    AdaDelta,
    AdaGrad,
    Adam,
    AdaMax,
    AdamW,
    AMSGrad,
    Nadam,
    Nesterovs,
    RmsProp,
    Sgd,
)

EVERY = [getattr(updaters, name) for name in updaters.__all__]
GRADIENTS = np.random.default_rng(0).standard_normal((12, 5)) * np.geomspace(3, 0.1, 12)[:, None]
T = np.arange(1.0, 13)[:, None]


def decayed(values, decay):
    """For each t, the sum over s <= t of decay ** (t - s) * values[s]: a recurrence in closed form."""
    return np.tril(decay ** np.abs(T - T.T)) @ values


def average(values, decay):
    return (1 - decay) * decayed(values, decay)


def unbiased(values, decay):
    return average(values, decay) / (1 - decay**T)


def adam(g):
    return unbiased(g, 0.8) / (np.sqrt(unbiased(g**2, 0.7)) + 0.01)


def amsgrad(g):
    return unbiased(g, 0.8) / (np.sqrt(np.maximum.accumulate(average(g**2, 0.7)) / (1 - 0.7**T)) + 0.01)


def adamax(g):
    return unbiased(g, 0.8) / (np.tril(0.7 ** np.abs(T - T.T))[:, :, None] * (np.abs(g) + 0.01)).max(1)


def nadam(g):
    now, ahead = (0.8 * (1 - 0.96 ** (0.5 * t) / 2) for t in (T, T + 1))
    product = np.cumprod(now, 0)
    mean = ahead * average(g, 0.8) / (1 - product * ahead) + (1 - now) * g / (1 - product)
    return mean / (np.sqrt(unbiased(g**2, 0.7)) + 0.01)


def adabelief(g):
    variance = decayed(0.3 * (g - average(g, 0.8)) ** 2 + 0.01, 0.7)
    return unbiased(g, 0.8) / (np.sqrt(variance / (1 - 0.7**T)) + 0.01)


def adadelta(g):
    changes = np.zeros_like(g)
    for t in range(len(g)):
        earlier = average(changes**2, 0.6)[t - 1] if t else 0
        changes[t] = g[t] * np.sqrt((earlier + 0.01) / (average(g**2, 0.6)[t] + 0.01))
    return changes


def centered(g):
    return g / (np.sqrt(average(g**2, 0.6) - average(g, 0.6) ** 2) + 0.01)


FORMULAS = [
    (Sgd(0.1, 0.7, 0.25), lambda g: decayed(np.where(T > 1, 0.75, 1) * g, 0.7)),
    (Nesterovs(0.1), lambda g: g + 0.9 * decayed(g, 0.9)),
    (Adam(0.1, (0.8, 0.7), 0.01), adam),
    (AMSGrad(0.1, (0.8, 0.7), 0.01), amsgrad),
    (AdaMax(0.1, (0.8, 0.7), 0.01), adamax),
    (Nadam(0.1, (0.8, 0.7), 0.01, 0.5), nadam),
    (AdaBelief(0.1, (0.8, 0.7), 0.01), adabelief),
    (AdaGrad(0.1, 0.2, 0.5, 0.01), lambda g: g / (np.sqrt(0.5 + np.cumsum(g**2, 0)) + 0.01) / (1 + 0.2 * (T - 1))),
    (AdaDelta(0.1, 0.6, 0.01), adadelta),
    (RmsProp(0.1, 0.6, 0.01), lambda g: g / (np.sqrt(average(g**2, 0.6)) + 0.01)),
    (RmsProp(0.1, 0.6, 0.01, centered=True), centered),
    (RmsProp(0.1, 0.6, 0.01, 0.5, True), lambda g: decayed(centered(g), 0.5)),
]


def path(sd, updater, gradients, dtype="float64", start=0.0, name="w"):
    """The weights after each step, when the gradients are those given."""
    w = sd.var(name, np.full(gradients.shape[1], start, dtype))
    x = sd.placeholder(f"{name}_gradient", w.shape, dtype)
    step, weights = sd.train_step(w.astype("float64") * x, updater), []
    for gradient in gradients:
        step({x: gradient})
        weights.append(w.value.copy())
    return np.array(weights)


@pytest.mark.parametrize(("updater", "formula"), FORMULAS, ids=[repr(updater) for updater, _ in FORMULAS])
def test_each_follows_its_formula(sd, updater, formula):
    assert_allclose(path(sd, updater, GRADIENTS), -0.1 * np.cumsum(formula(GRADIENTS), 0), rtol=1e-11)


def test_adamw_shrinks_the_weight_and_leaves_the_gradient_alone(sd):
    shrink = 1 - 0.1 * 0.01
    expected = 2 * shrink**T - 0.1 * decayed(adam(GRADIENTS), shrink)
    assert_allclose(path(sd, AdamW(0.1, (0.8, 0.7), 0.01), GRADIENTS, start=2), expected, rtol=1e-12)


@pytest.mark.parametrize("kind", EVERY)
def test_float16_weights_survive_gradients_whose_squares_do_not_fit(sd, kind):
    gradients = np.array([[0, 1e-4, -1, 500]] * 3, "float16")
    narrow = path(sd, kind(0.25), gradients, "float16")
    assert narrow.dtype == "float16" and (narrow[:, 1:] != 0).all()
    assert_allclose(narrow, path(sd, kind(0.25), gradients, name="wide"), rtol=2e-3)


def test_centered_rmsprop_has_no_negative_variance_under_a_steady_gradient(sd):
    gradients = np.tile(np.linspace(0.1, 3, 64), (60, 1))
    assert np.isfinite(path(sd, RmsProp(alpha=0.6, centered=True), gradients, "float32")).all()


def test_default_rates():
    others = {AdaMax: 2e-3, Nadam: 2e-3, AdaGrad: 1e-2, RmsProp: 1e-2, AdaDelta: 1}
    assert [kind().learning_rate for kind in EVERY] == [others.get(kind, 1e-3) for kind in EVERY]


@pytest.mark.parametrize("kind", EVERY)
def test_fields_are_plain_and_rebuild_the_updater(kind):
    updater = kind(np.float32(0.5), weight_decay=np.float64(0.25))
    fields = dataclasses.asdict(updater)
    assert {type(value) for value in fields.values()} <= {float, int, bool, tuple, type(None)}
    assert kind(**fields) == updater and repr(updater) == f"{kind.__name__}(0.5, weight_decay=0.25)"


def test_lists_and_arrays_become_tuples():
    assert len({Adam(betas=betas) for betas in [(0.5, 0.75), [0.5, 0.75], np.array([0.5, 0.75], "float32")]}) == 1


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (Sgd, "nesterov", "yes"),
        (Nesterovs, "momentum", 0),
        (AdamW, "weight_decay", -1),
        (AdaMax, "betas", 0.9),
        (AMSGrad, "betas", (0.9, 1)),
        (AdaBelief, "epsilon", float("nan")),
        (Nadam, "momentum_decay", -1),
        (AdaGrad, "lr_decay", -1),
        (AdaGrad, "initial_accumulator_value", None),
        (AdaDelta, "rho", 1.5),
        (RmsProp, "alpha", 2),
        (RmsProp, "momentum", -1),
        (RmsProp, "centered", "no"),
    ],
)
def test_a_bad_setting_is_named(kind, name, value):
    with pytest.raises(ad.ArgumentError, match=name):
        kind(**{name: value})
