"""What the losses share."""

from __future__ import annotations

from typing import Any, Literal

from anydiff.ir import Builder, Variable, shapes
from anydiff.ops.common.families import composite


def _has_weight(sd: Builder, weights: Variable | None, **others: Any) -> Variable | None:
    return None if weights is None else (weights != 0).any()


loss = composite("loss", counts_targets=_has_weight)


def reduce_losses(
    sd: Builder,
    losses: Variable,
    weights: Variable | None,
    reduction: str,
    per: Literal["element", "total weight", "nonzero weight"] = "element",
) -> Variable:
    """Weigh each loss, then take the "mean", the "sum" or "none". `per` is what a weighted mean divides by."""
    shapes.require_choice(reduction, "reduction", "mean", "sum", "none")
    if weights is not None:
        weights = sd.broadcast_to(weights, losses.shape)
        losses = weighted(sd, weights, losses)
    if reduction != "mean":
        return losses.sum() if reduction == "sum" else losses
    if weights is None or per == "element":
        return losses.mean()
    return losses.sum() / (weights.sum() if per == "total weight" else sd.math.maximum((weights != 0).sum(), 1))


def weighted(sd: Builder, weight: Variable, x: Variable) -> Variable:
    """`weight * x`, where a weight of 0 leaves out a NaN or an infinity. A finite `x` is still that weight's slope."""
    return weight * sd.where((weight == 0) & ~sd.math.isfinite(x), 0, x)
