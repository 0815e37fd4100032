"""`python -m anydiff`."""

import sys

from anydiff._cli import main

sys.exit(main())
