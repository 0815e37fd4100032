import numpy as np
import scipy.special

import anydiff as ad
from tests.sampling import case, floats, refuses, table

HIDES_A_QUERY = np.array([[True, False, True], [False, False, False]])


def attention_weights(scores):
    weights = np.zeros_like(scores)
    attends = (scores != -np.inf).any(-1)
    if attends.any():
        weights[attends] = scipy.special.softmax(scores[attends], -1)
    return weights


def dot_product_attention(q, k, v, mask=None, is_causal=False, scale=None, dropout_p=0):
    scores = np.einsum("...qf,...kf->...qk", q, k) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = scores + (mask if mask.dtype.kind == "f" else np.where(mask, 0, -np.inf))
    if is_causal:
        scores = scores + np.triu(np.full(scores.shape[-2:], -np.inf), 1)
    return attention_weights(scores) @ v


table(
    "attention_weights",
    attention_weights,
    case(floats(2, 3)),
    case(floats(2, 3) + np.where(HIDES_A_QUERY, 1000, -np.inf)).values_only(),
)
table(
    "dot_product_attention",
    dot_product_attention,
    case(floats(2, 2, 4), floats(2, 3, 4), floats(2, 3, 2), floats(2, 3)),
    case(floats(2, 2, 2, 3), floats(2, 1, 3, 3), floats(3, 2), HIDES_A_QUERY, scale=0.3),
    case(floats(2, 2), floats(3, 2), floats(3, 1), np.where(HIDES_A_QUERY, 0.5, -np.inf)),
    case(floats(4, 2), floats(3, 2), floats(3, 2), np.array([0, 1, 1]), is_causal=True),
    case(floats(2, 2), floats(0, 2), floats(0, 3)),
    case(np.eye(2), np.eye(2), np.tri(2), dropout_p=0.5),
    refuses(ad.ArgumentError, "dropout_p", np.eye(2), np.eye(2), np.eye(2), dropout_p=1.5),
    refuses(ad.ShapeError, "features of q and k", floats(2, 4), floats(3, 2), floats(3, 2)),
    refuses(ad.ShapeError, "lengths of k and v", floats(2, 4), floats(3, 4), floats(1, 2)),
    refuses(ad.ShapeError, "q must have rank 2", floats(4), floats(3, 4), floats(3, 2)),
    refuses(ad.ShapeError, "does not broadcast", floats(2, 4), floats(3, 4), floats(3, 2), floats(5, 2, 3)),
    refuses(ad.ArgumentError, "scale", floats(2, 4), floats(3, 4), floats(3, 2), scale="1"),
)


def multi_head_attention(q, k, v, heads, w_q, w_k, w_v, w_o, b_q=None, b_k=None, b_v=None, b_o=None, mask=None, **more):
    def linear(x, weight, bias):
        return x @ weight.T + (0 if bias is None else bias)

    parts = [np.split(linear(*given), heads, -1) for given in ((q, w_q, b_q), (k, w_k, b_k), (v, w_v, b_v))]
    attended = dot_product_attention(*(np.stack(part, -3) for part in parts), mask, **more)
    return linear(np.concatenate(np.unstack(attended, axis=-3), -1), w_o, b_o)


def small(*shapes):
    return [floats(*shape) / 2 for shape in shapes]


sequences, projections = small((2, 2, 3), (2, 3, 2), (2, 3, 1)), small((4, 3), (4, 2), (2, 1), (3, 2))
table(
    "multi_head_attention",
    multi_head_attention,
    case(*sequences, 2, *projections, *small((4,), (4,), (2,), (3,)), mask=HIDES_A_QUERY),
    case(*sequences, 2, *projections, mask=floats(2, 1, 1, 3), is_causal=True),
    case(*(x[0] for x in sequences), 1, *projections, scale=0.7),
    refuses(ad.ShapeError, "num_heads, which is 3, must divide", *sequences, 3, *projections),
    refuses(ad.ShapeError, "mask must have rank 2, or rank 4", *sequences, 2, *projections, mask=floats(2, 2, 3)),
    refuses(ad.ShapeError, r"w_o must have shape \[3, 2\]", *sequences, 2, *projections[:3], floats(3, 4)),
    refuses(ad.ShapeError, r"b_q must have shape \[4\]", *sequences, 2, *projections, floats(1)),
)
