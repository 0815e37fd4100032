import mpmath
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import anydiff as ad

GENERATOR = np.random.default_rng(0)
HARD = [
    [[1, 1e8], [0, -1]],
    [[-49, 24], [-64, 31]],
    [[-300, 1], [0, -310]],
    [[0, 60], [-60, 0]],
    [[0, 1e9], [0, 0]],
    [[-1e200, 0], [0, -1e200]],
    [[3, 1], [1, 2]],
]


def test_expm_of_hard_matrices_in_one_batch():
    sd = ad.Graph(executor="numpy")
    *found, spoiled = sd.linalg.expm(np.array([*HARD, [[np.inf, 0], [0, 1]]], float)).eval()
    assert np.isnan(spoiled).all()
    for ours, matrix in zip(found, HARD, strict=True):
        with mpmath.workdps(50):
            assert_allclose(ours, np.array(mpmath.expm(matrix).tolist(), float), rtol=1e-12)


@pytest.mark.parametrize("matrix", [np.zeros((3, 3)), np.eye(3, k=1) * 1e3, GENERATOR.normal(size=(3, 3)) * 5])
def test_the_derivative_of_expm_is_scipys(matrix):
    sd, direction = ad.Graph(executor="numpy"), np.arange(9.0).reshape(3, 3)
    a = sd.var("a", matrix)
    expected = scipy.linalg.expm_frechet(matrix, direction, compute_expm=False)
    assert_allclose(sd.jvp(sd.linalg.expm(a), a, direction).eval(), expected, rtol=1e-10)


def test_sqrtm_has_its_taylor_series_at_the_identity():
    sd, change = ad.Graph(executor="numpy"), np.array([[1.0, 2, 0], [2, -1, 3], [0, 3, 2]])
    s = sd.var("s", np.float64(0))
    y = sd.linalg.sqrtm(np.eye(3) + s * change)
    for order, factor in enumerate([1 / 2, -1 / 4, 3 / 8], 1):
        y = sd.jvp(y, s, 1.0)
        assert_allclose(y.eval(), factor * np.linalg.matrix_power(change, order), atol=1e-12)


def test_float32_matrices_that_are_singular_but_for_rounding():
    sd, x = ad.Graph(executor="numpy"), np.random.default_rng(1).normal(size=(30, 4)).astype("float32")
    a = sd.var("a", x @ x.T)
    root = sd.linalg.sqrtm(a).eval()
    assert_allclose(root @ root, a.value, atol=1e-4)
    inverse = sd.linalg.pinv(a)
    assert_allclose(inverse.eval(), np.linalg.pinv(x.astype(float) @ x.T, 1e-9), atol=1e-7)
    assert np.isfinite(sd.grad(inverse, a).eval()).all()


def test_sqrtm_of_nan_spoils_only_its_own_matrix():
    first, second = ad.Graph().linalg.sqrtm(np.array([[[np.nan]], [[4]]])).eval()
    assert np.isnan(first) and second == 2
