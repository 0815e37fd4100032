"""The check that makes a loop fail, where it would otherwise return its last guess."""

from __future__ import annotations

from collections.abc import Mapping

from anydiff.ir import Builder, Variable, core, op
from anydiff.ops.gathering import zeros_if_all
from anydiff.support.errors import NOT_CONVERGED


@op(inputs={"holds": "bool"}, outputs={"y": "bool"}, namespace="internal")
def convergence_check(sd: Builder, holds: Variable, solver: str, reason: str) -> Variable:
    """`holds`, or a `ConvergenceError` if any of it is false. Use the result, or the check is not run."""
    # A GPU raises only after the run, so a loop must see the false too.
    return holds & (zeros_if_all(sd, holds, f"{solver} {NOT_CONVERGED}: {reason}") == 0)


def goes_on(sd: Builder, solver: str, unfinished: Variable, needs: Mapping[str, Variable]) -> Variable:
    """A loop's condition. While it is `unfinished`, each of `needs` must hold, and its key says why it did not."""
    for reason, holds in needs.items():
        unfinished = unfinished & core(sd).ops.convergence_check(~unfinished | holds, solver, reason, name=solver)
    return unfinished
