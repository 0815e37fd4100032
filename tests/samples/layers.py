import numpy as np

import anydiff as ad
from tests.sampling import case, floats, integers, positive, refuses, table

table(
    "bias_add",
    lambda x, bias, axis=1: np.moveaxis(np.moveaxis(x, axis, -1) + bias, -1, axis),
    case(floats(2, 3, 3), floats(3)),
    case(floats(2, 3, 3), floats(3), -1),
    refuses(ad.ShapeError, r"bias must have shape \[3\]", floats(2, 3), floats(1)),
)


def renormed_rows(indices, weight, max_norm, norm_type=2):
    norms = np.linalg.norm(weight, norm_type, 1, keepdims=True)
    return np.where(norms > max_norm, weight * max_norm / (norms + 1e-7), weight)[indices]


table(
    "embedding",
    lambda indices, weight, padding_idx=None, *limit: renormed_rows(indices, weight, *limit or [np.inf]),
    case(integers(2, 3, high=4), floats(4, 2)),
    case(np.array([3, 0, 3, 1]), floats(4, 2), -1),
    case(np.array(2), floats(4, 2), 0),
    case(integers(0), floats(4, 2)),
    case(np.array([1, 0, 1]), np.array([[3.0, -4.0], [0.1, 0.2]]), 1, 1.5, 1),
    refuses(ad.IndexRangeError, "-1 is out of range for indices", np.array([0, -1]), floats(4, 2)),
    refuses(ad.IndexRangeError, "4 is out of range for indices", np.array([4]), floats(4, 2)),
    refuses(ad.ArgumentError, "padding_idx", np.array([0]), floats(4, 2), 4),
    refuses(ad.ShapeError, "weight must have rank 2", np.array([0]), floats(4)),
)
table(
    "renormed_rows",
    renormed_rows,
    case(np.array([[1, 0, 2]]), np.array([[3.0, -4.0], [0.25, 0.5], [1.0, 2.0]]), 1.5, 2),
    case(np.array([1]), np.zeros((2, 2)), 1.5, np.inf),
    refuses(ad.ArgumentError, "max_norm", np.array([0]), floats(4, 2), -1, 2),
)
table(
    "largest_singular_value",
    lambda matrix, u, v, iterations, epsilon: u @ matrix @ v,
    case(positive(2, 3), positive(2), positive(3), 1, 1e-12),
)
