"""Jacobians, Hessians and Laplacians against closed forms."""

import numpy as np
import pytest

import anydiff as ad
from anydiff.transforms import jacobians

RNG = np.random.default_rng(0)


def value(sd, y, feeds=None, **options):
    return sd.output(feeds or {}, y, **options)[y]


@pytest.fixture(params=["whole", "in chunks"])
def chunks(request, monkeypatch):
    if request.param == "in chunks":
        monkeypatch.setattr(jacobians, "_MAX_CHUNK_BYTES", 200)


@pytest.mark.parametrize(("inputs", "outputs"), [(2, 7), (7, 2)])
def test_each_examples_derivatives_of_a_layer(sd, chunks, inputs, outputs):
    w, given = RNG.normal(size=(inputs, outputs)), RNG.normal(size=(3, inputs))
    x = sd.placeholder("x", ("n", inputs), "float64")
    y, z = sd.math.sin(x @ w), given @ w
    hessian = -np.einsum("no,io,jo->noij", np.sin(z), w, w)
    for function, expected in [
        (sd.jacobian, np.cos(z)[:, :, None] * w.T),
        (sd.hessian, hessian),
        (sd.laplacian, np.einsum("noii->no", hessian)),
    ]:
        np.testing.assert_allclose(value(sd, function(y, x, batch_dims=1), {x: given}), expected)
    whole = np.einsum("no,io,nm->nomi", np.cos(z), w, np.eye(3))
    np.testing.assert_allclose(value(sd, sd.jacobian(y, x), {x: given}), whole)


def test_residuals_by_a_networks_weights(sd, chunks):
    w, v, x = sd.var("w", RNG.normal(size=(3, 4))), sd.var("v", RNG.normal(size=4)), RNG.normal(size=(50, 3))
    by_w, by_v = sd.jacobian(sd.math.tanh(x @ w) @ v, [w, v])
    hidden = np.tanh(x @ w.value)
    np.testing.assert_allclose(value(sd, by_v), hidden)
    np.testing.assert_allclose(value(sd, by_w), x[:, :, None] * ((1 - hidden**2) * v.value)[:, None])


def test_a_laplacian_of_a_deep_network_and_its_gradient(sd):
    x, given = sd.placeholder("x", ("n", 5), "float64"), RNG.normal(size=(4, 5))
    w = sd.var("w", RNG.normal(size=(5, 5)))
    y = sd.math.exp(-((sd.math.tanh(x @ w) @ w) ** 2).sum(1) / 9)
    slopes = sd.grad(y.sum(), x)
    traced = sum(sd.grad(slopes[:, i].sum(), x)[:, i] for i in range(5))
    ours, theirs = ([z, sd.grad((z**2).sum(), w)] for z in (sd.laplacian(y, x, batch_dims=1), traced))
    for got, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(value(sd, got, {x: given}), value(sd, expected, {x: given}), 1e-9)


def test_one_elements_infinity_stays_in_its_own_entry(sd):
    x = sd.var("x", np.float64([0, 4]))
    for y in (sd.math.sqrt(x), sd.concat([sd.math.sqrt(x)] * 2)):
        np.testing.assert_array_equal(value(sd, sd.jacobian(y, x))[:2], [[np.inf, 0], [0, 0.25]])


@pytest.mark.parametrize("function", ["jacobian", "hessian", "laplacian"])
def test_examples_that_mix_are_an_error(sd, function):
    x, given = sd.placeholder("x", ("n", 2)), RNG.normal(size=(4, 2)).astype(np.float32)
    y = getattr(sd, function)(ad.layers.BatchNorm()(x) ** 2, x, batch_dims=1)
    assert np.isfinite(value(sd, y, {x: given})).all()
    with pytest.raises(ad.Error, match="the examples mix"):
        value(sd, y, {x: given}, training=True)
