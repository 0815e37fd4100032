"""Feeds as people pass them. Lists, byte orders, strides and alignment are in test_graph.py."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import anydiff as ad

CLEAN = np.arange(6, dtype="float32").reshape(2, 3)
LARGE = 2**53 + 1  # the first integer that float64 rounds


def test_subclasses_and_views(sd, tmp_path):
    x = sd.placeholder("x", (None, 3))
    f = sd.compile(square := x * x, total := x.sum(1), x)
    np.save(tmp_path / "x.npy", CLEAN)
    records = np.zeros((2, 3), "u1,f4")
    records["f1"] = CLEAN
    for fed in [
        CLEAN.view(np.matrix),
        np.load(tmp_path / "x.npy", mmap_mode="r"),
        np.ma.array(CLEAN, mask=False),
        list(np.ma.array(CLEAN)),
        CLEAN[::-1, ::-1].copy()[::-1, ::-1],
        CLEAN.astype(">f4"),
        records["f1"],
        memoryview(CLEAN),
    ]:
        results = f({x: fed})
        assert_array_equal(results[square], CLEAN**2, strict=True)
        assert_array_equal(results[total], np.float32([3, 12]), strict=True)
        assert type(results[x]) is np.ndarray and not np.shares_memory(results[x], CLEAN)


MASKED = np.ma.masked_equal(CLEAN, 4)


@pytest.mark.parametrize("fed", [MASKED, list(MASKED), (CLEAN[0], MASKED[1]), [list(row) for row in MASKED]])
def test_masked_elements_are_refused_wherever_they_are(fed):
    sd = ad.Graph(executor="numpy")
    with pytest.raises(ad.FeedError, match="masked elements"):
        sd.placeholder("x", (None, 3)).eval({"x": fed})
    with pytest.raises(ad.DTypeError, match="masked elements"):
        sd.var("w", fed)


def test_a_list_that_holds_itself_is_refused():
    fed = []
    fed.append(fed)
    with pytest.raises(ad.FeedError, match="ragged"):
        ad.Graph().placeholder("x", (None,)).eval({"x": fed})


@pytest.mark.parametrize("fed", [[LARGE, 1.0], np.array([LARGE, 1.0], object), [np.int64(LARGE), np.uint64(1)]])
def test_large_integers_beside_floats_keep_their_digits(fed):
    sd = ad.Graph(executor="numpy")
    state = sd.state("state", fed, dtype="int64")
    assert state.value.tolist() == sd.placeholder("x", (2,), "int64").eval({"x": fed}).tolist() == [LARGE, 1]
    state.value = fed[::-1]
    assert state.value.tolist() == [1, LARGE]


@pytest.mark.parametrize("fed", [[], np.zeros((0, 3)), CLEAN[:0], np.zeros((0, 3), object)])
def test_an_empty_batch(sd, fed):
    x, w = sd.placeholder("x", ("batch", 3)), sd.var("w", np.ones((3, 2), "float32"))
    y = sd.nn.softmax(x @ w)
    rows, total, slope = sd.output({x: fed}, y, y.sum(), sd.grad(y, w)).values()
    assert rows.shape == (0, 2) and total == 0
    assert_array_equal(slope, np.zeros((3, 2), "float32"), strict=True)


def test_fit_keeps_the_digits_of_large_integers():
    sd = ad.Graph(executor="numpy")
    sd.set_loss_variables((sd.placeholder("x", ("batch", 2), "int64") % 2 * sd.var("w", 1.0)).sum())
    assert sd.fit({"x": [[LARGE, 1.0]]}, ad.Sgd(1)).loss == [2]


@pytest.mark.parametrize(("dtype", "value"), [("float32", 1e39), ("float16", 70_000.0), ("bfloat16", -1e39)])
def test_a_float_that_would_become_infinite_is_refused(sd, dtype, value):
    x, w = sd.placeholder("x", (2,), dtype), sd.var("w", 0, dtype=dtype)
    with pytest.raises(ad.FeedError, match=f"does not fit {dtype}"):
        x.eval({"x": np.float64([1, value])})
    with pytest.raises(ad.DTypeError, match=f"does not fit {dtype}"):
        w.value = value
    assert x.eval({"x": np.float64([1, np.inf])}).tolist() == [1, np.inf]
