"""Derivatives of `ops.layers`."""

from __future__ import annotations

from anydiff.ir import derived_from_body
from anydiff.ops import layers as ops

derived_from_body(ops.bias_add, ops.embedding, ops.renormed_rows, ops.largest_singular_value)
