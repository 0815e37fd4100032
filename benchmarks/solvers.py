"""Time iterations of L-BFGS, a Fourier operator's step and the gradient of `odeint`, in anydiff and its rivals."""

import sys

from benchmarks.comparing import main

if __name__ == "__main__":
    sys.exit(main("benchmarks.solvers", __doc__))
