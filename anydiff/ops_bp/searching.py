"""Derivatives of `ops.searching`."""

from __future__ import annotations

from anydiff.ir import derived_from_body, no_derivative
from anydiff.ops import searching as ops

no_derivative(ops.searchsorted)
derived_from_body(ops.interp)
