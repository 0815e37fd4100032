"""Running a step: with the cheap check of what it stores, or with the exact one when that is in doubt."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from anydiff.executors.interpreter import NDArray
from anydiff.executors.program import Program
from anydiff.ops.gathering import zeros_if_all
from anydiff.runtime.running import Runner
from anydiff.runtime.storage import stored_array
from anydiff.support.errors import IndexRangeError
from anydiff.training import finiteness
from anydiff.training.blaming import diagnose
from anydiff.training.updating import Update, build_update
from anydiff.training.zero_weights import refuse_stacked_zeros

if TYPE_CHECKING:
    from anydiff.training.step import TrainStep


class Runners:
    """They hold until the graph's `revision` changes. With `rewrite`, a run stores as usual but has no results."""

    def __init__(self, step: TrainStep, rewrite: Callable[[Program], Program] | None = None) -> None:
        self._step, self._rewrite, self.revision = step, rewrite, step._sd._revision()
        self._weights = [weight for weight in step._moments if weight.kind == "variable"]
        updaters = (step.updater._of_groups(step._groups[weight]) for weight in self._weights)
        self._is_exact = not finiteness.can_be_bounded(updaters, step._moments.values())
        self._built: dict[bool, tuple[Runner, Update]] = {}
        self._has_run = False

    def current(self) -> tuple[Runner, Update]:
        if self._is_exact not in self._built:
            self._built[self._is_exact] = self._build()
        return self._built[self._is_exact]

    def _build(self) -> tuple[Runner, Update]:
        step, sd = self._step, self._step._sd
        update, base, count = build_update(step, is_exact=self._is_exact), step._key_base, stored_array(step._count)
        with sd._unlisted():
            loss = functools.reduce(operator.add, (part.astype("float64").sum() for part in update.losses))
            counted = update.stored[step._count] + zeros_if_all(sd, update.is_finite, finiteness.MESSAGE)
            stored = update.stored | {step._count: counted, step._latest: sd.stack([loss, update.weight])}
        results = [] if self._rewrite else update.losses + step._outputs
        options: Any = {"updates": stored, "next_key": lambda: base + int(count), "rewrite": self._rewrite}
        return Runner(sd, results, training=True, eager=True, **options), update

    def __call__(self, feeds: Any, on_device: bool = False) -> list[NDArray]:
        if not self._has_run:  # not when the step is made, since values may be loaded after that
            refuse_stacked_zeros(self._step._losses, self._weights)
            self._has_run = True
        was_exact = self._is_exact
        while True:
            runner, update = self.current()
            try:
                return runner(feeds, on_device)
            except IndexRangeError as error:
                if error._reason != finiteness.MESSAGE:
                    raise
            if self._is_exact:
                self._is_exact = was_exact
                raise diagnose(self._step._sd, update.watched, feeds, runner._next_key())
            self._is_exact = True  # for good if this passes, since a huge gradient stays in the moments
