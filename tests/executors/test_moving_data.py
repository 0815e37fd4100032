"""Gathers, scatters, short sums and partial sorts, at sizes where the native executor treats them specially."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anydiff as ad
from anydiff.executors.compiler import plan as p
from anydiff.executors.native import assembler, routines, toolchain

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype("float32")


def spy(monkeypatch, module, name):
    """The arguments of each call."""
    calls, real = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: calls.append(arguments) or real(*arguments))
    return calls


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("mode", ["add", "set"])
@pytest.mark.parametrize(("shape", "axis"), [((50, 80), 0), ((50, 77), 0), ((6, 50, 20), 1), ((7, 9, 50), 2)], ids=str)
def test_colliding_updates_keep_their_order_on_any_number_of_threads(shape, axis, mode, threads, monkeypatch):
    monkeypatch.setattr(toolchain, "thread_count", lambda: threads)
    x, (sources, targets) = normal(*shape), RNG.integers(50, size=(2, 1500))
    sd, before = ad.Graph(executor="native"), (slice(None),) * axis
    given = sd.var("x", x)
    got = getattr(given.at[*before, targets], mode)(2 * given[*before, sources]).eval()
    expected = x.copy()
    for source, target in zip(sources, targets, strict=True):
        expected[*before, target] = 2 * x[*before, source] + (expected[*before, target] if mode == "add" else 0)
    assert_array_equal(got, expected)


def test_messages_are_not_stored_on_their_way_to_a_segment_sum():
    sd, (sources, targets) = ad.Graph(executor="native"), RNG.integers(50, size=(2, 4000))
    received = sd.segment_sum(sd.var("x", normal(50, 64))[sources] * sd.var("w", normal(4000, 1)), targets, 50)
    assert "float32[256000]" not in sd.compile(received).explain()


LAYERS = {
    "max_pool": lambda sd, x: sd.cnn.max_pool2d(x, 2),
    "avg_pool": lambda sd, x: sd.cnn.avg_pool2d(x, 2),
    "nearest": lambda sd, x: sd.image.resize(x, scale_factor=2),
    "bilinear": lambda sd, x: sd.image.resize(x, (40, 50), mode="bilinear"),
    "top_k": lambda sd, x: sd.top_k(x, 2, axis=2)[0],
}


@pytest.mark.parametrize("layer", LAYERS)
def test_channels_stay_last_through_a_layer_and_its_gradient(layer, monkeypatch):
    sd = ad.Graph(0, "native")
    weights = [sd.var(f"w{n}", normal(32, 32, 1, 1)) for n in range(2)]
    hidden = sd.math.tanh(sd.cnn.conv2d(sd.var("x", normal(3, 32, 24, 20)), weights[0]))
    gradients = sd.grad(sd.math.sin(sd.cnn.conv2d(LAYERS[layer](sd, hidden), weights[1])).sum(), weights)
    calls = spy(monkeypatch, assembler, "fused_loop_call")
    sd.output({}, gradients)
    loops = [fused for fused, *_ in calls if isinstance(fused, p.FusedLoop) and np.prod(fused.shape) > 8000]
    views = [view for fused in loops for view in fused.reads + fused.writes if view.dtype == "float32"]
    assert views and all(view.strides[-1] in (0, 1) for view in views)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "uint64"])
@pytest.mark.parametrize("axis", [0, 1])
def test_top_k_keeps_only_the_best(dtype, axis, monkeypatch):
    values = RNG.integers(-20, 20, (300, 300)).astype(dtype)  # with many ties
    if values.dtype.kind == "f":
        values[::70, ::3], values[5::7, ::5] = np.nan, -0.0
    sd, calls = ad.Graph(executor="native"), spy(monkeypatch, routines, "sorting_call")
    x = sd.placeholder("x", ("rows", "columns"), dtype)
    function = sd.compile([sd.top_k(x, 9, axis, largest)[1] for largest in (False, True)])
    for part in values, values[:257, :270], values[:9, :9]:
        ranks = np.unique(part, return_inverse=True)[1].reshape(part.shape)
        for got, sign in zip(function({x: part}).values(), (1, -1), strict=True):
            assert_array_equal(got, np.argsort(sign * ranks, axis, kind="stable").take(range(9), axis))
    assert {wanted for *_, wanted, _ in calls} == {9, -9, 0}


@pytest.mark.parametrize(
    "dtype", ["float32", "float64", "bool", "uint8", "int16", "int32", "uint32", "int64", "uint64"]
)
def test_sorts_of_any_length_are_stable(dtype):
    sd = ad.Graph(executor="native")
    x = sd.placeholder("x", ("rows", "length"), dtype)
    whole, best = sd.compile([sd.argsort(x, 1)]), sd.compile([sd.top_k(x, 300, 1, side)[1] for side in (False, True)])
    for length in 1, 7, 64, 65, 128, 129, 257, 2500, 70_000:
        values = RNG.integers(0, 256, (5, length, np.dtype(dtype).itemsize), "uint8")
        values[1, :, 2:], values[2], values[3, :, -1] = values[1, 0, 2:], values[2] & 0x81, values[3, :, -1] | 0x7F
        values[4, :, :-2] = values[4, :, :-2] & 1  # rows that tie in some bytes, and floats that are NaN
        values = values[..., 0] > 99 if dtype == "bool" else values.view(dtype)[..., 0]
        with np.errstate(invalid="ignore"):
            ranks = np.unique(values, return_inverse=True)[1].reshape(values.shape)
        assert_array_equal(*whole({x: values}).values(), np.argsort(ranks, 1, kind="stable"))
        for got, sign in zip(best({x: values}).values(), (1, -1), strict=True) if length > 300 else ():
            assert_array_equal(got, np.argsort(sign * ranks, 1, kind="stable")[:, :300])
    assert "in Python" not in whole.explain()


def test_a_sort_that_is_indexed_by_data_is_whole():
    sd, x, places = ad.Graph(executor="native"), normal(500), np.array([499, 250, 0])
    order = sd.argsort(sd.var("x", x))
    assert_array_equal(
        (order[sd.constant("places", places)] + order[:3]).eval(), np.argsort(x)[places] + np.argsort(x)[:3]
    )


@pytest.mark.parametrize("dtype", ["float32", "int16"])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_cumulative_sums_across_many_lines(dtype, axis):
    sd, x = ad.Graph(executor="native"), (100 * normal(5, 37, 259)).astype(dtype)
    given = sd.state("x", x)
    for view, array in (given, x), (given[:, ::-1, ::2], x[:, ::-1, ::2]):
        got = sd.cumsum(view, axis).eval()
        assert_allclose(got, np.cumsum(array, axis, "float64").astype(got.dtype), 1e-7)


@pytest.mark.parametrize("row", [(72,), (3, 24)], ids=str)
def test_an_embeddings_gradient_holds_only_the_rows_that_are_looked_up(row):
    sd, table = ad.Graph(executor="native"), normal(20_000, *row)
    given, words = sd.var("table", table), sd.placeholder("words", ("batch", 5), "int32")
    loss = (given[words] ** 2).sum() + 3 * given[words[:, 0] // 2].sum() + given[-1].sum()
    for total in loss, (given[words] ** 2).sum() + 3 * given[words[:, 0] // 2].sum():
        function = sd.compile(y := given - sd.grad(total, given) / 4, norm := (sd.grad(total, given) ** 2).sum())
        for batch in 40, 63, 1, 0:
            fed, expected = RNG.integers(-30, 30, (batch, 5)) * 600, np.zeros(table.shape)
            np.add.at(expected, fed, 2 * table[fed])
            np.add.at(expected, fed[:, 0] // 2, 3)
            expected[-1] += total is loss
            found = function({words: fed})
            assert_allclose(found[y], table - expected / 4, atol=1e-5)
            assert_allclose(found[norm], (expected**2).sum(), 1e-5)
    assert "float32[1440000]" not in function.explain({words: np.zeros((40, 5), "int32")})


@pytest.mark.parametrize("pool", ["max_pool2d", "avg_pool2d"])
def test_a_poolings_gradient_is_not_stored_for_each_tap(pool):
    sd, (x, dy) = ad.Graph(executor="native"), normal(2, 2, 6, 20, 20)
    given = sd.var("x", x)
    function = sd.compile(dx := sd.grad((getattr(sd.cnn, pool)(given, 5, 1, 2) * dy).sum(), given))
    padded, expected = np.pad(x, [(0, 0), (0, 0), (2, 2), (2, 2)], constant_values=-np.inf), np.zeros((2, 6, 24, 24))
    largest = np.lib.stride_tricks.sliding_window_view(padded, (5, 5), (2, 3)).max((4, 5))
    for i, j in np.ndindex(5, 5):
        tap = ..., slice(i, i + 20), slice(j, j + 20)
        expected[tap] += dy * (padded[tap] == largest if pool == "max_pool2d" else 1 / 25)
    assert_allclose(function()[dx], expected[..., 2:-2, 2:-2], atol=1e-5)
    assert max(map(int, re.findall(r"float32\[(\d+)\]", function.explain()))) < 3 * x.size


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_take_along_an_axis_and_its_gradient(axis, threads, monkeypatch):
    monkeypatch.setattr(toolchain, "thread_count", lambda: threads)
    sd = ad.Graph(executor="native")
    x, picks = sd.placeholder("x", ("a", 24, "c")), sd.placeholder("picks", ("a", 24, "c"), "int32")
    function = sd.compile(y := sd.take_along_axis(x, picks, axis), dx := sd.grad((y * x).sum(), x))
    for shape in (70, 24, 90), (65, 24, 127), (1, 24, 5):
        values, indices = RNG.integers(-9, 9, shape).astype("float32"), RNG.integers(shape[axis], size=shape)
        found, places = function({x: values, picks: indices}), [*np.indices(shape)]
        places[axis] = indices
        assert_array_equal(found[y], expected := values[*places])
        np.add.at(expected, tuple(places), values)
        assert_array_equal(found[dx], expected)


@pytest.mark.parametrize("mode", ["add", "set"])
def test_indices_that_count_may_still_collide(mode, monkeypatch):
    monkeypatch.setattr(toolchain, "thread_count", lambda: 3)
    sd, x = ad.Graph(executor="native"), RNG.integers(-9, 9, (400, 400)).astype("float32")
    given, columns = sd.var("x", x), RNG.integers(3, size=(200, 200))

    def places(count, columns):
        down = count[:200, None]
        windows = count[:200] + down
        return [
            (down, down),
            (down, columns),
            (count[::-2], count[:200]),
            (windows, columns),
            (count[None, 7:207], down),
        ]

    for ours, right in zip(
        places(sd.arange(400), sd.state("c", columns)), places(np.arange(400), columns), strict=True
    ):
        expected, updates = x.copy(), x[:200, :200] if np.broadcast(*right).shape == (200, 200) else x[right]
        np.add.at(expected, right, updates) if mode == "add" else expected.__setitem__(right, updates)
        assert_array_equal(given[ours].eval(), x[right])
        assert_array_equal(getattr(given.at[ours], mode)(updates).eval(), expected)


@pytest.mark.parametrize(("groups", "dilation", "padding"), [(1, 1, 2), (2, 2, 0), (1, 3, 5)])
def test_a_convolution_with_few_outputs(groups, dilation, padding):
    sd, weight = ad.Graph(executor="native"), normal(3 * groups, 16, 5, 3)
    x = sd.placeholder("x", ("batch", 16 * groups, "height", "width"))
    function = sd.compile(y := sd.cnn.conv2d(x, sd.var("w", weight), padding=padding, dilation=dilation, groups=groups))
    for batch, height, width in (2, 19, 33), (3, 31, 40), (1, 9, 5):
        fed = normal(batch, 16 * groups, height, width)
        padded = np.pad(fed, [(0, 0), (0, 0), (padding, padding), (padding, padding)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, (4 * dilation + 1, 2 * dilation + 1), (2, 3))
        parts = zip(np.split(windows[..., ::dilation, ::dilation], groups, 1), np.split(weight, groups), strict=True)
        expected = np.concatenate([np.einsum("bchwij,ocij->bohw", *part, dtype="float64") for part in parts], 1)
        assert_allclose(function({x: fed})[y], expected, atol=1e-4)


def test_a_kernel_that_covers_its_input_stores_no_term_for_each_tap():
    sd, x, weight = ad.Graph(executor="native"), normal(8, 32, 8, 8), normal(2, 32, 8, 8)
    function = sd.compile(y := sd.cnn.conv2d(sd.var("x", x), sd.var("w", weight)))
    assert_allclose(function()[y][..., 0, 0], np.einsum("bchw,ochw->bo", x, weight, dtype="float64"), atol=1e-3)
    assert all(int(size) <= x.size for size in re.findall(r"float32\[(\d+)\]", function.explain()))
