"""A training step: forward, backward and update as one call."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np

from anydiff.executors.interpreter import NDArray
from anydiff.executors.profiling import Profile
from anydiff.ir import ArgumentError, DType, DTypeError, Variable, core, dtypes, shapes
from anydiff.ir.names import matching, no_match
from anydiff.ir.variable import describe, has_value
from anydiff.ops.conversion import with_shape
from anydiff.runtime.graph import BaseGraph
from anydiff.runtime.graph_core import StepExport, flattened
from anydiff.runtime.memory import checked_limit
from anydiff.runtime.running import Results
from anydiff.runtime.storage import require_stored
from anydiff.schedules.base import Schedule, base_rate, rate_after
from anydiff.support.errors import Error, GradientError
from anydiff.support.files import PathLike
from anydiff.training.accumulating import Accumulation
from anydiff.training.lbfgs import LBFGS
from anydiff.training.runners import Runners
from anydiff.training.step_state import Cursor, StepState
from anydiff.training.terms import analyse
from anydiff.training.updater import Moments, Updater, for_groups, group_rates, kept_states
from anydiff.training.updating import build_update
from anydiff.transforms.derivatives import float_variable


class StepResults(Results):
    """A step's loss and outputs by name. `.loss` is the sum of the loss's elements, before the update."""

    loss: float


class TrainStep:
    """What `sd.train_step` returns. Call it with feeds to take one step."""

    def __init__(self, state: StepState) -> None:
        self._state = state
        self._built: Runners | None = None

    @property
    def name(self) -> str:
        return self._state.name

    @property
    def updater(self) -> Updater:
        return self._state.updater

    def __call__(self, feeds: Any = None, *, on_device: bool = False) -> StepResults:
        """Take one step. If the loss, a gradient or a new value is not finite, it stores nothing and raises."""
        arrays = self._runners()(feeds, on_device)
        results = StepResults(zip([v.name for v in self._state.losses + self._state.outputs], arrays, strict=True))
        results.loss = sum(map(total, arrays[: len(self._state.losses)]))
        return results

    @property
    def count(self) -> int:
        """How many times it has been called."""
        return int(require_stored(self._state.count))

    @property
    def epoch(self) -> int:
        """How many epochs `fit` has finished with it."""
        return self._state.place.epoch

    @property
    def learning_rate(self) -> float:
        """The rate, or a schedule's base. Assign to it to change all groups' in proportion, without compiling again."""
        return float(self._state.rate.value)

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        shapes.require_range(rate, "learning_rate", 0, np.finfo(float).max)
        declared, own = base_rate(self.updater.learning_rate), group_rates(self.updater)
        scaled = {state: own[group] * (rate / declared) for group, state in self._state.group_rates.items() if declared}
        core(self._state.sd).values.write({self._state.rate: rate, **scaled})

    @property
    def scheduled_rate(self) -> float:
        """The rate of the next update, outside any group."""
        schedule = self.updater.learning_rate
        if not isinstance(schedule, Schedule):
            return self.learning_rate
        return rate_after(schedule, self.learning_rate, self.count // self.updater.accumulate)

    def explain(self, feeds: Any = None) -> str:
        """The kernels, buffers and memory for the shapes of `feeds`, or for those of the latest call."""
        return self._runners().current()[0].explain(feeds)

    def profile(self, feeds: Any = None, repeats: int = 10) -> Profile:
        """The time that each kernel takes. No stored value is changed."""
        return self._runners().current()[0].profile(feeds, repeats)

    def to_onnx(
        self,
        path: PathLike | None = None,
        opset: int | None = None,
        *,
        external_data: bool | None = None,
        start: PathLike | None = None,
    ) -> Any:
        """The whole step as a `ModelProto`, also written to `path` if one is given.

        Each stored value `N` that it changes is an input, with its present value as initializer, and has an
        output `N.next` to feed back. The step's own results come first. The last output, `<name>/skipped`, is true
        if something was not finite, and then each `N.next` is the old value.

        Some runtimes take no feed for an initializer. With `start`, the present values go to a second model at that
        path instead, which has no inputs and an output for each `N`.
        """
        state, sd = self._state, self._state.sd
        with core(sd).unlisted():
            update = build_update(state, is_exact=True)
            names = [variable.name for variable in state.losses + state.outputs]
            results = dict(zip(names, update.losses + state.outputs, strict=True))
            stored = {old: sd.where(update.is_finite, new, old) for old, new in update.stored.items()}
            export = StepExport(self.name, results, stored, ~update.is_finite, state.key_base, state.count, start)
            return core(sd).files.export_step(export, path, opset, external_data)

    def _runners(self) -> Runners:
        if self._built is None or self._built.revision != self._state.revision():
            if not self._state.updates and all(weight.kind != "variable" for weight in self._state.moments):
                raise ArgumentError(f'there is nothing to train: the weights of "{self.name}" are frozen or merged')
            self._built = Runners(self._state)
        return self._built

    def __deepcopy__(self, memo: dict[int, Any]) -> TrainStep:
        return _step_of(deepcopy(self._state.sd, memo), self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _step_of, (self._state.sd, self.name)

    def __repr__(self) -> str:
        return f'<step "{self.name}" of {len(self._state.moments)} weights, {self.updater}>'


def state_of(step: TrainStep) -> StepState:
    return step._state


def steps_of(sd: BaseGraph) -> dict[str, TrainStep]:
    return core(sd).steps


def _step_of(sd: BaseGraph, name: str) -> TrainStep:
    return steps_of(sd)[name]


def add_step(
    sd: BaseGraph,
    loss: Any,
    updater: Updater,
    wrt: Any,
    outputs: Any,
    updates: Mapping[Any, Any],
    name: str | None,
    gradients: Any = None,
    memory_limit: Any = None,
) -> TrainStep:
    with core(sd).transaction():
        try:
            step = TrainStep(_new_state(sd, loss, updater, wrt, outputs, updates, name, gradients, memory_limit))
            step._runners().current()  # so that a missing or wrong derivative is reported here, and leaves nothing
        except GradientError:
            raise  # it names the rule at fault
        except Error as error:
            raise core(sd).located(error, "train_step", name or None, {"loss": loss}) from None
        steps_of(sd)[step.name] = step
        return step


def _new_state(
    sd: BaseGraph,
    loss: Any,
    updater: Updater,
    wrt: Any,
    outputs: Any,
    updates: Mapping[Any, Any],
    name: str | None,
    gradients: Any = None,
    memory_limit: Any = None,
) -> StepState:
    if not isinstance(updater, Updater):
        raise ArgumentError(f"updater must be an updater such as ad.Adam(1e-3), not {updater!r:.60}")
    shapes.require_mapping(updates, "updates")
    name = free_name(sd, "step") if name is None else name
    if core(sd).names.scoped(name) in core(sd).steps:
        raise ArgumentError(f'there is already a step named "{name}"; it is sd.steps["{core(sd).names.scoped(name)}"]')
    losses = [float_variable(sd, variable, "the loss") for variable in core(sd).resolve_all(loss)]
    if not losses:
        raise ArgumentError("loss is empty")
    given = _checked_gradients(sd, {} if gradients is None else gradients, updater)
    groups = _groups_of(sd, updater, weights_of(sd, losses + list(given) * (wrt is None), wrt))
    for weight in given.keys() - groups.keys():
        raise ArgumentError(f'gradients holds "{weight.name}", which wrt leaves out')

    accumulators = totals = 0
    if updater.accumulate > 1:
        with core(sd).unlisted():
            analysis = analyse(sd, losses, groups)
            accumulation = Accumulation(sd, analysis, analysis.terms(losses), updater.accumulate)
        if given and not accumulation.is_one_term:
            raise ArgumentError(
                "accumulated calls combine your gradients as they would the loss's, so the loss must be one mean or "
                "one sum over the examples"
            )
        accumulators, totals = accumulation.accumulators, accumulation.totals

    def state(suffix: str, value: Any, shape: Any, dtype: DType) -> Variable:
        with core(sd).setting(reusing=False):
            return sd.state(f"{name}/{suffix}", value, shape=shape, dtype=dtype)

    def moments(weight: Variable) -> Moments:
        kept = kept_states(for_groups(updater, groups[weight]), weight, accumulators)
        own = _master_of(sd, weight)
        return {
            key: own[key] if key in own else state(f"{weight.name}/{key}", 0, shape, dtype)
            for key, (dtype, shape) in kept.items()
        }

    return StepState(
        sd,
        core(sd).names.scoped(name),
        updater,
        losses,
        core(sd).resolve_all(() if outputs is None else outputs),
        {weight: moments(weight) for weight in groups},
        groups,
        dict(_checked_update(sd, target, new) for target, new in updates.items()),
        state("count", 0, (), dtypes.int64),
        state("learning_rate", base_rate(updater.learning_rate), (), dtypes.float64),
        {n: state(f"learning_rate/{n}", rate, (), dtypes.float64) for n, rate in group_rates(updater).items()},
        state("totals", 0, (totals,), dtypes.float64) if totals else None,
        Cursor(),
        given,
        checked_limit(memory_limit),
    )


def _checked_gradients(sd: BaseGraph, gradients: Any, updater: Updater) -> dict[Variable, Variable]:
    shapes.require_mapping(gradients, "gradients")
    if gradients and isinstance(updater, LBFGS):
        raise ArgumentError("LBFGS takes no gradients of yours, since its line search needs those of the loss itself")
    given = {}
    for key, value in gradients.items():
        weight = core(sd).resolve(key)
        if weight.kind != "variable":
            raise ArgumentError(f'gradients holds the {weight.kind} "{weight.name}", but only an sd.var can be trained')
        gradient = sd.as_variable(
            core(sd).resolve(value) if isinstance(value, str) else value, dtypes.widened(weight.dtype)
        )
        given[weight] = with_shape(sd, gradient, weight.shape, f'the gradient of "{weight.name}"')
    return given


def _master_of(sd: BaseGraph, weight: Variable) -> Moments:
    """An earlier step's. With one each, a step would drop the small updates that another has gathered."""
    earlier = (step._state.moments.get(weight, {}) for step in steps_of(sd).values())
    return next(({"master": own["master"]} for own in earlier if "master" in own), {})


def total(loss: NDArray) -> float:
    return float(loss.sum(dtype=np.float64) if loss.shape else loss)


def free_name(sd: BaseGraph, stem: str) -> str:
    candidates = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(1)))
    return next(name for name in candidates if core(sd).names.scoped(f"{name}/count") not in sd)


def weights_of(sd: BaseGraph, losses: list[Variable], wrt: Any) -> list[Variable]:
    reached = sd.variables("variable", upstream_of=losses)
    if wrt is None:
        weights = reached
    else:
        weights = list(dict.fromkeys(weight for item in flattened([wrt]) for weight in _meant(sd, item, reached)))
    if not weights:
        raise ArgumentError(
            "there is nothing to train: " + ("no sd.var reaches the loss" if wrt is None else "wrt is empty")
        )
    for weight in weights:
        if weight.kind != "variable":
            raise ArgumentError(f'wrt holds the {weight.kind} "{weight.name}", but only an sd.var can be trained')
    return weights


def _meant(sd: BaseGraph, item: Any, reached: list[Variable]) -> list[Variable]:
    """A scope or a pattern leaves out the weights that are frozen, or that the loss does not depend on."""
    if not isinstance(item, str) or (item in sd and has_value(sd[item])):
        return [core(sd).resolve(item)]
    if found := matching(item, reached) or ([sd[item]] if item in sd else []):
        return found
    raise no_match(item, "trainable variable that reaches the loss", reached)


def _groups_of(sd: BaseGraph, updater: Updater, weights: list[Variable]) -> dict[Variable, tuple[int, ...]]:
    found: dict[Variable, list[int]] = {weight: [] for weight in weights}
    stored = list(filter(has_value, core(sd).names)) if updater.groups else []
    for number, (names, _) in enumerate(updater.groups):
        for name in names:
            members = matching(name, stored)
            if not members:
                raise ArgumentError(f'groups names "{name}", which is neither a weight nor a scope, and matches none')
            for member in members:
                found.get(member, []).append(number)
    return {weight: tuple(dict.fromkeys(numbers)) for weight, numbers in found.items()}


def _checked_update(sd: BaseGraph, target: Any, new: Any) -> tuple[Variable, Variable]:
    state = core(sd).resolve(target)
    if state.kind not in ("state", "variable"):
        raise ArgumentError(f'updates holds the {state.kind} "{state.name}", but a step stores states and variables')
    value = sd.as_variable(new, None if isinstance(new, Variable | str) else state.dtype)
    if dtypes.is_float(value.dtype) and not dtypes.is_float(state.dtype):
        raise DTypeError(f"{describe(state)} cannot store {describe(value)}")
    return state, with_shape(sd, sd.as_variable(value, state.dtype), state.shape, f'the update of "{state.name}"')
