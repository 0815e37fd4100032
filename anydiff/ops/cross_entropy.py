"""Cross-entropies, and the other losses between probabilities."""

from __future__ import annotations

from anydiff.ir import FLOATS, INTEGERS, ArgumentError, Builder, Variable, core, dims, op, shapes
from anydiff.ops.common.families import composite
from anydiff.ops.common.losses import reduce_losses, weighted
from anydiff.ops.conversion import with_shape
from anydiff.ops.creation import positions_along
from anydiff.ops.gathering import in_range
from anydiff.ops.normalization import along

_LOWEST_LOG = -100


@composite("internal", elementwise=True)
def logistic_loss(sd: Builder, x: Variable, target: Variable) -> Variable:
    """The binary cross-entropy of each logit."""
    return sd.math.maximum(x, 0) - x * target + sd.math.log1p(sd.math.exp(-abs(x)))


@composite("loss")
def sigmoid_cross_entropy(
    sd: Builder,
    prediction: Variable,
    target: Variable,
    *,
    weights: Variable | None = None,
    reduction: str = "mean",
) -> Variable:
    """The binary cross-entropy of logits against probabilities of the same shape.

    `weights` broadcast to that shape, and "mean" divides by the number of elements.
    """
    losses = core(sd).ops.logistic_loss(prediction, with_shape(sd, target, prediction.shape, "target"))
    return reduce_losses(sd, losses, weights, reduction)


@composite("loss")
def weighted_cross_entropy(
    sd: Builder,
    prediction: Variable,
    target: Variable,
    *,
    weights: Variable | None = None,
    reduction: str = "mean",
    pos_weight: Variable | None = None,
) -> Variable:
    """`sigmoid_cross_entropy`, with the term of the positive class multiplied by `pos_weight`.

    `pos_weight` is what SameDiff's op calls its weights. It and `weights` broadcast to the shape of
    `prediction`, and "mean" divides by the number of elements.
    """
    target = with_shape(sd, target, prediction.shape, "target")
    positive = target if pos_weight is None else target * sd.broadcast_to(pos_weight, target.shape)
    losses = weighted(sd, positive, -sd.nn.log_sigmoid(prediction))
    losses = losses + weighted(sd, 1 - target, -sd.nn.log_sigmoid(-prediction))
    return reduce_losses(sd, losses, weights, reduction)


@composite("loss")
def log_loss(
    sd: Builder, prediction: Variable, target: Variable, *, weights: Variable | None = None, reduction: str = "mean"
) -> Variable:
    """The binary cross-entropy of probabilities against probabilities of the same shape.

    As in PyTorch, each logarithm stops at -100; there its slope is 0. A prediction outside 0 to 1
    gives NaN. `weights` broadcast to that shape, and "mean" divides by the number of elements.
    """
    target = with_shape(sd, target, prediction.shape, "target")
    logs = sd.math.log(prediction), sd.math.log1p(-prediction)
    log_yes, log_no = (sd.where(log < _LOWEST_LOG, _LOWEST_LOG, log) for log in logs)
    return reduce_losses(sd, -(target * log_yes + (1 - target) * log_no), weights, reduction)


@composite("loss")
def kl_divergence(
    sd: Builder,
    prediction: Variable,
    target: Variable,
    *,
    weights: Variable | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Variable:
    """`target * (log(target) - prediction)`, where `prediction` holds log-probabilities, as in PyTorch.

    With `log_target`, so does `target`. "mean" divides by the number of elements, and "batchmean"
    by the size of axis 0, which gives the mean divergence of a batch. Where the target's
    probability is 0, the loss and its gradients are 0.
    """
    shapes.require_choice(reduction, "reduction", "mean", "batchmean", "sum", "none")
    shapes.as_flag(log_target, "log_target")
    target = with_shape(sd, target, prediction.shape, "target")
    share, log_share = (sd.math.exp(target), target) if log_target else (target, sd.math.log(target))
    losses = sd.where(share == 0, 0, share * (log_share - prediction))
    if reduction == "batchmean":
        return reduce_losses(sd, losses, weights, "sum") / dims.product(losses.shape[:1])
    return reduce_losses(sd, losses, weights, reduction)


def _weighted_surprise(
    sd: Builder, prediction: Variable, weights: Variable | None, axis: int, label_smoothing: float
) -> tuple[Variable, Variable | None]:
    """Minus each class's weighted log-probability, and the classes' weights."""
    shapes.require_range(label_smoothing, "label_smoothing", 0, 1)
    surprise = -sd.nn.log_softmax(prediction, axis)
    if weights is None:
        return surprise, None
    weights = along(sd, weights, prediction, (axis,), "weights, which has one value for each class,")
    return weighted(sd, weights, surprise), weights


@composite("loss")
def softmax_cross_entropy(
    sd: Builder,
    prediction: Variable,
    target: Variable,
    *,
    weights: Variable | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    axis: int | None = None,
) -> Variable:
    """The cross-entropy of logits against probabilities of the same shape, as in PyTorch.

    The classes lie along `axis`, by default 1 (0 for a vector). `weights` has one value for each
    class. A class whose probability or weight is 0 adds nothing, so a target of all zeros is ignored.
    """
    axis = shapes.as_axis(int(prediction.ndim > 1) if axis is None else axis, prediction.ndim)
    surprise, _ = _weighted_surprise(sd, prediction, weights, axis, label_smoothing)
    target = with_shape(sd, target, prediction.shape, "target")
    if label_smoothing:
        target = target * (1 - label_smoothing) + label_smoothing / sd.as_variable(prediction.shape[axis], target.dtype)
    return reduce_losses(sd, weighted(sd, target, surprise).sum(axis), None, reduction)


def _class_axis(prediction: Variable, target: Variable, axis: int | None) -> int:
    if axis is not None or prediction.ndim < 3:
        return shapes.as_axis(-1 if axis is None else axis, prediction.ndim)
    second, last = (shapes.reduced_shape(prediction.shape, [a], False) for a in (1, prediction.ndim - 1))
    fits = [shape == target.shape for shape in (second, last)]
    if not any(fits):
        fits = [not shapes.shapes_differ(shape, target.shape) for shape in (second, last)]
    if all(fits):
        raise ArgumentError("the shapes fit classes on axis 1 and on the last axis alike; say which with axis=")
    return prediction.ndim - 1 if fits[1] else 1


@op(
    inputs={"prediction": "T", "target": "I", "weights": "T?"},
    outputs={"y": "T"},
    dtypes={"T": FLOATS, "I": INTEGERS},
    namespace="loss",
)
def sparse_softmax_cross_entropy(
    sd: Builder,
    prediction: Variable,
    target: Variable,
    *,
    weights: Variable | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    axis: int | None = None,
) -> Variable:
    """The cross-entropy of logits against class numbers, as in PyTorch.

    `target` has the shape of `prediction` without `axis`, the classes. By default that is axis 1
    or the last, whichever fits. `weights` has one value for each class, and "mean" divides by the
    total weight of the targets. Targets equal to `ignore_index` count for nothing; any other
    outside the classes is an error.
    """
    axis = _class_axis(prediction, target, axis)
    classes = prediction.shape[axis]
    target = with_shape(sd, target, shapes.reduced_shape(prediction.shape, [axis], False), "target").astype("int64")
    counted = target != ignore_index
    labels = in_range(sd, sd.where(counted, target, 0), classes, "target")
    chosen = labels.expand_dims(axis) == positions_along(sd, classes, axis, prediction.ndim)
    surprise, weights = _weighted_surprise(sd, prediction, weights, axis, label_smoothing)
    losses = sd.where(chosen, surprise, 0).sum(axis)
    if label_smoothing:
        losses = losses * (1 - label_smoothing) + label_smoothing * surprise.mean(axis)
    losses = sd.where(counted, losses, 0)
    if reduction != "mean":
        return reduce_losses(sd, losses, None, reduction)
    share = sd.as_variable(1, losses.dtype) if weights is None else sd.where(chosen, weights, 0).sum(axis)
    return losses.sum() / sd.where(counted, share, 0).sum()
