import numpy as np
import pytest

import anydiff as ad


def drawn(init, shape, seed=0):
    return ad.Graph(seed=seed).var("w", shape=shape, init=init).value


@pytest.mark.parametrize("suffix", ["", "Uniform"])
@pytest.mark.parametrize(
    ("shape", "in_axis", "fans"),
    [
        ((300, 100), None, (300, 100)),
        ((40, 80, 3, 3), None, (720, 360)),
        ((300, 100), 1, (100, 300)),
        ((3, 3, 40, 80), 2, (360, 720)),
    ],
)
def test_variances(suffix, shape, in_axis, fans):
    for name, variance in {"Xavier": 2 / sum(fans), "He": 2 / fans[0], "LeCun": 1 / fans[0]}.items():
        values = drawn(getattr(ad.init, name + suffix)(in_axis=in_axis), shape)
        assert values.var() == pytest.approx(variance, rel=0.04)
        assert (np.abs(values).max() <= np.sqrt(3 * variance) * 1.0001) == bool(suffix)


def test_the_others():
    wide = drawn(ad.init.Orthogonal(), (3, 2, 4)).reshape(3, 8)
    np.testing.assert_allclose(wide @ wide.T, np.eye(3), atol=1e-6)
    images = np.random.default_rng(0).normal(size=(1, 2, 4, 4)).astype("float32")
    assert (ad.Graph().cnn.conv2d(images, drawn(ad.init.Identity(), (2, 2, 3, 3)), padding=1).eval() == images).all()
    assert drawn(ad.init.Constant(2), (2,)).tolist() == [2, 2]
    assert drawn(ad.init.Normal(3, 0.1), (1000,)).mean() == pytest.approx(3, abs=0.02)
    assert drawn(ad.init.Uniform(2, 4), (1000,)).mean() == pytest.approx(3, abs=0.1)


def test_values_depend_on_the_seed_and_the_name():
    sd = ad.Graph(seed=0)
    other, w = (sd.var(name, shape=(3, 3), init=ad.init.He()).value for name in ("other", "w"))
    assert (
        (w == drawn(ad.init.He(), (3, 3))).all() and (w != other).all() and (w != drawn(ad.init.He(), (3, 3), 1)).all()
    )


@pytest.mark.parametrize("init", [ad.init.Xavier, np.ones, lambda shape: np.ones(shape), ad.init.Uniform(None, 1)])
def test_what_is_not_an_initialiser(init):
    with pytest.raises(ad.ArgumentError, match='variable "w": init'):
        drawn(init, (2, 3))


@pytest.mark.parametrize(
    ("shape", "use", "fan_in"),
    [
        ((1024, 16), lambda sd, w: sd.nn.linear(sd.ones((1, 16)), w), 16),
        ((1024, 16), lambda sd, w: sd.ones((1, 1024)) @ w, 1024),
        ((1024, 16), lambda sd, w: w @ sd.ones(16), 16),
        (
            (1024, 16),
            lambda sd, w: [(w**2).sum(), sd.ones((1, 16)) @ (w * sd.constant("mask", np.ones(w.shape))).T],
            16,
        ),
        ((1024, 16), lambda sd, w: sd.einsum("bi,oi->bo", sd.ones((2, 16)), w), 16),
        ((1024, 16), lambda sd, w: w[[0, 1]] @ sd.ones(16), 1024),
        ((1024, 16), lambda sd, w: sd.rnn.lstm(sd.ones((1, 1, 16)), w, sd.zeros((1024, 256))), 16),
        ((12, 64, 32), lambda sd, w: sd.ones((1, 64)) @ w, 64),
        ((12, 64, 32), lambda sd, w: sd.ones((1, 64)) @ w[3], 64),
        ((12, 64, 32), lambda sd, w: sd.scan(lambda _, item: (None, sd.nn.linear(sd.ones(32), item)), None, w), 32),
        ((128, 16, 3, 3), lambda sd, w: sd.cnn.conv2d(sd.ones((1, 16, 3, 3)), w), 144),
        ((128, 16, 3, 3), lambda sd, w: sd.cnn.deconv2d(sd.ones((1, 128, 3, 3)), w), 1152),
    ],
)
def test_the_fans_come_from_the_first_product(shape, use, fan_in):
    sd = ad.Graph(0)
    use(sd, w := sd.var("w", shape=shape, init=ad.init.He()))
    assert w.value.std() == pytest.approx((2 / fan_in) ** 0.5, rel=0.03)


def test_an_axis_or_a_value_that_is_given_and_a_second_product_change_nothing():
    sd = ad.Graph(0)
    given, set_, used = (sd.var(n, shape=(64, 4), init=ad.init.He(in_axis=0 if n == "a" else None)) for n in "abc")
    set_.value, _ = np.ones((64, 4)), sd.ones(64) @ used
    for weight in (given, set_, used):
        before = weight.value
        sd.nn.linear(sd.ones(4), weight)
        np.testing.assert_array_equal(weight.value, before)
