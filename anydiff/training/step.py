"""A training step: forward, backward and update as one call."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from anydiff._running import Results, Runner, key_base
from anydiff._storage import stored_array
from anydiff._substitution import substitute
from anydiff.autodiff.transforms import float_variable, loss_gradients, warn_of_unreached
from anydiff.executors.interpreter import NDArray
from anydiff.ir import ArgumentError, DType, DTypeError, Variable, dtypes, shapes
from anydiff.ir.node import upstream
from anydiff.ops.conversion import with_shape
from anydiff.schedules import Schedule
from anydiff.training.state_updates import add_updates
from anydiff.training.updater import Moments, Updater

if TYPE_CHECKING:
    from anydiff._graph import Graph


class StepResults(Results):
    """A step's loss and outputs by name. `.loss` is the sum of the loss's elements, before the update."""

    loss: float


@dataclass(eq=False, repr=False)
class TrainStep:
    """What `sd.train_step` returns. Call it with feeds to take one step."""

    _sd: Graph
    name: str
    updater: Updater
    _losses: list[Variable]
    _outputs: list[Variable]
    _moments: dict[Variable, Moments]  # for each weight
    _updates: dict[Variable, Variable]
    _count: Variable
    _rate: Variable
    _built: tuple[int, Runner] | None = field(default=None, init=False)

    @classmethod
    def _create(
        cls,
        sd: Graph,
        loss: Any,
        updater: Updater,
        wrt: Any,
        outputs: Any,
        updates: Mapping[Any, Any],
        name: str | None,
    ) -> TrainStep:
        if not isinstance(updater, Updater):
            raise ArgumentError(f"updater must be an updater such as ad.Adam(1e-3), not {updater!r:.60}")
        shapes.require_mapping(updates, "updates")
        if name is None:
            candidates = itertools.chain(["step"], (f"step_{number}" for number in itertools.count(1)))
            name = next(name for name in candidates if sd._names.scoped(f"{name}/count") not in sd)
        if sd._names.scoped(name) in sd.steps:
            raise ArgumentError(f'there is already a step named "{name}"; it is sd.steps["{sd._names.scoped(name)}"]')
        losses = [float_variable(sd, variable, "the loss") for variable in sd._all(loss)]
        if not losses:
            raise ArgumentError("loss is empty")
        weights = _weights(sd, losses, wrt)

        def state(suffix: str, value: Any, shape: Any, dtype: DType) -> Variable:
            with sd._setting("_reusing", False):
                return sd.state(f"{name}/{suffix}", value, shape=shape, dtype=dtype)

        step = cls(
            sd,
            sd._names.scoped(name),
            updater,
            losses,
            sd._all(() if outputs is None else outputs),
            {
                w: {m: state(f"{w.name}/{m}", 0, w.shape, dtypes.widened(w.dtype)) for m in updater._moments}
                | {m: state(f"{w.name}/{m}", 0, (), dtypes.float64) for m in updater._scalars}
                for w in weights
            },
            dict(_checked_update(sd, target, new) for target, new in updates.items()),
            state("count", 0, (), dtypes.int64),
            state("learning_rate", getattr(updater.learning_rate, "_base", updater.learning_rate), (), dtypes.float64),
        )
        step._runner()  # so that a missing or wrong derivative is reported here, and leaves nothing behind
        return step

    def __call__(self, feeds: Any = None) -> StepResults:
        arrays = self._runner()(feeds)
        results = StepResults(zip([v._name for v in self._losses + self._outputs], arrays, strict=True))
        results.loss = sum(map(_total, arrays[: len(self._losses)]))
        return results

    @property
    def count(self) -> int:
        """How many steps have been taken."""
        return int(self._count.value)

    @property
    def learning_rate(self) -> float:
        """Assign to it to change the rate. Nothing is compiled again."""
        return float(self._rate.value)

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        shapes.require_range(rate, "learning_rate", 0)
        self._rate.value = rate

    def explain(self, feeds: Any = None) -> str:
        """The kernels, buffers and memory for the shapes of `feeds`, or for those of the latest call."""
        return self._runner().explain(feeds)

    def _runner(self) -> Runner:
        sd = self._sd
        if self._built is None or self._built[0] != sd._revision():
            with sd._unlisted():
                stored = self._new_values()
            base, count = key_base(sd.seed, f"step/{self.name}"), stored_array(self._count)
            outputs = self._losses + self._outputs
            runner = Runner(sd, outputs, training=True, eager=True, updates=stored, next_key=lambda: base + int(count))
            self._built = sd._revision(), runner
        return self._built[1]

    def _new_values(self) -> dict[Variable, Variable]:
        sd = self._sd
        weights = [weight for weight in self._moments if weight.kind == "variable"]  # some may be frozen by now
        gradients, unreached = loss_gradients(sd, self._losses, weights)
        warn_of_unreached(unreached)
        new: dict[Variable, Variable] = {}
        add_updates(sd, upstream(self._losses + self._outputs), new)
        new[self._count] = self._count + 1
        count = new[self._count].astype("float64")
        schedule = self.updater.learning_rate
        rate = schedule._rate(sd, self._rate, count - 1) if isinstance(schedule, Schedule) else self._rate
        for weight, gradient in zip(weights, gradients, strict=True):
            wide, old = dtypes.widened(weight.dtype), self._moments[weight]
            value, moments = self.updater._update(
                sd, sd.as_variable(weight, wide), sd.as_variable(gradient, wide), old, rate, count
            )
            new[weight] = sd.as_variable(value, weight.dtype)
            new.update((old[name], moment) for name, moment in moments.items())
        targets = [target for target in self._updates if target.kind != "constant"]
        return new | dict(zip(targets, substitute(sd, [self._updates[t] for t in targets], new), strict=True))

    def _copy(self, sd: Graph, twin: Callable[[Variable], Variable]) -> TrainStep:
        return TrainStep(
            sd,
            self.name,
            self.updater,
            list(map(twin, self._losses)),
            list(map(twin, self._outputs)),
            {twin(w): {name: twin(m) for name, m in moments.items()} for w, moments in self._moments.items()},
            {twin(target): twin(new) for target, new in self._updates.items()},
            twin(self._count),
            twin(self._rate),
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> TrainStep:
        return deepcopy(self._sd, memo).steps[self.name]

    def __repr__(self) -> str:
        return f'<step "{self.name}" of {len(self._moments)} weights, {self.updater}>'


def _total(loss: NDArray) -> float:
    return float(loss.sum(dtype=np.float64) if loss.shape else loss)


def _weights(sd: Graph, losses: list[Variable], wrt: Any) -> list[Variable]:
    weights = sd.variables("variable", upstream_of=losses) if wrt is None else list(dict.fromkeys(sd._all(wrt)))
    if not weights:
        raise ArgumentError(
            "there is nothing to train: " + ("no sd.var reaches the loss" if wrt is None else "wrt is empty")
        )
    for weight in weights:
        if weight.kind != "variable":
            raise ArgumentError(f'wrt holds the {weight.kind} "{weight.name}", but only an sd.var can be trained')
    return weights


def _checked_update(sd: Graph, target: Any, new: Any) -> tuple[Variable, Variable]:
    state = sd._resolve(target)
    if state.kind not in ("state", "variable"):
        raise ArgumentError(f'updates holds the {state.kind} "{state.name}", but a step stores states and variables')
    value = sd.as_variable(new, None if isinstance(new, Variable | str) else state.dtype)
    if dtypes.is_float(value.dtype) and not dtypes.is_float(state.dtype):
        raise DTypeError(f"{state._describe()} cannot store {value._describe()}")
    return state, with_shape(sd, sd.as_variable(value, state.dtype), state.shape, f'the update of "{state.name}"')
