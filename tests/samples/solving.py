import numpy as np
import scipy.linalg

import anydiff as ad
from tests.sampling import case, floats, refuses, table

WHOLE = np.array([[2.0, 0, 1], [0, 3, 0], [0, 1, 2]])  # regular as bool too


def regular(*shape):
    return floats(*shape) + 5 * np.eye(*shape[-2:])


table(
    "inv",
    np.linalg.inv,
    case(WHOLE),
    case(regular(2, 3, 3)),
    case(regular(1, 1)),
    case(regular(2, 0, 0)),
    refuses(ad.ShapeError, "a must be square", floats(2, 3)),
)
SYSTEMS = (
    case(WHOLE, floats(3, 2)),
    case(regular(3, 3), floats(3)),
    case(regular(3, 3, 3), floats(3)),
    case(regular(2, 1, 2, 2), floats(3, 2, 1)),
    case(regular(2, 2), floats(3, 2, 2)),
    case(regular(2, 2), floats(2, 0)),
    case(regular(0, 0), floats(0, 2)),
    refuses(ad.ShapeError, "the rows of a and b differ, 3 and 1", floats(3, 3), floats(1, 3)),
    refuses(ad.ShapeError, "b must have rank 1 or more", floats(1, 1), floats()),
)
NOT_SQUARE = refuses(ad.ShapeError, "a must be square", floats(2, 3), floats(2))
table("solve", np.linalg.solve, *SYSTEMS, NOT_SQUARE)


def triangular_solve(a, b, lower=False, trans=False, unit_diagonal=False):
    a = np.tril(a) if lower else np.triu(a)
    a = np.where(np.eye(a.shape[-1]), 1, a) if unit_diagonal else a
    return np.linalg.solve(a.mT if trans else a, b)


table(
    "triangular_solve",
    triangular_solve,
    *SYSTEMS,
    NOT_SQUARE,
    case(regular(3, 3), floats(3, 2), lower=True),
    case(regular(3, 3), floats(3, 2), trans=True, unit_diagonal=True),
    case(regular(2, 3, 3), floats(3), lower=True, trans=True),
    case(np.array([[0.0, np.nan], [2, np.inf]]), floats(2), lower=True, unit_diagonal=True).values_only(),
    refuses(ad.ArgumentError, "trans must be True or False", floats(2, 2), floats(2), trans="N"),
)


def lstsq(a, b, rcond=None):
    columns = b[:, None] if b.ndim == 1 else b
    each = np.vectorize(lambda a, b: np.linalg.lstsq(a, b, rcond)[0], "d", signature="(m,n),(m,k)->(n,k)")
    x = each(a, columns)
    residuals = np.square(a @ x - columns).sum(-2)
    return x[..., 0] if b.ndim == 1 else x, residuals, np.linalg.matrix_rank(a, rtol=rcond), np.linalg.svdvals(a)


def check_lstsq(results, *args):
    """With an absolute tolerance, since the residual of an exact fit is only rounding."""
    for ours, theirs in zip(results, lstsq(*args), strict=True):
        assert ours.shape == np.shape(theirs)
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-12)


table(
    "lstsq",
    None,
    case(np.vstack([WHOLE, [1, 1, 0]]), floats(4, 2)),
    case(regular(2, 4), floats(2)),
    case(regular(2, 3, 2), floats(3)),
    case(regular(2, 2), floats(3, 2, 1), -1),
    case(np.outer([1.0, 2, 3], [1, 2]), floats(3)).values_only(),
    case(np.diag([4.0, 2, 0.1]), floats(3), 0.1).values_only(),
    case(np.zeros((3, 2)), floats(3)).values_only(),
    *SYSTEMS[-2:],
    refuses(ad.ArgumentError, "rcond must be a number", floats(2, 2), floats(2), 2),
    check=check_lstsq,
)
table(
    "pseudo_inverse",
    lambda a: (np.linalg.pinv(a), np.linalg.matrix_rank(a), np.zeros(a.shape[:-2], bool)),
    case(regular(4, 2)),
    case(regular(2, 2, 3)),
    case(np.eye(3)),
    case(floats(0, 2)),
)
table(
    "pinv",
    lambda a, rcond=None: np.linalg.pinv(a.astype("float64"), rcond),
    case(np.vstack([WHOLE, [1, 1, 0]])),
    case(np.diag([4.0, 2, 0.1]), 0.1).values_only(),
    refuses(ad.ArgumentError, "rcond must be a number", floats(2, 2), -1),
)
table(
    "cho_solve",
    lambda c, lower, b: np.array([scipy.linalg.cho_solve((each, lower), b) for each in c]),
    case(regular(2, 2, 2), True, floats(2)),
    case(regular(1, 3, 3), False, floats(3, 2)),
    refuses(ad.ArgumentError, "lower must be True or False", floats(2, 2), "L", floats(2)),
    call=lambda sd, c, lower, b: sd.linalg.cho_solve((c, lower), b),
)
