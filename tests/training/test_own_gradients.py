"""`train_step(gradients=)`."""

import numpy as np
import pytest

import anydiff as ad

X, Y = np.float32([[3, 4], [0.3, 0.4], [6, 0]]), np.float32([1, 1, 1])


def clipped_step(sd, **options):
    x, y = sd.placeholder("x", ("batch", 2)), sd.placeholder("y", ("batch",))
    w, b = sd.var("w", np.zeros(2, np.float32)), sd.var("b", np.float32(0))

    def loss_of(x, y):
        return ((x @ w + b - y) ** 2).mean() / 2

    each = sd.vmap(lambda x, y: sd.grad(loss_of(x, y), w))(x, y)
    clipped = each / sd.math.maximum(sd.math.sqrt((each**2).sum(1, keepdims=True)), 1)
    return sd.train_step(loss_of(x, y), ad.Sgd(1, **options), gradients={"w": clipped.mean(0)}, name="step")


CLIPPED = np.mean([[0.6, 0.8], [0.3, 0.4], [1, 0]], 0)


def test_they_replace_the_losss_for_those_weights_alone_and_are_saved(sd, tmp_path):
    clipped_step(sd)
    sd.save(tmp_path / "file")
    for graph in (sd.copy(), ad.load(tmp_path / "file"), sd):
        assert graph.steps["step"]({"x": X, "y": Y}).loss == 0.5
        np.testing.assert_allclose([*graph["w"].value, graph["b"].value], [*CLIPPED, 1], 1e-6)


def test_accumulated_calls_weigh_them_as_they_would_the_losss(sd):
    step = clipped_step(sd, accumulate=2)
    for part in (slice(2), slice(2, 3)):
        step({"x": X[part], "y": Y[part]})
    np.testing.assert_allclose(sd["w"].value, CLIPPED, 1e-6)


def test_a_weight_that_the_loss_does_not_reach_is_trained_and_a_nan_is_not_stored(sd):
    w, other, g = sd.var("w", np.float32(1)), sd.var("other", np.float32(1)), sd.placeholder("g", ())
    step = sd.train_step(w * w, ad.Sgd(0.25), gradients={other: g})
    step({g: 2})
    with pytest.raises(ad.NotFiniteError, match="other"):
        step({g: np.nan})
    assert (w.value, other.value) == (0.5, 0.5)


def test_mistakes_are_named():
    sd = ad.Graph()
    w, v, x = sd.var("w", np.ones(2, np.float32)), sd.var("v", np.float32(1)), sd.placeholder("x", ("batch", 2))
    loss = (x @ w * v).mean()
    for options, error, text in [
        ({"gradients": {w: v}}, ad.ShapeError, 'the gradient of "w"'),
        ({"gradients": {x: x}}, ad.ArgumentError, "only an sd.var"),
        ({"gradients": {w: w}, "wrt": [v]}, ad.ArgumentError, "which wrt leaves out"),
        ({"gradients": [w]}, ad.ArgumentError, "gradients"),
    ]:
        with pytest.raises(error, match=text):
            sd.train_step(loss, ad.Sgd(1), **options)
    with pytest.raises(ad.ArgumentError, match="LBFGS"):
        sd.train_step(loss, ad.LBFGS(), gradients={w: w})
    with pytest.raises(ad.ArgumentError, match="one mean or one sum"):
        sd.train_step(loss + (x @ w).sum(), ad.Sgd(1, accumulate=2), gradients={w: w})
