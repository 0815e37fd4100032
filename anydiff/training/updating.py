"""The graph of what a step stores: from gradients, through clipping and the updater, to new values."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from anydiff.ir import Builder, Variable, core, dtypes
from anydiff.ir.node import upstream
from anydiff.schedules.base import Schedule, rate_in_graph
from anydiff.training import finiteness
from anydiff.training.accumulating import Accumulation, Values
from anydiff.training.lbfgs import LBFGS, iterate
from anydiff.training.renorming import renormed_tables
from anydiff.training.state_updates import add_updates
from anydiff.training.step_state import StepState
from anydiff.training.terms import Analysis, Terms, added, analyse, is_empty
from anydiff.training.updater import accumulator_names, apply_update, for_groups
from anydiff.transforms.derivatives import loss_gradients, warn_of_unreached
from anydiff.transforms.substitution import substitute

_CLIP_EPSILON = 1e-6  # as in PyTorch
_FIRST_UPDATER_STREAM = 2**62


class Update(NamedTuple):
    stored: Values  # each stored value's next one
    is_finite: Variable  # if it holds, all of those are
    watched: dict[Variable, str]  # what must be finite, and what to call it
    losses: list[Variable]  # the step's, with 0 for a mean of nothing
    weight: Variable  # of the batch in a mean of losses, or NaN for its number of examples


def build_update(step: StepState, *, is_exact: bool) -> Update:
    """Unless `is_exact`, `is_finite` is cheaper to find, and is also false if a gradient is merely huge."""
    sd = step.sd
    with core(sd).unlisted():
        weights = [weight for weight in step.moments if weight.kind == "variable"]  # some may be frozen by now
        analysis = analyse(sd, step.losses, step.moments)
        terms = analysis.terms(step.losses)
        losses = [_without_empty_means(sd, loss, analysis.terms([loss])) for loss in step.losses]
        is_empty_function = analysis.emptiness(terms) if terms.summed is None else None
        losses = [_unless(sd, is_empty_function, 0, loss) for loss in losses]
        is_idle = _either([_is_idle(terms), is_empty_function, analysis.idleness()])
        states: Values = {}
        add_updates(sd, upstream(step.losses + step.outputs), states)
        objective = _to_differentiate(sd, step.losses, terms)
        others = [weight for weight in weights if weight not in step.gradients]
        found, unreached = loss_gradients(sd, objective, others)
        warn_of_unreached(unreached)
        by_weight = step.gradients | dict(zip(others, found, strict=True))
        own = {weight: sd.as_variable(by_weight[weight], dtypes.widened(weight.dtype)) for weight in weights}
        gradients, accumulated, waits = _accumulated(step, own, analysis, terms, is_idle)
        starts = renormed_tables(sd, step.losses + step.outputs, weights)
        if isinstance(step.updater, LBFGS):
            rate = _rate(step, step.rate, step.updater.learning_rate)
            updated, used = iterate(step, objective, {w: starts.get(w, w) for w in weights}, rate)
            checked, scales = [_unless(sd, is_idle, 0, gradient) for gradient in used], list[finiteness.Scale]()
        else:
            with _own_streams(sd):
                updated, scales = _updated(step, gradients, starts)
            checked = list(gradients.values())
        waiting = {weight: _unless(sd, is_idle, weight, start) for weight, start in starts.items()}
        new = {v: _unless(sd, waits, waiting.get(v, v), value) for v, value in updated.items()} | accumulated
        new |= {state: _unless(sd, is_idle, state, value) for state, value in states.items()}
        new[step.count] = step.count + 1
        targets = [target for target in step.updates if target.kind != "constant"]
        values = substitute(sd, [step.updates[target] for target in targets], new)
        new |= {t: _unless(sd, is_idle, new.get(t, t), value) for t, value in zip(targets, values, strict=True)}

        watched = {loss: f'the loss "{mine.name}"' for loss, mine in zip(losses, step.losses, strict=True)}
        watched |= {gradient: f'the gradient of "{weight.name}"' for weight, gradient in gradients.items()}
        floats = {stored: value for stored, value in new.items() if dtypes.is_float(stored.dtype)}
        watched |= {value: f'the next value of "{stored.name}"' for stored, value in floats.items()}
        if is_exact:
            is_finite = finiteness.are_finite(sd, [*losses, *checked], floats)
        else:
            unbounded = {*states, *targets, *(weight for weight in weights if dtypes.is_narrow(weight.dtype))}
            is_finite = finiteness.are_finite(sd, losses, {s: v for s, v in floats.items() if s in unbounded})
            is_finite &= finiteness.are_moderate(sd, scales)
        weight = sd.as_variable(terms.means[0].divisor if len(terms.means) == 1 else math.nan, dtypes.float64)
        return Update(new, is_finite, watched, losses, _unless(sd, is_idle, 0, weight))


def _unless(sd: Builder, condition: Variable | None, kept: Variable | int, value: Variable) -> Variable:
    return value if condition is None else sd.where(condition, kept, value)


def _either(flags: list[Variable | None]) -> Variable | None:
    present = [flag for flag in flags if flag is not None]
    return functools.reduce(operator.or_, present) if present else None


def _is_idle(terms: Terms) -> Variable | None:
    """Whether the batch counts for nothing, as when all of its labels are ignored. None if it cannot."""
    if not terms.means or not all(mean.counts for mean in terms.means):
        return None
    is_only_means = terms.summed is None and terms.function is None
    return functools.reduce(operator.and_, map(is_empty, terms.means)) if is_only_means else None


def _safe_terms(sd: Builder, terms: Terms) -> list[Variable]:
    means = [sd.where(is_empty(mean), 0, mean.term) if mean.counts else mean.term for mean in terms.means]
    return means + [term for term in (terms.summed, terms.function, terms.fixed) if term is not None]


def _to_differentiate(sd: Builder, losses: list[Variable], terms: Terms) -> list[Variable]:
    """A lone mean needs no guard, since nothing is stored when it is empty."""
    needs_guards = any(mean.counts for mean in terms.means) and (len(terms.means) > 1 or _is_idle(terms) is None)
    return _safe_terms(sd, terms) if needs_guards else losses


def _without_empty_means(sd: Builder, loss: Variable, terms: Terms) -> Variable:
    emptied = [is_empty(mean) for mean in terms.means if mean.counts]
    if not emptied:
        return loss
    rest = sd.as_variable(added(_safe_terms(sd, terms)) / loss.size, loss.dtype)  # type: ignore[operator]
    return sd.where(functools.reduce(operator.or_, emptied), rest, loss)


def _accumulated(
    step: StepState, own: Values, analysis: Analysis, terms: Terms, is_idle: Variable | None
) -> tuple[Values, Values, Variable | None]:
    """The gradients to apply, the new values of what accumulates them, and whether no update is due."""
    sd, calls = step.sd, step.updater.accumulate
    if calls == 1:
        return {weight: _unless(sd, is_idle, 0, gradient) for weight, gradient in own.items()}, {}, is_idle
    waits = is_early = (step.count + 1) % calls != 0
    if step.totals is None:
        totals = {weight: step.moments[weight]["accumulated"] for weight in own}
        stored = {total: total + _unless(sd, is_idle, 0, own[weight]) for weight, total in totals.items()}
        gradients = {weight: stored[total] / calls for weight, total in totals.items()}
    else:
        accumulation = Accumulation(sd, analysis, terms, calls)
        names = accumulator_names(accumulation.accumulators)
        accumulators = {weight: [step.moments[weight][name] for name in names] for weight in own}
        gradients, stored, whole = accumulation.gradients(accumulators, step.totals, step.gradients)
        if _is_idle(terms) is not None:
            waits |= functools.reduce(operator.and_, (total == 0 for total in whole.values()))
        if (is_empty_so_far := analysis.emptiness(terms, whole)) is not None and terms.summed is None:
            gradients = {weight: sd.where(is_empty_so_far, 0, gradient) for weight, gradient in gradients.items()}
            waits |= is_empty_so_far
    return gradients, {state: sd.where(is_early, value, 0) for state, value in stored.items()}, waits


@contextmanager
def _own_streams(sd: Builder) -> Iterator[None]:
    """An updater's random numbers must be the same each time that its step is built, as it is after a load."""
    frame = core(sd).frame
    streams, frame.streams = frame.streams, _FIRST_UPDATER_STREAM
    try:
        yield
    finally:
        frame.streams = streams


def _rate(step: StepState, base: Variable, schedule: object) -> Variable:
    if not isinstance(schedule, Schedule):
        return base
    calls = step.updater.accumulate
    return rate_in_graph(schedule, step.sd, base, (step.count // calls if calls > 1 else step.count).astype("float64"))


def _updated(step: StepState, gradients: Values, starts: Values) -> tuple[Values, list[finiteness.Scale]]:
    sd = step.sd
    updaters = {weight: for_groups(step.updater, step.groups[weight]) for weight in gradients}
    clipped = {
        weight: gradients[weight]
        if u.clip_value is None
        else sd.math.clip(gradients[weight], -u.clip_value, u.clip_value)
        for weight, u in updaters.items()
    }
    if step.updater.clip_norm is not None and clipped:
        clipped = _within_norm(sd, clipped, step.updater.clip_norm)
    new, scales, rates = Values(), [], dict[tuple[Variable, object], Variable]()
    for weight, updater in updaters.items():
        own = [step.group_rates[group] for group in step.groups[weight] if group in step.group_rates]
        base, schedule, old = (own or [step.rate])[-1], updater.learning_rate, step.moments[weight]
        if (base, schedule) not in rates:
            rates[base, schedule] = _rate(step, base, schedule)
        with core(sd).setting(serving=weight):
            start = starts.get(weight, weight)
            wide = sd.as_variable(start, gradients[weight].dtype)
            if "master" in old:  # it is out of date if something else has changed the weight
                wide = sd.where(old["master"].astype(weight.dtype) == start, old["master"], wide)
            value, moments = apply_update(updater, sd, wide, clipped[weight], old, rates[base, schedule])
            new[weight] = sd.as_variable(value, weight.dtype)
        new.update((old[name], moment) for name, moment in (moments | {"master": value}).items() if name in old)
        scales.append(finiteness.Scale(updater, wide, gradients[weight], rates[base, schedule]))
    return new, scales


def _within_norm(sd: Builder, gradients: Values, limit: float) -> Values:
    # In float64, since the squares of the very gradients that need clipping can overflow float32.
    squares = (sd.math.square(gradient.astype("float64")).sum() for gradient in gradients.values())
    factor = sd.math.minimum(limit / (sd.math.sqrt(functools.reduce(operator.add, squares)) + _CLIP_EPSILON), 1)
    return {weight: gradient * factor.astype(gradient.dtype) for weight, gradient in gradients.items()}
