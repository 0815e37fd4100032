"""Derivatives of `ops.convergence`."""

from __future__ import annotations

from anydiff.ir import no_derivative
from anydiff.ops import convergence as ops

no_derivative(ops.convergence_check)
