"""The ops that `checkpoint` makes."""

import numpy as np

from tests.sampling import case, floats, table

table("barrier", lambda x, after: x, case(floats(2, 3), []), case(floats(2), [np.arange(3)]))
table(
    "checkpoint",
    lambda x, w: np.sin(np.tanh(x @ w) @ w),
    case(floats(3, 2), floats(2, 2)),
    call=lambda sd, x, w: sd.math.sin(sd.checkpoint(lambda x: sd.math.tanh(x @ w) @ w)(x)),
)
table(
    "recomputed",
    lambda x: np.exp(x) * x,
    case(floats(3)),
    call=lambda sd, x: sd.checkpoint(sd.math.exp)(x) * x,
)
