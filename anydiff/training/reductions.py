"""Telling whether a loss is a sum or a mean over examples, which decides how the ranks' losses add up."""

from __future__ import annotations

import itertools
import math

import numpy as np

from anydiff._running import Runner, program_for, sizes_needed
from anydiff.ir import ArgumentError, Variable, dtypes
from anydiff.training.batches import Batch, Columns
from anydiff.training.step import TrainStep, total

_DRAWS = (16, 64, 256)  # a random loss is drawn until its mean is clear
_STANDARD_ERRORS = 4
_CLEAR = 0.1  # the doubt at which to stop, as a share of the loss


def which_are_sums(step: TrainStep, batch: Batch, reduction: str | None) -> list[bool]:
    """A loss that sees no example, such as a penalty on weights, counts once in all, as a mean does."""
    return [
        _sees_examples(loss) and (reduction == "sum" if reduction else _doubles(step, loss, batch))
        for loss in step._losses
    ]


def _sees_examples(loss: Variable) -> bool:
    program, leaves = program_for([loss], training=True)
    return bool(sizes_needed(program)) or any(v._array is None and v is not loss.graph._run_key for v in leaves)


def _doubles(step: TrainStep, loss: Variable, batch: Batch) -> bool:
    """Whether the loss doubles when every example is given twice. A mean stays as it is."""
    keys, columns = itertools.count(), Columns(step._sd, batch.arrays, "the data", ())
    runner = Runner(step._sd, [loss], training=False, eager=False, next_key=lambda: next(keys))
    both = [columns.take(np.tile(np.arange(columns.count), times)) for times in (1, 2)]
    rounding = 1e-2 if dtypes.is_narrow(loss.dtype) else 1e-5
    is_random = any(leaf is step._sd._run_key for leaf in program_for([loss], training=False)[1])
    draws: list[list[float]] = []
    for count in _DRAWS if is_random else [2]:
        draws += [[total(runner(feeds)[0]) for feeds in both] for _ in range(count - len(draws))]
        if not np.isfinite(draws).all():
            return False  # the step will say why
        (once, twice), errors = np.mean(draws, 0), np.std(draws, 0, ddof=1) / math.sqrt(count)
        doubts = {n: _STANDARD_ERRORS * math.hypot(n * errors[0], errors[1]) + rounding * n * abs(once) for n in (1, 2)}
        if doubts[2] <= _CLEAR * abs(once):
            break
    fits = [n for n, doubt in doubts.items() if abs(twice - n * once) <= doubt]
    if len(fits) != 1:
        fault = "too near 0 on the first batch to tell a mean from a sum" if fits else "neither a mean nor a sum"
        raise ArgumentError(
            f'the loss "{loss.name}" is {fault} over examples, so ranks cannot be weighed; '
            'make each part a loss variable of its own, or pass reduction="mean" or "sum"'
        )
    return fits == [2]
