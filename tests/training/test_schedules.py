import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose

import anydiff as ad
from anydiff.schedules import Cosine, Exponential, Inverse, OneCycle, Piecewise, Polynomial, Step, WarmUp

# A schedule, its base rate, and its first rates.
CURVES = [
    (Step(0.8, 2, 0.5), 0.8, [0.8, 0.8, 0.4, 0.4, 0.2]),
    (Step(1, 2, 0), 1, [1, 1, 0, 0]),
    (Exponential(0.9, 1 / 3), 0.9, [0.9, 0.3, 0.1]),
    (Inverse(0.6, 0.5), 0.6, [0.6, 0.4, 0.3, 0.24]),
    (Inverse(0.9, 1, 2), 0.9, [0.9, 0.225, 0.1]),
    (Polynomial(0.9, 3, power=2), 0.9, [0.9, 0.4, 0.1, 0, 0, 0]),
    (Polynomial(0.5, 4, 0.1, 0.5), 0.5, [0.5, 0.1 + 0.2 * 3**0.5, 0.1 + 0.2 * 2**0.5, 0.3, 0.1, 0.1]),
    (Cosine(0.5, 3, 0.1), 0.5, [0.5, 0.4, 0.2, 0.1, 0.1, 0.1]),
    (Piecewise({3: 0.7, 0: 0.1, 1: 0.3}), 0.1, [0.1, 0.3, 0.3, 0.7, 0.7]),
    (Piecewise({0: 0, 2: 0.3}), 0.3, [0, 0, 0.3, 0.3]),
    (OneCycle(0.9, 8, 0.5, "cos", 9, 1), 0.9, [0.1, 0.3, 0.7, 0.9, 0.5 + 0.08**0.5, 0.5, 0.5 - 0.08**0.5, 0.1, 0.1]),
    (OneCycle(0.6, 6, 0.5, "linear", 3, 2, True), 0.6, [0.2, 0.4, 0.6, 0.4, 0.2, 0.1, 0.1, 0.1]),
    (OneCycle(0.8, 4, 0.25, "linear", 2, 2), 0.8, [0.8, 0.6, 0.4, 0.2, 0.2]),  # no time to rise
    (WarmUp(0.3, 3), 0.3, [0, 0.1, 0.2, 0.3, 0.3]),
    (WarmUp(Exponential(0.4, 0.5), 2, 0.5), 0.4, [0.2, 0.3, 0.4, 0.2, 0.1]),
    (WarmUp(Exponential(0.4, 0.5), 0), 0.4, [0.4, 0.2]),
]
each_curve = pytest.mark.parametrize(("schedule", "base", "rates"), CURVES, ids=[repr(curve[0]) for curve in CURVES])


@each_curve
def test_calling_gives_the_rate(schedule, base, rates):
    found = [schedule(done) for done in np.arange(len(rates))]
    assert {type(rate) for rate in found} == {float}
    assert_allclose(found, rates, rtol=1e-14)
    assert 0 <= schedule(10**12) <= rates[-1] * (1 + 1e-14)


@each_curve
@pytest.mark.parametrize("scale", [1, 3])
def test_a_step_follows_it_in_proportion_to_the_base_rate(sd, schedule, base, rates, scale):
    w = sd.var("w", np.float64(0))
    step = sd.train_step(-w, ad.Sgd(schedule))
    if scale != 1:
        step.learning_rate = scale * base
    for total in np.cumsum(rates):
        step()
        assert_allclose(w.value, scale * total, rtol=1e-14)


@each_curve
def test_fields_rebuild_it(schedule, base, rates):
    twin = type(schedule)(**{field.name: getattr(schedule, field.name) for field in dataclasses.fields(schedule)})
    assert twin == schedule and hash(twin) == hash(schedule)


def test_fields_are_plain():
    assert repr(Step(np.float32(0.5), np.int64(3))) == "Step(learning_rate=0.5, step_size=3, gamma=0.1)"
    assert repr(Piecewise([[np.int32(4), 1.0], [0, np.float64(2)]])) == "Piecewise(rates=((0, 2.0), (4, 1.0)))"


def test_boundaries_are_exact_after_many_updates():
    edge = 49 * (2**30 + 1)
    for schedule in Step(1, edge, 0.5), Piecewise({0: 1, edge: 0.5}):
        assert (schedule(edge - 1), schedule(edge)) == (1, 0.5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Step(0.1, 0), "step_size"),
        (lambda: Step(0.1, 2.5), "step_size"),
        (lambda: Exponential(float("inf"), 0.5), "learning_rate must be finite"),
        (lambda: Exponential(0.1, float("nan")), "gamma"),
        (lambda: Inverse(0.1, 1, -1), "power"),
        (lambda: Polynomial(0.1, 10, power=0), "power"),
        (lambda: Cosine(0.1, 10**400), "total_updates"),
        (lambda: Cosine(0, 10, 0.1), "WarmUp"),
        (lambda: Piecewise([0.1, 0.2]), "must map"),
        (lambda: Piecewise({5: 0.1}), "key 0"),
        (lambda: Piecewise({0: 0.1, -1: 0.1}), "each key"),
        (lambda: Piecewise({0: "fast"}), "each rate"),
        (lambda: Piecewise({0: 0}), "above 0"),
        (lambda: OneCycle(0.1, 10, 0.6, three_phase=True), "with three_phase"),
        (lambda: OneCycle(0.1, 10, anneal_strategy="cosine"), "anneal_strategy"),
        (lambda: OneCycle(0.1, 10, div_factor=0), "div_factor"),
        (lambda: WarmUp(lambda done: 0.1, 10), "learning_rate"),
        (lambda: WarmUp(0.1, 10, 2), "start_factor"),
        (lambda: WarmUp(0.1, 10)(-1), "updates"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ad.ArgumentError, match=message):
        make()
