"""Derivatives of some eigenvectors and singular vectors, while other values repeat."""

import math

import numpy as np
import pytest

import anydiff as ad


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def rotation(size, seed=0):
    return np.linalg.qr(normal(size, size, seed=seed))[0]


def with_values(rows, columns, values):
    return (rotation(rows, 1)[:, : len(values)] * values) @ rotation(columns, 2)[:, : len(values)].T


def finite_difference(f, a, direction, order, step=0.03):
    """From the polynomial through 11 points on a line."""
    places = np.linspace(-1, 1, 11)
    values = [f(a + 5 * step * place * direction) for place in places]
    return np.polynomial.polynomial.polyfit(places, values, 10)[order] * math.factorial(order) / (5 * step) ** order


def assert_derivatives(f, a, order=3, declared=True, executor="numpy", ours=None):
    """`f(xp, a)` is written for both NumPy and a graph. It must not depend on the vectors' signs."""
    sd = ad.Graph(executor=executor)
    x = sd.placeholder("a", a.shape if declared else [None] * a.ndim, "float64")
    direction = normal(*a.shape, seed=7)
    direction /= np.linalg.norm(direction)
    y, slopes = (ours or f)(sd, x), []
    for _ in range(order):
        y = (sd.grad(y, x) * direction).sum()
        slopes.append(y)
    got = sd.output({x: a}, slopes)
    expected = [finite_difference(lambda a: f(np, a), a, direction, n + 1) for n in range(order)]
    np.testing.assert_allclose([got[slope] for slope in slopes], expected, rtol=1e-6, atol=1e-7, equal_nan=False)


def even(x):
    return (x**4 + x**6).sum()


def leading(xp, a):
    return even(xp.linalg.eigh(a)[1][..., -1])


LAST = np.array([False, False, False, True])
RANK_ONE = np.outer([1.0, 2, -1, 0.5], [1.0, 2, -1, 0.5])
STAR = np.array([[3.0, -1, -1, -1], [-1, 1, 0, 0], [-1, 0, 1, 0], [-1, 0, 0, 1]])  # a Laplacian: 0, 1, 1, 4
SYMMETRIC = {
    "diagonal": np.diag([1.0, 1, 1, 3]),
    "rank one": RANK_ONE,
    "laplacian": STAR,
    "equal within rounding": (rotation(4) * [1, 1, 1, 3]) @ rotation(4).T,
    "distinct": (rotation(4) * [-2, 0, 1, 3]) @ rotation(4).T,
    "batch": np.stack([STAR, np.diag([0.0, 0, 2, 0]), RANK_ONE]),
}
PICKS = {
    "ends": lambda xp, v: v[:, ::3],
    "element": lambda xp, v: v[1, 3],
    "list": lambda xp, v: v[:, [3, 0, 3]],
    "mask": lambda xp, v: v[:, LAST],
    "take": lambda xp, v: xp.take(v, np.array([0, 3]), 1),
    "take_along_axis": lambda xp, v: xp.take_along_axis(v, np.array([[0], [3], [3], [0]]), 1),
    "where": lambda xp, v: xp.where(LAST, v, 0),
    "flip": lambda xp, v: xp.flip(v, 1)[:, 0],
    "transpose": lambda xp, v: v.T[-1],
    "reshape": lambda xp, v: v.flatten()[3::4],
    "split": lambda xp, v: xp.split(v, [3], 1)[1],
    "unstack": lambda xp, v: xp.unstack(v, axis=1)[0],
    "stack": lambda xp, v: xp.stack([v, v[::-1]])[..., 0],
    "twice": lambda xp, v: v[:, 0] * v[:, 3],
    "after arithmetic": lambda xp, v: (v * v * np.arange(4.0)[:, None]).T[::-1][0],
    "after a sum": lambda xp, v: (v**4).sum(0)[-1],
    "before a product": lambda xp, v: normal(2, 4) @ v[:, -1],
}


@pytest.mark.parametrize("name", SYMMETRIC)
def test_the_leading_eigenvector_and_value(name):
    assert_derivatives(leading, SYMMETRIC[name])
    assert_derivatives(lambda xp, a: xp.linalg.eigh(a, "U")[0][..., -1].sum(), SYMMETRIC[name])


@pytest.mark.parametrize("name", PICKS)
def test_every_way_to_pick_columns(name):
    assert_derivatives(lambda xp, a: even(PICKS[name](xp, xp.linalg.eigh(a)[1])), STAR)


def test_the_fourth_order():
    assert_derivatives(leading, STAR, order=4)


@pytest.mark.parametrize("options", [{}, {"declared": False}, {"executor": "native", "order": 2}])
def test_a_vector_with_another_value(options):
    def f(xp, a):
        w, v = xp.linalg.eigh(a, "U")
        return even(v[:, -1]) * w[0] + w.max() ** 2

    assert_derivatives(f, STAR, **options)


def test_each_matrix_of_a_batch_picks_its_own_column():
    def f(xp, a):
        w, v = xp.linalg.eigh(a)
        return even(xp.take_along_axis(v, xp.argmax(abs(w), -1)[:, None, None], -1))

    assert_derivatives(f, np.stack([STAR, -STAR]))


def test_a_mask_from_the_data():
    def f(xp, a):
        w, v = xp.linalg.eigh(a)
        return even(v[:, w > 2.5])

    assert_derivatives(f, STAR)


def test_a_long_chain_before_the_pick():
    def f(xp, a):
        v = xp.linalg.eigh(a)[1]
        for _ in range(1200):
            v = -v
        return even(v[:, -1])

    assert_derivatives(f, STAR, order=1)


def test_picking_from_the_results_of_a_users_op():
    @ad.op(inputs={"a": "T"}, outputs={"v": "T"}, dtypes={"T": ad.FLOATS})
    def falling_eigenvectors(sd, a):
        return sd.linalg.eigh(a)[1][:, ::-1]

    assert_derivatives(leading, STAR, ours=lambda sd, a: even(falling_eigenvectors(a)[:, 0]))


def test_a_hessian_has_the_closed_form():
    """The top eigenvalue gains `e**2 / gap` from an element `e` that joins its vector to another."""
    sd = ad.Graph()
    a = sd.var("a", np.diag([1.0, 1, 3]), dtype="float64")
    expected = np.zeros((3, 3, 3, 3))
    expected[2, 0, 2, 0] = expected[2, 1, 2, 1] = 1
    np.testing.assert_allclose(sd.hessian(sd.linalg.eigh(a)[0][-1], a).eval(), expected, atol=1e-12)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_narrower_floats_have_the_closed_form(dtype):
    sd = ad.Graph()
    a = sd.var("a", np.diag([1.0, 1, 3]), dtype=dtype)
    np.testing.assert_array_equal(sd.grad(sd.linalg.eigh(a)[1][:, -1], a).eval(), [[0, 0, 0], [0, 0, 0], [0.5, 0.5, 0]])


RECTANGULAR = {
    "square": np.diag([3.0, 1, 1]),
    "tall": np.eye(4, 3) * [3, 0, 0],
    "wide": np.eye(3, 4) * [1, 3, 1, 0],
    "rank one": with_values(5, 3, [3]),
    "distinct": with_values(3, 4, [3, 2, 1]),
    "batch": np.stack([with_values(3, 4, [3]), np.eye(3, 4) * [0, 0, 2, 0]]),
}


def triple(xp, a, full_matrices):
    u, s, vh = xp.linalg.svd(a, full_matrices)
    return even(u[..., 0]) * even(vh[..., 0, :]) + (u[..., 1, 0] * s[..., 0] * vh[..., 0, 1]).sum()


@pytest.mark.parametrize("full_matrices", [False, True])
@pytest.mark.parametrize("name", RECTANGULAR)
def test_the_leading_singular_vectors_and_value(name, full_matrices):
    assert_derivatives(lambda xp, a: triple(xp, a, full_matrices), RECTANGULAR[name])


@pytest.mark.parametrize("options", [{"declared": False}, {"executor": "native"}])
@pytest.mark.parametrize("name", ["square", "tall", "wide"])
def test_singular_vectors_with_unknown_sizes_or_compiled(name, options):
    assert_derivatives(lambda xp, a: triple(xp, a, True), RECTANGULAR[name], order=2, **options)


@pytest.mark.parametrize("name", ["square", "tall", "rank one"])
def test_the_largest_singular_value_alone(name):
    assert_derivatives(lambda xp, a: xp.linalg.svd(a, compute_uv=False)[0], RECTANGULAR[name])
    assert_derivatives(lambda xp, a: xp.linalg.norm(a, 2), RECTANGULAR[name])


@pytest.mark.parametrize(("rows", "order"), [(3, 3), (4, 1)])
def test_the_null_vector_of_a_singular_matrix(rows, order):
    for a in (np.eye(rows, 3) * [2, 2, 0], with_values(rows, 3, [2, 2])):
        assert_derivatives(lambda xp, a: even(xp.linalg.svd(a)[2][-1]), a, order)


def test_the_null_vector_of_a_tall_matrix_has_a_tangent_but_no_wrong_second_derivative():
    sd, matrix, direction = ad.Graph(), with_values(4, 3, [2, 2]), normal(4, 3) / 4
    a = sd.var("a", matrix, dtype="float64")
    y = even(sd.linalg.svd(a)[2][-1])
    expected = finite_difference(lambda a: even(np.linalg.svd(a)[2][-1]), matrix, direction, 1)
    np.testing.assert_allclose(sd.jvp(y, a, direction).eval(), expected, rtol=1e-8)
    assert np.isnan(sd.hvp(y, a, direction).eval()).all()


@pytest.mark.parametrize("declared", [True, False])
def test_the_one_vector_that_full_matrices_adds(declared):
    for a in (np.eye(2, 3) * 2, with_values(2, 3, [2, 2])):
        assert_derivatives(lambda xp, a: even(xp.linalg.svd(a)[2][-1]), a, declared=declared)
    assert_derivatives(lambda xp, a: even(xp.linalg.svd(a)[0][:, ::2]), with_values(3, 2, [3, 1.5]), declared=declared)


def test_one_of_several_vectors_that_full_matrices_adds():
    sd = ad.Graph()
    a = sd.var("a", with_values(4, 2, [3, 1.5]), dtype="float64")
    ad.check_gradients(sd.linalg.svd(a)[0][:, 1:3], a, order=3)


@pytest.mark.parametrize("a", [np.eye(3, 2) * [2, 0], np.eye(4, 2)])
def test_an_added_vector_that_is_not_determined_has_no_finite_gradient(a):
    sd = ad.Graph()
    x = sd.var("a", a, dtype="float64")
    assert not np.isfinite(sd.grad(sd.linalg.svd(x)[0][:, -1], x).eval()).all()


@pytest.mark.parametrize("factor", [lambda sd, a: sd.linalg.eigh(a), lambda sd, a: sd.linalg.svd(a)[1::-1]])
@pytest.mark.parametrize("columns", [slice(None), slice(0, 2), [1, 0]])
def test_a_gradient_of_zero_is_not_an_unused_column(factor, columns):
    """The matrix logarithm has slope 1 off the diagonal here, though no vector gets any gradient."""
    sd = ad.Graph()
    a = sd.var("a", np.eye(2), dtype="float64")
    w, v = factor(sd, a)
    logarithm = (v[:, columns] * sd.math.log(w[columns])) @ v[:, columns].mT
    assert np.isnan(sd.grad(logarithm[0, 1], a).eval()[1, 0])


def test_a_repeated_value_that_is_used_spoils_only_its_own_matrix():
    sd = ad.Graph()
    a = sd.var("a", np.stack([np.diag([1.0, 1, 3]), np.diag([1.0, 3, 3])]), dtype="float64")
    w, v = sd.linalg.eigh(a)
    for y in (v[..., -1], sd.grad(w[..., -1], a)):
        assert np.isfinite(sd.grad(y, a).eval()).all((1, 2)).tolist() == [True, False]


def test_a_users_rule_may_send_a_gradient_to_any_column():
    @ad.op(inputs={"x": "T"}, outputs={"y": "T"}, dtypes={"T": ad.FLOATS})
    def same_but_mirrored_backward(sd, x):
        return sd.identity(x)

    @ad.derivative(same_but_mirrored_backward, inputs={"dy": "T"}, outputs={"dx": "T"})
    def same_but_mirrored_backward_bp(sd, dy):
        return dy[:, ::-1]

    sd = ad.Graph()
    a = sd.var("a", SYMMETRIC["distinct"], dtype="float64")
    got = sd.grad(same_but_mirrored_backward(sd.linalg.eigh(a)[1])[:, 0], a).eval()
    last, direction = np.linalg.eigh(a.value)[1][:, -1], normal(4, 4) / 4
    last *= np.sign(last[abs(last).argmax()])

    def f(a):
        vector = np.linalg.eigh(a)[1][:, -1]
        return vector.sum() * np.sign(vector @ last)

    np.testing.assert_allclose((got * direction).sum(), finite_difference(f, a.value, direction, 1), rtol=1e-8)
