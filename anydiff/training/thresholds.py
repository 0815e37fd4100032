"""Whether a variable holds probabilities or logits, from the ops that make it and read it."""

from __future__ import annotations

from anydiff.ir import Variable, core, dtypes, forms
from anydiff.ir.node import Node
from anydiff.ir.variable import producer

_REARRANGING = ("identity", "flatten", "squeeze", "expand_dims", "moveaxis", "swapaxes", "unstack", "split", "clip")
_MAKING = {**dict.fromkeys(("sigmoid", "hard_sigmoid", "softmax"), 0.5), "logit": 0.0}
_READING = {
    **dict.fromkeys(("log_loss", "logit"), 0.5),
    **dict.fromkeys(("sigmoid", "log_sigmoid", "sigmoid_cross_entropy", "weighted_cross_entropy", "hinge_loss"), 0.0),
}


def _rearranges(node: Node) -> bool:
    return isinstance(node.spec.traits.form, forms.Reshape | forms.View | forms.Convert) or node.op.name in _REARRANGING


def natural_threshold(scores: Variable) -> float | None:
    """0.5 for probabilities, 0 for logits, or None if the graph does not say."""
    while (node := producer(scores)) is not None and _rearranges(node):
        scores = node.inputs[0]
    if scores.dtype == dtypes.bool_:
        return 0.5
    if (node := producer(scores)) is not None and node.op.name in _MAKING:
        return _MAKING[node.op.name]
    alike, found = {scores}, set[float | None]()
    for node in core(scores.graph).nodes:
        if node.inputs and node.inputs[0] in alike:
            alike.update(node.outputs if _rearranges(node) else ())
            found.add(_READING.get(node.op.name))
    found.discard(None)
    return found.pop() if len(found) == 1 else None
