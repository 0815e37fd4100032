"""L-BFGS. An iteration is graph ops like any other update, with copies of the loss and its gradient in a loop."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from anydiff.ir import ArgumentError, Builder, DTypeError, Shape, Variable, core, dtypes, shapes
from anydiff.ir.node import free_variables, upstream
from anydiff.ir.variable import describe, frame_of
from anydiff.training.line_search import Point, strong_wolfe
from anydiff.training.step_state import StepState
from anydiff.training.updater import Change, Moments, Rate, Updater, for_groups
from anydiff.transforms.derivatives import loss_gradients
from anydiff.transforms.substitution import substitute

_SCRAMBLER = np.uint32(2654435761)  # of multiplicative hashing: near 2 ** 32 over the golden ratio
_HISTORIES = ("steps", "changes")
_REFUSED = ("decoupled_weight_decay", "l1", "clip_value", "clip_norm", "accumulate")


@dataclass(frozen=True, repr=False)
class LBFGS(Updater):
    """Limited-memory BFGS (Liu and Nocedal, 1989) with a strong Wolfe line search. A call of the step is one iteration.

    It keeps the last `history` steps. The search first tries `learning_rate` times the quasi-Newton step, and evaluates
    the loss at most `max_evaluations` times. If none of those is lower, the weights stay and the history is forgotten.
    `weight_decay` adds `weight_decay / 2 * weight ** 2` to what is minimised.
    """

    learning_rate: Rate = 1.0
    _: KW_ONLY
    history: int = 10
    max_evaluations: int = 25

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("history", "max_evaluations"):
            shapes.as_ints([getattr(self, name)], 1, name)
        for field in dataclasses.fields(self):
            if field.name in _REFUSED and getattr(self, field.name) != field.default:
                raise ArgumentError(f"LBFGS takes no {field.name}: its search needs a whole loss and its true gradient")
        for name in {name for _, settings in self.groups for name, _ in settings} - {"weight_decay"}:
            raise ArgumentError(f"LBFGS moves all weights together, so a group can set only weight_decay, not {name}")

    @property
    def moments(self) -> tuple[str, ...]:
        """The last steps, and the gradient's change in each; and where the last search ended, with its gradient."""
        return *_HISTORIES, "position", "gradient"

    @property
    def scalars(self) -> tuple[str, ...]:
        """The loss there, a checksum of the data that gave it, and whether that search found a lower one."""
        return "loss", "checksum", "has_moved"

    def moment_shape(self, name: str, shape: Shape) -> Shape:
        return (self.history, *shape) if name in _HISTORIES else shape

    def change(self, sd: Builder, weight: Variable, gradient: Variable, moments: Moments, rate: Variable) -> Change:
        raise ArgumentError("LBFGS moves all weights together, so it has no change for one alone")


class _Flat:
    """All the weights as one vector."""

    def __init__(self, sd: Builder, weights: Sequence[Variable]) -> None:
        self._sd, self._weights = sd, weights

    def joined(self, parts: Sequence[Variable], lead: Shape = ()) -> Variable:
        return self._sd.concat([p.reshape((*lead, w.size)) for p, w in zip(parts, self._weights, strict=True)], -1)

    def parts(self, joined: Variable) -> list[Variable]:
        ends = list(itertools.accumulate(weight.size for weight in self._weights))
        return [
            self._sd.as_variable(part.reshape((*joined.shape[:-1], *weight.shape)), weight.dtype)
            for part, weight in zip(self._sd.split(joined, ends[:-1], -1), self._weights, strict=True)
        ]


def _wide(x: Variable) -> Variable:
    return x.graph.as_variable(x, dtypes.float64)


def _dot(a: Variable, b: Variable) -> Variable:
    """In float64, where the squares of float32 neither overflow nor vanish."""
    return (_wide(a) * _wide(b)).sum(-1)


def _checksum(sd: Builder, leaves: Sequence[Variable]) -> Variable:
    """A sum of the feeds' and stored values' elements, each with a pseudo-random factor."""
    total = sd.as_variable(0, dtypes.float64)
    for number, leaf in enumerate((leaf for leaf in leaves if frame_of(leaf) is not None), 1):
        places = core(sd).ops.iota(leaf.shape).astype("uint32") + np.uint32(number * int(_SCRAMBLER) % 2**32)
        values = _wide(leaf)
        total += (sd.where(sd.math.isfinite(values), values, 0.5) * (places * places * _SCRAMBLER)).sum()
    return sd.where(sd.math.isfinite(total), total, 0)


def _direction(sd: Builder, gradient: Variable, steps: Variable, changes: Variable) -> tuple[Variable, Variable]:
    """The two-loop recursion, and whether there was a history to use. The newest pair is the last."""
    curvatures = _dot(steps, changes)
    inverses = sd.where(curvatures > 0, 1 / curvatures, 0)  # so the rows that are still zeros do nothing

    def back(q: Variable, pair: tuple[Variable, ...]) -> tuple[Variable, Variable]:
        step, change, inverse = pair
        share = inverse * _dot(step, q)
        return q - share * change, share

    def forth(r: Variable, pair: tuple[Variable, ...]) -> tuple[Variable, None]:
        step, change, inverse, share = pair
        return r + (share - inverse * _dot(change, r)) * step, None

    q, shares = sd.scan(back, -_wide(gradient), (steps, changes, inverses), reverse=True)
    has_history = curvatures[-1] > 0
    scale = sd.where(has_history, curvatures[-1] / _dot(changes[-1], changes[-1]), 1)
    return sd.scan(forth, scale * q, (steps, changes, inverses, shares))[0], has_history


def iterate(
    step: StepState, losses: list[Variable], starts: Mapping[Variable, Variable], rate: Variable
) -> tuple[dict[Variable, Variable], list[Variable]]:
    """The new weights and moments, and the gradient that the iteration began with."""
    sd, updater, weights = step.sd, step.updater, list(starts)
    assert isinstance(updater, LBFGS)
    for weight in weights:
        if dtypes.is_narrow(weight.dtype):
            raise DTypeError(f"LBFGS needs float32 or float64 weights, not {describe(weight)}")
    if not any(weight.size for weight in weights):
        return {}, []
    flat, kept = _Flat(sd, weights), [step.moments[weight] for weight in weights]
    decays = {weight: for_groups(updater, step.groups[weight]).weight_decay for weight in weights}
    penalties = [decay / 2 * sd.math.square(_wide(weight)).sum() for weight, decay in decays.items() if decay]
    loss = sd.stack([_wide(term).sum() for term in losses + penalties]).sum()
    epsilon = max(float(np.finfo(v.dtype).eps) for v in (*weights, *losses))

    def evaluate(position: Variable) -> tuple[Variable, Variable]:
        values = flat.parts(position)
        (there,) = substitute(sd, [loss], dict(zip(weights, values, strict=True)))
        return there, flat.joined(loss_gradients(sd, [there], values)[0])

    # The last search has left the gradient here, unless the weights, the data or the draws have changed since. The loss
    # shows changes that the checksum's rounding hides. It comes from other kernels than the search's, so it may differ.
    x, leaves = flat.joined(list(starts.values())), set(free_variables([loss], upstream([loss])))
    checksum = _checksum(sd, sorted(leaves - {*weights, core(sd).run_key}, key=lambda leaf: leaf.name))
    position, old_gradient = (flat.joined([own[name] for own in kept]) for name in ("position", "gradient"))
    old_loss, old_checksum, had_moved = (sd.stack([own[name] for own in kept]) for name in updater.scalars)
    is_alike = (had_moved > 0) & (old_checksum == checksum) & (abs(old_loss - loss) <= epsilon**0.5 * abs(loss))
    is_known = is_alike.all() & (x == position).all() & (core(sd).run_key not in leaves)
    level, gradient = sd.if_cond(is_known, lambda: (old_loss[0], old_gradient), lambda: evaluate(x))

    steps, changes = (flat.joined([own[name] for own in kept], (updater.history,)) for name in _HISTORIES)
    direction, has_history = _direction(sd, gradient, steps, changes)
    start = Point(sd.as_variable(0, dtypes.float64), level, _dot(gradient, direction))
    first_length = rate * sd.where(has_history, 1, sd.math.minimum(1 / abs(direction).sum(), 1))

    def at(length: Variable) -> Variable:
        return flat.joined(flat.parts(x + length * direction))  # each weight is rounded to its own dtype

    def trial(length: Variable) -> tuple[Point, Variable]:
        there, slopes = evaluate(at(length))
        return Point(length, there, _dot(slopes, direction)), slopes

    resolution = epsilon * abs(level / start.slope)
    end, end_gradient = strong_wolfe(sd, trial, start, gradient, first_length, resolution, updater.max_evaluations)

    has_moved = end.length > 0
    new_x = sd.where(has_moved, at(end.length), x)
    taken, change = new_x - x, end_gradient - gradient
    # Only a pair of positive curvature keeps the estimate of the Hessian positive definite.
    is_convex = _dot(taken, change) > epsilon * abs(_dot(taken, gradient))
    new = {"position": new_x, "gradient": end_gradient}
    for name, rows, row in zip(_HISTORIES, (steps, changes), (taken, change), strict=True):
        new[name] = sd.where(is_convex, sd.concat([rows[1:], row[None]]), sd.where(has_moved | (rate == 0), rows, 0))
    stored = dict(zip(weights, flat.parts(new_x), strict=True))
    for name, value in new.items():
        stored.update(zip((own[name] for own in kept), flat.parts(value), strict=True))
    for own in kept:
        stored |= {own["loss"]: end.loss, own["checksum"]: checksum, own["has_moved"]: _wide(has_moved)}
    return stored, [gradient]
