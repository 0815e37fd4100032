"""What all updaters share, the check for NaN, and profiles."""

import numpy as np
import pytest

import anydiff as ad


def two_weights(sd, updater):
    """The gradients are what is fed."""
    with sd.name_scope("encoder"):
        a = sd.var("a", [1.0, -1.0])
    b = sd.var("b", 2.0)
    return sd.train_step((a * sd.placeholder("da", (2,))).sum() + b * sd.placeholder("db", ()), updater)


def weights(sd):
    return pytest.approx([*sd["encoder/a"].value, float(sd["b"].value)], rel=1e-5, abs=1e-6)


@pytest.mark.parametrize(
    ("settings", "changes"),
    [
        ({"clip_value": 3.5}, [3, -3.5, 3.5]),
        ({"clip_norm": 6.5}, [1.5, -2, 6]),
        ({"clip_norm": 20}, [3, -4, 12]),
        ({"l1": 0.5}, [3.5, -4.5, 12.5]),
        ({"weight_decay": 0.5, "clip_value": 1}, [1.5, -1.5, 2]),
        ({"groups": {"encoder": {"learning_rate": 0.5}}}, [1.5, -2, 12]),
        ({"l1": 1, "groups": {("b", "encoder"): {"l1": 0}, "b": {"clip_value": 1}}}, [3, -4, 1]),
    ],
)
def test_settings(sd, settings, changes):
    two_weights(sd, ad.Sgd(1, **settings))({"da": [3, -4], "db": 12})
    assert list(np.subtract([1, -1, 2], changes)) == weights(sd)


def test_gradients_whose_squares_overflow_are_still_clipped(sd):
    two_weights(sd, ad.Sgd(1, clip_norm=5))({"da": [3e30, 0], "db": 4e30})
    assert weights(sd) == [-2, -1, -2]


def test_accumulation_equals_the_mean_gradient_in_one_update(sd):
    other, schedule = ad.Graph(0, "numpy"), ad.schedules.Exponential(0.1, 0.5)
    step, whole = two_weights(sd, ad.Adam(schedule, accumulate=2)), two_weights(other, ad.Adam(schedule))
    for first, second in [(1, 3), (-8, 2)]:
        step({"da": [first, 1], "db": 2})
        assert weights(sd) == weights(other).expected
        step({"da": [second, 1], "db": 0})
        whole({"da": [(first + second) / 2, 1], "db": 1})
    assert weights(sd) == weights(other).expected and step.scheduled_rate == 0.025


def test_a_new_rate_scales_groups_and_schedules_without_compiling(sd):
    step = two_weights(sd, ad.Sgd(ad.schedules.Exponential(1, 0.5), groups={"b": {"learning_rate": 0.1}}))
    step({"da": [1, 1], "db": 1})
    built, step.learning_rate = step._built, 4
    step({"da": [1, 1], "db": 1})
    assert weights(sd) == [-2, -4, 1.7] and step._built is built


@pytest.mark.parametrize(
    ("groups", "message"),
    [({"decoder": {}}, "neither a weight nor a scope"), ({"b": {"clip_norm": 1}}, "cannot set"), (["b"], "must map")],
)
def test_bad_groups(groups, message):
    with pytest.raises(ad.ArgumentError, match=message):
        two_weights(ad.Graph(), ad.Sgd(1, groups=groups))


def test_a_nan_stores_nothing_and_is_traced_past_harmless_ones(sd):
    x, w = sd.placeholder("x", ("batch", 1)), sd.var("w", [1.0])
    moments = sd.state("mean", shape=(1,)), sd.state("variance", [1.0])
    masked = sd.where(x > 5, sd.math.sqrt(x - 5, name="harmless"), 0)
    logarithm = sd.math.log(x * w, name="logarithm")
    step = sd.train_step((masked + logarithm + sd.nn.batch_norm(x, *moments)).sum(), ad.Adam(0.1))
    step({"x": [[1], [2]]})
    before = {v: v.value for v in sd.variables("variable") + sd.variables("state")}
    with pytest.raises(
        ad.NotFiniteError, match=r'(?s)log "logarithm": it made a NaN.*the loss.*logarithm = sd.math.log'
    ):
        step({"x": [[1], [-2]]})
    with pytest.raises(ad.NotFiniteError, match='placeholder "x": it holds a NaN'):
        step({"x": [[1], [np.nan]]})
    assert all(np.array_equal(variable.value, value) for variable, value in before.items()) and step.count == 1


def test_a_nan_in_a_gradient_names_the_derivative_and_the_infinity(sd):
    w = sd.var("w", 0.0)
    root = sd.math.sqrt(w, name="root")
    with pytest.raises(ad.NotFiniteError, match=r'(?s)sqrt_bp "gradient of root".*gradient of "w".*root = sd.math'):
        sd.train_step(root * root, ad.Sgd(1))()
    huge = sd.math.exp(w + 100, name="huge")
    with pytest.raises(ad.NotFiniteError, match=r'(?s)subtract.*from an infinity of exp "huge"'):
        sd.train_step(huge - huge, ad.Sgd(1))()


@pytest.mark.parametrize(("dtype", "start", "rate"), [("float16", 6e4, 1e4), ("bfloat16", 3.38e38, 2.3e36)])
def test_a_narrow_weight_that_overflows_is_not_stored(sd, dtype, start, rate):
    w = sd.var("w", [start], dtype=dtype)
    before, step = w.value, sd.train_step(-w.sum(), ad.Sgd(rate))
    with pytest.raises(
        ad.NotFiniteError, match='"update of w": it made an infinity that reached the next value of "w"'
    ):
        step()
    assert w.value == before and step.count == 0


LOOPS = {
    "scan": lambda sd, f, w: sd.scan(lambda c, _: (f(c), None), w, length=2)[0],
    "while": lambda sd, f, w: sd.while_loop(lambda n, _: n < 2, lambda n, c: (n + 1, f(c)), (0, w))[1],
    "branch": lambda sd, f, w: sd.if_cond(w < 1, lambda: f(w), lambda: w),
    "nested": lambda sd, f, w: LOOPS["scan"](sd, lambda c: LOOPS["branch"](sd, f, c), w),
}


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("order", [1, 2])
def test_a_gradients_infinity_is_traced_into_a_loop(loop, order):
    sd = ad.Graph(0, "numpy")
    w = sd.var("w", 0.0)
    y = LOOPS[loop](sd, lambda c: sd.math.power(c, 1.5 if order == 2 else 0.5) + c, w)
    with pytest.raises(ad.NotFiniteError, match=r"(?s)^power_bp.*y = LOOPS" if order == 1 else "^power_bp"):
        sd.train_step(sd.grad(y, w) if order == 2 else y, ad.Sgd(1))()


def test_a_nan_is_traced_into_a_loop(sd):
    w = sd.var("w", 2.0)
    last, _ = sd.scan(lambda c, _: (sd.math.log(c, name="inner") * 1.5, None), w, length=6)
    with pytest.raises(ad.NotFiniteError, match='log "inner": it made a NaN'):
        sd.train_step(last, ad.Sgd(1))()


def test_a_profile_uses_the_users_names_and_changes_nothing(sd):
    x, w = sd.placeholder("x", ("batch", 64)), sd.var("w", np.ones((64, 64), "float32"))
    hidden = sd.matmul(x, w, name="hidden")
    step, feeds = sd.train_step(hidden[hidden > 0].sum(), ad.Adam(0.1)), {"x": np.ones((32, 64))}
    profile = step.profile(feeds, repeats=2)
    assert {"hidden", "gradient of hidden", "update of w"} <= {name for kernel in profile for name in kernel.names}
    assert profile.seconds > 0 and "hidden" in str(profile) and step.count == 0 and (w.value == 1).all()
    assert "hidden" in str(sd.compile(hidden).profile(feeds))
