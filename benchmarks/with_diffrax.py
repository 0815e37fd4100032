"""JAX, with the integrators of the `diffrax` package."""

from __future__ import annotations

from collections.abc import Callable

import diffrax
from jax import Array

from benchmarks.adapter import ODE_ATOL, ODE_MAX_STEPS, ODE_RTOL, Adapter
from benchmarks.problems import Job, Problem
from benchmarks.with_jax import JaxAdapter, JaxEvaluator

_ADJOINTS = {
    "checkpoints": diffrax.RecursiveCheckpointAdjoint(ODE_MAX_STEPS),  # one for each step, so it repeats no work
    "backsolve": diffrax.BacksolveAdjoint(),
}


class DiffraxAdapter(JaxAdapter):
    def odeint(self, velocity: Callable[[Adapter, Array], Array], start: Array, times: Array) -> Array:
        return diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, weights: velocity(self.with_weights(weights), y)),
            diffrax.Dopri5(),
            t0=times[0],
            t1=times[-1],
            dt0=None,
            y0=start,
            args=self.weights,
            saveat=diffrax.SaveAt(ts=times),
            stepsize_controller=diffrax.PIDController(ODE_RTOL, ODE_ATOL),
            adjoint=_ADJOINTS[self.form],
            max_steps=ODE_MAX_STEPS,
        ).ys


def job(problem: Problem, framework: str, form: str) -> Job:
    return JaxEvaluator(problem, DiffraxAdapter, form)
