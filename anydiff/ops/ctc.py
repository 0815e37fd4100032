"""The connectionist temporal classification loss."""

from __future__ import annotations

import math

from anydiff.ir import FLOATS, INTEGERS, ArgumentError, Builder, Size, Variable, op, shapes
from anydiff.ops.common.losses import reduce_losses
from anydiff.ops.conversion import with_shape
from anydiff.ops.creation import positions_along
from anydiff.ops.cumulative import shifted
from anydiff.ops.gathering import in_range, zeros_if_all


def _lengths(sd: Builder, given: Variable | None, batch: Size, most: Size, what: str) -> Variable:
    """Checked lengths, as a column."""
    if given is None:
        return sd.full((batch, 1), most, "int64")
    return in_range(sd, with_shape(sd, given, (batch,), what), most + 1, what).expand_dims(1)


def _labels(sd: Builder, target: Variable, lengths: Variable, classes: Size, blank: int) -> Variable:
    """The checked labels of each sample, followed by at least one blank."""
    target = sd.pad(target.astype("int64"), ((0, 0), (0, 1)))
    in_use = positions_along(sd, target.shape[1], 1, 2) < lengths
    labels = in_range(sd, sd.where(in_use, target, blank), classes, "target")
    return labels + zeros_if_all(sd, ~in_use | (target != blank), f"target must not hold the blank, {blank}")


def _log_prefixes(sd: Builder, log_probabilities: Variable, labels: Variable, frames: Variable, blank: int) -> Variable:
    """At [n, i], the log-probability that the frames of sample n spell its first i labels."""
    repeats = labels == shifted(sd, labels, 1, blank)

    def spelled(in_gap: Variable, in_label: Variable) -> Variable:
        return sd.math.logaddexp(in_gap, shifted(sd, in_label, 1, -math.inf))

    # A path is either in the gap of blanks before label i, or in label i.
    def trip(paths: tuple[Variable, ...], frame: tuple[Variable, ...]) -> tuple[tuple[Variable, ...], None]:
        (in_gap, in_label), (of_blank, of_label, is_real) = paths, frame
        ready = spelled(in_gap, in_label)
        entering = sd.where(repeats, in_gap, ready)  # only a blank can part two equal labels
        moved = ready + of_blank, sd.math.logaddexp(in_label, entering) + of_label
        return tuple(sd.where(is_real, new, old) for new, old in zip(moved, paths, strict=True)), None

    nowhere = sd.full(labels.shape, -math.inf, log_probabilities.dtype)
    start = sd.where(positions_along(sd, labels.shape[1], 1, 2) == 0, 0, nowhere), nowhere
    of_blanks = sd.take(log_probabilities, [blank], 2)
    of_labels = sd.take_along_axis(log_probabilities, labels.expand_dims(0), 2)
    are_real = positions_along(sd, log_probabilities.shape[0], 0, 3) < frames
    return spelled(*sd.scan(trip, start, (of_blanks, of_labels, are_real))[0])


@op(
    inputs={"prediction": "T", "target": "I", "weights": "T?", "input_lengths": "J?", "target_lengths": "K?"},
    outputs={"y": "T"},
    dtypes={"T": FLOATS, "I": INTEGERS, "J": INTEGERS, "K": INTEGERS},
    namespace="loss",
)
def ctc(
    sd: Builder,
    prediction: Variable,
    target: Variable,
    *,
    weights: Variable | None = None,
    reduction: str = "mean",
    input_lengths: Variable | None = None,
    target_lengths: Variable | None = None,
    blank: int = 0,
    zero_infinity: bool = False,
) -> Variable:
    """Minus the log-probability of all paths that spell `target` once repeats are merged and blanks dropped.

    `prediction` holds log-probabilities, (time, batch, classes), and `target` is (batch, length).
    What lies beyond a sample's `input_lengths` or `target_lengths` is ignored. A label that is
    `blank` is an `IndexRangeError`. As in PyTorch, "mean" divides each sample's loss by its
    target's length and then averages over the batch. `weights` has one value for each sample.

    A target that no path spells gives inf, or 0 with `zero_infinity`, and a gradient of 0. The
    gradient is the true one in `prediction`; PyTorch's agrees with it only behind a `log_softmax`.
    """
    shapes.require_rank(prediction.shape, "prediction", 3)
    shapes.require_rank(target.shape, "target", 2)
    shapes.as_flag(zero_infinity, "zero_infinity")
    time, batch, classes = prediction.shape
    if not shapes.is_int(blank) or blank < 0 or (isinstance(classes, int) and blank >= classes):
        raise ArgumentError(f"blank must be the number of one of the {classes} classes, not {blank!r}")
    target = with_shape(sd, target, (batch, target.shape[1]), "target")
    frames = _lengths(sd, input_lengths, batch, time, "input_lengths")
    lengths = _lengths(sd, target_lengths, batch, target.shape[1], "target_lengths")
    if weights is not None:  # the scan would multiply an ignored sample's NaN by 0
        is_ignored = sd.broadcast_to(weights, (batch,)).expand_dims(1) == 0
        prediction = sd.where(is_ignored & ~(prediction < math.inf), -math.inf, prediction)
    prefixes = _log_prefixes(sd, prediction, _labels(sd, target, lengths, classes, blank), frames, blank)
    losses = -sd.take_along_axis(prefixes, lengths, 1)
    losses = sd.where(losses == math.inf, 0 if zero_infinity else math.inf, losses)
    if reduction == "mean":
        losses = losses / sd.math.maximum(lengths, 1)
    return reduce_losses(sd, losses.squeeze(1), weights, reduction)
