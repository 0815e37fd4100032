"""JAX, with the forward Laplacian of the `folx` package."""

from __future__ import annotations

import folx
import jax
from jax import Array

from benchmarks.adapter import Function
from benchmarks.problems import Job, Problem
from benchmarks.with_jax import JaxAdapter, JaxTrainer


class FolxAdapter(JaxAdapter):
    def laplacian(self, f: Function, points: Array) -> Array:
        # Its sparse Jacobians are left off, since the first dense layer fills them.
        return jax.vmap(folx.forward_laplacian(f))(points).laplacian


def job(problem: Problem, framework: str, form: str) -> Job:
    return JaxTrainer(problem, FolxAdapter)
