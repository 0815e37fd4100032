"""Losses."""

from __future__ import annotations

import numpy as np

from anydiff.ir import Builder, Variable, shapes
from anydiff.ops.common.losses import weighted
from anydiff.ops.conversion import with_shape
from anydiff.ops.gathering import in_range
from anydiff.serialization.onnx_import.rules.activations import precise_log_softmax, widened
from anydiff.serialization.onnx_import.table import OnnxNode, rule

_NO_LABEL = int(np.iinfo("int64").min)


@rule("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(
    sd: Builder, node: OnnxNode, scores: Variable, labels: Variable, weights: Variable | None
) -> tuple[Variable, Variable]:
    logs = precise_log_softmax(widened(scores), 1)
    loss = negative_log_likelihood(sd, node, logs, labels, weights)
    return sd.as_variable(loss, scores.dtype), sd.as_variable(logs, scores.dtype)


@rule("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    sd: Builder, node: OnnxNode, logs: Variable, labels: Variable, weights: Variable | None
) -> Variable:
    shapes.require_rank(logs.shape, "input", 2, or_more=True)
    reduction, (batch, classes, *space) = node.choice("reduction", "mean", "sum", "none"), logs.shape
    labels = with_shape(sd, labels, (batch, *space), "target").astype("int64")
    counted = labels != node.get("ignore_index", _NO_LABEL)
    labels = in_range(sd, sd.where(counted, labels, 0), classes, "target")
    chosen = sd.squeeze(sd.take_along_axis(widened(logs), labels.expand_dims(1), 1), 1)
    shares = counted.astype(chosen.dtype)
    if weights is not None:
        shares = sd.where(counted, sd.take(widened(with_shape(sd, weights, (classes,), "weight")), labels, 0), 0)
    losses = weighted(sd, shares, sd.where(counted, -chosen, 0))
    if reduction != "none":
        losses = losses.sum() if reduction == "sum" else losses.sum() / shares.sum()
    return sd.as_variable(losses, logs.dtype)
