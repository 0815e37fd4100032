"""The cross product."""

from __future__ import annotations

from anydiff.ir import NUMBERS, Builder, Variable, shapes
from anydiff.ops.common.families import composite
from anydiff.ops.conversion import with_shape


def _components(sd: Builder, x: Variable, axis: int, what: str) -> list[Variable]:
    place = shapes.as_axis(axis, x.ndim)
    return sd.unstack(with_shape(sd, x, shapes.with_size(x.shape, place, 3), what), place)


@composite("linalg", NUMBERS)
def cross(sd: Builder, a: Variable, b: Variable, axis: int = -1) -> Variable:
    """The cross product of the vectors of size 3 along `axis`. The other axes broadcast."""
    (ax, ay, az), (bx, by, bz) = _components(sd, a, axis, "a"), _components(sd, b, axis, "b")
    return sd.stack([ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx], axis)
