"""Where new nodes go: the graph itself, or a body that is being traced."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from anydiff.ir.dims import Symbol

if TYPE_CHECKING:
    from anydiff.ir.node import Request
    from anydiff.ir.variable import Variable


class Frame:
    """A loop's or branch's frame has a parent, whose variables it may use. An op's body has none."""

    def __init__(
        self, make_key: Callable[[], Variable], parent: Frame | None = None, request: Request | None = None
    ) -> None:
        self.request = request
        self.visible: tuple[Frame, ...] = (self, *parent.visible) if parent else (self,)
        self.keeps_precision: bool = parent is None or parent.keeps_precision  # whether it has weak variables
        self.streams = 0  # how many random streams have been handed out
        self.key: Variable | None = None
        self.size_sources: dict[Symbol, Variable] = {}  # sizes found in data, and an output of their finder
        self._make_key = make_key

    def need_key(self) -> Variable:
        """The key that this frame's random streams derive from. A body without random ops has none."""
        if self.key is None:
            self.key = self._make_key()
        return self.key
