"""Derivatives of `ops.random`."""

from __future__ import annotations

from anydiff.ir import derived_from_body, no_derivative
from anydiff.ops import random as ops

no_derivative(ops.random_bits, ops.bernoulli, ops.binomial, ops.categorical)
derived_from_body(ops.normal, ops.uniform, ops.log_normal, ops.exponential, ops.truncated_normal, ops.dropout)
