"""The ops that `vmap` makes."""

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
