"""Whether two frameworks computed the same arrays, as far as their dtype can tell."""

from __future__ import annotations

import numpy as np

from benchmarks.models import CATALOG
from benchmarks.weights import Arrays

TOLERANCE = {"float32": 5e-4, "float64": 1e-8}  # as a share of each array's norm
# Rounding puts an occasional ReLU on the other side of its kink. Three such units leave PyTorch's
# float32 gradients of resnet 1% away from its own float64 ones.
KINKED = 3e-2
# A gradient that is 0 in exact arithmetic, like that of a bias before a batch norm, is only rounding.
# So each is also allowed this share of the largest gradient's norm.
ROUNDING = {"float32": 1e-5, "float64": 1e-11}


def disagreements(model: str, ours: Arrays, theirs: Arrays) -> list[str]:
    """A line for each array that differs."""
    dtype = CATALOG[model].dtype
    tolerance = KINKED if CATALOG[model].has_kinks else TOLERANCE[dtype]
    lines = [f"{name}: only one side has it" for name in sorted(ours.keys() ^ theirs.keys())]
    norms = {name: np.linalg.norm(array.astype("float64")) for name, array in theirs.items()}
    for name in sorted(ours.keys() & theirs.keys()):
        if ours[name].shape != theirs[name].shape:
            lines.append(f"{name}: the shapes are {ours[name].shape} and {theirs[name].shape}")
        elif not (np.isfinite(ours[name]).all() and np.isfinite(norms[name])):
            lines.append(f"{name}: it is not finite")
        else:
            error = np.linalg.norm(ours[name].astype("float64") - theirs[name])
            if error > tolerance * norms[name] + ROUNDING[dtype] * max(norms.values()):
                lines.append(f"{name}: they differ by {error:.2e}, in an array of norm {norms[name]:.2e}")
    return lines
