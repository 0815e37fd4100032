"""Feeds from PyTorch and pandas."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_array_equal

import anydiff as ad

CLEAN = np.arange(6, dtype="float32").reshape(2, 3)


def test_tensors_and_frames(sd):
    x, tensor = sd.placeholder("x", (None, 3)), torch.tensor(CLEAN)
    f = sd.compile(y := x * 2)
    for fed in [
        tensor,
        torch.nn.Parameter(tensor) * 1,
        tensor.T.contiguous().T,
        tensor.repeat_interleave(2, 1)[:, ::2],
        torch.complex(tensor, -tensor).conj().imag,  # its minus sign is lazy
        *(tensor.to(dtype) for dtype in (torch.float64, torch.float16, torch.bfloat16, torch.int64)),
        list(tensor),
        pd.DataFrame(CLEAN),
        pd.DataFrame({"a": [False, 3], "b": pd.array([1, 4], "Int64"), "c": pd.Categorical([2.0, 5.0])}),
        [pd.Series(row, index=[2, 1, 0]) for row in CLEAN],
    ]:
        assert_array_equal(f({x: fed})[y], CLEAN * 2, strict=True)
    for fed in [tensor[:0], pd.DataFrame(columns=["a", "b", "c"])]:
        assert f({x: fed})[y].shape == (0, 3)


def test_a_frame_of_columns_serves_as_the_feeds(sd):
    a, b = sd.placeholder("a", ("n",)), sd.placeholder("b", ("n",))
    assert (a - b).eval(pd.DataFrame({"b": [1, 2], "a": [5.0, 7.0]})).tolist() == [4, 5]


def test_a_frames_large_integers_keep_their_digits():
    x = ad.Graph().placeholder("x", (1, 2), "int64")
    assert x.eval({x: pd.DataFrame({"id": [2**53 + 1], "count": [1.0]})}).tolist() == [[2**53 + 1, 1]]


@pytest.mark.parametrize(
    "fed",
    [
        pd.Series([1, None], dtype="Int64"),
        pd.Series(["1", "2"]),
        torch.ones(2).to_sparse(),
        torch.ones(2, device="meta"),
    ],
    ids=["missing", "text", "sparse", "meta"],
)
def test_what_holds_no_integers_is_refused(fed):
    with pytest.raises(ad.FeedError, match="the feed cannot be used"):
        ad.Graph().placeholder("x", (2,), "int64").eval({"x": fed})
