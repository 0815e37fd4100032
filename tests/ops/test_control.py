import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anydiff as ad
from anydiff.api.op_checking import check_executors_agree


def check(y, wrt, feeds=None, order=3):
    sd = y.graph
    ad.check_gradients(y, wrt, feeds, order)
    first = sd.grad(y, wrt)
    check_executors_agree(sd, [y, *first, *sd.grad([g * g for g in first], wrt)], feeds)


def test_nested_loops_and_branches_with_outer_variables_and_draws():
    sd = ad.Graph(seed=0)
    w, xs = sd.var("w", np.array([0.7, -0.4])), sd.placeholder("xs", ("time", 3, 2), "float64")
    scale = sd.math.tanh(w)

    def inner(h, x):
        return sd.if_cond(x[0] > 0, lambda: sd.math.sin(h * scale + x), lambda: h * sd.random.uniform((2,))), None

    def outer(h, rows):
        h, _ = sd.scan(inner, h, rows)
        return sd.while_loop(lambda n, h: n < 2, lambda n, h: (n + 1, sd.math.cos(h) * w), (0, h))[1], h

    last, stacked = sd.scan(outer, w, xs)
    check(last + stacked.sum(0), [w, xs], {xs: np.random.default_rng(0).normal(size=(2, 3, 2))})


def test_a_scan_inside_a_while_loop():
    sd = ad.Graph(seed=0)
    w = sd.var("w", np.array([0.3, 0.8, -0.5]))

    def trip(total, h):
        noise = sd.random.normal((3,), dtype="float64")
        return total + 1, sd.scan(lambda c, x: (c * x, sd.math.sin(c + x)), h[0], h * w + noise)[1]

    check(sd.while_loop(lambda total, h: total < 2, trip, (0, w))[1], [w])


def test_each_trip_draws_anew_and_its_gradient_sees_the_same_draw(sd):
    x = sd.var("x", np.ones(4, "float32"))
    _, scanned = sd.scan(lambda _, item: (None, item * sd.random.uniform(())), None, x)
    _, looped = sd.while_loop(lambda n, v: n < 4, lambda n, v: (n + 1, v.at[n].mul(sd.random.uniform(()))), (0, x))
    for y in (scanned, looped):
        value, slope = sd.output(None, y, sd.grad(y, x)).values()
        assert len(set(value)) == 4
        assert_array_equal(value, slope)


def test_grad_inside_a_body(sd):
    w = sd.var("w", np.float64(3))
    target = w * 2
    last, slopes = sd.scan(lambda z, _: (z - 0.25 * (g := sd.grad((z - target) ** 2, z)), g), w, length=3)
    assert_allclose(slopes.eval(), [-6, -3, -1.5])
    assert_allclose(sd.grad(last, w).eval(), 2 - 1 / 8)


def test_the_branch_not_taken_is_not_run(sd):
    calls = []

    @ad.kernel_op(inputs={"x": "T"}, outputs={"y": "T"}, dtypes={"T": ad.FLOATS}, shapes=lambda x: [x])
    def noted(xp, x):
        calls.append(x)
        return x

    table, at = sd.constant("table", [1.0, 2.0]), sd.placeholder("at", (), "int64")
    y = sd.if_cond(at < 2, lambda: noted(table)[at], lambda: -1.0)
    assert (y.eval({at: 5}), len(calls)) == (-1, 0)
    assert (y.eval({at: 1}), len(calls)) == (2, 1)
    never, _ = sd.while_loop(lambda v, n: n < 0, lambda v, n: (noted(table)[at], n), (0.5, 0))
    assert (never.eval({at: 5}), len(calls)) == (0.5, 1)


def test_carries_that_swap_and_change_dtype(sd):
    (a, b), _ = sd.scan(lambda pair, _: ((pair[1], pair[0] + pair[1]), None), (0, 1), length=50)
    assert (a.eval(), b.eval()) == (12586269025, 20365011074)
    total, _ = sd.scan(lambda total, item: (total + item, None), 0, np.full(3, 0.1))
    assert total.eval() == 0.1 + 0.1 + 0.1


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda sd, x: sd.scan(lambda c, i: c + i, 0.0, x), ad.ArgumentError, r"must return \(carry, y\)"),
        (lambda sd, x: sd.scan(lambda c, i: ((c, c), i), 0.0, x), ad.ArgumentError, r"becomes \(v, v\)"),
        (lambda sd, x: sd.scan(lambda c, i: (c > 0, i), x, x), ad.DTypeError, "starts as float32, but becomes bool"),
        (lambda sd, x: sd.scan(lambda c, i: (c, c), 0.0, (x, np.ones(2))), ad.ShapeError, "3 and 2"),
        (lambda sd, x: sd.scan(lambda c, i: (c, x[x > i]), 0.0, x), ad.ShapeError, "depends on data"),
        (lambda sd, x: sd.if_cond(True, lambda: x, lambda: x[:2]), ad.ShapeError, "else_fn's result 0"),
        (lambda sd, x: sd.while_loop(lambda v: v, lambda v: v, (x,)), ad.DTypeError, "must be bool"),
    ],
)
def test_a_bad_body_is_refused(build, error, message):
    sd = ad.Graph()
    with pytest.raises(error, match=message):
        build(sd, sd.placeholder("x", (3,)))
    assert list(sd) == ["x"]


def test_a_variable_cannot_escape_from_a_body():
    sd, leaked = ad.Graph(), []
    sd.scan(lambda c, _: (leaked.append(c) or c, None), 0.0, length=2)
    with pytest.raises(ad.Error, match="a body that has ended"):
        leaked[0] + 1


def test_a_loop_is_never_unrolled_and_never_returns_to_python():
    def plan(length):
        sd = ad.Graph(executor="native")
        xs, w = sd.placeholder("xs", (length, 4)), sd.var("w", shape=(4, 4))
        y, _ = sd.scan(lambda h, x: (sd.math.tanh(h @ w + x), None), xs[0], xs)
        text = sd.compile(y, sd.grad((sd.grad(y, xs) ** 2).sum(), w)).explain()
        assert "Python" not in text
        return len(sd.ops()), len(text.splitlines()), text.count("trips")

    assert plan(10) == plan(10_000)
    assert plan(10)[2] == 4  # forward, backward, and the derivative of each: the forward loop is not repeated


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda sd, v: sd.scan(lambda c: c, 0.0, v), r"scan: fn must be a function of \(carry, x\), but takes \(c\)"),
        (lambda sd, v: sd.if_cond(True, lambda: v, v), r"if_cond: else_fn must be a function of \(\), not <var"),
        (lambda sd, v: sd.while_loop(lambda s: False, lambda s: s, (0, v)), r"cond_fn .* \(init\[0\], init\[1\]\)"),
    ],
)
def test_functions_of_the_wrong_arity(build, message):
    sd = ad.Graph()
    with pytest.raises(ad.ArgumentError, match=message):
        build(sd, sd.var("v", [1, 2]))
    assert list(sd) == ["v"]


def summed_by_scan(sd, term, w, trips):
    return sd.scan(lambda carry, _: (carry, term(w)), None, length=trips)[1]


def summed_by_scan_that_carries_it(sd, term, w, trips):
    return sd.scan(lambda w, _: (sd.identity(w), term(w)), w, length=trips)[1]


def summed_by_while_loop(sd, term, w, trips):
    return sd.while_loop(lambda n, _: n < trips, lambda n, y: (n + 1, y + term(w)), (0, sd.zeros_like(w)))[1]


def summed_by_while_loop_that_carries_it(sd, term, w, trips):
    start = (0, w, sd.zeros_like(w))
    return sd.while_loop(lambda n, *_: n < trips, lambda n, w, y: (n + 1, w, y + term(w)), start)[2]


LOOPS = [summed_by_scan, summed_by_scan_that_carries_it, summed_by_while_loop, summed_by_while_loop_that_carries_it]


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_gradient_summed_over_many_trips_is_rounded_once(sd, loop, dtype):
    w, share = sd.var("w", 1, dtype=dtype), np.float32(0.1) if dtype == "float32" else 1
    y = loop(sd, lambda w: w**3 * share, w, 1024)
    for factor in (3, 6, 6):
        y = sd.grad(y, w)
        assert y.dtype == w.dtype
        assert_allclose(float(y.eval()), 1024 * factor * float(share), rtol=2**-23)


@pytest.mark.parametrize("loop", LOOPS)
def test_a_weight_that_a_loop_leaves_unchanged_has_every_derivative(loop):
    sd = ad.Graph(seed=0)
    w = sd.var("w", np.array([0.7, -0.4]))
    check(loop(sd, sd.math.sin, w, 3) ** 2, [w])


def test_a_carry_that_is_handed_on_keeps_the_gradient_of_its_last_value(sd):
    w = sd.var("w", 2.0)
    (last, before), ys = sd.scan(lambda carry, _: ((carry[0], carry[0] * carry[1]), carry[0]), (w, w), length=3)
    assert sd.grad(5 * last + before + ys.sum(), w).eval() == 5 + 4 * 2**3 + 3


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_gradient_of_a_product_in_each_of_many_trips(sd, dtype):
    w, rows = sd.var("w", np.ones((2, 2)), dtype=dtype), sd.ones((4096, 2, 2), dtype)
    ys = sd.scan(lambda carry, row: (carry, row @ w), None, rows)[1]
    assert_array_equal(sd.grad(ys, w).eval().astype("float64"), np.full((2, 2), 8192))


def test_the_gradient_of_a_long_running_product_does_not_drift(sd):
    x, share = sd.var("x", np.ones(4096, "float32")), np.float32(0.1)
    assert_allclose(sd.grad(sd.cumprod(x) * share, x).eval(), np.arange(4096, 0, -1) * float(share), rtol=2**-23)
