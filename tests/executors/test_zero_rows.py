"""Contractions leave out rows of zeros, such as the gradients of padding, and give what they would have with them."""

import numpy as np
import pytest

import anydiff as ad
from anydiff.executors.native import contraction_code

RNG = np.random.default_rng(0)


def products(x, w, dy):
    return [dy @ w, dy.mT @ x, x.mT @ dy]


def natively(*arrays):
    sd = ad.Graph(executor="native")
    inputs = [sd.placeholder(f"x{n}", array.shape, array.dtype) for n, array in enumerate(arrays)]
    functions = list(map(sd.compile, products(*inputs)))
    return lambda *given: [*(next(iter(f(dict(zip(inputs, given, strict=True))).values())) for f in functions)]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(300, 130, 77), (97, 75, 2100), (2, 601, 200, 333)], ids=str)
@np.errstate(all="ignore")
def test_against_numpy_and_to_the_last_bit(shape, dtype, monkeypatch):
    *batch, tokens, inward, outward = shape
    sizes = (*batch, tokens, inward), (outward, inward), (*batch, tokens, outward)
    x, w, dense = (RNG.normal(size=size).astype(dtype) for size in sizes)
    skipping = natively(x, w, dense)
    skipping(x, w, dense)
    monkeypatch.setattr(contraction_code, "_MIN_SKIPPED", np.inf)
    plain = natively(x, w, dense)
    for share, special in [(0.3, 1), (0.9, np.inf), (1, 1), (0.5, np.nan), (0.02, 1)]:
        dy = dense * (RNG.random((*batch, tokens, 1)) >= share)
        dy[..., 5:8, :] = 0
        dy[..., 6, -1] = share < 1  # all but zero
        x[..., 5, -1] = x[..., 7, 0] = w[-1, 3] = special
        exact = products(*(each.astype("float64") for each in (x, w, dy)))
        for got, same, right in zip(skipping(x, w, dy), plain(x, w, dy), exact, strict=True):
            np.testing.assert_array_equal(got, same)
            np.testing.assert_allclose(got, right, rtol=0, atol=2000 * np.finfo(dtype).eps)
