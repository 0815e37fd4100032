"""Metrics of predicted classes."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from anydiff.ir import shapes
from anydiff.support.errors import ArgumentError, IndexRangeError, ShapeError
from anydiff.training.metrics.auroc import KeptScores
from anydiff.training.metrics.report import MAX_LINES, Report, breakdown, table
from anydiff.training.metrics.rows import Array, as_numbers, as_rows, describe, is_one_hot

MAX_CLASSES = 2**24
MAX_MATRIX_CLASSES = 10_000


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Classification(Report):
    """How well classes were predicted, over `count` examples. Print it for a report.

    With two classes, `precision`, `recall`, `f1` and `auroc` are those of class 1. With more, the first
    three are plain means over the classes that are some example's label or prediction, and 0 / 0 counts as 0.
    The arrays named `class_*` hold each class's own figure, and `support` its number of examples.

    `auroc` is exact, and a tie counts half. With more than two classes it is the mean, over those among the
    labels, of each one's probability against the rest. Rows of scores are taken as probabilities if all lie in
    [0, 1] and sum to 1, and otherwise as logits. It is NaN if all labels are the same, if the predictions
    are classes, or past 2**24 scores (examples times classes).

    A single score predicts class 1 if it is above `threshold`. Unless one was given, that is 0.5 if the
    graph shows the scores to be probabilities, and 0 for logits. It is `None` for other predictions.
    """

    accuracy: float
    precision: float
    recall: float
    f1: float
    auroc: float
    threshold: float | None
    class_precision: Array
    class_recall: Array
    class_f1: Array
    class_auroc: Array
    support: Array
    _cells: tuple[Array, Array, Array]  # the rows, columns and counts of the confusion matrix's non-zero cells

    _headline = ("accuracy", "precision", "recall", "f1", "auroc")

    @cached_property
    def confusion_matrix(self) -> Array:
        """Counts, with a row for each true class and a column for each predicted one. Up to 10,000 classes."""
        classes = len(self.support)
        if classes > MAX_MATRIX_CLASSES:
            raise ShapeError(f"a confusion matrix holds up to {MAX_MATRIX_CLASSES:,} classes, not {classes:,}")
        true, predicted, counts = self._cells
        matrix = np.zeros((classes, classes), np.int64)
        matrix[true, predicted] = counts
        return matrix

    def __str__(self) -> str:
        classes = len(self.support)
        cut = "" if self.threshold is None else f", threshold {self.threshold:g}"
        columns = {name: getattr(self, f"class_{name}") for name in self._headline[1:]} | {"support": self.support}
        parts = [
            f"Classification of {self.count:,} examples into {classes:,} classes{cut}",
            self._summary(),
            breakdown("class", np.union1d(*self._cells[:2]).tolist(), columns),
        ]
        if classes <= MAX_LINES:
            rows = [[label, *row] for label, row in enumerate(self.confusion_matrix.tolist())]
            parts.append(table(["true \\ predicted", *range(classes)], rows))
        return "\n\n".join(parts)


class _Tally:
    """How often each pair of a true and a predicted class came. Only pairs that came take memory."""

    def __init__(self) -> None:
        self._parts: list[tuple[Array, Array]] = []
        self._room = 0

    def add(self, true: Array, predicted: Array) -> None:
        self._parts.append(np.unique(true * MAX_CLASSES + predicted, return_counts=True))
        self._room -= len(self._parts[-1][0])
        if self._room < 0:
            self._merge()

    def cells(self) -> tuple[Array, Array, Array]:
        pairs, counts = self._merge()
        return pairs // MAX_CLASSES, pairs % MAX_CLASSES, counts

    def _merge(self) -> tuple[Array, Array]:
        pairs, counts = map(np.concatenate, zip(*self._parts, strict=True))
        pairs, places = np.unique(pairs, return_inverse=True)
        self._parts = [(pairs, _totals(places, counts, len(pairs)))]
        self._room = len(pairs) + 1024  # merging only once the size has doubled keeps the work linear
        return self._parts[0]


class ClassificationScorer:
    """Predictions are scores along `axis`, one score for each example of two classes, or integer classes.

    Labels are classes of any dtype, or one-hot along `axis`. Examples of the class `ignore_index` are left out.
    Integer predictions have as many classes as the largest of them and of the labels needs, and at least two.
    """

    def __init__(
        self,
        axis: int | None = -1,
        threshold: float | None = None,
        ignore_index: int | None = None,
        natural_threshold: float | None = None,
    ) -> None:
        if threshold is not None:
            shapes.require_range(threshold, "threshold", -math.inf)
        if ignore_index is not None and not shapes.is_int(ignore_index):
            raise ArgumentError(f"ignore_index must be an integer, not {ignore_index!r:.60}")
        self._axis, self._threshold, self._ignore_index = axis, threshold, ignore_index
        self._width: int | None = None  # the scores of an example, which is 0 for predicted classes
        self._cut, self._tally = natural_threshold if threshold is None else threshold, _Tally()
        self._is_in_doubt = False  # whether it matters that the threshold is not known
        self._scores = KeptScores()

    def add(self, predictions: Any, labels: Any) -> None:
        predicted, true = self._rows(predictions, labels)
        width = predicted.shape[1] if predicted.shape[1] > 1 or predicted.dtype.kind == "f" else 0
        classes = max(width, 2) if width else MAX_CLASSES
        if self._width is not None and self._width != width:
            raise ShapeError(f"this batch has {_form(width)}, but an earlier one had {_form(self._width)}")
        if self._threshold is not None and width != 1:
            raise ArgumentError(f"threshold applies to {_form(1)}, but the predictions have {_form(width)}")
        if classes > MAX_CLASSES:
            raise ShapeError(f"there may be up to {MAX_CLASSES:,} classes, not {classes:,}")
        true = _label_classes(true)
        if self._ignore_index is not None:
            kept = true.astype(np.float64) != self._ignore_index
            predicted, true = predicted[kept], true[kept]
        if not len(true):
            return
        if np.isnan(predicted.min()):
            raise ArgumentError("the predictions hold NaN")
        true = _as_classes(true, classes, "label", f", since the predictions have {_form(width)}" if width else "")
        if width == 1:
            scores = predicted[:, 0].astype(np.float64)
            chosen = scores > (self._cut or 0)
            self._is_in_doubt |= self._cut is None and bool((chosen & (scores <= 0.5)).any())
        else:
            chosen = predicted.argmax(1) if width else _as_classes(predicted[:, 0], classes, "prediction")
        self._tally.add(true, chosen)
        if width:
            self._scores.add(predicted, true)
        self._width = width

    def _rows(self, predictions: Any, labels: Any) -> tuple[Array, Array]:
        predictions, labels = as_numbers(predictions, "predictions"), as_numbers(labels, "labels")
        predicted, true = as_rows(predictions, labels, self._axis)
        if predicted.dtype.kind != "f" and predicted.shape[1] == true.shape[1] > 1:
            if self._width is None and len(true) and is_one_hot(true):
                raise ArgumentError(
                    "integer predictions beside labels that look one-hot may be scores or classes. "
                    "Cast scores to floats, or pass axis=None if each element is an example of its own"
                )
            return predicted.reshape(-1, 1), true.reshape(-1, 1)
        if predicted.shape[1] == 1 and predicted.dtype.kind == "f" and true.shape[1] > 2:
            raise ShapeError(f"{describe(predictions, labels)} differ in their number of classes")
        return predicted, true

    def result(self, loss: float | None = None) -> Classification:
        if self._width is None:
            raise ArgumentError("there are no examples to evaluate")
        threshold = (self._cut or 0) if self._width == 1 else None
        if self._is_in_doubt:  # not sooner, since the scores may turn out to be a regression's
            raise ArgumentError(
                "the graph does not show whether the predictions are probabilities or logits; pass threshold=0.5 or "
                'threshold=0 to evaluate, or kind="regression", or score the output of sd.nn.sigmoid'
            )
        true, predicted, counts = cells = self._tally.cells()
        classes = max(2, self._width, int(true.max()) + 1, int(predicted.max()) + 1)
        support, chosen = _totals(true, counts, classes), _totals(predicted, counts, classes)
        right = _totals(true, counts * (true == predicted), classes)
        precision, recall = right / np.maximum(chosen, 1), right / np.maximum(support, 1)
        f1, areas = 2 * right / np.maximum(support + chosen, 1), self._scores.areas(classes)
        averaged = [1] if classes == 2 else np.flatnonzero(support + chosen)
        return Classification(
            count=int(counts.sum()),
            loss=loss,
            accuracy=float(right.sum() / counts.sum()),
            precision=float(precision[averaged].mean()),
            recall=float(recall[averaged].mean()),
            f1=float(f1[averaged].mean()),
            auroc=math.nan if np.isnan(areas).all() else float(np.nanmean(areas)),
            threshold=None if threshold is None else float(threshold),
            class_precision=precision,
            class_recall=recall,
            class_f1=f1,
            class_auroc=areas,
            support=support,
            _cells=cells,
        )


def _form(width: int) -> str:
    return {0: "one class", 1: "one score"}.get(width, f"{width} scores") + " for each example"


def _totals(places: Array, counts: Array, size: int) -> Array:
    return np.bincount(places, counts, size).astype(np.int64)


def _label_classes(rows: Array) -> Array:
    if rows.shape[1] == 1:
        return rows[:, 0]
    if not is_one_hot(rows):
        raise ArgumentError(
            "labels with a class axis must be one-hot: a single 1 among 0s. "
            "If each element is an example of its own, pass axis=None"
        )
    classes: Array = rows.argmax(1)
    return classes


def _as_classes(values: Array, classes: int, what: str, why: str = "") -> Array:
    numbers = values.astype(np.float64)
    valid = (numbers >= 0) & (numbers < classes) & (numbers == np.floor(numbers))
    if not valid.all():
        raise IndexRangeError(f"the {what} {values[~valid][0]} is not a class from 0 to {classes - 1}{why}")
    return values.astype(np.int64)
