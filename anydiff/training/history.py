"""What `sd.fit` returns."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from anydiff.support.errors import ArgumentError, Error, UnknownNameError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_VALIDATION = "validation_"
_PANELS_ACROSS = 3
_MAX_MARKERS = 40


class History:
    """Figures for each epoch. `history[key]` is a list of floats, with NaN for an epoch that lacks the figure.

    As with a table, `len` counts the epochs, and iterating gives the keys.
    """

    def __init__(self, records: Iterable[Mapping[str, float]], first_epoch: int = 1) -> None:
        self._first_epoch = first_epoch
        self._records = [{key: float(value) for key, value in record.items()} for record in records]

    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for record in self._records for key in record))

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, key: str) -> list[float]:
        if key not in self:
            raise UnknownNameError(f"the history has no {key!r:.60}; it has: {', '.join(self) or 'nothing'}")
        return [record.get(key, math.nan) for record in self._records]

    @property
    def epochs(self) -> list[int]:
        """The epochs' numbers. They carry on from those of an earlier call of `fit`."""
        return list(range(self._first_epoch, self._first_epoch + len(self)))

    @property
    def loss(self) -> list[float]:
        """The mean training loss of each epoch."""
        return self._or_empty("loss")

    @property
    def validation_loss(self) -> list[float]:
        """Empty if nothing was validated."""
        return self._or_empty("validation_loss")

    def _or_empty(self, key: str) -> list[float]:
        return self[key] if any(key in record for record in self._records) else []

    def __repr__(self) -> str:
        last = self._records[-1] if self._records else {}
        losses = "".join(f", {key} {last[key]:.4g}" for key in ("loss", "validation_loss") if key in last)
        return f"<history of {len(self)} epoch{'s' * (len(self) != 1)}{losses}>"

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """Draw a panel for each figure but the time taken. Write the picture to `path`, or show it if there is none."""
        keys = [key for key in self if key != "seconds" and (key == "loss" or np.isfinite(self[key]).any())]
        names = list(dict.fromkeys(key.removeprefix(_VALIDATION) for key in keys))
        if not names:
            raise ArgumentError("the history has nothing to plot")
        names.sort(key=lambda name: (name != "loss", name == "learning_rate"))
        try:
            from matplotlib.figure import Figure
        except ImportError as error:
            raise Error(
                "plotting needs matplotlib, which the extra `plots` has: pip install 'anydiff[plots]'"
            ) from error
        down = math.ceil(len(names) / _PANELS_ACROSS)
        across = math.ceil(len(names) / down)
        if path is None:
            from matplotlib import pyplot

        figure = (pyplot.figure if path is None else Figure)(figsize=(4.2 * across, 3.1 * down), layout="constrained")
        for place, name in enumerate(names, 1):
            self._draw(figure.add_subplot(down, across, place), name)
        if path is None:
            pyplot.show()
        else:
            figure.savefig(path, dpi=120)
        return figure

    def _draw(self, axes: Axes, name: str) -> None:
        drawn = []
        for key, label, color in (name, "training", "C0"), (_VALIDATION + name, "validation", "C1"):
            if key in self:
                values = np.array(self[key])
                known = np.isfinite(values)  # a line joins the epochs that have a figure
                marker = "o" if known.sum() <= _MAX_MARKERS else ""
                axes.plot(np.array(self.epochs)[known], values[known], color, marker=marker, markersize=3, label=label)
                drawn.extend(values[known])
        if name in ("loss", "learning_rate") and drawn and 0 < 30 * min(drawn) < max(drawn):
            axes.set_yscale("log")
        if _VALIDATION + name in self:
            axes.legend(frameon=False)
        axes.set_title(name.replace("_", " "), parse_math=False)
        axes.set(xlabel="epoch", xlim=(self.epochs[0] - 0.5, self.epochs[-1] + 0.5))
        axes.locator_params("x", integer=True, min_n_ticks=1)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.3)
