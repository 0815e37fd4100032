"""Bringing what an older format version held up to date."""

from __future__ import annotations

from collections.abc import Mapping

from anydiff.ir import Variable
from anydiff.ir.types import TensorType
from anydiff.runtime.graph import BaseGraph


def add_moments_of_version_2(
    sd: BaseGraph, prefix: str, moments: dict[str, Variable], kept: Mapping[str, TensorType], updates: int
) -> None:
    """Version 1 used the step's count of `updates` for each weight. A master of zeros is taken from its weight."""
    for name, value in [("count", updates), ("master", 0)]:
        if name in kept:
            full_name = f"{prefix}/{name}"
            while full_name in sd:
                full_name += "_"
            moments[name] = sd.state(full_name, value, shape=kept[name].shape, dtype=kept[name].dtype)
