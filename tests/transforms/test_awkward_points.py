"""Derivatives at zeros, infinities, ties and kinks. The values are worked out by hand."""

import numpy as np
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import anydiff as ad


def derivatives(y, x, count):
    found = []
    for _ in range(count):
        y = x.graph.grad(y, x)
        found.append(y)
    values = x.graph.output(None, found)
    return [values[variable] for variable in found]


def gradient(y, x):
    return derivatives(y, x, 1)[0]


def test_the_branch_not_selected_adds_nothing_at_any_order(sd):
    x = sd.var("x", [-1, 4])
    y = sd.where(x > 0, sd.math.sqrt(x), 0)
    assert_allclose(derivatives(y, x, 4), [[0, 1 / 4], [0, -1 / 32], [0, 3 / 256], [0, -15 / 2048]], rtol=1e-6)


def test_a_guard_passes_through_a_broadcast(sd):
    x, w = sd.var("x", [-1, np.e]), sd.var("w", 3.0)
    y = sd.where(x > 0, w * sd.math.log(x), 0)
    assert_allclose(gradient(y, w), 1, rtol=1e-6)
    assert_allclose(gradient(sd.grad(y, w), x), [0, 1 / np.e], rtol=1e-6)
    columns = sd.var("columns", [-1, 4])
    z = sd.where([[False, True], [False, False], [False, True]], sd.math.sqrt(columns) * w, 0)
    assert_allclose(derivatives(z, columns, 3), [[0, 6 / 4], [0, -6 / 32], [0, 18 / 256]], rtol=1e-6)


def test_a_guard_passes_through_sums_and_means(sd):
    x = sd.var("x", [[-1, 1], [4, 1]])
    for reduced, scale in ((sd.math.sqrt(x).sum(1), 1), (sd.math.sqrt(x).mean(1), 0.5)):
        found = derivatives(sd.where([False, True], reduced, 0), x, 3)
        expected = [[[0, 0], [1 / 4, 1 / 2]], [[0, 0], [-1 / 32, -1 / 4]], [[0, 0], [3 / 256, 3 / 8]]]
        assert_allclose(found, scale * np.array(expected), rtol=1e-6)


def test_a_guard_passes_through_a_users_composite(sd):
    @ad.op(inputs={"x": "T", "w": "T"}, outputs={"y": "T"}, dtypes={"T": ad.FLOATS})
    def scaled_root(sd, x, w):
        return sd.math.sqrt(x) * w / w.size

    x, w = sd.var("x", [-1, 4]), sd.var("w", [2])
    y = sd.where(x > 0, scaled_root(x, w), 0)
    assert_allclose(derivatives(y, x, 2), [[0, 1 / 2], [0, -1 / 16]])
    assert_allclose(gradient(y, w), [2])


def test_nan_spreads_outside_a_where(sd):
    x = sd.var("x", 0.0)
    assert np.isnan(gradient(sd.math.sqrt(x) * sd.math.sqrt(x), x))
    y = sd.var("y", [-1, 4])
    root = sd.math.sqrt(y)
    assert_array_equal(gradient(sd.where(y > 0, root, 0) + root, y), [np.nan, 0.5])


def test_powers(sd):
    b = sd.var("b", [1, 1])
    assert_allclose(gradient([0.0, 2.0] ** b, b), [0, 1.3862944], rtol=1e-6)
    x = sd.var("x", np.array([0, 1e-200, -1]))
    assert_array_equal(derivatives(x**2, x, 4)[1:], [[2] * 3, [0] * 3, [0] * 3])
    assert_array_equal(derivatives(x ** sd.constant("two", 2.0), x, 4)[1:], [[2] * 3, [0] * 3, [0] * 3])
    base, exponent = sd.var("base", 2.0), sd.var("exponent", 0.0)
    assert gradient(sd.grad(base**exponent, base), exponent) == 0.5
    assert gradient(sd.grad(base**exponent, exponent), base) == 0.5


def test_the_norm_of_zeros(sd):
    x = sd.var("x", [0, 0])
    assert_array_equal(gradient(sd.linalg.norm(x), x), [0, 0])


def test_logsumexp(sd):
    for number, (values, result, slopes) in enumerate(
        [([-np.inf, -np.inf, 2], 2, [0, 0, 1]), ([-np.inf] * 3, -np.inf, [0, 0, 0]), ([1e9, 1e9], 1e9, [0.5, 0.5])]
    ):
        x = sd.var(f"x{number}", values)
        assert sd.math.logsumexp(x).eval() == result
        assert_array_equal(gradient(sd.math.logsumexp(x), x), slopes)


def test_products_with_zeros(sd):
    x, y = sd.var("x", [0, 2, 3]), sd.var("y", [2, 3, 0, 0])
    assert_array_equal(gradient(x.prod(), x), [6, 0, 0])
    expected = np.zeros((4, 4))
    expected[2, 3] = expected[3, 2] = 6
    assert_array_equal(sd.hessian(y.prod(), y).eval(), expected)


def test_stable_formulas_do_not_leak_their_kinks(sd):
    x = sd.var("x", 0.0)
    assert_allclose(derivatives(sd.nn.log_sigmoid(x), x, 4), [0.5, -0.25, 0, 0.125])
    assert_allclose(derivatives(sd.nn.softplus(x), x, 2), [0.5, 0.25])
    assert_allclose(derivatives(sd.math.logaddexp(x, 0), x, 2), [0.5, 0.25])
    assert_allclose(derivatives(sd.loss.sigmoid_cross_entropy(x, 1.0), x, 2), [-0.5, 0.25])


def test_the_tails_of_erf_and_gelu_are_accurate_and_then_zero(sd):
    """With no subnormal numbers between, which would slow the products that follow."""
    points = np.linspace(-16, 0, 129)
    x, bell = sd.var("x", points.astype("float32")), np.exp(-(points**2) / 2) / np.sqrt(2 * np.pi)
    of_erf, of_gelu = (sd.grad(y.sum(), x).eval() for y in (sd.math.erf(x), sd.nn.gelu(x)))
    np.testing.assert_allclose(of_erf, 2 * np.exp(-(points**2)) / np.sqrt(np.pi), 1e-5, 2e-19)
    np.testing.assert_allclose(of_gelu, scipy.special.ndtr(points) + points * bell, 0, 2e-7)
    assert all(abs(found[found != 0]).min() > 1e-20 for found in (of_erf, of_gelu))


def test_ties(sd):
    x, zero = sd.var("x", [1, 2, 2, 2]), sd.var("zero", 0.0)
    assert_allclose(gradient(x.max(), x), [0, 1 / 3, 1 / 3, 1 / 3], rtol=1e-6)
    assert_array_equal(gradient(sd.math.maximum(x, 2), x), [0, 0.5, 0.5, 0.5])
    assert_array_equal(gradient(sd.cnn.max_pool1d(x.reshape(1, 1, 4), 4), x), [0, 1, 0, 0])
    assert gradient(sd.nn.relu(zero), zero) == gradient(abs(zero), zero) == 0


def test_batch_norm_to_the_fourth_order(sd):
    t = sd.var("t", np.float64(0))
    y = sd.nn.batch_norm(sd.stack([1 + t, 2, 4]).reshape(3, 1), None, None, training=True)[0, 0]
    expected = [-1.069041531, 0.2290822917, 0.1963549877, 0.1823278282, 0.1402490546]
    assert_allclose([y.eval(), *derivatives(y, t, 4)], expected, rtol=1e-9)


def test_a_repeated_index(sd):
    x = sd.var("x", shape=(4,))
    assert_array_equal(gradient(x[[0, 2, 0]], x), [2, 0, 1, 0])


def test_an_unknown_dim_that_turns_out_to_be_one(sd):
    x, y = sd.placeholder("x", (None,)), sd.placeholder("y", (None,))
    for total in (sd.broadcast_to(x, (3, 5)), x + sd.zeros((3, 5)), 3 * (x + y)):
        assert_array_equal(sd.grad(total, x).eval({x: [1], y: np.zeros(5)}), [15])


def test_a_transposed_convolution_with_output_padding(sd):
    x, w = sd.var("x", [[[1, 2]]]), sd.var("w", [[[1, 10, 100]]])
    y = sd.cnn.deconv1d(x, w, stride=2, padding=1, output_padding=1)
    assert_array_equal(y.eval(), [[[10, 102, 20, 200]]])
    assert_array_equal(gradient(y, x), [[[110, 111]]])
    assert_array_equal(gradient(y, w), [[[2, 3, 3]]])


def test_normalising_far_from_zero(sd):
    x = sd.constant("x", np.float32(40000) + np.arange(4, dtype="float32")[:, None])
    y = sd.nn.batch_norm(x, None, None, training=True)
    assert_allclose(y.eval().ravel(), [-1.3416354, -0.4472118, 0.4472118, 1.3416354], rtol=1e-6)


def test_an_unused_last_carry_does_not_poison_a_scan(sd):
    x = sd.var("x", 4.0)
    _, seen = sd.scan(lambda carry, _: (sd.math.sqrt(carry - 3), carry), x, length=2)  # 4, 1, and then NaN
    assert_allclose(derivatives(seen, x, 2), [1.5, -0.25])
