"""The exact area under the ROC curve, which needs every score."""

from __future__ import annotations

import numpy as np

from anydiff.training.metrics.rows import Array

MAX_SCORES = 2**24  # examples times classes
_SUM_TOLERANCE = 0.02  # wide enough for probabilities that were rounded to bfloat16
_HUGE = 1e300  # stands in for an infinite logit, so that differences are defined


class KeptScores:
    """The scores of all batches, until there are too many."""

    def __init__(self) -> None:
        self._batches: list[tuple[Array, Array]] = []
        self._size = 0

    def add(self, scores: Array, labels: Array) -> None:
        self._size += scores.size
        if self._size <= MAX_SCORES:
            self._batches.append((scores.copy(), labels))
        else:
            self._batches.clear()

    def areas(self, classes: int) -> Array:
        """Each class against the rest. NaN for a class that is no example's or every example's."""
        areas = np.full(classes, np.nan)
        if not self._batches:
            return areas
        batches = [scores for scores, _ in self._batches]
        labels = np.concatenate([labels for _, labels in self._batches])
        if batches[0].shape[1] > 1 and not all(map(_are_probabilities, batches)):
            batches = list(map(_log_odds, batches))
        scores = np.concatenate(batches)
        if classes == 2:
            areas[:] = _area(scores[:, -1], labels == 1)
        else:
            for label in np.unique(labels):
                areas[label] = _area(scores[:, label], labels == label)
        return areas


def _area(scores: Array, is_positive: Array) -> float:
    """The share of the pairs of a positive and a negative that are in order. A tie counts half."""
    positives, negatives = np.sort(scores[is_positive]), np.sort(scores[~is_positive])
    if not positives.size or not negatives.size:
        return np.nan
    below, up_to = negatives.searchsorted(positives, "left"), negatives.searchsorted(positives, "right")
    return int(below.sum() + up_to.sum()) / (2 * positives.size * negatives.size)


def _are_probabilities(rows: Array) -> bool:
    return bool(rows.min() >= 0 and rows.max() <= 1 and np.abs(rows.sum(1) - 1).max() <= _SUM_TOLERANCE)


def _log_odds(logits: Array) -> Array:
    """In the order of the softmax, without the false ties that its rounding to 0 and 1 makes."""
    logits = np.clip(logits.astype(np.float64), -_HUGE, _HUGE)
    gaps = logits - logits.max(1, keepdims=True)
    others = np.sort(gaps, 1)[:, :-1]  # sorted, so that the order of the classes cannot change how sums round
    second = others[:, -1:]
    of_the_top = -second - np.log(np.exp(others - second).sum(1, keepdims=True))
    rest = np.maximum(np.exp(others).sum(1, keepdims=True) - np.exp(gaps), 0)
    odds: Array = np.where(gaps == 0, of_the_top, gaps - np.log1p(rest))
    return odds
