"""The gradient of several calls, as if their batches were one.

Each mean has its own accumulator, since its divisor is only known at the last call. So has each sum that the loss
is some other function of.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from anydiff.ir import ArgumentError, Builder, Variable, dtypes
from anydiff.training.terms import Analysis, Mean, Terms, added, function_of, is_empty, packed, unpacked
from anydiff.transforms.derivatives import loss_gradients
from anydiff.transforms.substitution import substitute

Values = dict[Variable, Variable]


class _Source(NamedTuple):
    """What one accumulator adds up the gradient of."""

    term: Variable
    mean: Mean | None = None
    is_operand: bool = False  # of the loss's function


class Accumulation:
    """`totals` is what a step keeps beside the accumulators. With none, the calls' gradients are simply averaged."""

    def __init__(self, sd: Builder, analysis: Analysis, terms: Terms, calls: int) -> None:
        self._sd, self._terms, self._calls = sd, terms, calls
        if mixing := terms.mixing or analysis.mixing_of_examples():
            raise mixing.blame(
                ArgumentError(
                    "it mixes the batch's examples, so accumulated calls cannot give the loss of one batch. Use "
                    "accumulate=1, or give each example its own call's loss: sd.broadcast_to(loss, x.shape[:1]).mean()"
                    '. If another dim counts the examples, name it "batch"'
                )
            )
        means, fixed, summed = sorted(terms.means, key=lambda mean: bool(mean.counts)), terms.fixed, terms.summed
        self._sources = [_Source(sd.where(is_empty(m), 0, m.term) if m.counts else m.term, m) for m in means]
        if fixed is not None and means:  # the mean of a constant is that constant
            self._sources[0] = _Source(self._sources[0].term + fixed, means[0])
        elif fixed is not None:
            summed = added([summed, fixed / calls])
        self._sources += [] if summed is None else [_Source(summed)]
        self._sources += [_Source(total, is_operand=True) for total in terms.sums if total in analysis.trained]
        self.is_one_term = len(self._sources) <= 1 and terms.function is None
        is_plain = not means and terms.summed is None and terms.function is None
        self.accumulators, self.totals = (
            max(len(self._sources), 1),
            0 if is_plain else sum(int(total.size) for total in terms.sums) + 1,
        )

    def gradients(
        self, accumulators: dict[Variable, list[Variable]], totals: Variable, given: Values
    ) -> tuple[Values, Values, Values]:
        """The gradients so far, the new values of the states, and each sum's total. `given` are the user's own."""
        sd, terms, weights = self._sd, self._terms, list(accumulators)
        # The last total counts the calls, so that there is always one.
        stored = {totals: totals + packed(sd, [*terms.sums, 1])}
        whole = unpacked(sd.stop_gradient(stored[totals]), terms.sums)
        function = function_of(sd, terms, whole, self._calls)
        parts: list[Sequence[Variable]] = [] if function is None else [loss_gradients(sd, [function], weights)[0]]
        for number, (term, mean, is_operand) in enumerate(self._sources):
            scale, factor = sd.as_variable(1, dtypes.float64), sd.as_variable(1, dtypes.float64)
            if mean is not None:
                scale, divisor = mean.divisor, substitute(sd, [mean.divisor], whole)[0].astype(dtypes.float64)
                factor = sd.where(divisor == 0, 0, 1 / divisor)
            elif is_operand:
                factor = loss_gradients(sd, [] if function is None else [function], [whole[term]])[0][0]
            own, others = [accumulators[w][number] for w in weights], [w for w in weights if w not in given]
            found = given | dict(zip(others, loss_gradients(sd, [term], others)[0], strict=True))
            for old, gradient in zip(own, map(found.__getitem__, weights), strict=True):
                more = sd.as_variable(gradient, old.dtype) * scale.astype(old.dtype)
                stored[old] = old + (sd.where(scale == 0, 0, more) if mean and mean.counts else more)
            parts.append([stored[old] * factor.astype(old.dtype) for old in own])
        gradients = {
            weight: sum(sd.as_variable(part, dtypes.widened(weight.dtype)) for part in own)
            for weight, *own in zip(weights, *parts, strict=True)
        }
        return gradients, stored, whole  # type: ignore[return-value]
