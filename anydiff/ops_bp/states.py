"""Derivatives of `ops.states`."""

from __future__ import annotations

from anydiff.ir import derived_from_body
from anydiff.ops import states as ops

derived_from_body(ops.with_update)
