"""One plan serves a range of sizes, indexing in a loop is linear, and passes can be printed or left out."""

import gc
import random
import tracemalloc

import numpy as np
import pytest

import anydiff as ad
from anydiff.executors.compiler.extents import Space, actual, least, most, range_of
from anydiff.executors.compiler.passes import OPTIONAL
from anydiff.executors.native import library, running
from tests.executors.test_logical_tiling import working_bytes


@pytest.fixture
def plans(monkeypatch):
    made, make = [], running.make_plan
    monkeypatch.setattr(running, "make_plan", lambda *arguments: made.append(None) or make(*arguments))
    return made


def message_passing():
    """Its last size, the number of near pairs, depends on data."""
    sd = ad.Graph(seed=0, executor="native")
    x, edges = sd.placeholder("x", ("atoms", 3)), sd.placeholder("edges", ("edges", 2), "int64")
    steps = x[edges[:, 0]] - x[edges[:, 1]]
    (near,) = sd.nonzero((steps**2).sum(1) < 9)
    messages = sd.math.tanh(ad.layers.Linear(8)(steps[near]))
    energy = ad.layers.BatchNorm(track_running_stats=False)(sd.segment_sum(messages, edges[near, 0], x.shape[0]))
    return sd, sd.compile(sd.grad((energy**3).mean(), x, name="forces"))


def molecule(atoms, edges):
    numbers = np.random.default_rng([atoms, edges])
    return {"x": numbers.uniform(size=(atoms, 3)).astype("float32"), "edges": numbers.integers(atoms, size=(edges, 2))}


def test_ten_thousand_sizes_run_no_pass_and_leave_memory_level(plans, monkeypatch):
    _, function = message_passing()
    sizes = [(atoms, edges) for atoms in range(127, 63, -1) for edges in range(511, 350, -1)]
    for size in sizes[:600]:
        function(molecule(*size))
    monkeypatch.setattr(library, "_compile", None)
    planned, held = len(plans), []
    for part in (sizes[600:-1200], sizes[-1200:-600], sizes[-600:]):
        for size in part:
            function(molecule(*size))
        gc.collect()
        held.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.start()
    tracemalloc.stop()
    assert len(plans) == planned and held[2] < 1.1 * held[1]


def test_the_bits_do_not_depend_on_the_sizes_that_came_before():
    sizes = [(70, 300), (127, 256), (64, 511), (2, 0), (3, 1), (100, 400)]
    (sd, forward), (_, backward) = message_passing(), message_passing()
    found = {size: backward(molecule(*size))["forces"] for size in reversed(sizes)}
    for size in sizes:
        np.testing.assert_array_equal(forward(molecule(*size))["forces"], found[size])
    sd.executor = "numpy"
    for size in sizes:
        np.testing.assert_allclose(found[size], forward(molecule(*size))["forces"], rtol=0, atol=1e-4)


def in_runs_of_seven(sd, x, y):
    padded = sd.pad(x, [(0, -x.shape[0] % 7), (0, 0)])
    return padded.reshape((-1, 7, 3)).sum(1)


@pytest.mark.parametrize(
    ("build", "reference"),
    [
        (lambda sd, x, y: 2 * x[y.shape[0] :], lambda x, y: 2 * x[len(y) :]),
        (lambda sd, x, y: 2 * x[200:], lambda x, y: 2 * x[200:]),
        (in_runs_of_seven, lambda x, y: np.add.reduceat(x, np.arange(0, len(x), 7))),
    ],
)
def test_a_difference_of_sizes_needs_few_plans_even_if_it_is_often_empty(plans, build, reference):
    sd = ad.Graph(executor="native")
    result = build(sd, sd.placeholder("x", ("n", 3), "float64"), sd.placeholder("y", ("m", 3), "float64"))
    function, numbers = sd.compile(result), np.random.default_rng(0)
    for n, m in numbers.integers(128, 256, (200, 2)):
        x, y = numbers.random((n, 3)), numbers.random((m, 3))
        np.testing.assert_allclose(function({"x": x, "y": y})[result], reference(x, y), rtol=1e-12, strict=True)
    assert len(plans) < 16  # which counts those that were begun again


def test_sizes_that_are_equal_but_written_differently_share_a_plan(plans):
    sd = ad.Graph(executor="native")
    x = sd.placeholder("x", ("n", "m"))
    n, m = x.shape
    y = x[::2, 1::3][::4, ::2].reshape(((n - 1) // 8 + 1, (2 * m + 8) // 12))
    function = sd.compile(y)
    for shape in np.random.default_rng(0).integers(16, 64, (100, 2)):
        array = np.arange(shape.prod(), dtype="float32").reshape(shape)
        np.testing.assert_array_equal(function({x: array})[y], array[::8, 1::6], strict=True)
    assert len(plans) == 1


def test_a_scale_factor_a_diagonal_and_a_kernel_s_length_may_be_sizes(plans):
    sd = ad.Graph(executor="native")
    x, w = sd.placeholder("x", (1, 1, "n"), "float64"), sd.placeholder("w", (1, 1, "m"), "float64")
    n, m = x.shape[2], w.shape[2]
    smaller = sd.image.resize(x, scale_factor=0.7)
    seen, slope = sd.linalg.tril(sd.ones((m, n)), n - m), sd.grad(sd.cnn.conv1d(x, w, stride=2).sum(), x)
    function = sd.compile(smaller, seen, slope)
    for n, m in zip(range(64, 128), [*range(4, 12)] * 8, strict=True):  # 90 * 0.7 is just under 63
        found = function({x: np.ones((1, 1, n)), w: np.arange(m)[None, None]})
        assert found[smaller].shape == (1, 1, int(n * 0.7))
        np.testing.assert_array_equal(found[seen], np.tri(m, n, n - m))
        np.testing.assert_array_equal(found[slope][0, 0], np.convolve(1 - np.arange(n - m + 1) % 2, np.arange(m)))
    assert len(plans) == 1


def test_odd_and_even_sizes_share_the_plan_of_a_strided_network(plans):
    sd, numbers = ad.Graph(seed=0, executor="native"), np.random.default_rng(0)
    y = x = sd.placeholder("x", (1, 2, "h", "w"), "float64")
    for n in range(2):
        y = sd.math.tanh(sd.cnn.conv2d(y, sd.var(f"w{n}", numbers.normal(size=(2, 2, 3, 3))), stride=2, padding=1))
    slope = sd.grad(y.sum(), x)
    function, arrays = (
        sd.compile(slope),
        [numbers.normal(size=(1, 2, h, w)) for h in range(16, 20) for w in range(60, 64)],
    )
    found, sd.executor = [function({x: array})[slope] for array in arrays], "numpy"
    for array, got in zip(arrays, found, strict=True):
        np.testing.assert_allclose(got, function({x: array})[slope], atol=1e-12)
    assert len(plans) == 1


def test_an_extent_has_its_value_and_keeps_within_its_bounds():
    def formula(seed, sizes):
        choice, found = random.Random(seed).choice, list(sizes)
        for _ in range(8):
            a, b, k = choice(found), choice(found), choice((2, 3, 4, 6))
            found.append(choice((lambda: a - b, lambda: a * k + b, lambda: (a + k - 3) // k, lambda: -a // k))())  # noqa: B023
        return found

    for seed in range(200):
        space = Space()
        extents = formula(seed, [space.size(n, range_of(size, is_wide=True)) for n, size in enumerate((5, 14))])
        table = np.array([formula(seed, (n, m)) for n in range(4, 16) for m in range(4, 16)])
        assert list(map(actual, extents)) == formula(seed, (5, 14))
        assert (list(map(least, extents)) <= table).all() and (table <= list(map(most, extents))).all()


def test_the_loads_of_many_experts_do_not_multiply_the_plans(plans):
    sd, numbers, experts = ad.Graph(executor="native"), np.random.default_rng(0), 8
    x, chosen = sd.placeholder("x", (100, 2), "float64"), sd.placeholder("chosen", (100,), "int64")
    weights = [sd.var(f"w{n}", np.zeros(2)) for n in range(experts)]
    loss = sum((x[sd.nonzero(chosen == n)[0]] @ w).sum() for n, w in enumerate(weights))
    step, expected = sd.train_step(loss, ad.Sgd(1.0)), np.zeros((experts, 2))
    for _ in range(600):
        feeds = {x: numbers.random((100, 2)), chosen: numbers.choice(experts, 100, p=numbers.dirichlet([1] * experts))}
        step(feeds)
        np.subtract.at(expected, feeds[chosen], feeds[x])
    np.testing.assert_allclose([w.value for w in weights], expected, rtol=1e-10)
    assert len(plans) < 300


@pytest.mark.parametrize(("low", "expected"), [(16, 1), (1024, 4)])
def test_several_sizes_have_wide_ranges_unless_the_arrays_are_large(plans, low, expected):
    sd = ad.Graph(executor="native")
    x = sd.placeholder("x", ("n", "m"))
    function = sd.compile(x.sum(0, name="sums"))
    for n in (low, 4 * low - 1):
        for m in (low, 4 * low - 1):
            np.testing.assert_array_equal(function({x: np.ones((n, m), "float32")})["sums"], np.full(m, n))
    assert len(plans) == expected


@pytest.mark.parametrize("cut", [23, 24, 29])
def test_a_part_that_is_empty_in_the_middle_of_its_range_is_written_at_other_sizes(cut):
    sd = ad.Graph(executor="native")
    x = sd.placeholder("x", ("n", 5))
    slope, spectrum = sd.grad((x[:cut] ** 2).sum(), x), sd.fft.rfft(2 * x.T, cut).real
    function = sd.compile(slope, spectrum)
    for n in range(16, 32):
        array = np.random.default_rng(n).random((n, 5), "float32")
        found = function({x: array})
        np.testing.assert_array_equal(found[slope], 2 * array * (np.arange(n) < cut)[:, None])
        np.testing.assert_allclose(found[spectrum], np.fft.rfft(2 * array.T, cut).real, atol=1e-4)


def test_keys_that_no_causal_query_sees_have_no_gradient():
    sd = ad.Graph(executor="native")
    q, k, v = (sd.placeholder(name, (2, size, 8)) for name, size in zip("qkv", "nmm", strict=True))
    slopes = sd.grad(sd.math.sin(sd.nn.dot_product_attention(q, k, v, is_causal=True)).sum(), [k, v])
    feeds = {x: np.random.default_rng(n).random((2, n, 8), "float32") for x, n in [(q, 600), (k, 900), (v, 900)]}
    for slope in sd.output(feeds, slopes).values():
        assert slope[:, :600].all() and not slope[:, 600:].any()


def indexed_in_a_scan(sd, p):
    return sd.scan(lambda total, i: (sd.math.sin(total + p[i]), None), p[0], sd.arange(p.shape[0]))[0]


def set_in_a_scan(sd, p):
    return sd.scan(lambda y, i: (y.at[i].set(sd.math.sin(y[i - 1] + y[i])), None), p, sd.arange(p.shape[0]))[0]


@pytest.mark.parametrize("build", [indexed_in_a_scan, set_in_a_scan])
def test_a_trip_that_indexes_touches_only_its_own_row(build):
    sd, length = ad.Graph(executor="native"), 1009
    p = sd.placeholder("p", (length, 5), "float64")
    gradient, feeds = sd.grad(build(sd, p).sum(), p), {p: np.random.default_rng(0).normal(size=(length, 5))}
    function = sd.compile(gradient)
    in_trips = [line for line in function.explain(feeds).splitlines() if line.startswith(" ")]
    assert in_trips and not any(str(size) in line for line in in_trips for size in (length, 5 * length))
    assert working_bytes(function, feeds) < 12 * feeds[p].nbytes
    got, sd.executor = function(feeds)[gradient], "numpy"
    np.testing.assert_allclose(got, function(feeds)[gradient], rtol=1e-9, atol=1e-12)


def test_every_optional_pass_can_be_left_out_and_each_can_be_printed(monkeypatch, capsys):
    def gradient():
        sd = ad.Graph(executor="native")
        w, xs = sd.var("w", np.eye(2) / 2), sd.placeholder("xs", ("n", 2, 2), "float64")
        last = sd.scan(lambda h, x: (h @ w + x, None), xs[0], xs)[0]
        return sd.grad(last.sum(), w).eval({xs: np.ones((2, 2, 2))})

    monkeypatch.setenv("ANYDIFF_PRINT_PASSES", "lowering,allocation")
    for name in (*OPTIONAL, "all"):
        monkeypatch.setenv("ANYDIFF_SKIP_PASSES", name)
        np.testing.assert_array_equal(gradient(), np.full((2, 2), 4))  # of 1' (w w + w + I) 1, for each of two rows
    assert capsys.readouterr().err.count("After allocation:") > len(OPTIONAL)
    monkeypatch.setenv("ANYDIFF_SKIP_PASSES", "layout")
    with pytest.raises(ad.ArgumentError, match="ANYDIFF_SKIP_PASSES names 'layout'"):
        gradient()
