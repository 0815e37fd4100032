"""The ops that `vmap` and `checkpoint` make."""

import numpy as np
import scipy.special

from tests.sampling import case, floats, positive, table

table(
    "batched",
    lambda x: scipy.special.softmax(x, 1),
    case(floats(2, 3, 2)),
    case(floats(0, 3, 2)).values_only(),
    call=lambda sd, x: sd.vmap(lambda each: sd.nn.softmax(each, 0))(x),
)
table(
    "batched_with_states",
    lambda x, mean, variance: (x - mean) / np.sqrt(variance + 1e-5),
    case(floats(2, 3, 2), floats(2), positive(2)),
    call=lambda sd, x, *moments: sd.vmap(lambda each: sd.nn.batch_norm(each, *map(sd.stop_gradient, moments)))(x),
)
table("barrier", lambda x, after: x, case(floats(2, 3), []), case(floats(2), [np.arange(3)]))
table(
    "recomputed",
    lambda x, w: np.sin(np.tanh(x @ w) @ w),
    case(floats(3, 2), floats(2, 2)),
    call=lambda sd, x, w: sd.math.sin(sd.checkpoint(lambda x: sd.math.tanh(x @ w) @ w)(x)),
)
