import numpy as np
import pytest

import anydiff as ad

GATES = {"lstm": 4, "gru": 3, "rnn": 1, "sru": 3}
FEATURES, HIDDEN = 3, 2

every_kind = pytest.mark.parametrize("kind", GATES)
every_executor = pytest.mark.parametrize("executor", ["numpy", "auto"])


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).uniform(-1, 1, shape)


def layer_weights(sd, kind):
    rows = GATES[kind] * HIDDEN
    shapes = {"w_ih": (rows, FEATURES), "w_hh": (rows, HIDDEN), "bias": (rows,)}
    if kind == "sru":
        shapes = {"w_ih": (rows, FEATURES), "bias": (2 * HIDDEN,), "w_skip": (HIDDEN, FEATURES)}
    return [sd.var(name, random(*shape, seed=place)) for place, (name, shape) in enumerate(shapes.items())]


def layer(kind, executor="numpy", **options):
    sd = ad.Graph(seed=0, executor=executor)
    x = sd.placeholder("x", ("time", "batch", FEATURES), "float64")
    lengths = sd.placeholder("lengths", ("batch",), "int32")
    weights = layer_weights(sd, kind)
    return sd, x, weights, getattr(sd.rnn, kind)(x, *weights, lengths=lengths, **options)


@every_executor
@pytest.mark.parametrize("time", [1, 2, 7])
def test_a_gradient_penalty_through_an_lstm_critic_agrees_with_finite_differences(time, executor):
    sd = ad.Graph(seed=0, executor=executor)
    x = sd.placeholder("x", ("time", "batch", FEATURES), "float64")
    weights = [*layer_weights(sd, "lstm"), sd.var("readout", random(HIDDEN))]
    score = sd.nn.sigmoid(sd.rnn.lstm(x, *weights[:3])[0] @ weights[3])
    slope = sd.math.sqrt((sd.grad(score, x) ** 2).sum((0, 2)))
    penalty = ((slope - 1) ** 2).mean()
    feeds = {x: random(time, 4, FEATURES)}
    if executor == "numpy":  # the checker always runs on NumPy
        ad.check_gradients(penalty, weights, feeds, order=2)

    gradients = sd.grad(penalty, weights)
    found, value = sd.compile(*gradients)(feeds), sd.compile(penalty)
    for weight, gradient in zip(weights, gradients, strict=True):
        start, direction, ends = weight.value, random(*weight.shape, seed=9), []
        for step in (1e-6, -1e-6):
            weight.value = start + step * direction
            ends.append(value(feeds)[penalty])
        weight.value = start
        assert (found[gradient] * direction).sum() == pytest.approx((ends[0] - ends[1]) / 2e-6, rel=1e-6, abs=1e-9)


@every_kind
@every_executor
@pytest.mark.parametrize("reverse", [False, True])
def test_padding_reaches_no_output_and_no_gradient(kind, reverse, executor):
    sd, x, weights, results = layer(kind, executor, reverse=reverse)
    dy = sd.placeholder("dy", results[0].shape, "float64")
    first = sd.grad(list(results), [x, *weights], [dy, *results[1:]])
    second = sd.grad((first[0] ** 2).sum(), [x, *weights])
    run = sd.compile(*results, *first, *second)
    lengths = np.array([2, 0, 4, 1])
    padding = (np.arange(4)[:, None] >= lengths)[..., None]

    def with_padding(value):
        arrays = {x: random(4, 4, FEATURES), dy: random(4, 4, HIDDEN)}
        return run({"lengths": lengths, **{v: np.where(padding, value, array) for v, array in arrays.items()}})

    clean = with_padding(0.0)
    assert all(np.isfinite(array).all() and array.any() for array in clean.values())
    for variable in (results[0], first[0], second[0]):
        assert not (clean[variable] * padding).any()
    for value in (np.nan, np.inf, 1e300):
        for name, array in with_padding(value).items():
            np.testing.assert_array_equal(array, clean[name])


@every_kind
@every_executor
@pytest.mark.parametrize("time", [0, 2])
def test_an_empty_sequence_returns_its_initial_state(kind, time, executor):
    start = random(2, HIDDEN)
    sd, _, weights, results = layer(kind, executor, **{"c0" if kind in ("lstm", "sru") else "h0": start})
    gradients = sd.grad(list(results), weights)
    found = sd.compile(*results, *gradients)({"x": random(time, 2, FEATURES), "lengths": [0, 0]})
    np.testing.assert_array_equal(found[results[0]], np.zeros((time, 2, HIDDEN)))
    np.testing.assert_array_equal(found[results[-1]], start)
    assert not any(found[gradient].any() for gradient in gradients)


@every_executor
@pytest.mark.parametrize(("time", "length"), [(3, 4), (3, -1), (0, 1)])
def test_a_length_out_of_range_is_an_error(time, length, executor):
    sd, _, _, (_, h) = layer("gru", executor)
    with pytest.raises(ad.IndexRangeError, match=f"{length} is out of range"):
        sd.compile(h)({"x": random(time, 2, FEATURES), "lengths": [0, length]})


@pytest.mark.parametrize("name", ["h0", "lengths"])
def test_a_batch_of_one_does_not_broadcast_at_run_time(name):
    sd = ad.Graph(executor="numpy")
    x = sd.placeholder("x", (None, None, FEATURES), "float64")
    fed = random(1, HIDDEN) if name == "h0" else np.array([1])
    argument = sd.placeholder(name, (None,) * fed.ndim, fed.dtype)
    y, _ = sd.rnn.rnn(x, *layer_weights(sd, "rnn"), **{name: argument})
    with pytest.raises(ad.ShapeError, match=name):
        y.eval({x: random(2, 3, FEATURES), argument: fed})


def test_time_and_batch_keep_their_names():
    _, x, _, (y, h, c) = layer("lstm")
    assert (y.shape, h.shape, c.shape) == ((*x.shape[:2], HIDDEN), (x.shape[1], HIDDEN), (x.shape[1], HIDDEN))


def test_stacked_drops_between_layers_and_only_in_training():
    sd = ad.Graph(seed=0, executor="numpy")
    same = (np.eye(2), np.zeros((2, 2)))
    x = sd.constant("x", np.ones((20, 3, 2)))
    y, h = sd.rnn.stacked("rnn", x, [same, same], dropout=0.5, nonlinearity="relu")
    np.testing.assert_array_equal(y.eval(), 1)
    found = sd.output(None, y, h, training=True)
    assert set(found[y].flat) == {0, 2}
    np.testing.assert_array_equal(found[h], [np.ones((3, 2)), found[y][-1]])
