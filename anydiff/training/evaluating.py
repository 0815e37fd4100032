"""Scoring a graph on a data set."""

from __future__ import annotations

from typing import Any

import numpy as np

from anydiff.ir import ArgumentError, Variable, core, dtypes
from anydiff.ir.types import TensorType
from anydiff.ir.variable import serial_of, set_name
from anydiff.runtime.graph import BaseGraph
from anydiff.training import metrics
from anydiff.training.batches import DataSet, holds_arrays
from anydiff.training.terms import Analysis, added, is_empty
from anydiff.training.thresholds import natural_threshold
from anydiff.transforms.substitution import substitute

Scores = metrics.Classification | metrics.Regression


class _WholeLoss:
    """The loss of a data set as one batch. `parts` are added up over the batches, and fed to `totals` for `value`."""

    def __init__(self, sd: BaseGraph, losses: list[Variable]) -> None:
        with core(sd).unlisted():
            terms = Analysis(sd, losses, ()).terms(losses)
            tops = [
                sd.where(is_empty(m), 0, m.term) * m.divisor if m.counts else m.term * m.divisor for m in terms.means
            ]
            parts = [*terms.sums, *tops, *(0 if term is None else term for term in (terms.summed, terms.fixed))]
            self.parts = sd.stack([sd.as_variable(part, dtypes.float64) for part in parts])
            self.totals = Variable(
                sd, "<totals>", "placeholder", TensorType(dtypes.float64, (len(parts),)), core(sd).root
            )
            totals = list(self.totals)
            whole, numerators = dict(zip(terms.sums, totals, strict=False)), totals[len(terms.sums) :]
            divisors = substitute(sd, [mean.divisor for mean in terms.means], whole)
            function = None if terms.function is None else substitute(sd, [terms.function], whole)[0]
            # A mean of nothing is left out if another has something.
            means = [
                sd.where(d == 0, 0, n / d) if len(divisors) > 1 else n / d
                for n, d in zip(numerators, divisors, strict=False)
            ]
            self.value: Any = added([*means, function, *totals[-2:]])
        set_name(self.parts, "<parts of the loss>")  # results are keyed by name


class Evaluation:
    """The loss of a data set and, if `predictions` is given, their scores against `labels`."""

    def __init__(self, sd: BaseGraph, losses: list[Variable], predictions: Any, labels: Any, **options: Any) -> None:
        key = "whole loss", *(serial_of(loss) for loss in losses)
        self._loss: _WholeLoss | None = core(sd).cached(key, lambda: _WholeLoss(sd, losses)) if losses else None
        self._sd, self._options = sd, options
        self._predictions = None if predictions is None else core(sd).own(predictions)
        self.unfed = [labels] if isinstance(labels, str) and labels not in sd else []
        self._labels = None if labels is None or self.unfed else core(sd).own(labels)

    def run(self, data: DataSet) -> tuple[float | None, Scores | None]:
        sd, whole, predictions = self._sd, self._loss, self._predictions
        asked = [variable for variable in (whole and whole.parts, predictions, self._labels) if variable is not None]
        threshold = None if predictions is None else natural_threshold(predictions)
        scorer, totals, count = metrics.AnyKind(**self._options, natural_threshold=threshold), np.zeros(()), 0
        for batch in data.batches():
            feeds = {key: array for key, array in batch.arrays.items() if isinstance(key, Variable)}
            results, count = sd.output(feeds, asked), count + batch.size
            if whole is not None:
                results[whole.parts][-1] *= batch.size  # what is no sum or mean is weighted by examples
                totals = totals + results[whole.parts]
            if predictions is not None:
                if self.unfed and self.unfed[0] not in batch.arrays:
                    raise ArgumentError(f'labels is "{self.unfed[0]}", which is neither a variable nor in the data')
                scorer.add(results[predictions], batch.arrays[self.unfed[0]] if self.unfed else results[self._labels])
        loss = None
        if whole is not None:
            totals[-1] /= count
            loss = float(whole.value.eval(feeds | {whole.totals: totals}))
        return loss, None if predictions is None else scorer.result(loss)


def evaluate(sd: BaseGraph, data: Any, predictions: Any, labels: Any, batch_size: int | None, **options: Any) -> Scores:
    if predictions is None and len(sd.outputs) != 1:
        raise ArgumentError("say which variable holds the predictions")
    predictions = sd.outputs[0] if predictions is None else predictions
    needed = set(sd.variables("placeholder", upstream_of=predictions))
    if labels is None:
        others = [key for key in (data if holds_arrays(data) else sd.inputs) if key not in sd or sd[key] not in needed]
        if len(others) != 1:
            raise ArgumentError("say which variable, or which key of the data, holds the labels")
        labels = others[0]
    if labels in sd:
        needed.update(sd.variables("placeholder", upstream_of=labels))
    needed.update(sd[key] for key in (data if holds_arrays(data) else ()) if key in sd)
    can_be_fed = core(sd).losses and needed.issuperset(sd.variables("placeholder", upstream_of=core(sd).losses))
    evaluation = Evaluation(sd, core(sd).losses if can_be_fed else [], predictions, labels, **options)
    scores = evaluation.run(DataSet(sd, data, batch_size, "the data", 1, evaluation.unfed))[1]
    assert scores is not None
    return scores
