"""Tiling, hoisting, packing and vector code: that each is used where it should be, and changes no result."""

import gc
import itertools
import operator
import random
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anydiff as ad
from anydiff.api.op_checking import check_executors_agree
from anydiff.executors.compiler import fusion_groups, reassociation, tiled_axes, tiling, tiling_costs
from anydiff.executors.compiler.target import Target
from anydiff.executors.native import library, toolchain
from tests.test_random_graphs import assert_close, compare_outputs, for_random_seeds


def weight(sd, *shape, dtype="float32"):
    return sd.var(f"w{len(sd.variables())}", shape=shape, dtype=dtype, init=ad.init.Normal(0, shape[0] ** -0.5))


def kinds(function, feeds=None):
    """The plan's kernels, indented as they are nested."""
    lines = function.explain(feeds).split("\n\n")[0].splitlines()[1:]
    return [" " * (len(line) - len(line.lstrip())) + line.split()[0] for line in lines]


def tile_everything(patch):
    for module in (tiled_axes, tiling_costs, tiling):
        patch.setattr(module, "MIN_UNITS", 2)
    patch.setattr(Target, "uncached_bytes", 0)
    patch.setattr(tiling_costs.TilingCosts, "min_bytes", 0)
    for name, value in {"_MIN_RUN": 0, "_PARTIAL_OVERHEAD": 0, "_MIN_ROWS": 1, "_MIN_LOOP_ROWS": 1}.items():
        patch.setattr(tiling_costs, name, value)
    for module in (tiling_costs, fusion_groups):
        patch.setattr(module, "MIN_TILES", 2)
    patch.setattr(tiling_costs, "_MIN_CHAIN_CYCLES", 0)
    patch.setattr(reassociation, "_MIN_RUNS", 2)
    patch.setattr(reassociation, "_MIN_PARTIAL", 0)


@for_random_seeds(4)
def test_random_graphs_in_tiles(seed):
    with pytest.MonkeyPatch.context() as patch:
        tile_everything(patch)
        compare_outputs(seed, seed % 2, steps=(16, 8)[seed % 2])


def random_network(sd, seed, nests=False):
    """Layers that mostly keep rows apart, among some that mix them in ways that are easy to miss."""
    choose, nn = random.Random(seed).choice, sd.nn
    rows, width, dtype = choose((16, 34, 51, 96, 131)), choose((3, 8, 17, 32, 70)), choose(("float32", "float64"))

    def new(*shape):
        return weight(sd, *shape, dtype=dtype)

    def loop(x, mix):
        w, bias, reverse = new(width, width), new(width), choose((False, True))
        items = x * new(3, 1, 1)
        last, ys = sd.scan(
            lambda h, item: (y := sd.math.tanh(mix(h) @ w + item + bias), y * h), x, items, reverse=reverse
        )
        return last + ys.mean(0)

    mixers = [
        lambda x: x,
        lambda x: x,
        lambda x: sd.flip(x, 0),
        lambda x: sd.flip(x, 1),
        lambda x: sd.roll(x, 1, 0),
        lambda x: x - x.mean(0),
        lambda x: x + x[0],
        lambda x: x[np.arange(rows) ** 2 % rows],
        lambda x: x.T.reshape(x.shape),
        lambda x: x + sd.arange(rows).astype(dtype)[:, None] / rows,
    ]
    layers = [
        lambda x: sd.math.tanh(x @ new(width, width) + new(width)),
        lambda x: nn.gelu((new(width, width) @ x.T).T),
        lambda x: nn.layer_norm(x + new(1, width), new(width), new(width)),
        lambda x: nn.softmax(x) + x,
        lambda x: sd.concat([x[:, 1:] * 2, sd.math.sin(x[:, :1])], 1),
        lambda x: nn.dropout(x, training=True),
        lambda x: loop(x, choose(mixers)),
        lambda x: sd.rnn.gru(x * new(4, 1, 1), new(3 * width, width), new(3 * width, width), None, new(3 * width))[1],
    ]

    def nested(x):
        w, v, mix, items = new(width, width), new(width, width), choose(mixers), x * new(3, 1, 1)
        kinds = [choose(range(4)) for _ in range(2)]

        def body(h, depth):
            h = sd.math.tanh(mix(sd.math.tanh(h @ w)) @ v + h)
            return h if depth == len(kinds) else controls[kinds[depth]](lambda y: body(y, depth + 1), h)

        def scan(fn, h):
            last, ys = sd.scan(lambda y, item: (z := fn(y + item), z * y), h, items)
            return last + ys.mean(0)

        controls = [
            scan,
            lambda fn, h: sd.while_loop(lambda n, y: n < 2, lambda n, y: (n + 1, fn(y)), (0, h))[1],
            lambda fn, h: sd.if_cond(h.sum() > -rows, lambda: fn(h), lambda: h),
            lambda fn, h: h,
        ]
        return body(x, 0)

    x = new(rows, width) * rows**0.5
    for layer in [nested] if nests else (choose(mixers + layers * 2) for _ in range(4)):
        x = layer(x)
    return [x, *sd.grad(sd.math.sin(x), sd.variables("variable"))], dtype


def compare_networks(seed, nests, tiles_everything=True):
    def run(executor):
        sd = ad.Graph(seed, executor)
        outputs, dtype = random_network(sd, seed, nests)
        return sd.output({}, outputs), dtype

    with pytest.MonkeyPatch.context() as patch:
        if tiles_everything:
            tile_everything(patch)
        assert_close(run("native")[0], *run("numpy"))


@for_random_seeds(5)
def test_random_networks_in_tiles(seed):
    compare_networks(seed, nests=False)


@for_random_seeds(4)
def test_random_networks_in_tiles_inside_loops_and_branches(seed):
    compare_networks(seed, nests=True, tiles_everything=seed % 3)


def test_threads_share_the_rows_of_a_while_loops_small_kernels(monkeypatch):
    def bits(threads):
        monkeypatch.setattr(toolchain, "thread_count", lambda: threads)
        sd = ad.Graph(0, "native")
        w, v, x = weight(sd, 64, 64), weight(sd, 64, 64), weight(sd, 37, 64)
        (y,) = sd.while_loop(lambda y: (y**2).sum() > 1, lambda y: (sd.math.tanh(sd.math.tanh(y @ w) @ v) / 2,), (x,))
        assert kinds(sd.compile(y)).count("    contraction") == 2
        check_executors_agree(sd, [y], None)
        return y.eval().tobytes()

    assert bits(1) == bits(2) == bits(24)


def test_a_head_and_its_gradients_share_one_pass_over_the_rows():
    sd = ad.Graph(0, "native")
    x, w, bias = weight(sd, 2003, 300), weight(sd, 300, 5), weight(sd, 5)
    outputs = sd.grad(sd.nn.log_softmax(sd.math.tanh(x) @ w + bias)[:, 0], [w, bias])
    found = kinds(sd.compile(outputs))
    assert found.count("tiles") == 1 and found.count("  contraction") == 2 and "contraction" not in found
    check_executors_agree(sd, outputs, None)


def lstm_gradients():
    sd = ad.Graph(0, "native")
    weights = weight(sd, 44, 5), weight(sd, 44, 11)
    y = sd.rnn.lstm(weight(sd, 20, 37, 5), *weights)[0]
    return sd, sd.grad(sd.nn.layer_norm(y.reshape(-1, 11) @ weight(sd, 11, 1500))[:, 0], weights)


def test_threads_share_a_scans_rows_and_its_weight_gradient_is_one_contraction():
    sd, gradients = lstm_gradients()
    found = kinds(sd.compile(gradients))
    # One forward, and one for the state's gradient. The gates are saved, and nothing is copied.
    assert found.count("  scan") == 2 and found.count("    contraction") == 2 and "    copy" not in found
    check_executors_agree(sd, gradients, None)


def test_the_bits_of_tiles_do_not_depend_on_the_threads(monkeypatch):
    results = []
    for threads in (1, 2, 3, 24):
        monkeypatch.setattr(toolchain, "thread_count", lambda threads=threads: threads)
        sd, gradients = lstm_gradients()
        results.append(b"".join(array.tobytes() for array in sd.output({}, gradients).values()))
    assert len(set(results)) == 1


def test_contractions_are_added_in_one_order_even_with_more_threads_than_tiles(monkeypatch):
    results = []
    for threads in (1, 64):
        monkeypatch.setattr(toolchain, "thread_count", lambda threads=threads: threads)
        sd = ad.Graph(0, "native")
        a, b, c = (weight(sd, 128, 600) @ weight(sd, 600, 4096) for _ in range(3))
        results.append(sd.nn.softmax(a + (b + c)).eval())
    assert_array_equal(*results)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("batch, channels, side", [(1, 16, 9), (3, 32, 7), (5, 12, 6), (67, 16, 31)])
def test_a_residual_blocks_gradients(batch, channels, side, dtype):
    """Its windows are read in place, and the last batch is in tiles that prefetch."""
    sd = ad.Graph(0, "native")
    x = sd.var("x", shape=(batch, side, side, channels), dtype=dtype, init=ad.init.Normal(0, 1))
    filters = [weight(sd, 19, channels, size, size, dtype=dtype) for size in (3, 1)]
    images = sd.math.tanh(x).transpose((0, 3, 1, 2))
    y = sd.cnn.conv2d(images, filters[0], None, 2, 1) * sd.cnn.conv2d(images, filters[1], None, 2)
    doubled = [2 * gradient for gradient in sd.grad(y, [x, *filters])]  # a result's order in memory is not free
    check_executors_agree(sd, doubled, None)


def test_the_adjoints_of_strided_convolutions_are_added_only_where_both_have_values():
    sd = ad.Graph(0, "native")
    y, wide, narrow = weight(sd, 2, 16, 5, 5), weight(sd, 16, 16, 2, 2), weight(sd, 16, 16, 1, 1)
    total = sd.cnn.deconv2d(y, wide, None, 2) + sd.cnn.deconv2d(y, narrow, None, 2, output_padding=1)
    expected = np.einsum("nchw,coij->nohiwj", y.value, wide.value)
    expected[:, :, :, 0, :, 0] += np.einsum("nchw,co->nohw", y.value, narrow.value[..., 0, 0])
    assert_allclose(total.eval(), expected.reshape(2, 16, 10, 10), atol=1e-6)
    assert "[3200]" not in sd.compile(total).explain().split("\n\n")[0]  # no pass over all of it clears or adds


def test_a_sum_that_the_loop_reads_stays_in_it(sd):
    a, b = weight(sd, 6, 4, 3), weight(sd, 6, 3, 4)
    last, seen = sd.scan(lambda total, item: (total + item[0] @ item[1], total), sd.ones((4, 4)), (a, b))
    totals = 1 + np.cumsum(a.value @ b.value, 0)
    assert_allclose(last.eval(), totals[-1], atol=1e-5)
    assert_allclose(sd.output({}, last, seen)[seen][1:], totals[:-1], atol=1e-5)


def test_packed_weights_follow_every_change():
    sd = ad.Graph(0, "native")
    x, w = sd.placeholder("x", (None, 70)), weight(sd, 70, 90)
    f, step = sd.compile(y := x @ w), sd.train_step((w**2).sum(), ad.Sgd(0.25))
    changes = [lambda: None, step, lambda: sd.set_values({w: w.value + 1}), lambda: step.profile(None, 1), step]
    for change in changes:
        change()
        for rows in (20, 33):
            assert_allclose(f({x: np.eye(rows, 70)})[y], w.value[:rows], rtol=1e-6)


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "erf", "sqrt", "sign", "isfinite"])
def test_vectors_and_scalars_give_the_same_bits(name):
    values = np.arange(0, 2**32, 40_009).astype("uint32").view("float32")
    sd = ad.Graph(executor="native")
    x = sd.placeholder("x", (None,))
    function = getattr(sd.math, name)
    # A strided loop is left to the compiler.
    assert_array_equal(function(x).eval({x: values}), function(x[::2]).eval({x: values.repeat(2)}))


@pytest.mark.parametrize("exponent", [0.5, -0.5])
def test_half_powers_keep_the_special_values_of_pow(sd, exponent):
    values = np.float32([-np.inf, -1, -0.0, 0, 4, np.inf, np.nan])
    expected = (
        [np.inf, np.nan, 0, 0, 2, np.inf, np.nan] if exponent > 0 else [0, np.nan, np.inf, np.inf, 0.5, 0, np.nan]
    )
    assert_array_equal((sd.var("x", values) ** exponent).eval(), expected)


@pytest.mark.parametrize("name", ["max", "min"])
def test_a_nan_anywhere_in_a_row_is_its_extreme(sd, name):
    values = np.where(np.eye(38, 37), np.nan, np.arange(37) - 50).astype("float32")
    assert_array_equal(getattr(sd.var("x", values), name)(1).eval(), getattr(values, name)(1))


@pytest.mark.parametrize("rows", [7, 1500, 9000])
def test_contractions_that_are_only_added_share_their_work(rows):
    sd = ad.Graph(0, "native")
    x, w, v = weight(sd, rows, 19) * rows**0.5, weight(sd, 19, 19), weight(sd, 19, 35)
    a, b, c = (sd.math.sin(x * n) for n in (1, 2, 3))
    for _ in range(6):
        a, b, c = sd.math.tanh(b @ w), sd.math.tanh(c @ w), sd.math.tanh(a @ w)
    left, right, apart = x.T @ a + (x.T @ b + x.T @ c), a @ v + 1 + b @ v, a.T @ b + b.T @ c + 2 * (c.T @ a)
    contractions = [
        sum("contraction" in kind for kind in kinds(sd.compile(y))) for y in (a + b + c, left, (right, c), apart)
    ]
    assert contractions == [18, 19, 19, 21]
    check_executors_agree(sd, [left, right, apart], None)
    check_executors_agree(sd, [apart, sd.grad((a * b * c).sum(), w)], None)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("rows", "depth", "width"), [(32, 600, 101), (16, 1100, 50), (48, 700, 7), (64, 900, 259)])
def test_a_layer_that_is_computed_transposed(rows, depth, width, dtype):
    sd = ad.Graph(0, "native")
    x, w = sd.placeholder("x", (rows, depth), dtype), weight(sd, width, depth, dtype=dtype)
    values, expected = np.random.default_rng(0).standard_normal((rows, depth)).astype(dtype), w.value.T
    step = sd.train_step((y := x @ w.T).sum(), ad.Sgd(0.1), outputs=y)
    expected = values.astype("float64") @ expected
    assert_allclose(step({x: values})[y], expected, rtol=0, atol=1e-4 if dtype == "float32" else 1e-12)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("depth", "rows"), [(131, 256), (700, 101), (3000, 49)])
def test_a_first_operand_whose_columns_are_a_kilobyte_apart(depth, rows, dtype):
    sd = ad.Graph(0, "native")
    a, b = weight(sd, depth, 256, dtype=dtype), weight(sd, depth, 150, dtype=dtype)
    expected = a.value[:, -rows:].T.astype("float64") @ b.value
    assert_allclose((a[:, -rows:].T @ b).eval(), expected, rtol=0, atol=1e-6 if dtype == "float32" else 1e-14)


def test_other_batch_sizes_need_no_new_kernels(monkeypatch):
    sd, wanted = ad.Graph(0, "native"), []
    x, labels = sd.placeholder("x", ("batch", 300)), sd.placeholder("labels", ("batch",), "int64")
    for width in (256, 64, 10):
        x = sd.nn.linear(sd.nn.layer_norm(sd.math.tanh(x)), weight(sd, width, x.shape[1]), weight(sd, width))
    step = sd.train_step(sd.loss.sparse_softmax_cross_entropy(x, labels), ad.Adam())
    find = library.addresses
    monkeypatch.setattr(library, "addresses", lambda tools, sources: wanted.append({*sources}) or find(tools, sources))
    for batch in (64, 61, 32, 17, 256, 1000, 3001):
        step({"x": np.ones((batch, 300), "float32"), labels: np.zeros(batch, "int64")})
    assert [len(sources - wanted[0]) for sources in wanted] == [0] * 6  # 61 and 32 share a plan


@pytest.mark.parametrize("is_enabled", [False, True])
def test_planning_leaves_the_collector_as_it_was(is_enabled):
    sd = ad.Graph(0, "native")
    y = sd.placeholder("x", (None,)).reshape(-1, 2).sum()
    (gc.enable if is_enabled else gc.disable)()
    try:
        assert y.eval({"x": np.ones(4, "float32")}) == 4 and gc.isenabled() == is_enabled
        with pytest.raises(ad.ShapeError):
            y.eval({"x": np.ones(5, "float32")})
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()


def test_weights_are_updated_in_place_when_a_gradient_is_scattered():
    sd = ad.Graph(0, "native")
    first, table, last = weight(sd, 50, 90), weight(sd, 70, 90), weight(sd, 90, 60)
    rows = sd.nn.embedding(sd.placeholder("rows", (50,), "int64"), table)
    step = sd.train_step(sd.math.tanh((first * rows) @ last).sum(), ad.Adam(1e-3))
    launches = step.explain({"rows": np.arange(50)}).split("\n\n")[0].rpartition("\ncheck")[2].splitlines()
    updates = [line for line in launches if any(f"[{x.size}]" in line for x in (first, table, last))]
    assert len(updates) == 3 and all(line.startswith("map") for line in updates)


def test_pooling_keeps_the_channels_last_beside_its_padding():
    sd = ad.Graph(0, "native")
    y = sd.cnn.conv2d(weight(sd, 2, 3, 20, 20), weight(sd, 32, 3, 3, 3), None, 1, 1)
    pooled = sd.cnn.max_pool2d(y, 3, 2, 1).sum((2, 3))
    assert "[2, 10, 10, 32]" in sd.compile(pooled).explain({})
    check_executors_agree(sd, [pooled], None)


def test_a_convolutions_weights_are_packed_in_one_pass():
    sd = ad.Graph(0, "native")
    images, filters = weight(sd, 3, 7, 7, 150).transpose((0, 3, 1, 2)), weight(sd, 170, 150, 3, 3)
    y = sd.cnn.conv2d(sd.math.tanh(images), filters, None, 1, 1)
    check_executors_agree(sd, [y, *sd.grad(sd.math.sin(y), [images, filters])], None)
    assert "packing" in kinds(sd.train_step(sd.math.sin(y).sum(), ad.Sgd(0.1)), {})


def test_a_loop_changes_a_copy_of_an_outer_array_and_reads_both():
    sd, values = ad.Graph(0, "native"), np.arange(12.0).reshape(3, 4)
    outer = sd.math.sin(sd.var("x", values))

    def trip(total, row):
        changed = outer.at[row].set(total[0])
        return changed @ (outer.T @ changed), None

    expected = np.ones((3, 4))
    for row in range(3):
        changed = np.sin(values)
        changed[row] = expected[0]
        expected = changed @ (np.sin(values).T @ changed)
    assert_allclose(sd.scan(trip, sd.ones((3, 4), "float64"), np.arange(3))[0].eval(), expected, 1e-12)


def test_runs_of_tiles_share_a_partial_gradient_whatever_the_threads(monkeypatch):
    def gradients(threads):
        monkeypatch.setattr(toolchain, "thread_count", lambda: threads)
        sd = ad.Graph(executor="native")
        rows, given = sd.placeholder("x", ("rows", 64), "float64"), sd.var("w", w)
        function = sd.compile(dw := sd.grad(sd.math.sin(sd.math.sin(rows @ given) @ given).sum(), given))
        found = [function({rows: x[:count]})[dw] for count in counts]
        partials = re.findall(r"reduce +\[(\d+), 4096\]", function.explain())
        assert len(partials) == 1 and int(partials[0]) < 32 < int(re.search(r"(\d+) of them", function.explain())[1])
        return found

    rng, counts = np.random.default_rng(0), (16_384, 20_001, 32_767)
    x, w = rng.normal(size=(counts[-1], 64)), rng.normal(size=(64, 64)) / 8
    for count, one, several in zip(counts, gradients(1), gradients(5), strict=True):
        hidden = np.sin(x[:count] @ w)
        outer = np.cos(hidden @ w)
        assert_allclose(one, hidden.T @ outer + x[:count].T @ (outer @ w.T * np.cos(x[:count] @ w)), atol=1e-9)
        assert_array_equal(one, several)


def test_the_gradient_of_the_logits_is_written_over_them():
    sd, rng = ad.Graph(0, "native"), np.random.default_rng(0)
    x, w, labels = rng.normal(size=(203, 400)), rng.normal(size=(400, 5000)) / 20, rng.integers(5000, size=203)
    given = sd.var("w", w)
    loss = sd.loss.sparse_softmax_cross_entropy(x @ given, labels, reduction="sum")
    function = sd.compile(dw := sd.grad(loss, given))
    shares = np.exp(x @ w) / np.exp(x @ w).sum(1, keepdims=True)
    assert_allclose(function()[dw], x.T @ (shares - (labels[:, None] == np.arange(5000))), atol=1e-12)
    arena = int(re.search(r"an arena of ([\d,]+)", function.explain())[1].replace(",", ""))
    assert "tiles" in kinds(function) and arena < 1.5 * shares.nbytes


def test_a_weights_gradient_for_one_sequence_is_one_contraction():
    sd, (xs, w) = ad.Graph(executor="native"), np.random.default_rng(0).normal(size=(2, 30, 30)) / 6
    given = sd.var("w", w)
    last, _ = sd.scan(lambda h, x: (sd.math.tanh(h @ given + x), None), sd.constant("h", xs[:1]), sd.constant("xs", xs))
    function, states, dh, expected = sd.compile(dw := sd.grad(last.sum(), given)), [xs[0]], 1, 0
    for x in xs:
        states.append(np.tanh(states[-1] @ w + x))
    for before, after in reversed(list(itertools.pairwise(states))):
        dz = dh * (1 - after**2)
        dh, expected = w @ dz, expected + np.outer(before, dz)
    assert_allclose(function()[dw], expected, atol=1e-12)
    assert "contraction" in kinds(function)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("length", [3, 16, 43])
def test_masks_are_read_and_written_in_vectors(length, dtype):
    sd, (x, y) = ad.Graph(executor="native"), np.random.default_rng(0).normal(size=(2, 9, length)).astype(dtype)
    given, mask = sd.var("x", x), sd.state("mask", y > 0)
    found = sd.output({}, [sd.where(mask, given, given[:, :1]), mask ^ (given > given[:, :1])]).values()
    for got, right in zip(found, [np.where(y > 0, x, x[:, :1]), (y > 0) ^ (x > x[:, :1])], strict=True):
        assert got.tobytes() == right.tobytes()


@pytest.mark.parametrize(("channels", "side"), [(20, 5), (3, 11)])
def test_a_wide_depthwise_filter(channels, side):
    sd, rng = ad.Graph(executor="native"), np.random.default_rng(0)
    x, w = rng.normal(size=(2, channels, 19, 53)), rng.normal(size=(channels, 1, side, side))
    y = sd.cnn.conv2d(sd.var("x", x), sd.var("w", w), groups=channels)
    windows = np.lib.stride_tricks.sliding_window_view(x, (side, side), (2, 3))
    assert_allclose(y.eval(), expected := np.einsum("bchwij,cij->bchw", windows, w[:, 0]), atol=1e-12)
    assert_allclose(sd.grad((y * y).sum() / 2, sd["w"]).eval()[:, 0], np.einsum("bchwij,bchw->cij", windows, expected))


@pytest.mark.parametrize("stride", [1, 2])
def test_a_depthwise_filter_whose_pixels_are_a_kilobyte_apart(sd, stride):
    rng = np.random.default_rng(0)
    x, w, dy = (rng.normal(size=(n, c, side, side)) for n, c, side in [(2, 128, 6), (128, 1, 5), (2, 128, 6 // stride)])
    wrt = [sd.var("x", x, dtype="float64"), sd.var("w", w, dtype="float64")]
    y = sd.cnn.conv2d(*wrt, stride=stride, padding=2, groups=128)
    padded = np.pad(x, [(0, 0), (0, 0), (2, 2), (2, 2)])
    expected, dx, dw = np.zeros_like(dy), np.zeros_like(padded), np.zeros_like(w)
    for i, j in np.ndindex(5, 5):
        window, tap = np.s_[:, :, i : i + 6 : stride, j : j + 6 : stride], w[:, 0, i, j, None, None]
        expected += padded[window] * tap
        dx[window] += dy * tap
        dw[:, 0, i, j] = (padded[window] * dy).sum((0, 2, 3))
    found = sd.output({}, [y, *sd.grad((y * dy).sum(), wrt)]).values()
    for got, right in zip(found, [expected, dx[..., 2:-2, 2:-2], dw], strict=True):
        assert_allclose(got, right, atol=1e-12)


def test_a_recurrent_layers_large_weights_are_packed_once_in_each_direction():
    sd = ad.Graph(0, "native")
    y = ad.layers.LSTM(640)(sd.placeholder("x", (20, 2, 8)))[0]
    plan = sd.train_step((y**2).mean(), ad.Sgd(0.1)).explain()
    assert {"[2, 2560, 640]", "[2, 640, 2560]"} <= set(re.findall(r"^packing +(\[.*?\])", plan, re.MULTILINE))


@pytest.mark.parametrize("trips", [1, 5])
def test_scans_stack_their_results_straight_into_a_concatenation(sd, trips):
    values = np.random.default_rng(0).standard_normal((trips, 3, 20))
    x = sd.placeholder("x", values.shape, "float64")
    stacks = [
        sd.scan(lambda total, row: (total + row, total * row), x[0], x, reverse=back)[1] for back in (False, True)
    ]
    joined = sd.pad(sd.concat(stacks, -1).transpose((1, 0, 2)), [(0, 0), (1, 0), (0, 2)])
    forward, backward = (values[0] + np.cumsum(values[::step], 0)[::step] - values for step in (1, -1))
    expected = np.concatenate([forward * values, backward * values], -1).transpose(1, 0, 2)
    assert_allclose(joined.eval({x: values}), np.pad(expected, [(0, 0), (1, 0), (0, 2)]), atol=1e-12)


@pytest.mark.parametrize("seed", range(30))
def test_the_gradients_of_slices_are_added_whether_or_not_they_overlap(seed):
    choose, rng, sd = random.Random(seed).choice, np.random.default_rng(seed), ad.Graph(0, "native")
    cuts = [np.s_[:], np.s_[:3], np.s_[3:], np.s_[2:], np.s_[::2], np.s_[1::2], np.s_[::-2], np.s_[1::3], np.s_[-1:], 0]
    x = sd.placeholder("x", ("rows", 6))
    places = [choose([(cut, np.s_[:]), (np.s_[:], cut), (cut, choose(cuts))]) for cut in map(choose, [cuts] * 3)]
    (gradient,) = sd.grad(sum((n + 1) * (x[place] ** 2).sum() for n, place in enumerate(places)), [x])
    for rows in (4, 5, 7):
        values, expected = rng.integers(1, 9, (rows, 6)).astype("float32"), np.zeros((rows, 6))
        for n, place in enumerate(places):
            expected[place] += 2 * (n + 1) * values[place]
        assert_array_equal(gradient.eval({x: values}), expected)


def test_the_gradients_of_an_arrays_parts_are_written_side_by_side():
    sd = ad.Graph(0, "native")
    x = sd.placeholder("x", (64, 96))
    loss = (x[:, :32] * sd.math.tanh(x[:, 32:64])).sum() + (x[:, 64::2] * x[:, 65::2]).sum()
    assert "an arena of 0 bytes" in sd.compile(sd.grad(loss, [x])).explain()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("length", [5, 37, 2500])
def test_positions_are_compared_with_any_bound(dtype, length):
    limits, sd = np.iinfo("int64"), ad.Graph(0, "native")
    bounds = np.array([limits.min, -1, 0, 3, 4, 8, 36, 1023, 1026, 1027, 2499, 2**32 + 4, limits.max])[:, None]
    values = np.random.default_rng(0).uniform(1, 2, (len(bounds), length)).astype(dtype)
    x, bound, positions = sd.var("x", values, dtype=dtype), sd.state("bound", bounds), sd.arange(length + 3)[3:]
    for compare in operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne:
        found = [sd.where(compare(*pair), sd.math.sqrt(x), 0) for pair in ((positions, bound), (bound, positions))]
        for y, pair in zip(found, itertools.permutations([np.arange(3, length + 3), bounds]), strict=True):
            assert_array_equal(y.eval(), np.where(compare(*pair), np.sqrt(values), 0))
