"""The progress bar of `fit`."""

from __future__ import annotations

import sys
from typing import Any

from anydiff.training.listeners import Run

_SHOWN = ("loss", "validation_loss", "validation_accuracy", "validation_rmse")


def is_watched() -> bool:
    """Whether output goes to a terminal or a notebook, and not to a log."""
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


class Progress:
    """A bar and a line for each epoch. In a log there is nothing, or if `shown` is true, only the lines."""

    def __init__(self, shown: bool | None, last_epoch: int) -> None:
        self._has_lines = is_watched() if shown is None else shown
        self._has_bar = self._has_lines and is_watched()
        self._last_epoch = last_epoch
        self._bar: Any = None

    def begin_epoch(self, run: Run, batches: int | None) -> None:
        if self._has_bar:
            from tqdm import tqdm

            self._bar = tqdm(total=batches, desc=f"epoch {run.epoch + 1}/{self._last_epoch}", unit="batch", leave=False)

    def advance(self, run: Run) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(f"loss {run.loss:.4g}", refresh=False)
            self._bar.update()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def end_epoch(self, run: Run) -> None:
        self.close()
        if self._has_lines:
            figures = "".join(f"  {key} {run.figures[key]:.4g}" for key in _SHOWN if key in run.figures)
            print(f"epoch {run.epoch}/{self._last_epoch}{figures}  {run.figures['seconds']:.1f} s", file=sys.stderr)
