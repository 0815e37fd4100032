"""The loop over epochs and batches."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from anydiff.ir import ArgumentError, Variable, core, shapes
from anydiff.runtime.graph import BaseGraph
from anydiff.runtime.graph_core import key_base
from anydiff.runtime.memory import checked_limit
from anydiff.support import interrupts
from anydiff.support.errors import GradientError
from anydiff.training.batches import ALONE, Batch, DataSet, holds_arrays
from anydiff.training.evaluating import Evaluation
from anydiff.training.fingerprints import Digest, are_distributed_alike, differing
from anydiff.training.history import History
from anydiff.training.listeners import Checkpoint, EarlyStopping, Listener, Run, RunState, run_state
from anydiff.training.progress import Progress
from anydiff.training.step import TrainStep, add_step, free_name, state_of, steps_of, weights_of

_HOOKS = ("on_start", "on_step", "on_epoch", "on_end")
Hooks = dict[str, list[Callable[[Run], Any]]]


class Team:
    """The processes that train together. This one is alone; `distributed.py` has the other kind."""

    share = ALONE

    def failing_together(self) -> AbstractContextManager[None]:
        return nullcontext()

    def begin(self, step: TrainStep, data: DataSet, settings: dict[str, Any]) -> None:
        """Bring all to the same state. They must agree on the `settings`."""

    def take_step(self, step: TrainStep, batch: Batch) -> None:
        step(batch.arrays)

    def of_first(self, value: Any) -> Any:
        """What it is on rank 0."""
        return value

    def on_first(self, run: Run, action: Callable[[], None]) -> None:
        """Do it on rank 0, and hand its effects to the others."""
        action()


def fit(
    sd: BaseGraph,
    data: Any,
    updater: Any,
    *,
    wrt: Any,
    epochs: int,
    batch_size: int | None,
    shuffle: bool,
    validation: Any,
    listeners: Any,
    metrics: Any,
    progress: bool | None,
    memory_limit: Any,
    team: Team,
) -> History:
    with team.failing_together(), interrupts.remembered():
        epochs = shapes.as_ints(epochs, 1, "epochs", least=0)[0]
        shuffle, hooks = shapes.as_flag(shuffle, "shuffle"), _hooks(listeners)
        if metrics is not None and (validation is None or not isinstance(metrics, tuple | list) or len(metrics) != 2):
            raise ArgumentError("metrics must be (predictions, labels), and they are scored on the validation data")
        is_cut_elsewhere = not holds_arrays(data) and holds_arrays(validation)
        training = DataSet(sd, data, None if is_cut_elsewhere else batch_size, "the data", epochs)
        scored: Any = metrics or (None, None)
        unfed = Evaluation(sd, [], *scored).unfed
        size = batch_size if holds_arrays(validation) else None
        held_out = None if validation is None else DataSet(sd, validation, size, "the validation data", epochs, unfed)
        limit, step = checked_limit(memory_limit), _step_to_use(sd, updater, wrt)
        state_of(step).memory_limit = limit or state_of(step).memory_limit
        team.begin(step, training, {"epochs": epochs, "shuffle": shuffle})
        scoring = None if held_out is None else (Evaluation(sd, state_of(step).losses, *scored), held_out)
        shown = Progress(progress if team.share.rank == 0 else False, step.epoch + epochs)
        try:
            return _Loop(sd, step, training, team, hooks, shown, scoring).run(epochs, shuffle)
        finally:
            shown.close()


def _hooks(listeners: Any) -> Hooks:
    hooks: Hooks = {name: [] for name in _HOOKS}
    for listener in _in_order(list(listeners if isinstance(listeners, Iterable) else [listeners] if listeners else [])):
        own = {name: getattr(listener, name) for name in _HOOKS if hasattr(listener, name)}
        if isinstance(listener, type) or not (own or callable(listener)):
            raise ArgumentError(f"each listener must be an ad.Listener or a function of the run, not {listener!r:.60}")
        for name, hook in (own or {"on_epoch": listener}).items():
            if getattr(hook, "__func__", None) is not getattr(Listener, name):
                hooks[name].append(hook)
    return hooks


def _in_order(listeners: list[Any]) -> list[Any]:
    """A checkpoint waits for early stopping, since it must hold what that has counted."""
    end = max((place + 1 for place, each in enumerate(listeners) if isinstance(each, EarlyStopping)), default=0)
    return sorted(listeners[:end], key=lambda each: isinstance(each, Checkpoint)) + listeners[end:]


def _step_to_use(sd: BaseGraph, updater: Any, wrt: Any) -> TrainStep:
    used = sorted(
        (step for step in steps_of(sd).values() if state_of(step).place.turn),
        key=lambda step: -state_of(step).place.turn,
    )
    if isinstance(updater, TrainStep):
        if state_of(updater).sd is not sd or wrt is not None:
            raise ArgumentError("a step given to fit must be this graph's, and has chosen its weights already")
        step = updater
    elif updater is None and not used:
        raise ArgumentError("the first call of fit needs an updater, such as ad.Adam(1e-3)")
    elif updater is None and wrt is None and not used[0].name.rpartition("/")[2].startswith("fit"):
        step = used[0]
    else:
        step = _own_step(sd, used, updater, wrt)
    if not used or step is not used[0]:
        state_of(step).place.turn = 1 + (state_of(used[0]).place.turn if used else 0)
    return step


def _own_step(sd: BaseGraph, used: list[TrainStep], updater: Any, wrt: Any) -> TrainStep:
    """The latest step that has this updater, loss and weights, or else a new one."""
    if not core(sd).losses:
        raise GradientError("the graph has no loss; choose one with sd.set_loss_variables")

    def trained(step: TrainStep) -> set[Variable]:
        return {weight for weight in state_of(step).moments if weight.kind == "variable"}

    if updater is None and wrt is None and state_of(used[0]).place.chose_weights:
        wrt = [weight for weight in state_of(used[0]).moments if weight.kind == "variable"]
    updater, weights = used[0].updater if updater is None else updater, weights_of(sd, core(sd).losses, wrt)
    for step in used:
        if (
            step.updater == updater
            and list(map(id, state_of(step).losses)) == list(map(id, core(sd).losses))
            and trained(step) == set(weights)
        ):
            break
    else:
        step = add_step(sd, core(sd).losses, updater, weights, (), {}, free_name(sd, "fit"))
    state_of(step).place.chose_weights = wrt is not None
    return step


class _Loop:
    def __init__(
        self,
        sd: BaseGraph,
        step: TrainStep,
        data: DataSet,
        team: Team,
        hooks: Hooks,
        shown: Progress,
        scoring: tuple[Evaluation, DataSet] | None,
    ) -> None:
        self._run, self._data, self._team, self._shown = (
            Run(step, RunState(self._digest, self._is_on, self._validation_loss)),
            data,
            team,
            shown,
        )
        self._state = state_of(step)
        self._hooks, self._scoring = hooks, scoring
        # Only rank 0's count, but all must stop for them.
        self._heard, self._validates = team.of_first(([name for name in hooks if hooks[name]], scoring is not None))

    def _digest(self, anew: bool = False) -> Digest:
        """Of what the figures depend on."""
        digest: Digest = {f"loss {loss.name}": (0, (), ()) for loss in self._state.losses}
        held_out = self._scoring[1].digest(anew=anew) if self._scoring else {}
        return digest | self._data.digest(anew=anew) | {f"validation {name}": own for name, own in held_out.items()}

    def _is_on(self, earlier: Digest) -> bool:
        """An array may differ if it also does from one pass to the next, as an augmented or a generated one does."""
        now = self._digest()
        names = differing(earlier, now)
        if not all(are_distributed_alike(earlier, now, name) for name in names):
            return False
        return not names or names <= differing(now, self._digest(anew=True))

    def _validation_loss(self) -> float | None:
        return None if self._scoring is None else self._scoring[0].run(self._scoring[1])[0]

    def _tell(self, name: str) -> None:
        def call_all() -> None:
            interrupt = None
            for hook in self._hooks[name]:
                try:
                    hook(self._run)
                except KeyboardInterrupt as error:  # the others must still hear of what has been done
                    if interrupt:
                        raise
                    interrupt = error
            if interrupt:
                raise interrupt

        if name in self._heard:
            self._team.on_first(self._run, call_all)

    def run(self, epochs: int, shuffle: bool) -> History:
        run = self._run
        self._tell("on_start")
        for _ in range(epochs):
            if not run_state(run).is_stopped:
                self._epoch(shuffle)
        self._tell("on_end")
        return run.history

    def _epoch(self, shuffle: bool) -> None:
        run, step, place, data = self._run, self._run.step, self._state.place, self._data
        if place.examples != data.examples:  # other data, so there is nothing to carry on with
            place.examples, place.position = data.examples, 0
        seed = [key_base(run.sd.seed, f"shuffle/{step.name}"), place.epoch] if shuffle else None
        rate, began = step.scheduled_rate, time.perf_counter()
        self._shown.begin_epoch(run, data.batches_left(place.position))
        for batch in data.batches(place.position, place.fingerprint, seed, self._team.share):
            self._take_step(batch)
            self._shown.advance(run)
            self._tell("on_step")
            interrupts.raise_if_pending()
            if run_state(run).is_stopped and data.batches_left(place.position) != 0:
                return
        run.figures = {"loss": place.loss_total / place.loss_weight if place.loss_weight else math.nan}
        if self._validates:
            self._team.on_first(run, self._validate)
        run.figures |= {"learning_rate": rate, "seconds": time.perf_counter() - began}
        with interrupts.held():  # an epoch that is counted is logged and saved too
            place.epoch, place.position, place.loss_total, place.loss_weight = place.epoch + 1, 0, 0.0, 0.0
            run_state(run).records.append(run.figures)
            self._shown.end_epoch(run)
            self._tell("on_epoch")

    def _take_step(self, batch: Batch) -> None:
        step, place, count = self._run.step, self._state.place, self._run.step.count
        before = (place.loss_total, place.loss_weight) if batch.start else (0.0, 0.0)
        try:
            self._team.take_step(step, batch)
            self._count_in(batch, *before)
        except KeyboardInterrupt:
            if step.count != count:  # it came just after the step was stored
                self._count_in(batch, *before)
            raise

    def _count_in(self, batch: Batch, total: float, weight: float) -> None:
        place, (loss, share) = self._state.place, self._state.latest.value.tolist()
        self._run.loss, share = loss, batch.size if math.isnan(share) else share
        place.loss_total, place.loss_weight = total + loss * share, weight + share
        place.position, place.fingerprint = batch.end, batch.fingerprint

    def _validate(self) -> None:
        assert self._scoring is not None
        loss, scores = self._scoring[0].run(self._scoring[1])
        figures: dict[str, Any] = {"loss": loss, **({} if scores is None else scores.scalars())}
        self._run.figures |= {f"validation_{key}": value for key, value in figures.items() if key != "count"}
