"""Derivatives of `ops.determinants`."""

from __future__ import annotations

from anydiff.ir import Builder, Variable, core, derivative
from anydiff.ops import determinants as ops
from anydiff.ops_bp.common.families import float_derivative, summed_to


@float_derivative(ops.det, "da")
def det_bp(sd: Builder, a: Variable, dy: Variable) -> Variable:
    return dy[..., None, None] * core(sd).ops.cofactors(a, [])


@float_derivative(ops.slogdet, "da?")
def slogdet_bp(sd: Builder, a: Variable, dlogabsdet: Variable | None) -> Variable | None:
    return None if dlogabsdet is None else dlogabsdet[..., None, None] * sd.linalg.inv(a).mT


@derivative(ops.cofactors, inputs={"a": "T", "directions": "T*", "dy": "T"}, outputs={"da": "T", "ddirections": "T*"})
def cofactors_bp(sd: Builder, a: Variable, directions: list[Variable], dy: Variable) -> tuple[Variable, list[Variable]]:
    # A derivative of det is symmetric in its directions, and dy is one more of them.
    return core(sd).ops.cofactors(a, [*directions, dy]), [
        summed_to(sd, core(sd).ops.cofactors(a, [*directions[:place], dy, *directions[place + 1 :]]), direction.shape)
        for place, direction in enumerate(directions)
    ]
