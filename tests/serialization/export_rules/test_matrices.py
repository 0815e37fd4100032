"""Exported factorisations and solves on onnxruntime, against LAPACK in float64."""

import numpy as np
import pytest
import scipy.linalg

from tests.serialization.export_rules.exporting import INF, NAN, Exported, floats
from tests.serialization.export_rules.test_portability import PORTABLE, element_types
from tests.serialization.models import assert_close, session


def running(build, *arrays):
    """A function of arrays of those ranks, of any sizes."""
    model = Exported(build, *arrays, named=9).model
    assert element_types(model) <= PORTABLE
    run = session(model).run
    return lambda *given: run(None, {f"x{place}": np.float32(x) for place, x in enumerate(given)})


def rounded(*arrays):
    return [np.float32(array) for array in arrays]


def with_values(values, rows, columns):
    """A matrix with those singular values."""
    u, v = (np.linalg.qr(floats(size, len(values)).astype(float))[0] for size in (rows, columns))
    return np.float32(u * values @ v[::-1].T)


def test_solves():
    solve = running(lambda sd, a, b: [sd.linalg.solve(a, b), *sd.linalg.slogdet(a)], floats(2, 2), floats(2, 2))
    for a in (np.float32([[0, 2], [1e-9, 1]]), with_values(np.linspace(1, 9, 40), 40, 40) * 1e20):
        b = floats(len(a), 3)
        assert_close(solve(a, b), rounded(np.linalg.solve(a.astype(float), b), *np.linalg.slogdet(a.astype(float))))
    assert all(np.isnan(y).all() for y in solve([[1, INF], [0, 1]], np.eye(2)))
    assert [y.tolist() for y in solve(np.eye(0), np.eye(0))] == [[], 1, 0]
    with pytest.raises(Exception, match="Gather"):
        solve([[1, 2], [2, 4]], np.eye(2))


def test_cholesky_and_its_solve():
    solve = running(lambda sd, a, b: sd.linalg.cho_solve((sd.linalg.cholesky(a), True), b), floats(1, 2, 2), floats(2))
    a, b = np.cov(floats(30, 99)), floats(30)
    assert_close(solve([a, a * NAN], b), rounded([np.linalg.solve(a, b), b * NAN]))
    with pytest.raises(Exception, match="Gather"):
        solve([[[1, 2], [2, 1]]], [1, 1])


def test_symmetric_matrices():
    eigh = running(lambda sd, a: sd.linalg.eigh(a), floats(2, 2))
    for a in (floats(41, 41), np.ones((6, 6)) * 1e30, np.eye(5)[::-1] * 1e-30, np.zeros((2, 2))):
        a = np.tril(a) + np.tril(a, -1).T
        w, v = eigh(a)
        assert_close([w, v.T @ v, v * w @ v.T], rounded(np.linalg.eigvalsh(a.astype(float)), np.eye(len(a)), a))
    a = np.cov(floats(20, 50))
    assert_close(running(lambda sd, a: sd.linalg.sqrtm(a), floats(2, 2))(a), rounded(scipy.linalg.sqrtm(a)))


def test_singular_values_and_pseudo_inverses_at_any_rank():
    decompose = running(lambda sd, a: [*sd.linalg.svd(a, False), sd.linalg.pinv(a)], floats(2, 2))
    for rows, columns, rank, scale in [(50, 30, 30, 1), (9, 40, 4, 1e30), (7, 7, 1, 1e-30), (3, 2, 0, 1)]:
        a = with_values(np.linspace(3, 1, rank) * scale, rows, columns)
        (u, s, vh, inverse), wide = decompose(a), a.astype(float)
        assert_close([s, inverse], rounded(np.linalg.svdvals(wide), np.linalg.pinv(wide, 1e-5)))
        assert_close([u * s @ vh, u.T @ u, vh @ vh.T], rounded(a, np.eye(len(s)), np.eye(len(s))))
