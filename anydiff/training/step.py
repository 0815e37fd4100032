"""A training step: forward, backward and update as one call."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from anydiff.executors.interpreter import NDArray
from anydiff.executors.profiling import Profile
from anydiff.ir import ArgumentError, DType, DTypeError, Variable, dtypes, shapes
from anydiff.ir.types import TensorType
from anydiff.ops.conversion import with_shape
from anydiff.runtime.running import Results, key_base
from anydiff.runtime.storage import aligned_empty, stored_array
from anydiff.schedules import Schedule
from anydiff.support.files import PathLike
from anydiff.training.accumulating import Accumulation
from anydiff.training.runners import Runners
from anydiff.training.terms import Analysis
from anydiff.training.updater import Moments, Updater
from anydiff.training.updating import build_update
from anydiff.transforms.derivatives import float_variable

if TYPE_CHECKING:
    from anydiff.api.graph import Graph


class StepResults(Results):
    """A step's loss and outputs by name. `.loss` is the sum of the loss's elements, before the update."""

    loss: float


@dataclass
class Place:
    """How far `fit` has come with a step."""

    epoch: int = 0  # those that are finished
    examples: int = 0  # in the data of the epoch under way; 0 if it comes from an iterable
    position: int = 0  # in that epoch: examples, or an iterable's batches
    loss_total: float = 0.0
    loss_weight: float = 0.0
    fingerprint: int = 0  # of the data up to `position`, or 0 if that is not known
    turn: int = 0  # the step that `fit` used last has the highest; 0 if it has never used this one
    chose_weights: bool = False  # whether `fit` was given `wrt`
    notes: dict[str, Any] = field(default_factory=dict)  # what listeners need to carry on: plain values and arrays


@dataclass(eq=False, repr=False)
class TrainStep:
    """What `sd.train_step` returns. Call it with feeds to take one step."""

    _sd: Graph
    name: str
    updater: Updater
    _losses: list[Variable]
    _outputs: list[Variable]
    _moments: dict[Variable, Moments]  # for each weight
    _groups: dict[Variable, tuple[int, ...]]  # for each weight, the updater's groups that it is in
    _updates: dict[Variable, Variable]
    _count: Variable
    _rate: Variable
    _group_rates: dict[int, Variable]  # of the groups that have their own
    _totals: Variable | None  # see `Accumulation`
    _place: Place
    _built: Runners | None = field(default=None, init=False)
    # The latest batch's loss and its weight. They are stored with the weights, so that Ctrl-C cannot part them.
    _latest: Variable = field(init=False)

    def __post_init__(self) -> None:
        self._latest = Variable(self._sd, "<latest loss>", "state", TensorType(dtypes.float64, (2,)), self._sd._root)
        self._latest._array = aligned_empty((2,), dtypes.float64)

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
        name = free_name(sd, "step") if name is None else name
        if sd._names.scoped(name) in sd.steps:
            raise ArgumentError(f'there is already a step named "{name}"; it is sd.steps["{sd._names.scoped(name)}"]')
        losses = [float_variable(sd, variable, "the loss") for variable in sd._all(loss)]
        if not losses:
            raise ArgumentError("loss is empty")
        groups = _groups_of(sd, updater, weights_of(sd, losses, wrt))

        accumulators = totals = 0
        if updater.accumulate > 1:
            with sd._unlisted():
                analysis = Analysis(sd, losses, groups)
                accumulation = Accumulation(sd, analysis, analysis.terms(losses), updater.accumulate)
            accumulators, totals = accumulation.accumulators, accumulation.totals

        def state(suffix: str, value: Any, shape: Any, dtype: DType) -> Variable:
            with sd._setting("_reusing", False):
                return sd.state(f"{name}/{suffix}", value, shape=shape, dtype=dtype)

        def moments(weight: Variable) -> Moments:
            kept = updater._of_groups(groups[weight])._states(weight, accumulators)
            return {key: state(f"{weight.name}/{key}", 0, shape, dtype) for key, (dtype, shape) in kept.items()}

        step = cls(
            sd,
            sd._names.scoped(name),
            updater,
            losses,
            sd._all(() if outputs is None else outputs),
            {weight: moments(weight) for weight in groups},
            groups,
            dict(_checked_update(sd, target, new) for target, new in updates.items()),
            state("count", 0, (), dtypes.int64),
            state("learning_rate", updater._base_rate, (), dtypes.float64),
            {n: state(f"learning_rate/{n}", rate, (), dtypes.float64) for n, rate in updater._group_rates().items()},
            state("totals", 0, (totals,), dtypes.float64) if totals else None,
            Place(),
        )
        step._runners().current()  # so that a missing or wrong derivative is reported here, and leaves nothing behind
        return step

    def __call__(self, feeds: Any = None, *, on_device: bool = False) -> StepResults:
        """Take one step. If the loss, a gradient or a new value is not finite, it stores nothing and raises."""
        arrays = self._runners()(feeds, on_device)
        results = StepResults(zip([v._name for v in self._losses + self._outputs], arrays, strict=True))
        results.loss = sum(map(total, arrays[: len(self._losses)]))
        return results

    @property
    def count(self) -> int:
        """How many times it has been called."""
        return int(stored_array(self._count))

    @property
    def epoch(self) -> int:
        """How many epochs `fit` has finished with it."""
        return self._place.epoch

    @property
    def learning_rate(self) -> float:
        """The rate, or a schedule's base. Assign to it to change all groups' in proportion, without compiling again."""
        return float(self._rate.value)

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        shapes.require_range(rate, "learning_rate", 0, np.finfo(float).max)
        declared, own = self.updater._base_rate, self.updater._group_rates()
        scaled = {state: own[group] * (rate / declared) for group, state in self._group_rates.items() if declared}
        self._sd.set_values({self._rate: rate, **scaled}, strict=False)

    @property
    def scheduled_rate(self) -> float:
        """The rate of the next update, outside any group."""
        schedule = self.updater.learning_rate
        if not isinstance(schedule, Schedule):
            return self.learning_rate
        return schedule._value(self.learning_rate, self.count // self.updater.accumulate)

    def explain(self, feeds: Any = None) -> str:
        """The kernels, buffers and memory for the shapes of `feeds`, or for those of the latest call."""
        return self._runners().current()[0].explain(feeds)

    def profile(self, feeds: Any = None, repeats: int = 10) -> Profile:
        """The time that each kernel takes. No stored value is changed."""
        return self._runners().current()[0].profile(feeds, repeats)

    def to_onnx(
        self, path: PathLike | None = None, opset: int | None = None, *, external_data: bool | None = None
    ) -> Any:
        """The whole step as a `ModelProto`, also written to `path` if one is given.

        Each stored value `N` that it changes is an input, with its present value as initializer, and has an
        output `N.next` to feed back. The step's own results come first. The last output, `<name>/skipped`, is true
        if something was not finite, and then each `N.next` is the old value.
        """
        from anydiff.serialization.onnx_export import export_step  # slow to import

        sd = self._sd
        with sd._unlisted():
            update = build_update(self, is_exact=True)
            results = dict(
                zip((v.name for v in self._losses + self._outputs), update.losses + self._outputs, strict=True)
            )
            stored = {old: sd.where(update.is_finite, new, old) for old, new in update.stored.items()}
            return sd._on_host(export_step, self, results, stored, ~update.is_finite, path, opset, external_data)

    @property
    def _key_base(self) -> int:
        return key_base(self._sd.seed, f"step/{self.name}")

    def _runners(self) -> Runners:
        if self._built is None or self._built.revision != self._sd._revision():
            self._built = Runners(self)
        return self._built

    @property
    def _own_states(self) -> list[Variable]:
        kept = [self._count, self._rate, *self._group_rates.values(), self._totals]
        return [state for own in self._moments.values() for state in own.values()] + [v for v in kept if v is not None]

    def _copy(self, sd: Graph, twin: Callable[[Variable], Variable]) -> TrainStep:
        def copied(value: Any) -> Any:
            if isinstance(value, dict):
                return {copied(key): copied(item) for key, item in value.items()}
            if isinstance(value, list):
                return list(map(copied, value))
            return twin(value) if isinstance(value, Variable) else deepcopy(value)

        return TrainStep(sd, *(copied(getattr(self, f.name)) for f in dataclasses.fields(self)[1:] if f.init))

    def __deepcopy__(self, memo: dict[int, Any]) -> TrainStep:
        return deepcopy(self._sd, memo).steps[self.name]

    def __reduce__(self) -> tuple[Any, ...]:
        return _step_of, (self._sd, self.name)

    def __repr__(self) -> str:
        return f'<step "{self.name}" of {len(self._moments)} weights, {self.updater}>'


def _step_of(sd: Graph, name: str) -> TrainStep:
    return sd.steps[name]


def total(loss: NDArray) -> float:
    return float(loss.sum(dtype=np.float64) if loss.shape else loss)


def free_name(sd: Graph, stem: str) -> str:
    candidates = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(1)))
    return next(name for name in candidates if sd._names.scoped(f"{name}/count") not in sd)


def weights_of(sd: Graph, losses: list[Variable], wrt: Any) -> list[Variable]:
    weights = sd.variables("variable", upstream_of=losses) if wrt is None else list(dict.fromkeys(sd._all(wrt)))
    if not weights:
        raise ArgumentError(
            "there is nothing to train: " + ("no sd.var reaches the loss" if wrt is None else "wrt is empty")
        )
    for weight in weights:
        if weight.kind != "variable":
            raise ArgumentError(f'wrt holds the {weight.kind} "{weight.name}", but only an sd.var can be trained')
    return weights


def _groups_of(sd: Graph, updater: Updater, weights: list[Variable]) -> dict[Variable, tuple[int, ...]]:
    found: dict[Variable, list[int]] = {weight: [] for weight in weights}
    for number, (names, _) in enumerate(updater.groups):
        for name in names:
            members = [sd[name]] if name in sd and sd[name]._array is not None else sd.variables(scope=name)
            if not any(member._array is not None for member in members):
                raise ArgumentError(f'groups names "{name}", which is neither a weight nor a scope that holds one')
            for member in members:
                found.get(member, []).append(number)
    return {weight: tuple(dict.fromkeys(numbers)) for weight, numbers in found.items()}


def _checked_update(sd: Graph, target: Any, new: Any) -> tuple[Variable, Variable]:
    state = sd._resolve(target)
    if state.kind not in ("state", "variable"):
        raise ArgumentError(f'updates holds the {state.kind} "{state.name}", but a step stores states and variables')
    value = sd.as_variable(new, None if isinstance(new, Variable | str) else state.dtype)
    if dtypes.is_float(value.dtype) and not dtypes.is_float(state.dtype):
        raise DTypeError(f"{state._describe()} cannot store {value._describe()}")
    return state, with_shape(sd, sd.as_variable(value, state.dtype), state.shape, f'the update of "{state.name}"')
