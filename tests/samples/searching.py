import numpy as np

import anydiff as ad
from tests.sampling import case, floats, refuses, table

TIED = np.array([-np.inf, -0.0, 0, 2, 2, 2, np.inf, np.nan, np.nan])
table(
    "searchsorted",
    np.searchsorted,
    case(np.array([0.0, 1, 1, 3, 4]), np.array([[1.0, 0], [5, 2]])),
    case(np.array([3.0, -1, 2]), floats(4), "right", np.array([1, 2, 0])),
    *(case(TIED, TIED[::2], side).values_only() for side in ("left", "right")),
    case(floats(0), floats()),
    refuses(ad.ShapeError, "a must have rank 1", floats(2, 2), floats(2)),
    refuses(ad.ArgumentError, "side must be", floats(2), floats(2), "middle"),
)

XP = np.array([0.0, 1, 3])
table(
    "interp",
    np.interp,
    case(np.array([-1, 0.5, 2.5, 4]), XP, floats(3), floats(), floats()),
    case(np.array([[-7.9], [2.2]]), np.array([3.5, -1.1, 0.7]), floats(3), period=-4),
    case(np.array([0, 1, 2, 3, np.nan, np.inf]), np.array([0.0, 1, 1, 3, 3]), floats(5)).values_only(),
    case(np.array([0, 0.5, 1, 2, 3]), XP, np.array([-np.inf, 1, np.inf])).values_only(),
    case(np.array([0.0, 1, 2]), np.ones(1), floats(1), 7, 8).values_only(),
    refuses(ad.ShapeError, r"fp must have shape \[3\]", floats(2), XP, floats(2)),
    refuses(ad.ShapeError, "at least one point", floats(2), floats(0), floats(0)),
    refuses(ad.ArgumentError, "period must be", floats(2), XP, XP, period=0),
    refuses(ad.IndexRangeError, "xp must be in rising order", floats(2), -XP, XP),
)
