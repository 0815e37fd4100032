import numpy as np

import anydiff as ad
from tests.sampling import case, positive, refuses, table


def odeint(sd, y0, t, **options):
    return sd.odeint(lambda t, y: -y * y, y0, t, **options)


# The span is short, since each of its steps is run thousands of times. `test_integration.py` has longer ones.
table(
    "odeint",
    lambda y0, t: y0 / (1 + y0 * (t[-1] - t[0]) * np.arange(2)),
    case(positive(), np.array([0.0, 0.01])),
    refuses(ad.ArgumentError, "method must be", positive(), [0, 1], method="euler"),
    refuses(ad.ArgumentError, "cannot both be 0", positive(), [0, 1], rtol=0, atol=0),
    refuses(ad.ArgumentError, "max_steps must be", positive(), [0, 1], max_steps=10**9),
    refuses(ad.ShapeError, "t must be a vector", positive(), 1.0),
    refuses(ad.ShapeError, "at least one time", positive(), []),
    call=odeint,
)
