"""Derivatives of `ops.recomputation`."""

from __future__ import annotations

from collections.abc import Collection

from anydiff.ir import FLOATS, Builder, Variable, core, derivative
from anydiff.ir.cloning import call
from anydiff.ir.node import Function, Position
from anydiff.ops import recomputation as ops
from anydiff.ops_bp.common.solvers import Gradients, gradients_of


@derivative(ops.barrier, inputs={"dy": "T"}, outputs={"dx": "T"}, dtypes={"T": FLOATS})
def barrier_bp(sd: Builder, dy: Variable) -> Variable:
    return dy


@derivative(ops.recomputed, inputs={"operands": "any*", "dresults": "any*"}, outputs={"doperands": "any*"})
def recomputed_bp(
    sd: Builder,
    operands: list[Variable],
    dresults: Gradients,
    *,
    body: Function,
    wanted: Collection[Position] | None = None,
) -> Gradients:
    """The body again, once its gradients have arrived. This is checkpointed too, for the next order."""
    given = [gradient for gradient in dresults if gradient is not None]
    inputs = [core(sd).ops.barrier(x, given) for x in operands]
    gradients: Gradients = sd.checkpoint(
        lambda: gradients_of(sd, call(sd, body, inputs), dresults, wanted, operands=inputs)[0]
    )()
    return gradients
