"""Exported reductions, orderings and products on onnxruntime, against NumPy."""

import numpy as np
import pytest

import anydiff as ad
from tests.serialization.export_rules.exporting import INF, NAN, OPSETS, Exported, check, floats, spoiled

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
AXES = [None, (), 0, 2, (0, 2)]


def values(dtype, *shape):
    """Over the dtype's whole range."""
    generator = np.random.default_rng(shape)
    if dtype in INTEGERS:
        wide = generator.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
        return np.where(generator.random(shape) < 0.5, wide, wide >> 8 * wide.itemsize // 2) | 1
    return floats(*shape) > 0 if dtype == "bool" else spoiled(floats(*shape).astype(dtype))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "uint32", "int64", "uint64", "float32", "float64"])
def test_reductions(dtype):
    x = values(dtype, 3, 9, 4)

    def results(xp, x):
        found = [getattr(xp, name)(x, axis) for name in ("sum", "prod", "max", "min", "any") for axis in AXES]
        return found + [getattr(xp, name)(x, 1) for name in ("cumsum", "cumprod", "argmax", "argmin")]

    check(results, x, expected=results(np, x), opsets=OPSETS[::3])


@pytest.mark.parametrize("dtype", ["int64", "float32"])
@pytest.mark.parametrize("shape", [(0, 3), (3, 0), ()])
def test_reductions_of_nothing_and_of_a_scalar(dtype, shape):
    def results(xp, x):
        axes = [None, *range(x.ndim)]
        names = ("sum", "prod", "mean", "any", "all", "cumsum", "cumprod")
        return [getattr(xp, name)(x, axis) for name in names for axis in axes]

    x = np.full(shape, 3, dtype)
    check(results, x, expected=results(np, x), opsets=OPSETS[::3])


def test_logsumexp_of_nothing():
    check(lambda sd, x: sd.math.logsumexp(x, 1), floats(2, 0), expected=np.float32([-INF, -INF]))


def test_long_float32_sums_do_not_drift():
    x = np.full((500_000, 2), 0.1, "float32")
    expected = [np.float32([value] * 2) for value in (50_000, 0.1, 50_000)]
    check(lambda sd, x: [x.sum(0), x.mean(0), x.cumsum(0)[-1]], x, expected=expected)


def test_running_product_overflows_only_in_order():
    check(lambda sd, x: sd.cumprod(x), [0, 1, 1e300, 1e300], expected=np.zeros(4), opsets=OPSETS)


@pytest.mark.parametrize("dtype", ["int64", "float32"])
@pytest.mark.parametrize(("rows", "columns"), [(3, 4), (1, 4), (3, 1), (1, 1), (0, 4), (0, 1)])
def test_sum_to_finds_its_axes_at_run_time(dtype, rows, columns):
    x = (floats(2, 3 * bool(rows), 4) * 9).astype(dtype)
    expected = x.sum((0, *[1] * (rows == 1), *[2] * (columns == 1))).reshape(rows, columns)
    check(lambda sd, x, like: sd.sum_to(x, like.shape), x, expected, expected=expected)


def test_gradient_of_a_dim_that_turns_out_to_be_1():
    check(lambda sd, x: sd.grad(sd.broadcast_to(x, (3, 5)).sum(), x), floats(1), expected=np.float32([15]))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint32", "uint64", "float16", "float32", "float64"])
@pytest.mark.parametrize("shape", [(3, 70), (0, 5), (2, 0)])
def test_sorting_is_stable_with_nan_last(dtype, shape):
    x = np.tile(values(dtype, *shape), 2)
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    up, down = np.argsort(ranks, kind="stable"), np.argsort(-ranks, kind="stable")
    k = min(60, shape[1] // 2)

    def results(sd, x):
        return [sd.argsort(x), sd.argsort(x, descending=True), *sd.top_k(x, k), sd.top_k(x, k, largest=False)[1]]

    check(results, x, expected=[up, down, np.take_along_axis(x, down[:, :k], 1), down[:, :k], up[:, :k]])


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((3,), (3,)),
        ((3,), (2, 3, 4)),
        ((2, 4, 3), (3,)),
        ((2, 3), (3, 4)),
        ((2, 1, 2, 3), (5, 3, 4)),
        ((2, 0), (0, 3)),
        ((2, 2, 0), (2, 0, 3)),
        ((0, 2, 3), (3, 4)),
    ],
)
@pytest.mark.parametrize("dtype", ["int8", "uint64", "float32"])
def test_matmul(a, b, dtype):
    a, b = (floats(*shape) if dtype == "float32" else values(dtype, *shape) for shape in (a, b))
    swapped = [x.swapaxes(-1, -2) if x.ndim > 1 else x for x in (a, b)]

    def results(sd, a, b, a_t, b_t):
        return [a @ b, sd.matmul(a_t, b, True), sd.matmul(a, b_t, False, True), sd.matmul(a_t, b_t, True, True)]

    check(results, a, b, *swapped, expected=[a @ b] * 4)


@pytest.mark.parametrize("order", [(0, 2, 1), (1, 0, 2), (1, 2, 0)])
@pytest.mark.parametrize("other", [(3,), (3, 3), (1, 3, 3)])
def test_matmul_of_a_transpose(order, other):
    a, b = floats(3, 3, 3), floats(*other)
    check(lambda sd, a, b: a.transpose(order) @ b, a, b, expected=a.transpose(order) @ b)
    check(lambda sd, a, b: b @ a.transpose(order), a, b, expected=b @ a.transpose(order))


def test_det():
    a = np.float32([[[1, 2], [3, 4]], [[1, 2], [2, 4]], [[INF, 0], [0, 1]], [[0, NAN], [0, 1]]])
    check(lambda sd, a: sd.linalg.det(a), a, expected=np.float32([-2, 0, NAN, NAN]), opsets=OPSETS)


@pytest.mark.parametrize("count", [0, 60])
@pytest.mark.parametrize("settings", [(None, 0.1, None), (5, 0, 0), (0, 0.5, None), (None, 1, -INF), (10**30, 0.25, 1)])
def test_non_max_suppression(count, settings):
    boxes = (floats(count, 4) * 3).round()
    boxes[:10] = spoiled(boxes[:10])
    check(lambda sd, *inputs: sd.image.non_max_suppression(*inputs, *settings), boxes, spoiled(floats(count)))


def test_non_max_suppression_in_float64_is_refused():
    with pytest.raises(ad.UnsupportedOpError, match="takes float32"):
        Exported(lambda sd, *inputs: sd.image.non_max_suppression(*inputs), np.ones((2, 4)), np.ones(2))
