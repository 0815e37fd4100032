"""What `vmap` does beyond each op's rule, which the registry's samples test."""

import numpy as np
import onnxruntime
import pytest

import anydiff as ad

RNG = np.random.default_rng(0)


def value(sd, y, feeds=None, **options):
    return sd.output(feeds or {}, y, **options)[y]


def test_axes_trees_sharing_and_nesting(sd):
    a, b, c = RNG.normal(size=(3, 4)), RNG.normal(size=(4, 5)), RNG.normal(size=4)
    x = sd.placeholder("x", ("n", 4), "float64")
    outer = sd.vmap(sd.vmap(lambda u, v: u @ v, (None, 1)), (0, None), out_axes=1)(x, b)
    np.testing.assert_allclose(value(sd, outer, {x: a}), (a @ b).T)
    got = sd.vmap(
        lambda d: {"sum": d["u"] + d["v"], "kept": d["v"]}, ({"u": -2, "v": None},), {"sum": 0, "kept": None}
    )({"u": x, "v": c})
    np.testing.assert_allclose(value(sd, got["sum"], {x: a}), a + c)
    assert got["kept"].shape == (4,) and value(sd, got["sum"], {x: a[:0]}).shape == (0, 4)


def test_each_example_has_its_own_gradient_by_outer_weights(sd):
    w, x = sd.var("w", RNG.normal(size=(3, 2))), RNG.normal(size=(5, 3))
    each = sd.vmap(lambda row: sd.grad(((row @ w) ** 2).sum(), w))(x)
    expected = 2 * x[:, :, None] * (x @ w.value)[:, None]
    np.testing.assert_allclose(value(sd, each), expected)
    norms = value(sd, sd.grad((each**2).sum(), w))
    np.testing.assert_allclose(norms, 8 * (x * (x**2).sum(1, keepdims=True)).T @ (x @ w.value))


def test_each_example_draws_its_own_numbers_and_its_gradient_the_same(sd):
    def dropped(row):
        y = sd.nn.dropout(row, 0.5)
        return y, sd.grad(y.sum(), row)

    y, gradient = sd.vmap(sd.vmap(dropped))(sd.ones((3, 4, 64)))
    got = sd.output({}, [y, gradient], training=True)
    assert len(np.unique(got[y].reshape(12, 64), axis=0)) == 12 and (got[y] == got[gradient]).all()


def test_loops_have_their_own_trip_counts_to_second_order(sd):
    x, n = sd.placeholder("x", ("n",), "float64"), sd.placeholder("counts", ("n",), "int64")

    def power(x, n):
        return sd.while_loop(lambda i, _: i < n, lambda i, y: (i + 1, y * x), (0, sd.ones((), "float64")))[1]

    def derivatives(x, n):
        first = sd.grad(power(x, n), x)
        return first, sd.grad(first, x)

    given, counts = np.array([1.5, 1e200, 0.5, 2.0]), np.array([3, 1, 0, 6])
    y, (first, second) = sd.vmap(power)(x, n), sd.vmap(derivatives)(x, n)
    got = sd.output({x: given, n: counts}, [y, first, second, outside := sd.grad(y.sum(), x)])
    np.testing.assert_allclose(got[y], given**counts)
    for gradient in (first, outside):
        np.testing.assert_allclose(got[gradient], [6.75, 1, 0, 192])
    np.testing.assert_allclose(got[second], [9, 0, 0, 480])


def test_the_branch_not_taken_gives_no_nan_and_no_error(sd):
    table, x = sd.constant("table", np.float64([10, 20])), sd.placeholder("x", ("n",), "float64")
    y = sd.vmap(lambda v: sd.if_cond(v > 0, lambda: sd.math.sqrt(v), lambda: table[(-v).astype("int64")] * v))(x)
    for given, values, slopes in [([4, -1, 9], [2, -20, 3], [0.25, 20, 1 / 6]), ([25], [5], [0.1])]:
        np.testing.assert_allclose(value(sd, y, {x: given}), values)
        np.testing.assert_allclose(value(sd, sd.grad(y.sum(), x), {x: given}), slopes)


DOUBLES = {"dtypes": {"T": ["float64"]}}


@ad.kernel_op(inputs={"x": "T"}, outputs={"y": "T"}, shapes=lambda x: [x], **DOUBLES)
def reversed_row(xp, x):
    return x[::-1]


@ad.op(inputs={"x": "T"}, outputs={"y": "T"}, **DOUBLES)
def doubled_with_a_rule(sd, x):
    return 2 * x


@ad.derivative(doubled_with_a_rule, inputs={"dy": "T"}, outputs={"dx": "T"}, **DOUBLES)
def doubled_with_a_rule_bp(sd, dy):
    return sd.cumsum(dy, 0)


def test_a_users_derivative_is_kept_and_a_kernel_runs_in_a_loop(sd):
    x = sd.var("x", RNG.normal(size=(2, 3)))
    y = sd.vmap(lambda row: sd.apply(doubled_with_a_rule, row))(x)
    np.testing.assert_array_equal(value(sd, sd.vmap(lambda row: sd.apply(reversed_row, row))(x)), x.value[:, ::-1])
    np.testing.assert_allclose(value(sd, sd.grad(y.sum(), x)), [[1, 2, 3]] * 2)


def test_a_result_saves_and_exports(tmp_path):
    sd = ad.Graph()
    x, given = sd.placeholder("x", ("n", 3)), RNG.normal(size=(4, 3)).astype(np.float32)
    sd.identity(sd.vmap(lambda row: sd.grad(sd.math.logsumexp(row), row))(x), name="y")
    sd.save(tmp_path / "file")
    expected = np.exp(given) / np.exp(given).sum(1, keepdims=True)
    np.testing.assert_allclose(ad.load(tmp_path / "file").output({"x": given}, "y")["y"], expected, 1e-5)
    session = onnxruntime.InferenceSession(sd.to_onnx(outputs=["y"]).SerializeToString())
    np.testing.assert_allclose(session.run(None, {"x": given})[0], expected, 1e-5)


def test_mistakes_name_the_cause_and_the_line():
    sd = ad.Graph()
    x = sd.placeholder("x", (4, 3))
    with pytest.raises(ad.ShapeError, match=r"(?s)nonzero.*each example's data.*built at test_vmap\.py"):
        sd.vmap(lambda row: sd.nonzero(row)[0].sum())(x)
    with pytest.raises(ad.ShapeError, match="mapped axes"):
        sd.vmap(lambda a, b: a + b)(x, x.T)
    with pytest.raises(ad.ArgumentError, match="in_axes"):
        sd.vmap(lambda a: a, (0, 0))(x)
    with pytest.raises(ad.ArgumentError, match="differs between examples"):
        sd.vmap(lambda a: a, 0, None)(x)


def test_a_step_stores_every_examples_rows_that_max_norm_scales(sd):
    table, rows = ad.layers.Embedding(5, 64, max_norm=1.0), sd.placeholder("rows", ("n", 2), "int64")
    sd.train_step(sd.vmap(table)(rows).sum(), ad.Sgd(0.0))({rows: [[0, 1], [1, 2]]})
    norms = np.linalg.norm(table.weight.value, axis=1)
    assert norms[:3] == pytest.approx(1, rel=1e-5) and (norms[3:] > 2).all()


def test_accumulated_calls_take_a_solve_for_each_example_and_refuse_one_that_mixes_them():
    def step_for(slope, wrap=lambda sd, solve: solve):
        sd = ad.Graph(executor="numpy", dtype="float64")
        x, w = sd.placeholder("x", ("batch", 1)), sd.var("w", 0.5)
        ends = wrap(sd, lambda x: sd.odeint(lambda t, y: w * slope(y), x, [0, 1])[-1])(x)
        return sd.train_step(ends.mean(), ad.Sgd(1, accumulate=2)), w

    for step, w in (step_for(lambda y: -y), step_for(lambda y: -y, ad.Graph.vmap)):
        step({"x": [[1], [2]]}), step({"x": [[6]]})
        assert w.value == pytest.approx(0.5 + 3 * np.exp(-0.5))
    with pytest.raises(ad.ArgumentError, match="mixes"):
        step_for(lambda y: y.mean(0) - y)
