"""What `sd.evaluate` returns. A scorer takes batches with `add(predictions, labels)`, and then gives its `result()`."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from anydiff.ir import ArgumentError, shapes
from anydiff.support.errors import Error
from anydiff.training.metrics.classification import Classification, ClassificationScorer
from anydiff.training.metrics.regression import Regression, RegressionScorer
from anydiff.training.metrics.rows import as_rows, is_one_hot

__all__ = ["AnyKind", "Classification", "Kind", "Regression", "kind_of", "scorer"]

Kind = Literal["classification", "regression"]


def scorer(
    kind: Kind,
    *,
    axis: int | None = -1,
    threshold: float | None = None,
    ignore_index: int | None = None,
    natural_threshold: float | None = None,
) -> ClassificationScorer | RegressionScorer:
    """`axis` holds the classes or the columns. With `None`, each element is an example."""
    shapes.require_choice(kind, "kind", "classification", "regression")
    if kind == "classification":
        return ClassificationScorer(axis, threshold, ignore_index, natural_threshold)
    if threshold is not None or ignore_index is not None:
        raise ArgumentError("threshold and ignore_index apply to classification, not to regression")
    return RegressionScorer(axis)


def kind_of(predictions: Any, labels: Any, *, axis: int | None = -1, ignore_index: int | None = None) -> Kind:
    """The kind that a batch suggests.

    It is classification if one of the two has a class axis that the other lacks, or neither is of floats.
    Otherwise it is classification only if all labels are 0, 1 or `ignore_index`; rows of floats must be one-hot too.
    """
    predicted, true = as_rows(predictions, labels, axis)
    if predicted.shape != true.shape or "f" not in (predicted.dtype.kind, true.dtype.kind):
        return "classification"
    if true.shape[1] > 1 and true.dtype.kind == "f":
        are_classes = is_one_hot(true)
    else:
        are_classes = bool(np.isin(true, [0, 1] if ignore_index is None else [0, 1, ignore_index]).all())
    return "classification" if are_classes else "regression"


class AnyKind:
    """A scorer of `kind`, or else of the kind that all the batches together suggest."""

    def __init__(
        self,
        kind: Kind | None = None,
        axis: int | None = -1,
        natural_threshold: float | None = None,
        **for_classes: Any,
    ) -> None:
        if kind is None and any(option is not None for option in for_classes.values()):
            kind = "classification"
        self._axis = axis
        self._scorer = scorer(kind or "classification", axis=axis, natural_threshold=natural_threshold, **for_classes)
        # Labels of 0 and 1 may be only the start of a regression, so that is scored too while it is possible.
        self._spare = None if kind else RegressionScorer(axis)

    def add(self, predictions: Any, labels: Any) -> None:
        if self._spare and kind_of(predictions, labels, axis=self._axis) == "regression":
            self._scorer, self._spare = self._spare, None
        self._scorer.add(predictions, labels)
        if self._spare:
            try:
                self._spare.add(predictions, labels)
            except Error:
                self._spare = None

    def result(self, loss: float | None) -> Classification | Regression:
        return self._scorer.result(loss=loss)
