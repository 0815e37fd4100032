import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anydiff as ad


def test_sgd_and_what_a_step_returns(sd):
    x, w, idle = sd.placeholder("x", ("n",)), sd.var("w", 1.0), sd.var("idle", 5.0)
    y = sd.math.multiply(x, w, name="y")
    step = sd.train_step((y**2).rename("loss"), ad.Sgd(0.1), outputs=["y", sd.training])
    result = step({x: [1, 2]})
    assert (result.loss, result["loss"].tolist(), result[y].tolist(), result[sd.training]) == (5, [1, 4], [1, 2], True)
    assert (w.value, idle.value, step.count, sd.training.eval()) == (0, 5, 1, False)
    w.value, step.learning_rate = 1, 0.05
    step({x: [1, 2]})
    assert w.value == 0.5 and sd.steps == {"step": step}


def test_adam_follows_the_paper(sd):
    w = sd.var("w", np.array([1.0, -2.0]))
    step = sd.train_step(w**4, ad.Adam(0.1, (0.8, 0.9), 1e-3), name="adam")
    expected, mean, square = w.value, 0, 0
    for count in range(1, 6):
        step()
        gradient = 4 * expected**3
        mean, square = 0.8 * mean + 0.2 * gradient, 0.9 * square + 0.1 * gradient**2
        expected = expected - 0.1 * mean / (1 - 0.8**count) / (np.sqrt(square / (1 - 0.9**count)) + 1e-3)
    assert_allclose(w.value, expected, rtol=1e-12)
    assert_allclose(sd["adam/w/mean"].value, mean, rtol=1e-12)


def test_two_steps_share_a_graph_and_updates_see_the_new_weights(sd):
    a, b, average = sd.var("a", 1.0), sd.var("b", 2.0), sd.state("average", 1.0)
    first = sd.train_step(a * b, ad.Sgd(1.0), wrt=a, updates={average: (average + a) / 2})
    second = sd.train_step(a * b, ad.Sgd(1.0), wrt=["b"])
    first(), second()
    assert (a.value, b.value, average.value, list(sd.steps)) == (-1, 3, 0, ["step", "step_1"])


def test_updates_that_swap_states(sd):
    a, b = sd.state("a", [1.0, 2.0]), sd.state("b", [3.0, 4.0])
    sd.train_step(sd.var("w", 1.0) * a, ad.Sgd(), updates={a: b[::-1], b: a})()
    assert (a.value.tolist(), b.value.tolist()) == ([4, 3], [1, 2])


def test_freezing_holds_for_steps_that_exist(sd):
    a, b = sd.var("a", 1.0), sd.var("b", 1.0)
    step = sd.train_step(a + b, ad.Sgd(1.0))
    sd.convert_to_constant(a)
    step()
    sd.convert_to_variable("a")
    step()
    assert (a.value, b.value) == (0, -1)


def moments(sd, dtype="float32"):
    return sd.state("mean", [0], dtype=dtype), sd.state("variance", [1], dtype=dtype)


def test_running_moments(sd):
    x, (mean, variance) = sd.placeholder("x", ("n", 1)), moments(sd)
    beta = sd.var("beta", [7])
    y = sd.nn.batch_norm(x, mean, variance, beta=beta, epsilon=0, name="y")
    sd.nn.batch_norm(x + 100, mean, variance)  # no step runs this one
    step, feeds = sd.train_step(y * 0, ad.Sgd(), outputs=y), {x: [[1], [3]]}
    assert y.eval(feeds, training=True).tolist() == [[6], [8]] and mean.value == 0
    assert step(feeds)[y].tolist() == [[6], [8]]
    assert_allclose([mean.value, variance.value], [[0.2], [1.1]], rtol=1e-6)
    assert_allclose(y.eval(feeds), 7 + np.array([[0.8], [2.8]]) / np.sqrt(1.1), rtol=1e-6)


@pytest.mark.parametrize("batch", [[[5]], np.zeros((0, 1))])
def test_too_few_values_never_make_nan_moments(sd, batch):
    x, (mean, variance) = sd.placeholder("x", ("n", 1)), moments(sd)
    y = sd.nn.batch_norm(x, mean, variance, beta=sd.var("beta", [7]))
    assert (sd.train_step(y, ad.Sgd(), outputs=y)({x: batch})[y] == 7).all()
    assert (mean.value, variance.value) == (0.5 * len(batch), 1)


@ad.op(inputs={"x": "T", "mean": "T", "variance": "T"}, outputs={"y": "T"}, dtypes={"T": ad.FLOATS})
def layer(sd, x, mean, variance):
    return sd.nn.batch_norm(x, mean, variance, momentum=0.5)


def twice_by_substitution(sd, xs, f):
    y = f(first := xs[0])
    return y + sd.substitute(y, {first: xs[1]})


@pytest.mark.parametrize(
    "twice",
    [
        lambda sd, xs, f: f(xs[0]) + f(xs[1]),
        lambda sd, xs, f: f(xs[0].astype("float64")) + sd.grad(f(xs[1].astype("float64")), xs)[0],
        twice_by_substitution,
        lambda sd, xs, f: sd.scan(lambda c, x: (c, f(x)), 0.0, xs)[1],
        lambda sd, xs, f: sd.while_loop(lambda n, y: n < 2, lambda n, y: (n + 1, f(xs[n])), (0, xs[0]))[1],
        lambda sd, xs, f: sum(sd.if_cond(xs[n, 0, 0] > 0, lambda n=n: f(xs[n]), lambda: f(-xs[0])) for n in (0, 1)),
    ],
)
def test_a_state_updated_twice_ends_as_if_updated_in_order(sd, twice):
    xs, (mean, variance) = sd.var("xs", [[[1], [3]], [[10], [14]]]), moments(sd)
    sd.train_step(twice(sd, xs, lambda x: layer(x, mean, variance)), ad.Sgd())()
    assert (mean.value, variance.value) == (((0 + 2) / 2 + 12) / 2, ((1 + 2) / 2 + 8) / 2)


def test_other_runs_do_not_shift_a_steps_draws(sd):
    def trained(samples):
        graph = ad.Graph(seed=5, executor=sd.executor)
        w = graph.var("w", np.ones(50, "float32"))
        dropped = graph.nn.dropout(w)
        step, masks = graph.train_step(dropped, ad.Sgd(0.01), outputs=dropped), set()
        for _ in range(3):
            masks.add((step()[dropped] == 0).tobytes())
            for _ in range(samples):
                dropped.eval(training=True)
        assert len(masks) == 3
        return w.value

    assert_array_equal(trained(0), trained(2))


def test_narrow_weights_keep_float32_moments(sd):
    w = sd.var("w", np.ones(3, "float16"))
    sd.train_step(w * 1e-4, ad.Adam(0.25))()
    assert_array_equal(w.value, np.full(3, 0.75, "float16"), strict=True)
    assert sd["step/w/square"].dtype == "float32"


def test_bad_settings():
    for make in (
        lambda: ad.Adam(-1),
        lambda: ad.Adam(betas=(0.9, 1)),
        lambda: ad.Sgd(nesterov=True),
        lambda: ad.Sgd("a"),
    ):
        with pytest.raises(ad.ArgumentError):
            make()


def test_errors_name_the_step_and_the_line():
    sd = ad.Graph()
    w, average = sd.var("w", [1, 2]), sd.state("average", shape=(2,))
    with pytest.raises(ad.ShapeError, match=r'(?s)^train_step "s": the update of "average".*built at .*test_step.py'):
        sd.train_step(w, ad.Sgd(), outputs=None, updates={average: 0}, name="s")
    with pytest.raises(ad.ArgumentError, match="train_step: loss is empty"):
        sd.train_step([], ad.Sgd(), w)
    with pytest.raises(ad.ArgumentError, match="betas must be two numbers"):
        ad.Adam(betas=("0.9", "0.99"))
    assert list(sd) == ["w", "average"]


def test_running_moments_are_not_rounded_into_an_integer_state():
    sd = ad.Graph()
    y = sd.nn.batch_norm(sd.var("x", np.ones((2, 1))), sd.state("mean", [0.0]), sd.state("variance", [1]))
    with pytest.raises(ad.DTypeError, match=r'running variance .* "variance"  int64'):
        sd.train_step(y, ad.Sgd())
