"""Finding the op that is to blame for a step's NaN or infinity."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from anydiff.ir import Variable, core
from anydiff.ir.variable import has_value
from anydiff.runtime.blaming import blame
from anydiff.runtime.feeds import bind_sizes, read_feeds
from anydiff.runtime.graph import BaseGraph
from anydiff.runtime.running import program_for, sizes_needed
from anydiff.support.errors import NotFiniteError
from anydiff.training.finiteness import MESSAGE

_CONSEQUENCE = ", so nothing was stored"


def diagnose(sd: BaseGraph, watched: Mapping[Variable, str], feeds: Any, key: int) -> NotFiniteError:
    """Run the step again, on NumPy, and name the first op that made the trouble."""
    program, leaves = program_for(list(watched), training=True)
    fed = read_feeds(sd, feeds) | {core(sd).run_key: np.array(key % 2**64, np.uint64)}
    inputs = {leaf: leaf.value if has_value(leaf) else fed[leaf] for leaf in leaves}
    sizes = bind_sizes(sd, {leaf: array.shape for leaf, array in fed.items()}, sizes_needed(program))
    error = blame(watched, inputs, sizes, training=True, consequence=_CONSEQUENCE)
    return error or NotFiniteError(
        f"{MESSAGE}{_CONSEQUENCE}. It is finite in NumPy's order of summing, or on this rank"
    )
