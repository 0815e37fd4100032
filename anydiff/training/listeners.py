"""What `fit` tells listeners, and the listeners that come with it."""

from __future__ import annotations

import csv
import glob
import io
import math
import numbers
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from anydiff.ir import ArgumentError, Variable, core, shapes
from anydiff.runtime.graph import BaseGraph
from anydiff.support.errors import Error, FormatError, UnknownNameError
from anydiff.support.files import PathLike, as_path, replacing, writable_path
from anydiff.training.fingerprints import Digest
from anydiff.training.history import History
from anydiff.training.step import TrainStep, state_of

_BETTER_WHEN_HIGHER = ("accuracy", "precision", "recall", "f1", "auroc", "r2")
_BEST_FIGURE = "<best figure>/"


@dataclass
class RunState:
    digest: Callable[[], Digest]  # of what the figures depend on
    is_on: Callable[[Digest], bool]  # whether they can be compared with those of a run that had that digest
    validation_loss: Callable[[], float | None]
    records: list[dict[str, float]] = field(default_factory=list)  # the figures of each epoch
    is_stopped: bool = False


class Run:
    """One call of `fit`, as listeners see it."""

    def __init__(self, step: TrainStep, state: RunState) -> None:
        self.sd: Any = state_of(step).sd  # the `Graph`
        self.step, self._state = step, state
        self.loss = math.nan  # of the latest batch
        self.figures: dict[str, float] = {}  # of the latest epoch; a listener may add its own
        self._first_epoch = step.epoch + 1

    @property
    def epoch(self) -> int:
        """How many epochs are finished, those of earlier calls included."""
        return self.step.epoch

    @property
    def history(self) -> History:
        return History(self._state.records, self._first_epoch)

    def stop(self) -> None:
        """End the call before the next batch. A later call carries on from there."""
        self._state.is_stopped = True


def run_state(run: Run) -> RunState:
    return run._state


class Listener:
    """Subclass it, and override what you need. A plain function of the `Run` is called after each epoch."""

    def on_start(self, run: Run) -> None:
        """Before the first batch."""

    def on_step(self, run: Run) -> None:
        """After each batch."""

    def on_epoch(self, run: Run) -> None:
        """After each epoch, and its validation."""

    def on_end(self, run: Run) -> None:
        """After the last epoch, or a stop. It is not called after an error."""


class _Best:
    def __init__(self, monitor: str | None, mode: str | None, min_delta: float) -> None:
        shapes.require_choice(mode, "mode", None, "min", "max")
        shapes.require_range(min_delta, "min_delta", 0)
        self._monitor, self._min_delta = monitor, min_delta
        self._sign = -1 if mode == "max" or (mode is None and str(monitor).endswith(_BETTER_WHEN_HIGHER)) else 1
        self.least = math.inf

    def is_beaten(self, run: Run) -> bool:
        key = self._monitor or ("validation_loss" if "validation_loss" in run.figures else "loss")
        if key not in run.figures:
            raise UnknownNameError(f"there is no {key!r} to monitor; the figures are: {', '.join(run.figures)}")
        return self.offer(run.figures[key])

    def offer(self, figure: float) -> bool:
        """Whether it is the new best."""
        value = self._sign * figure
        is_better = value < self.least - self._min_delta
        self.least = value if is_better else self.least
        return is_better


class Checkpoint(Listener):
    """Saves the graph after each epoch, and after `every_steps` batches too if that is given.

    `{epoch}` and `{step}` in the path are replaced by their counts. With `monitor`, such as
    "validation_loss", it saves only after an epoch that is the best so far. The file keeps that
    figure, which is the one to beat when a graph that has already been trained carries on with the same data.
    """

    def __init__(
        self, path: PathLike, *, every_steps: int | None = None, monitor: str | None = None, mode: str | None = None
    ) -> None:
        if every_steps is not None and monitor is not None:
            raise ArgumentError("give every_steps or monitor, not both: a figure is only known after an epoch")
        self._path = os.fspath(as_path(path))
        self._every = None if every_steps is None else shapes.as_ints(every_steps, 1, "every_steps")[0]
        self._monitor, self._best = monitor, _Best(monitor, mode, 0)
        self._saved: tuple[float, Digest | None] | None = (
            None  # the file's figure and data, until those can be compared
        )

    def _target(self, run: Run) -> Path:
        target = Path(self._path.replace("{epoch}", str(run.epoch)).replace("{step}", str(run.step.count)))
        target.parent.mkdir(parents=True, exist_ok=True)
        return target

    def on_start(self, run: Run) -> None:
        writable_path(self._target(run))
        self._best.least = math.inf
        self._saved = self._read(run) if self._monitor and any(step.count for step in run.sd.steps.values()) else None

    def _read(self, run: Run) -> tuple[float, Digest | None] | None:
        """From the latest file that the path stands for."""
        try:
            sd = core(run.sd).files.load(max(_files_like(self._path), key=os.path.getmtime, default=self._path))
        except Error:  # no checkpoint, so it sets no mark
            return None
        state, places = self._figure_in(sd), (state_of(step).place for step in sd.steps.values())
        latest = max(places, key=lambda place: place.turn, default=None)
        if state is None or latest is None:
            return None
        digest = latest.notes.get("best's data")
        figure = _validated(run, sd) if digest is None and self._monitor == "validation_loss" else None
        return float(state.value) if figure is None else figure, digest

    def _figure_in(self, sd: BaseGraph) -> Variable | None:
        return next((v for v in sd.variables("state") if v.name.endswith(f"{_BEST_FIGURE}{self._monitor}")), None)

    def on_step(self, run: Run) -> None:
        if self._every and run.step.count % self._every == 0:
            core(run.sd).files.save(self._target(run))

    def on_epoch(self, run: Run) -> None:
        if self._monitor:
            saved, self._saved, digest = self._saved, None, run_state(run).digest()
            if saved and (saved[1] is None or run_state(run).is_on(saved[1])):
                self._best.offer(saved[0])
            if not self._best.is_beaten(run):
                return
            state_of(run.step).place.notes["best's data"] = digest
            state = self._figure_in(run.sd)
            if state is None:
                state = run.sd.state(_BEST_FIGURE + self._monitor, shape=(), dtype="float64")
            state.value = run.figures[self._monitor]
        core(run.sd).files.save(self._target(run))


def _validated(run: Run, saved: Any) -> float | None:
    """The validation loss with the values of a file in format 1, whose own figure was a mean over batches."""
    own = {v.name: v.value for v in run.sd.variables() if v.kind in ("variable", "state") and v.name in saved}
    if any(saved[name].shape != value.shape for name, value in own.items()):
        return None
    try:
        run.sd.set_values({name: saved[name].value for name in own}, strict=False)
        return run_state(run).validation_loss()
    finally:
        run.sd.set_values(own, strict=False)


def is_best_figure(variable: Variable) -> bool:
    """Whether a `Checkpoint` made it. Listeners run on rank 0, so the other ranks lack it."""
    return _BEST_FIGURE in variable.name


def _files_like(path: str) -> list[str]:
    """Those that have numbers in place of `{epoch}` and `{step}`."""
    pieces = re.split(r"\{epoch\}|\{step\}", str(Path(path)))
    numbered = re.compile("[0-9]+".join(map(re.escape, pieces)))
    return [name for name in glob.glob("*".join(map(glob.escape, pieces))) if numbered.fullmatch(name)]


class EarlyStopping(Listener):
    """Stops once `patience` epochs in a row have not improved on the best `monitor` by more than `min_delta`.

    By default that is the validation loss, or else the loss. `mode` is "min" or "max", by default as the
    name suggests. With `restore_best`, the call ends with the variables and states of the best epoch.
    """

    def __init__(
        self,
        patience: int = 3,
        *,
        monitor: str | None = None,
        min_delta: float = 0.0,
        mode: str | None = None,
        restore_best: bool = False,
    ) -> None:
        self._patience = shapes.as_ints(patience, 1, "patience", least=0)[0]
        self._settings, self._restores = (monitor, mode, min_delta), shapes.as_flag(restore_best, "restore_best")
        self._best, self._key = _Best(*self._settings), f"EarlyStopping{(*self._settings, self._restores)}"
        self._start()

    def _start(
        self, least: float = math.inf, waited: int = 0, best_epoch: int | None = None, values: Any = None, **rest: Any
    ) -> None:
        self._best.least, self._waited, self.best_epoch = least, waited, best_epoch
        self._values: dict[Any, Any] = dict(values or {})

    def on_start(self, run: Run) -> None:
        """A call that was cut short has left a note, which a checkpoint keeps."""
        note = state_of(run.step).place.notes.get(self._key)
        carries_on = note is not None and note["epoch"] == run.epoch and run_state(run).is_on(note["data"])
        self._start(**note if carries_on else {})  # type: ignore[arg-type]
        if self._waited and self._waited >= self._patience:
            run.stop()

    def on_epoch(self, run: Run) -> None:
        if self._best.is_beaten(run):
            self._waited, self.best_epoch = 0, run.epoch
            stored = run.sd.variables("variable") + run.sd.variables("state") if self._restores else []
            self._values = {variable.name: variable.value for variable in stored if not is_best_figure(variable)}
        else:
            self._waited += 1
            if self._waited >= self._patience:
                run.stop()
        note = {"least": float(self._best.least), "waited": self._waited, "best_epoch": self.best_epoch}
        state_of(run.step).place.notes[self._key] = note | {
            "values": self._values,
            "epoch": run.epoch,
            "data": run_state(run).digest(),
        }

    def on_end(self, run: Run) -> None:
        run.sd.set_values(self._values, strict=False)
        state_of(run.step).place.notes.pop(self._key, None)


class CsvLog(Listener):
    """Writes a row of figures for each epoch. The rows of a file that is there already are kept."""

    def __init__(self, path: PathLike) -> None:
        self._path = as_path(path)

    def on_start(self, run: Run) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        writable_path(self._path)
        self._read()

    def _read(self) -> tuple[list[list[str]], str]:
        """The rows, and the delimiter, which a spreadsheet may have changed."""
        data = self._path.read_bytes() if self._path.exists() else b""
        try:
            text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
            for delimiter in ",;\t":
                rows = [
                    row
                    for row in csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
                    if "".join(row).strip()
                ]
                if not rows or "epoch" in map(_column, rows[0]):
                    return rows, delimiter
        except (UnicodeError, csv.Error):
            pass
        raise FormatError(
            f'{self._path} is not a log of epochs, in UTF-8 with "epoch" in its first row; choose another path'
        )

    def on_epoch(self, run: Run) -> None:
        rows, delimiter = self._read()
        header, *body = rows or [["epoch"]]
        figures = {_as_text(key): value for key, value in {"epoch": run.epoch, **run.figures}.items()}
        by_column = {_column(name): name for name in figures}
        columns = [name if name in figures else by_column.get(_column(name), name) for name in header]
        added = [name for name in figures if name not in columns]
        text = io.StringIO()
        padded = [row + [""] * (len(header) + len(added) - len(row)) for row in body]
        new = [figures.get(name, "") for name in columns + added]
        if delimiter != "," and _has_decimal_commas(body):  # such a spreadsheet would read 1.125 as 1125
            new = [str(cell).replace(".", ",") if isinstance(cell, numbers.Real) else cell for cell in new]
        csv.writer(text, delimiter=delimiter).writerows([header + added, *padded, new])
        with replacing(self._path) as file:
            file.write(text.getvalue().encode(errors="backslashreplace"))


def _has_decimal_commas(rows: list[list[str]]) -> bool:
    """Beside a decimal point, as in 0.5, a comma separates thousands."""
    cells = [cell.strip() for row in rows for cell in row]
    has_point = any(re.fullmatch(r"-?(0\.\d+|\d+\.(\d\d?|\d{4,}))(e[-+]?\d+)?", cell, re.I) for cell in cells)
    return not has_point and any(re.fullmatch(r"-?\d+,\d+(e[-+]?\d+)?", cell, re.I) for cell in cells)


def _column(title: str) -> str:
    """Someone may have retyped it, as "Learning Rate"."""
    return "_".join(title.lower().split())


def _as_text(cell: Any) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    text = str(cell).strip().encode(errors="backslashreplace").decode()  # as it will be read back
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text
