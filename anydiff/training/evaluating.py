"""Scoring a graph on a data set."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from anydiff.ir import ArgumentError, Variable
from anydiff.training import metrics
from anydiff.training.batches import DataSet, holds_arrays
from anydiff.training.step import total

if TYPE_CHECKING:
    from anydiff._graph import Graph

Scores = metrics.Classification | metrics.Regression


class Evaluation:
    """The mean loss over a data set and, if `predictions` is given, their scores against `labels`."""

    def __init__(self, sd: Graph, losses: list[Variable], predictions: Any, labels: Any, **options: Any) -> None:
        self._sd, self._losses, self._options = sd, losses, options
        self._predictions = None if predictions is None else sd._own(predictions)
        self.unfed = [labels] if isinstance(labels, str) and labels not in sd else []
        self._labels = None if labels is None or self.unfed else sd._own(labels)

    def run(self, data: DataSet) -> tuple[float | None, Scores | None]:
        shown = [variable for variable in (self._predictions, self._labels) if variable is not None]
        scorer, weighted, count = metrics.AnyKind(**self._options), 0.0, 0
        for arrays, size, _ in data.batches():
            results = self._sd.output(
                {k: a for k, a in arrays.items() if isinstance(k, Variable)}, self._losses + shown
            )
            weighted += size * sum(total(results[loss]) for loss in self._losses)
            count += size
            if self._predictions is not None:
                if self.unfed and self.unfed[0] not in arrays:
                    raise ArgumentError(f'labels is "{self.unfed[0]}", which is neither a variable nor in the data')
                pair = results[self._predictions], arrays[self.unfed[0]] if self.unfed else results[self._labels]
                scorer.add(*pair)
        loss = weighted / count if self._losses else None
        return loss, None if self._predictions is None else scorer.result(loss)


def evaluate(sd: Graph, data: Any, predictions: Any, labels: Any, batch_size: int | None, **options: Any) -> Scores:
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
    can_be_fed = sd._losses and needed.issuperset(sd.variables("placeholder", upstream_of=sd._losses))
    evaluation = Evaluation(sd, sd._losses if can_be_fed else [], predictions, labels, **options)
    scores = evaluation.run(DataSet(sd, data, batch_size, "the data", 1, evaluation.unfed))[1]
    assert scores is not None
    return scores
