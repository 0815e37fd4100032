import numpy as np
import scipy.linalg

import anydiff as ad
from anydiff.ir import core
from tests.sampling import case, floats, positive, refuses, table

SHAPES = [(4, 2), (2, 4), (2, 3, 3), (1, 1), (3, 1), (2, 0), (0, 2), (0, 3, 2)]


def assert_orthonormal(columns):
    products = columns.mT @ columns
    np.testing.assert_allclose(products, np.broadcast_to(np.eye(columns.shape[-1]), products.shape), atol=1e-12)


def assert_signed(columns):
    for vector in columns.mT.reshape(-1, columns.shape[-2]) if columns.size else ():
        assert next(x for x in vector if abs(x) >= 0.99 * max(abs(vector))) > 0


def mirrored(a):
    return np.tril(a) + np.tril(a, -1).mT


def check_eigh(results, a, UPLO="L"):
    w, v = results
    np.testing.assert_allclose((v * w[..., None, :]) @ v.mT, mirrored(a if UPLO == "L" else a.mT), atol=1e-12)
    assert (np.diff(w) >= 0).all()
    assert_orthonormal(v)
    assert_signed(v)


table(
    "eigh",
    None,
    case(np.array([[2.0, 0, 0], [1, 3, 0], [0, 1, 0]])),  # no value repeats, as bool too
    case(floats(3, 3)),
    case(floats(2, 4, 4), "U"),
    case(np.array([[2.0, 1], [1, 2]])),
    case(np.diag([3.0, 1, 2])),
    case(floats(1, 1)),
    case(floats(2, 0, 0)),
    refuses(ad.ArgumentError, "UPLO must be one of", floats(2, 2), "lower"),
    refuses(ad.ShapeError, "a must be square", floats(2, 3)),
    check=check_eigh,
)


def check_svd(results, a, full_matrices=True, compute_uv=True, hermitian=False):
    a = mirrored(a) if hermitian else a
    if not compute_uv:
        return np.testing.assert_allclose(results[0], scipy.linalg.svdvals(a))
    assert [result.shape for result in results] == [part.shape for part in np.linalg.svd(a, full_matrices)]
    u, s, vh = results
    count = s.shape[-1]
    np.testing.assert_allclose((u[..., :count] * s[..., None, :]) @ vh[..., :count, :], a, atol=1e-12)
    assert (np.diff(s) <= 0).all() and (s >= 0).all()
    assert_orthonormal(u)
    assert_orthonormal(vh.mT)
    assert_signed(u[..., :count])


table("singular_values", np.linalg.svdvals, *(case(floats(*shape)) for shape in SHAPES))
table(
    "reduced_svd",
    None,
    *(case(floats(*shape)) for shape in SHAPES),
    case(np.array([[2.0, 1], [1, 2]])),
    check=lambda results, a: check_svd(results, a, full_matrices=False),
)
table(
    "full_svd",
    None,
    *(case(floats(*shape)) for shape in [(4, 2), (2, 2, 3), (2, 0)]),
    case(np.eye(4, 2) * [3, 2]),
    check=check_svd,
)
table(
    "svd",
    None,
    case(floats(3, 2), False),
    case(floats(3, 3)),
    case(floats(2, 3), compute_uv=False),
    case(floats(3, 3), compute_uv=False, hermitian=True),
    refuses(ad.ShapeError, "rank 2 or more", floats(3)),
    refuses(ad.ShapeError, "a must be square", floats(2, 3), hermitian=True),
    call=lambda sd, *args, **kwargs: sd.linalg.svd(*args, **kwargs),
    check=check_svd,
)


def reflection(x):
    """An orthogonal matrix that moves with the column `x`, for arrays and variables alike."""
    outer = x @ x.mT
    return outer * (-2 / (x * x).sum(-2, keepdims=True)) + np.eye(outer.shape[-1], dtype=x.dtype)


def eigh_resolvent(sd, x, w, b, used):
    v = reflection(x)
    return core(sd).ops.eigh_resolvent((v * w[..., None, :]) @ v.mT, w, v, b, used)


def resolved(a, shifts, b, used):
    columns = [np.linalg.pinv(shift * np.eye(len(a)) - a, rtol=1e-9) @ b[:, j] for j, shift in enumerate(shifts)]
    return np.stack(columns, -1) * used


def eigh_resolvent_reference(x, w, b, used):
    return resolved((reflection(x) * w) @ reflection(x).T, w, b, used)


table(
    "eigh_resolvent",
    eigh_resolvent_reference,
    case(positive(3, 1), np.array([-1.0, 0.5, 2]), floats(3, 3), np.array([True, False, True])).declared(),
    case(positive(3, 1), np.array([1.0, 1, 3]), floats(3, 3), np.array([False, False, True])).declared(),
    call=eigh_resolvent,
)


def svd_resolvent(sd, left, s, right, b, used):
    u, v = reflection(left)[:, : s.shape[0]], reflection(right)[:, : s.shape[0]]
    return core(sd).ops.svd_resolvent((u * s) @ v.mT, u, s, v, b, used)


def svd_resolvent_reference(left, s, right, b, used):
    u, v = reflection(left)[:, : len(s)], reflection(right)[:, : len(s)]
    a, rows, columns = (u * s) @ v.T, len(u), len(v)
    joined = np.block([[np.zeros((rows, rows)), a], [a.T, np.zeros((columns, columns))]])
    both = resolved(joined, s, np.vstack([b - u * (u * b).sum(0), np.zeros_like(v)]), used)
    return both[:rows], both[rows:]


table(
    "svd_resolvent",
    svd_resolvent_reference,
    case(positive(3, 1), np.array([2.0, 1]), positive(2, 1), floats(3, 2), np.array([True, True])).declared(),
    case(
        positive(3, 1), np.array([2.0, 0.5, 0.5]), positive(4, 1), floats(3, 3), np.array([True, False, False])
    ).declared(),
    call=svd_resolvent,
)
