import numpy as np

import anydiff as ad
from anydiff.ir import core
from tests.sampling import booleans, case, floats, refuses, table

AWKWARD = np.array([[1.0, np.nan, 3.0, np.nan], [2.0, 2.0, -np.inf, 2.0], [np.inf, 0.0, 0.0, np.inf]])


def reduction(name, function, *more):
    table(
        name,
        lambda x, axis=None, keepdims=False: function(x, axis=axis, keepdims=keepdims),
        case(floats(3, 4), 1),
        case(floats(3, 1, 4), -3, True),
        case(floats(2, 3)),
        case(floats()),
        case(floats(0, 3), 1),
        case(AWKWARD, -1).values_only(),
        case(AWKWARD, 0).values_only(),
        refuses(ad.ShapeError, "axis 2 is out of range", floats(3, 4), 2),
        *more,
    )


several = case(floats(2, 3, 4), (-1, 0)), case(floats(2, 3), ())
empty = case(floats(0, 3), 0)
no_extreme = refuses(ad.ShapeError, "empty axis", floats(0, 3), 0)
reduction("sum", np.sum, *several, empty)
reduction("prod", np.prod, *several, empty, case(np.array([[0.0, 2, 3, 1], [2, 3, 0, 0], [0, 0, 0, 4]]), 1))
reduction("mean", np.mean, *several)
reduction("max", np.max, *several, no_extreme)
reduction("min", np.min, *several, no_extreme)
reduction("reduce_max", lambda x, **how: np.max(x, initial=-np.inf if x.dtype != bool else False, **how), empty)
reduction("any", np.any, case(booleans(6, 2), 1), empty)
reduction("all", np.all, case(booleans(6, 2), 1), empty)
reduction("argmax", np.argmax, case(floats(2, 3), None, True), no_extreme)
reduction("argmin", np.argmin, no_extreme)
table(
    "accumulate",
    np.add,
    case(floats(2, 3), floats(2, 3)),
    case(floats(3), floats(3).astype("float32")),
    call=lambda sd, total, term: core(sd).ops.accumulate(total.astype("float64"), term),
)
table(
    "sum_to",
    lambda x, shape: {(3, 1): lambda: x.sum(0).sum(1)[:, None], (): x.sum, (2, 3): lambda: x}[shape](),
    case(floats(2, 3, 4), (3, 1)),
    case(floats(2, 3), ()),
    case(floats(2, 3), (2, 3)),
    refuses(ad.ShapeError, "does not broadcast", floats(2, 3), (2,)),
)
