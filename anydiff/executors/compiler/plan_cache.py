"""What a back end runs for each set of sizes."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from anydiff.executors.program import Bindings
from anydiff.support.forking import Protects, fork_safe_lock

MAX_PLANS = 32

Built = TypeVar("Built")


class PlanCache(Generic[Built]):
    """Holds the plans used most recently, in the form in which a back end runs them.

    `build` should not refer to the cache's owner: that cycle would hold the plans' memory until Python collects it.
    """

    def __init__(self, build: Callable[[Bindings], Built]) -> None:
        self._build = build
        self._plans: OrderedDict[Hashable, Built] = OrderedDict()
        self._latest: tuple[Bindings, Built] | None = None
        self._plan_lock = fork_safe_lock(self, "_plan_lock", Protects.PLANS)

    def get(self, sizes: Bindings) -> Built:
        """`sizes` must not change afterwards. Passing the same dict again skips the lock and the hashing."""
        latest = self._latest
        if latest is not None and latest[0] is sizes:
            return latest[1]
        key = frozenset(sizes.items())
        with self._plan_lock:
            if key not in self._plans:
                self._plans[key] = self._build(sizes)
                if len(self._plans) > MAX_PLANS:
                    self._plans.popitem(last=False)
            self._plans.move_to_end(key)
            self._latest = sizes, self._plans[key]
            return self._plans[key]
