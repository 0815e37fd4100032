import pickle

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
        ((1024, 16), lambda sd, w: sd.nn.linear(sd.ones(16), sd.concat([w, w * 2, sd.ones((5, 16))])), 16),
        ((1024, 16), lambda sd, w: sd.ones(16) @ sd.stack([w, w]).swapaxes(1, 2), 16),
        ((1024, 16), lambda sd, w: sd.nn.linear(sd.ones(16), sd.nn.dropout(w)), 16),
        ((1024, 16), lambda sd, w: sd.nn.linear(sd.ones(16), w + sd.ones((1024, 2)) @ sd.ones((2, 16))), 16),
        ((1024, 16), lambda sd, w: sd.nn.linear(sd.ones(16), w * sd.placeholder("mask", w.shape)), 16),
        ((1024, 16), lambda sd, w: (w * sd.placeholder("masks", ("batch", 1024, 16))) @ sd.ones(16), 16),
        ((1024, 16), lambda sd, w: w.at[[0, 1]].set(0) @ sd.ones(16), 16),
        ((1024, 16), lambda sd, w: sd.if_cond(sd.training, lambda: w * 2, lambda: w) @ sd.ones(16), 16),
        ((12, 64, 32), lambda sd, w: w[sd.placeholder("experts", ("batch",), "int64")] @ sd.ones(32), 32),
        ((1024, 16), lambda sd, w: (sd.placeholder("x", w.shape) + w) @ sd.var("layer", shape=(3, 16)).T, 1024),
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


@pytest.mark.parametrize(
    "use",
    [
        lambda sd, q, k: sd.nn.linear(sd.ones(64), sd.concat([q, k])),
        lambda sd, q, k: sd.nn.linear(sd.ones(128), sd.concat([q, k], 1)),
        lambda sd, q, k: sd.ones(64) @ sd.concat([q.T, k.T], 1),
        lambda sd, q, k: sd.nn.linear(sd.ones(64), sd.stack([q, k]).reshape(512, 64)),
        lambda sd, q, k: sd.ones(64) @ sd.concat([q, k]).reshape(2, 256, 64).swapaxes(1, 2),
        lambda sd, q, k: sd.einsum("i,noi->no", sd.ones(64), sd.stack([q, k])),
    ],
)
def test_a_fused_layer_starts_as_separate_ones_would(use):
    sd = ad.Graph(0)
    weights = [
        sd.var(name, shape=(256, 64), init=init) for name, init in [("q", ad.init.He()), ("k", ad.init.Xavier())]
    ]
    use(sd, *weights)
    assert [weight.value.var() for weight in weights] == pytest.approx([2 / 64, 2 / (64 + 256)], rel=0.04)


@pytest.mark.parametrize("copy", [ad.Graph.copy, lambda sd: pickle.loads(pickle.dumps(sd))])
@pytest.mark.parametrize("name", ["w", "doubled"])
def test_a_copy_of_the_graph_scales_its_own_weights(copy, name):
    sd = ad.Graph(0)
    w, used = (sd.var(name, shape=(1024, 16), init=ad.init.He()) for name in ("w", "used"))
    (w * 2).rename("doubled"), sd.ones(1024) @ used
    before, twin = w.value, copy(sd)
    twin.nn.linear(twin.ones(16), name), twin.nn.linear(twin.ones(16), "used")
    assert twin["w"].value.var() == pytest.approx(2 / 16, rel=0.04)
    assert np.array_equal(w.value, before) and np.array_equal(twin["used"].value, used.value)
    sd.nn.linear(sd.ones(16), name)
    np.testing.assert_array_equal(w.value, twin["w"].value)


def test_an_untouched_copy_of_a_weight_stays_equal_to_it():
    sd = ad.Graph(0)
    w, assigned = (sd.var(name, shape=(1024, 16), init=ad.init.He()) for name in ("w", "assigned"))
    assigned.value = changed = w.value
    changed[-1, -1] = 1
    copies = sd.state("target", w.value), sd.constant("start", w.value), sd.state("wide", w.value, dtype="float64")
    narrow, other = sd.state("narrow", w.value, dtype="bfloat16"), sd.state("other", changed)
    for weight in (assigned, w):
        sd.nn.linear(sd.ones(16), weight)
    assert w.value.var() == pytest.approx(2 / 16, rel=0.04) and np.array_equal(other.value, changed)
    for copy in (*copies, assigned, narrow):
        np.testing.assert_array_equal(copy.value, w.value.astype(copy.dtype))
