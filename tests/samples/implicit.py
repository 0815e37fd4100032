import numpy as np
import scipy.optimize

import anydiff as ad
from tests.sampling import case, floats, refuses, table


def fixed_point(sd, weight, bias, **options):
    return sd.fixed_point(lambda z: sd.math.sin(weight @ z + bias), sd.zeros_like(bias), **options)


table(
    "fixed_point",
    lambda weight, bias: scipy.optimize.root(lambda z: np.sin(weight @ z + bias) - z, bias, tol=1e-13).x,
    case(floats(2, 2) / 40, floats(2)),
    refuses(ad.ArgumentError, "max_trips must be", floats(2, 2), floats(2), max_trips=0),
    refuses(ad.ArgumentError, "tolerance must be", floats(2, 2), floats(2), tolerance=-1),
    refuses(ad.ShapeError, r"fn's result must have shape \[2\], not \[3, 2\]", floats(3, 2, 2), floats(2)),
    call=fixed_point,
)


def cg(sd, root, b, x0=None):
    matrix = root @ root.T
    return sd.linalg.cg(lambda x: matrix @ x + 2 * x, b, x0)


table(
    "cg",
    lambda root, b, x0=None: np.linalg.solve(root @ root.T + 2 * np.eye(len(b)), b),
    case(floats(2, 2), floats(2)),
    case(floats(2, 2), floats(2, 2), floats(2, 2)).values_only(),
    case(floats(0, 0), floats(0)).values_only(),
    refuses(ad.ShapeError, r"x0 must have shape \[2\]", floats(2, 2), floats(2), floats(3)),
    call=cg,
)
