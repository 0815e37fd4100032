"""What is made only of Python numbers keeps its precision. Each expected value is Python's own."""

import math

import numpy as np
import pytest

import anydiff as ad

CASES = {
    "log": (lambda sd, c: sd.math.log(2 * np.pi), math.log(2 * np.pi)),
    "where": (lambda sd, c: sd.where(c, 0.1, 0.2), [0.1, 0.2]),
    "mask": (lambda sd, c: c * 0.1, [0.1, 0]),
    "integers": (lambda sd, c: (c + (2**24 + 1)) * 1.0, [2**24 + 2, 2**24 + 1]),
    "linspace": (lambda sd, c: sd.linspace(0.1, 0.7, 2) / 3, [0.1 / 3, 0.7 / 3]),
    "arange": (lambda sd, c: sd.arange(0.1, 0.25, 0.1), [0.1, 0.2]),
    "filled": (lambda sd, c: sd.full(2, 0.1) + sd.ones(2) * 0.2, 0.1 + 0.2),
    "stacked": (lambda sd, c: sd.stack([sd.math.sqrt(2), 0.1]), [math.sqrt(2), 0.1]),
    "sizes": (lambda sd, c: sd.math.sqrt(0.1 / c.shape[0]), math.sqrt(0.05)),
    "past float32": (lambda sd, c: sd.math.exp(100) / sd.math.exp(99), math.exp(100) / math.exp(99)),
    "branch": (lambda sd, c: sd.if_cond(c[0], lambda: 0.1, lambda: sd.math.exp(1)), 0.1),
    "carry": (lambda sd, c: sd.scan(lambda t, _: (t + 0.1, None), 0.0, length=3)[0], 0.1 + 0.1 + 0.1),
    "carry from 0": (lambda sd, c: sd.scan(lambda t, _: (t + 0.1, t), 0, length=2)[1], [0, 0.1]),
    "sequence": (lambda sd, c: sd.scan(lambda t, v: (t + v, None), 0.0, sd.linspace(0.1, 0.2, 2))[0], 0.1 + 0.2),
    "items": (lambda sd, c: sd.scan(lambda _, v: (None, v / 3), None, c * 0.1)[1], [0.1 / 3, 0]),
    "long chain": (lambda sd, c: sum([0.1] * 1_100, sd.as_variable(0.0)), float(np.cumsum([0.1] * 1_100)[-1])),
}


@pytest.mark.parametrize("name", CASES)
def test_it_is_float32_until_it_meets_a_float64(name, executor_name):
    (build, expected), sd = CASES[name], ad.Graph(0, "numpy" if name == "long chain" else executor_name)
    value = build(sd, sd.placeholder("c", ("n",), "bool"))
    assert value.dtype == (value * sd.var("narrow", 1.0)).dtype == "float32"
    for widened in (sd.var("wide", np.float64(1)) * value, value.astype("float64")):
        np.testing.assert_allclose(widened.eval({"c": [True, False]}), expected, rtol=1e-15)


def test_a_dtype_that_is_named_is_kept(sd):
    for narrow in (sd.as_variable(0.1, "float32"), sd.full((), 0.1, "float32"), sd.math.abs(0.1).astype("float32")):
        assert (narrow * sd.var(f"wide {narrow.name}", np.float64(1))).eval() == float(np.float32(0.1))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_loops_clock_keeps_pythons_time(sd, dtype):
    t, y = 0.0, 1.0
    while t < 1:
        t, y = t + 0.1, y + t
    start = sd.var("y", 1, dtype=dtype)
    last = sd.while_loop(lambda t, y: t < 1, lambda t, y: (t + 0.1, y + t), (0.0, start))[1]
    assert last.eval() == pytest.approx(y, rel=1e-15 if dtype == "float64" else 1e-6) and y == pytest.approx(6.5)
    assert sd.grad(last, start).eval() == 1


def test_a_scans_sequence_keeps_its_precision(sd):
    t, times = sd.placeholder("t", (), "float64"), sd.linspace(0.1, 0.3, 3)

    def trip(total, item):
        inner = sd.scan(lambda y, v: (y + t * v, None), total, sd.stack([item[0], item[0] * item[0]]))[0]
        return inner + 0 * item[1] * sd.random.uniform(()), item[0] > 0.1

    total, is_late = sd.scan(trip, t * 0, (times, sd.ones(3, "float32")))
    expected, feeds = sum(v + v * v for v in (0.1, 0.2, 0.3)), {"t": 1}
    np.testing.assert_allclose([total.eval(feeds), sd.grad(total, t).eval(feeds)], expected, rtol=1e-15)
    assert is_late.eval(feeds).tolist() == [False, True, True]
    np.testing.assert_allclose(sd.grad(total, times).eval(feeds), [1.2, 1.4, 1.6], rtol=1e-6)
    assert sd.substitute(total, {times: [1, 2, 3]}).eval(feeds) == 20


def test_it_can_be_differentiated_by_and_replaced(sd, tmp_path):
    x = sd.linspace(0.1, 0.3, 3, name="x")
    y = sd.math.sin(x) * sd.var("w", np.float64(2))
    y.rename("y")
    sd.save(tmp_path / "graph")
    for graph in (sd, ad.load(tmp_path / "graph")):
        np.testing.assert_allclose(graph["y"].eval(), 2 * np.sin([0.1, 0.2, 0.3]), rtol=1e-15)
        second = graph.grad(graph.grad("y", "x"), "x")
        np.testing.assert_allclose(second.eval(), -2 * np.sin([0.1, 0.2, 0.3]), rtol=1e-6)
        np.testing.assert_allclose(graph.substitute("y", {"x": [0, 1, 2]}).eval(), 2 * np.sin([0, 1, 2]), rtol=1e-15)


def test_a_graphs_dtype_is_the_default_of_placeholders_and_stored_values(tmp_path):
    ad.Graph(dtype="float64").save(tmp_path / "graph")
    sd = ad.load(tmp_path / "graph").copy()
    made = sd.placeholder("x", ()), sd.var("w", shape=()), sd.state("s", [0.1]), sd.constant("c", 0.1), sd.var("v", 1)
    assert {variable.dtype.name for variable in made} == {"float64"} and sd["c"].value == 0.1
    assert sd.state("n", 1).dtype == "int64" and sd.var("typed", np.float32(1)).dtype == "float32"
    with pytest.raises(ad.DTypeError, match="must be a float"):
        ad.Graph(dtype="int32")
