"""Time Jacobians, Hessians and tangents, and training steps through them or over `vmap`, in anydiff and its rivals."""

import sys

from benchmarks.comparing import main

if __name__ == "__main__":
    sys.exit(main("benchmarks.derivatives", __doc__))
