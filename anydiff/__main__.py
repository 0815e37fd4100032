"""`python -m anydiff`."""

import sys

from anydiff.cli import main

sys.exit(main())
