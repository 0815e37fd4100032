"""What a training step keeps from one call to the next."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from anydiff.ir import Variable, core, dtypes
from anydiff.ir.types import TensorType
from anydiff.runtime.graph import BaseGraph
from anydiff.support.alignment import aligned_empty
from anydiff.training.updater import Moments, Updater


@dataclass
class Cursor:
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
class StepState:
    sd: BaseGraph
    name: str
    updater: Updater
    losses: list[Variable]
    outputs: list[Variable]
    moments: dict[Variable, Moments]  # for each weight
    groups: dict[Variable, tuple[int, ...]]  # for each weight, the updater's groups that it is in
    updates: dict[Variable, Variable]
    count: Variable
    rate: Variable
    group_rates: dict[int, Variable]  # of the groups that have their own
    totals: Variable | None  # see `Accumulation`
    place: Cursor
    gradients: dict[Variable, Variable]  # the user's own, for some of the weights
    memory_limit: int | None
    # The latest batch's loss and its weight. They are stored with the weights, so that Ctrl-C cannot part them.
    latest: Variable = field(init=False)

    def __post_init__(self) -> None:
        type_, array = TensorType(dtypes.float64, (2,)), aligned_empty((2,), dtypes.float64)
        self.latest = Variable(self.sd, "<latest loss>", "state", type_, core(self.sd).root, array=array)

    @property
    def key_base(self) -> int:
        return core(self.sd).first_key(f"step/{self.name}")

    def revision(self) -> Any:
        """It changes when the step must be compiled again."""
        return core(self.sd).revision(), self.memory_limit

    @property
    def own_states(self) -> list[Variable]:
        kept = [self.count, self.rate, *self.group_rates.values(), self.totals]
        return [state for own in self.moments.values() for state in own.values()] + [v for v in kept if v is not None]

    def copy(self, sd: BaseGraph, twin: Callable[[Variable], Variable]) -> StepState:
        def copied(value: Any) -> Any:
            if isinstance(value, dict):
                return {copied(key): copied(item) for key, item in value.items()}
            if isinstance(value, list):
                return list(map(copied, value))
            return twin(value) if isinstance(value, Variable) else deepcopy(value)

        return StepState(sd, *(copied(getattr(self, f.name)) for f in dataclasses.fields(self)[1:] if f.init))
