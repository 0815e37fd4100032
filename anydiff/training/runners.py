"""Running a step: with the cheap check of what it stores, or with the exact one when that is in doubt."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from anydiff.executors.interpreter import NDArray
from anydiff.executors.program import Program
from anydiff.ir import core
from anydiff.ops.gathering import zeros_if_all
from anydiff.runtime.running import Runner
from anydiff.runtime.storage import require_stored
from anydiff.support.errors import IndexRangeError, details
from anydiff.training import finiteness
from anydiff.training.blaming import diagnose
from anydiff.training.step_state import StepState
from anydiff.training.updater import for_groups
from anydiff.training.updating import Update, build_update
from anydiff.training.zero_weights import refuse_stacked_zeros


class Runners:
    """They hold until the graph's `revision` changes. With `rewrite`, a run stores as usual but has no results."""

    def __init__(self, step: StepState, rewrite: Callable[[Program], Program] | None = None) -> None:
        self._step, self._rewrite, self.revision = step, rewrite, step.revision()
        self._weights = [weight for weight in step.moments if weight.kind == "variable"]
        updaters = (for_groups(step.updater, step.groups[weight]) for weight in self._weights)
        self._is_exact = not finiteness.can_be_bounded(updaters, step.moments.values())
        self._built: dict[bool, tuple[Runner, Update]] = {}
        self._has_run = False

    def current(self) -> tuple[Runner, Update]:
        if self._is_exact not in self._built:
            self._built[self._is_exact] = self._build()
        return self._built[self._is_exact]

    def _build(self) -> tuple[Runner, Update]:
        step, sd = self._step, self._step.sd
        update, count = build_update(step, is_exact=self._is_exact), require_stored(step.count)
        with core(sd).unlisted():
            loss = functools.reduce(operator.add, (part.astype("float64").sum() for part in update.losses))
            counted = update.stored[step.count] + zeros_if_all(sd, update.is_finite, finiteness.MESSAGE)
            stored = update.stored | {step.count: counted, step.latest: sd.stack([loss, update.weight])}
        results = [] if self._rewrite else update.losses + step.outputs
        options: Any = {"updates": stored, "next_key": lambda: step.key_base + int(count), "rewrite": self._rewrite}
        return Runner(core(sd), results, training=True, eager=True, memory_limit=step.memory_limit, **options), update

    def __call__(self, feeds: Any, on_device: bool = False) -> list[NDArray]:
        if not self._has_run:  # not when the step is made, since values may be loaded after that
            refuse_stacked_zeros(self._step.losses, self._weights)
            self._has_run = True
        was_exact = self._is_exact
        while True:
            runner, update = self.current()
            try:
                return runner(feeds, on_device)
            except IndexRangeError as error:
                if details(error).reason != finiteness.MESSAGE:
                    raise
            if self._is_exact:
                self._is_exact = was_exact
                raise diagnose(self._step.sd, update.watched, feeds, runner.next_key())
            self._is_exact = True  # for good if this passes, since a huge gradient stays in the moments
