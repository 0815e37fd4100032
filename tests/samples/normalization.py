import numpy as np

import anydiff as ad
from tests.sampling import Refused, case, floats, positive, refuses, table


def batch_norm(x, mean, variance, gamma=None, beta=None, epsilon=1e-5, axis=1, training=None):
    kept = np.atleast_1d(axis) % x.ndim
    others = tuple(a for a in range(x.ndim) if a not in kept)
    if training:
        mean, variance = x.mean(others), x.var(others)
    elif mean is None or variance is None:
        raise Refused
    y = (x - np.expand_dims(mean, others)) / np.sqrt(np.expand_dims(variance, others) + epsilon)
    y = y if gamma is None else y * np.expand_dims(gamma, others)
    return y if beta is None else y + np.expand_dims(beta, others)


table(
    "batch_norm",
    batch_norm,
    case(floats(2, 3, 4), floats(3), positive(3), floats(3), floats(3)),
    case(floats(2, 3, 4), floats(2, 4), positive(2, 4), floats(2, 4), None, 1e-3, (0, -1)),
    case(floats(4, 3, 2), None, None, floats(3), floats(3), training=True),
    case(floats(5, 2), None, None, floats(2), None, axis=-1, training=True),
    case(floats(5, 2), None, None, None, floats(2), training=True),
    case(floats(2, 3, 2), None, None, axis=2, training=True),
    case(floats(1, 3), None, None, floats(3), floats(3), training=True),
    refuses(ad.ShapeError, r"gamma must have shape \[3\]", floats(2, 3), floats(3), positive(3), floats(2)),
    refuses(ad.ArgumentError, "sd.state", floats(2, 3), floats(3), positive(3), training=True),
    refuses(ad.ArgumentError, "epsilon", floats(2, 3), floats(3), positive(3), epsilon=-1),
)


def affine(y, gamma, beta, kept):
    others = tuple(np.setdiff1d(range(y.ndim), np.atleast_1d(kept) % y.ndim))
    gamma, beta = (None if p is None else np.expand_dims(p, others) for p in (gamma, beta))
    return y * (1 if gamma is None else gamma) + (0 if beta is None else beta)


def layer_norm(x, gamma=None, beta=None, epsilon=1e-5, axis=-1):
    y = (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + epsilon)
    return affine(y, gamma, beta, axis)


table(
    "layer_norm",
    layer_norm,
    case(floats(2, 3, 4), floats(4), floats(4)),
    case(floats(2, 3, 4), floats(2, 4), floats(2, 4), 1e-2, (-1, 0)),
    case(floats(2, 3, 2), None, floats(3), axis=1),
    case(floats(3, 1), floats(1), floats(1)),
    case(floats(4), floats(4)),
    case(floats(0, 3), floats(3), floats(3)),
    refuses(ad.ShapeError, r"beta must have shape \[3\]", floats(2, 3), floats(3), floats(1)),
    refuses(ad.ShapeError, "axis 2", floats(2, 3), axis=2),
    refuses(ad.ArgumentError, "epsilon", floats(2, 3), epsilon=-1),
)


def group_norm(x, groups, gamma=None, beta=None, epsilon=1e-5):
    return affine(layer_norm(x.reshape(len(x), groups, -1), epsilon=epsilon).reshape(x.shape), gamma, beta, 1)


def rms_norm(x, gamma=None, epsilon=2.0**-52, axis=-1):
    return affine(x / np.sqrt((x**2).mean(axis, keepdims=True) + epsilon), gamma, None, axis)


table(
    "group_norm",
    group_norm,
    case(floats(2, 4, 3), 2, floats(4), floats(4)),
    case(floats(2, 6), 2, epsilon=0.1),
    case(floats(1, 2, 2, 2), 1, floats(2)),
    refuses(ad.ShapeError, "num_groups, which is 3, must divide the 4 channels", floats(2, 4, 3), 3),
    refuses(ad.ArgumentError, "num_groups", floats(2, 4, 3), 0),
    refuses(ad.ShapeError, r"gamma must have shape \[4\]", floats(2, 4, 3), 2, floats(2)),
)


def instance_norm(x, gamma=None, beta=None, epsilon=1e-5, mean=None, variance=None):
    if mean is None and variance is None:
        return group_norm(x, x.shape[1], gamma, beta, epsilon)
    return batch_norm(x, mean, variance, gamma, beta, epsilon)


table(
    "instance_norm",
    instance_norm,
    case(floats(2, 3, 4), floats(3), floats(3)),
    case(floats(1, 2, 2, 3), None, None, 0.1),
    case(floats(2, 3, 2), floats(3), floats(3), mean=floats(3), variance=positive(3)),
    refuses(ad.ShapeError, "rank 3 or more", floats(2, 3)),
    refuses(ad.ArgumentError, "both mean and variance", floats(2, 3, 2), mean=floats(3)),
)
table(
    "rms_norm",
    rms_norm,
    case(floats(2, 3, 4), floats(4)),
    case(floats(2, 3, 4), floats(2, 4), 0.1, (-1, 0)),
    case(np.zeros(3), None, 0.1),
    refuses(ad.ArgumentError, "epsilon", floats(2, 3), None, -1),
)
