"""Generated kernels against NumPy, at sizes that take each of their paths."""

import ml_dtypes
import numpy as np
import pytest

import anydiff as ad
from anydiff.api.op_checking import check_executors_agree
from anydiff.executors.cupy import contractions, kernels, subkernels

RANDOM = np.random.default_rng(0)


def normal(*shape, dtype="float32"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def whole_numbers(*shape, dtype="float32"):
    """Their products are exact in any order, and in any float dtype."""
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def computed(function, *arrays, tf32=False):
    sd = ad.Graph(0, "cupy")
    sd.tf32 = tf32
    results = function(
        sd, *(sd.var(f"x{n}", a) if a.dtype.kind in "fV" else sd.state(f"x{n}", a) for n, a in enumerate(arrays))
    )
    values = sd.output({}, results)
    return [values[result] for result in results]


@pytest.fixture(params=[32, 64], ids="{} bits".format)
def offsets(request, monkeypatch):
    if request.param == 64:
        monkeypatch.setattr(subkernels, "_MAX_SIZE_IN_32_BITS", 0)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((70_001,), 0),
        ((3, 20_001), 1),
        ((9_001, 3), 0),
        ((5, 301, 37), (0, 2)),
        ((1_001, 70), 0),
        ((131_072,), 0),
        ((4_100, 24), 0),
        ((600, 132), 0),
        ((600, 132), 1),
        ((3, 24_000), 0),
        ((9_000, 8), 1),
        ((20, 30, 128), 1),
    ],
)
def test_reductions(shape, axis, offsets):
    x = whole_numbers(*shape) + RANDOM.integers(8, size=shape).astype("float32") / 8
    results = computed(lambda sd, x: [x.sum(axis), x.max(axis), (x > 0).sum(axis), (x > 3.8).any(axis), x * 2], x)
    for got, expected in zip(
        results, [x.sum(axis), x.max(axis), (x > 0).sum(axis), (x > 3.8).any(axis), x * 2], strict=True
    ):
        np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int8"])
def test_views_that_are_and_are_not_whole_vectors(dtype, offsets):
    def views(x):
        return [x[:, 4:] + x[:, :-4], x[:, 1:-3] + x[::-1, 4:], x[:, ::2] * x[:, :1], x.T + x[:, 0]]

    x = whole_numbers(520, 264, dtype=dtype)
    for got, expected in zip(computed(lambda sd, x: views(x), x), views(x), strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)


def test_a_scan_whose_items_begin_inside_vectors():
    x = whole_numbers(3, 68_002)
    (got,) = computed(lambda sd, x: [sd.scan(lambda c, row: (c + row[:-2], None), x[0, :-2], x)[0]], x)
    np.testing.assert_array_equal(got, x[0, :-2] + x[:, :-2].sum(0))


def test_subnormals_are_kept():
    x = np.float32([1e-40, -3e-45, 1e-30])
    halved, positive = computed(lambda sd, x: [x * 0.5, x > 0], x)
    np.testing.assert_array_equal(halved, x * np.float32(0.5))
    assert positive.tolist() == [True, False, True]


@pytest.mark.parametrize("count", [1, 32, 33, 257, 1_025, 5_000])
@pytest.mark.parametrize("rows", [2, 1_500])
def test_colliding_updates_are_applied_in_order(count, rows, offsets):
    x, updates = whole_numbers(rows, 3), np.arange(3.0 * count, dtype="float32").reshape(count, 3) % 1_001
    indices = np.where(RANDOM.random(count) < 0.5, 1, RANDOM.integers(-rows, rows, count))
    last, sums, largest = x.copy(), x.copy(), x.copy()
    for index, update in zip(indices, updates, strict=True):
        last[index] = update
    np.add.at(sums, indices, updates), np.maximum.at(largest, indices, updates)
    results = computed(lambda sd, x, i, u: [x.at[i].set(u), x.at[i].add(u), x.at[i].max(u)], x, indices, updates)
    np.testing.assert_array_equal(results, [last, sums, largest])


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((70_001,), 0), ((3, 5_000), 1), ((5_000, 3), 0), ((2, 700, 33), 1), ((900, 7), 1), ((3, 40_000), 0)],
)
def test_cumulative_sums(shape, axis, offsets):
    x = whole_numbers(*shape)
    results = computed(lambda sd, x: [x.cumsum(axis), x.astype("int32").cumsum(axis)], x)
    np.testing.assert_array_equal(results, [x.cumsum(axis)] * 2)


def test_a_cumulative_product_stays_zero_where_the_rest_would_overflow():
    (got,) = computed(lambda sd, x: [sd.cumprod(x, 0)], np.float64([0] + [8] * 5_000))
    assert not got.any()


@pytest.mark.double_only
@pytest.mark.parametrize("function", [lambda x, i: x.cumsum(0), lambda x, i: x.at[i].add(x)], ids=["sum", "scatter"])
def test_one_long_line_is_shared_among_threads(function, device):
    size = 2**20
    with device.only_counting():
        device.counts.clear()
        computed(lambda sd, x, i: [function(x, i)], np.zeros(size, "float32"), np.arange(size))
    assert size / 16 <= device.counts["threads"] <= 16 * size


LAYOUTS = [lambda x: x, lambda x: np.ascontiguousarray(x.mT)]


def assert_products_are_exact(a, b, tf32=False):
    """With each operand, and the result, in both orders."""

    def products_of(sd, a, a_turned, b, b_turned):
        return [a @ b, a_turned.mT @ b, (a @ b_turned.mT).mT * 1, a_turned.mT @ b_turned.mT]

    first, second, third, fourth = computed(products_of, *(f(x) for x in (a, b) for f in LAYOUTS), tf32=tf32)
    expected = (a.astype("float64") @ b.astype("float64")).astype(a.dtype)
    for got in (first, second, third.mT, fourth):
        np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize("tiling", contractions._tilings(1, 4), ids=lambda tiling: "{} by {}, {} by {}".format(*tiling))
def test_every_tile(tiling, monkeypatch):
    for (rows, inner, columns), parts in [((132, 260, 136), 2), ((35, 133, 131), 1)]:
        monkeypatch.setattr(contractions, "_best_tiling", lambda *sizes, parts=parts: tiling._replace(parts=parts))
        assert_products_are_exact(whole_numbers(rows, inner), whole_numbers(inner, columns))


@pytest.fixture(params=["generated", "cuBLAS"])
def multiplier(request, monkeypatch):
    for kind in contractions._MIN_WORK_AND_REUSE:
        monkeypatch.setitem(contractions._MIN_WORK_AND_REUSE, kind, (0 if request.param == "cuBLAS" else 2**62, 0))


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", ml_dtypes.bfloat16])
@pytest.mark.parametrize("shapes", [((5, 2), (2, 3)), ((12, 1_500), (1_500, 20)), ((2, 3, 9, 20), (3, 20, 8))])
def test_products(shapes, dtype, multiplier):
    assert_products_are_exact(*(whole_numbers(*shape, dtype=dtype) for shape in shapes))


def test_products_with_wide_offsets(offsets):
    assert_products_are_exact(whole_numbers(3, 20, 700), whole_numbers(3, 700, 9))


def test_narrow_products_are_summed_in_float32(multiplier):
    """In bfloat16, a sum of ones would stop at 256."""
    ones = np.ones((8, 4_096), ml_dtypes.bfloat16)
    (got,) = computed(lambda sd, a, b: [a @ b.T], ones, ones)
    assert (got == 4_096).all()


def test_what_is_not_finite_stays_in_its_row(multiplier):
    a, b = whole_numbers(7, 9), whole_numbers(9, 5) + 4
    a[0, 8], a[6, 0] = np.inf, np.nan
    (got,) = computed(lambda sd, a, b: [a @ b], a, b)
    np.testing.assert_array_equal(got, (a[:, :, None] * b).sum(1))


@pytest.mark.parametrize("dtype", ["float32", ml_dtypes.bfloat16])
@pytest.mark.parametrize(("stride", "groups", "channels"), [(1, 1, 8), (2, 1, 12), (2, 2, 6), (3, 1, 3)])
def test_convolutions_to_second_order(stride, groups, channels, dtype, multiplier):
    sd = ad.Graph(0)
    x, w = (
        sd.var("x", normal(3, channels, 11, 12, dtype=dtype)),
        sd.var("w", normal(8, channels // groups, 3, 3, dtype=dtype)),
    )
    y = sd.cnn.conv2d(x, w, None, stride, 1, groups=groups)
    slope = sd.grad((y**2).sum(), x)
    check_executors_agree(sd, [y, slope, sd.grad((slope**2).sum(), w)], None, other="cupy")


@pytest.mark.parametrize("batch", [(), (2, 4)])
def test_tf32_is_off_unless_asked_for(batch, device, monkeypatch):
    """TF32 has 10 bits of fraction, so it loses the 2 ** -12."""
    monkeypatch.setenv("CUPY_TF32", "1")
    a, b = (
        np.full((*batch, 512, 512), 1 + 2**-12, "float32"),
        np.broadcast_to(np.eye(512, dtype="float32"), (*batch, 512, 512)),
    )
    for tf32, expected in [(False, 1 + 2**-12), (True, 1)]:
        (got,) = computed(lambda sd, a, b: [a @ b], a, b, tf32=tf32)
        assert (got == expected).all()


@pytest.mark.parametrize("solver", ["solve", "triangular_solve"])
@pytest.mark.parametrize(
    ("batch", "right"), [((2,), (3,)), ((), (5, 3, 1)), ((2, 1), (4, 3, 2)), ((1, 4), (2, 1, 3, 2)), ((0,), (3, 2))]
)
def test_solvers_broadcast(solver, batch, right):
    a, b = np.triu(normal(*batch, 3, 3, dtype="float64")) + 4 * np.eye(3), normal(*right, dtype="float64")
    (got,) = computed(lambda sd, a, b: [getattr(sd.linalg, solver)(a, b)], a, b)
    np.testing.assert_allclose(got, np.linalg.solve(a, b), rtol=1e-12, strict=True)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_nan_sorts_last_whatever_its_sign(dtype):
    x = np.array([1, np.copysign(np.nan, -1), 0, -0.0, np.nan, -1, 0], dtype)
    vector, rows = computed(lambda sd, x: [sd.argsort(x), sd.argsort(sd.stack([x, x]))], x)
    assert [vector.tolist(), *rows.tolist()] == [[5, 2, 3, 6, 0, 1, 4]] * 3


@pytest.mark.double_only
@pytest.mark.parametrize("architecture", [60, 90])
def test_nvrtc_takes_whole_kernels(architecture, device, monkeypatch):
    monkeypatch.setattr(kernels, "_loaded", {})
    device.sources.clear()
    computed(lambda sd, x: [x.sum(), x @ x.T, x + 1, x.T + 1, x[0] * 2, x[1] * 2], normal(40, 900))
    assert any("ad_is_last" in source for source in device.sources)
    for source in device.sources:
        assert kernels.compiled(device.real.cuda.nvrtc, kernels.prelude() + source, architecture).startswith(b"\x7fELF")


def test_a_damaged_cache_is_built_again(monkeypatch, tmp_path):
    monkeypatch.setenv("ANYDIFF_CACHE_DIR", str(tmp_path))
    for _ in range(2):
        monkeypatch.setattr(kernels, "_loaded", {})
        assert computed(lambda sd, x: [x + 1], np.float32([1, 2]))[0].tolist() == [2, 3]
        files = list(tmp_path.glob("cuda/*"))
        assert files
        for file in files:
            file.write_bytes(file.read_bytes()[:-40])


@pytest.mark.double_only
@pytest.mark.parametrize(
    ("removed", "kept"),
    [
        ("half /= 2) {\n__syncthreads();", "half /= 2) {"),
        ("__syncthreads();\na.put", "a.put"),
        ("(b_panel);\n__syncthreads();", "(b_panel);"),
        ("__syncthreads();\nsums[me] = acc;", "sums[me] = acc;"),
        ("if (!ad_is_last(", "if (block && !ad_is_last("),
        ("lane || !is_inside", "lane"),
        ("if (at >= ", "if (at >= 256 + "),
    ],
    ids=[
        "in a tree",
        "before a panel",
        "after a panel",
        "in a cumulative sum",
        "before an epilogue",
        "of a sum",
        "of a map",
    ],
)
def test_removing_a_barrier_or_a_guard_is_found(device, monkeypatch, removed, kept):
    def check():
        for backward in (False, True):
            monkeypatch.setattr(device, "backward", backward)
            monkeypatch.setattr(kernels, "_loaded", {})
            x = whole_numbers(3, 400)
            for function in (lambda x: x.sum(1), lambda x: x @ x.T, lambda x: x.cumsum(1), lambda x: x.T + 1):
                np.testing.assert_array_equal(computed(lambda sd, x, f=function: [f(x)], x)[0], function(x))
            assert computed(lambda sd, x: [x.sum()], whole_numbers(9_001))[0] == whole_numbers(9_001).sum()

    check()
    monkeypatch.setattr(device, "edit_source", lambda code: code.replace(removed, kept))
    with pytest.raises(AssertionError, match=r"not equal|beyond an allocation|assert "):
        check()
