import numpy as np
import pytest

import anydiff as ad

ONE = {"inputs": {"x": "T"}, "outputs": {"y": "T"}, "dtypes": {"T": ad.FLOATS}}
RULE = {"inputs": {"x": "T", "dy": "T"}, "outputs": {"dx": "T"}}


def cube_with(rule):
    @ad.kernel_op(**ONE, shapes=lambda x: [x])
    def cube(xp, x):
        return x**3

    @ad.derivative(cube, **RULE)
    def cube_bp(sd, x, dy):
        return rule(sd, x, dy)

    return cube


def slightly_wrong():
    return cube_with(lambda sd, x, dy: 3.001 * x * x * dy)


def test_a_right_rule_passes_in_any_dtype():
    for dtype in ad.FLOATS:
        ad.check_op(cube_with(lambda sd, x, dy: 3 * x * x * dy), np.linspace(-1, 2, 5).astype(dtype))


def test_the_first_wrong_op_is_named_among_many():
    sd = ad.Graph()
    x = sd.placeholder("x", ("n",), "float16")
    y = slightly_wrong()(sd.math.sin(slightly_wrong()(sd.math.tanh(x), name="first")), name="second").sum()
    before = sd.summary()
    with pytest.raises(ad.GradientError, match='cube "first": cube_bp is wrong: the derivative of order 1'):
        ad.check_gradients(y, x, {"x": [0.5, 1, 2, -1]})
    assert sd.summary() == before


def test_a_wrong_op_is_found_inside_bodies():
    cube = slightly_wrong()

    @ad.op(**ONE)
    def outer(sd, x):
        return sd.scan(lambda carry, item: (sd.math.sin(cube(carry + item)), None), x[0], x)[0]

    with pytest.raises(ad.GradientError, match="cube_bp is wrong"):
        ad.check_op(outer, np.array([0.3, 0.5]))


def test_a_rule_that_is_right_at_first_order_only():
    frozen_slope = cube_with(lambda sd, x, dy: sd.as_variable(np.array([3.0, 12.0])) * dy)
    ad.check_op(frozen_slope, np.array([1.0, 2.0]), order=1)
    saved = cube_with(lambda sd, x, dy: 3 * x * sd.stop_gradient(x) * dy)
    ad.check_op(saved, np.array([1.0, 2.0]), order=1)
    with pytest.raises(ad.GradientError, match=r"cube_bp is wrong: .* order 2"):
        ad.check_op(saved, np.array([1.0, 2.0]), order=2)


def test_a_nan_gradient_is_wrong():
    with pytest.raises(ad.GradientError, match="nan"):
        ad.check_op(cube_with(lambda sd, x, dy: x * dy * np.nan), np.ones(2))


def test_a_large_value_does_not_hide_a_wrong_slope():
    sd = ad.Graph()
    x = sd.var("x", [1, 2])
    with pytest.raises(ad.GradientError, match="cube_bp"):
        ad.check_gradients(cube_with(lambda sd, x, dy: 2 * x * x * dy)(x) + 1e6, x)


def test_draws_and_stopped_gradients_are_held_fixed():
    sd = ad.Graph(seed=1)
    x = sd.var("x", np.linspace(1, 2, 20))
    ad.check_gradients(sd.nn.dropout(x * x) * sd.stop_gradient(x) * sd.random.normal((20,)), x, order=3, training=True)


def test_checking_does_not_change_later_draws():
    draws = []
    for checks in (False, True):
        sd = ad.Graph(seed=1)
        x = sd.var("x", 1.0)
        if checks:
            ad.check_gradients(x * x, x)
        draws.append(sd.random.normal((3,)).eval().tolist())
    assert draws[0] == draws[1]


def test_a_kink_gives_a_warning():
    sd = ad.Graph()
    x = sd.var("x", [0, 1])
    with pytest.warns(UserWarning, match="kink"):
        ad.check_gradients(sd.nn.relu(x), x)


def test_bad_arguments_of_check_gradients():
    sd = ad.Graph()
    x = sd.placeholder("x", (2,))
    for feeds in (np.ones(2), 2):
        with pytest.raises(ad.FeedError, match="feeds must be a dict"):
            ad.check_gradients(x * x, x, feeds)
    for wrt in ([], None):
        with pytest.raises(ad.ArgumentError, match="nothing to check: wrt"):
            ad.check_gradients(x * x, wrt, {x: [1, 2]})
    with pytest.raises(ad.ArgumentError, match="order must be an integer of at least 1, not 0"):
        ad.check_gradients(x * x, x, {x: [1, 2]}, order=0)


def test_check_op_gives_lists_a_dtype_that_the_op_takes():
    ad.check_op(cube_with(lambda sd, x, dy: 3 * x * x * dy), [1, 2, 3], order=1)
    with pytest.raises(ad.GradientError):
        ad.check_op(cube_with(lambda sd, x, dy: 2 * x * x * dy), [1, 2, 3], order=1)
    with pytest.raises(ad.ArgumentError, match="arrays must be a list"):
        ad.check_op("concat", 1.0)
