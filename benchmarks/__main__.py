"""Time a whole training step of each fixed-size model in anydiff and its rivals."""

import sys

from benchmarks.comparing import main

if __name__ == "__main__":
    sys.exit(main("benchmarks", __doc__))
