"""Metrics of predicted numbers."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from anydiff.ir import ArgumentError, ShapeError
from anydiff.training.metrics.report import Report, breakdown
from anydiff.training.metrics.rows import Array, as_rows, describe


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Regression(Report):
    """How near predictions came to their labels, over `count` examples. Print it for a report.

    The arrays named `column_*` hold each column's own figure. `mse`, `mae` and `r2` are their means,
    `rmse` is the root of `mse`, and `max_error` is the largest of all. Where a column's labels are all equal,
    its `r2` is 1 if it was predicted exactly and otherwise 0. With one example it is NaN.
    """

    mse: float
    rmse: float
    mae: float
    r2: float
    max_error: float
    column_mse: Array
    column_rmse: Array
    column_mae: Array
    column_r2: Array
    column_max_error: Array

    _headline = ("mse", "rmse", "mae", "r2", "max_error")

    def __str__(self) -> str:
        parts = [f"Regression of {self.count:,} examples", self._summary()]
        if len(self.column_mse) > 1:
            columns = {name: getattr(self, f"column_{name}") for name in self._headline}
            parts.append(breakdown("column", range(len(self.column_mse)), columns))
        return "\n\n".join(parts)


class RegressionScorer:
    """Predictions and labels have the same shape, with the columns along `axis`. A single column may lack the axis."""

    def __init__(self, axis: int | None = -1) -> None:
        self._axis = axis
        self._count = 0

    def _start(self, first_labels: Array) -> None:
        self._origin = first_labels.copy()  # measured from here, equal labels have a spread of exactly 0
        self._mean, self._spread, self._squares, self._sizes, self._largest = np.zeros((5, len(first_labels)))

    @np.errstate(over="ignore", invalid="ignore")
    def add(self, predictions: Any, labels: Any) -> None:
        predicted, true = (rows.astype(np.float64) for rows in as_rows(predictions, labels, self._axis))
        if predicted.shape != true.shape:
            raise ShapeError(f"regression needs one prediction for each label, not {describe(predictions, labels)}")
        for what, values in ("predictions", predicted), ("labels", true):
            if not np.isfinite(values).all():
                raise ArgumentError(f"the {what} hold {'NaN' if np.isnan(values).any() else 'an infinity'}")
        if not len(true):
            return
        if not self._count:
            self._start(true[0])
        if true.shape[1] != len(self._origin):
            raise ShapeError(
                f"this batch has {true.shape[1]} columns, but an earlier one had {len(self._origin)}. "
                "If each element is an example of its own, pass axis=None"
            )
        errors = np.abs(predicted - true)
        self._squares += (errors**2).sum(0)
        self._sizes += errors.sum(0)
        self._largest = np.maximum(self._largest, errors.max(0))
        self._add_spread(true - self._origin)

    def _add_spread(self, labels: Array) -> None:
        """Pool the squared deviations from the mean. A sum of raw squares would cancel when the mean is large."""
        mean, share = labels.mean(0), len(labels) / (self._count + len(labels))
        self._spread += ((labels - mean) ** 2).sum(0) + (mean - self._mean) ** 2 * self._count * share
        self._mean += (mean - self._mean) * share
        self._count += len(labels)

    @np.errstate(all="ignore")
    def result(self, loss: float | None = None) -> Regression:
        if not self._count:
            raise ArgumentError("there are no examples to evaluate")
        mse, mae = self._squares / self._count, self._sizes / self._count
        r2 = np.where(self._spread == 0, self._largest == 0, 1 - self._squares / self._spread)
        if self._count == 1:
            r2[:] = np.nan
        return Regression(
            count=self._count,
            loss=loss,
            mse=float(mse.mean()),
            rmse=math.sqrt(mse.mean()),
            mae=float(mae.mean()),
            r2=float(r2.mean()),
            max_error=float(self._largest.max()),
            column_mse=mse,
            column_rmse=np.sqrt(mse),
            column_mae=mae,
            column_r2=r2,
            column_max_error=self._largest,
        )
