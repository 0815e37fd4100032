"""Derivatives of `ops.implicit`, by the implicit function theorem.

Each rule calls its own solver on the adjoint equation, so the next order is implicit too.
"""

from __future__ import annotations

from collections.abc import Collection

from anydiff.ir import Builder, Variable, derivative
from anydiff.ir.cloning import call
from anydiff.ir.node import Function, Position
from anydiff.ops import implicit as ops
from anydiff.ops.common.solvers import State, or_zeros, pulled_back
from anydiff.ops_bp.common.solvers import Gradients, gradients_of


@derivative(
    ops.FIXED_POINT,
    inputs={"constants": "any*", "solution": "T*", "dsolution": "T*"},
    outputs={"dconstants": "any*"},
)
def fixed_point_bp(
    sd: Builder,
    constants: list[Variable],
    solution: State,
    dsolution: Gradients,
    *,
    body: Function,
    tolerance: float,
    max_trips: int,
    wanted: Collection[Position] | None = None,
) -> Gradients:
    """The fixed point of `u = dsolution + J.T @ u`, taken back through one trip."""
    results, given = call(sd, body, [*constants, *solution]), or_zeros(sd, dsolution, solution)

    def trip(adjoint: State) -> State:
        return [a + b for a, b in zip(given, pulled_back(sd, results, adjoint, solution), strict=True)]

    adjoint = sd.fixed_point(trip, given, tolerance=tolerance, max_trips=max_trips)
    return gradients_of(sd, results, adjoint, wanted, constants=constants)[0]


@derivative(
    ops.CG,
    inputs={"constants": "any*", "hints": "any*", "x": "T*", "dx": "T*"},
    outputs={"dconstants": "any*", "db": "T*"},
)
def cg_bp(
    sd: Builder,
    constants: list[Variable],
    hints: list[Variable],
    x: State,
    dx: Gradients,
    *,
    body: Function,
    preconditioner: Function | None,
    tolerance: float,
    max_trips: int | None,
    wanted: Collection[Position] | None = None,
) -> tuple[Gradients, State]:
    """A solve with the transpose. The matrix itself would be silently wrong where it is only nearly symmetric."""
    products = call(sd, body, [*constants, *x])
    db = sd.linalg.cg(
        lambda vector: pulled_back(sd, products, vector, x),
        or_zeros(sd, dx, x),
        tolerance=tolerance,
        max_trips=max_trips,
        preconditioner=None if preconditioner is None else lambda r: call(sd, preconditioner, [*hints, *r]),
    )
    return gradients_of(sd, products, [-array for array in db], wanted, constants=constants)[0], db
