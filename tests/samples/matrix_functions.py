import numpy as np
import scipy.linalg

import anydiff as ad
from anydiff.ir import core
from tests.sampling import case, floats, positive, refuses, table

table(
    "expm",
    lambda a: scipy.linalg.expm(a.astype("float64")),
    case(np.stack([floats(2, 2), floats(2, 2) / 9])),
    case(np.zeros((0, 0))).values_only(),
    refuses(ad.ShapeError, "a must be square", floats(2, 3)),
)


def gram(x):
    return x @ x.mT + np.eye(x.shape[-2])


table(
    "sqrtm",
    lambda a: scipy.linalg.sqrtm(a.astype("float64")),
    case(np.diag([4.0, 4, 1])),
    case(gram(floats(2, 3, 1))),
    refuses(ad.ShapeError, "a must be square", floats(2, 3)),
    refuses(ad.IndexRangeError, "a must be symmetric", np.array([[2.0, 1], [0, 2]])),
    refuses(ad.IndexRangeError, "negative eigenvalue", np.diag([1, -1e-9])),
)


def lyapunov_solve(sd, x, w, b):
    v = sd.stack([sd.stack([sd.math.cos(x), -sd.math.sin(x)]), sd.stack([sd.math.sin(x), sd.math.cos(x)])])
    return core(sd).ops.lyapunov_solve((v * w) @ v.T, w, v, b)


def lyapunov_reference(x, w, b):
    v = np.array([[np.cos(x), -np.sin(x)], [np.sin(x), np.cos(x)]])
    return scipy.linalg.solve_continuous_lyapunov((v * w) @ v.T, b)


table("lyapunov_solve", lyapunov_reference, case(floats(), positive(2), floats(2, 2)).declared(), call=lyapunov_solve)
