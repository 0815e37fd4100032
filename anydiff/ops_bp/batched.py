"""Derivatives of `ops.batched`."""

from __future__ import annotations

from collections.abc import Collection

from anydiff.ir import Builder, Op, Size, Variable, core, derivative
from anydiff.ir.cloning import call
from anydiff.ir.node import Function, Position
from anydiff.ir.tracing import Region
from anydiff.ir.variable import holds_state, type_of
from anydiff.ops import batched as ops
from anydiff.ops_bp.common.solvers import Gradients, asked_for


def _declare(forward: Op) -> Op:
    def rule(
        sd: Builder,
        operands: list[Variable],
        results: list[Variable],
        dresults: Gradients,
        *,
        use: Function,
        mapped: tuple[bool, ...],
        size: Size,
        wanted: Collection[Position] | None = None,
    ) -> Gradients:
        """The op's own derivative, for each example. A shared operand gets the sum."""
        region, asked = Region(sd), [place for _, place in asked_for(wanted, operands=operands)]
        given = {place: gradient for place, gradient in enumerate(dresults) if gradient is not None}
        inputs = [region.parameter(x.name, type_of(x), holds_state(x)) for x in use.parameters]
        with region.open():
            outputs = call(sd, use, inputs)
            seeds = [(outputs[place], region.parameter("gradient", type_of(outputs[place]))) for place in given]
            gradients = zip(asked, core(sd).backpropagate(seeds, [inputs[place] for place in asked]), strict=True)
        found = {place: gradient for place, gradient in gradients if gradient is not None}
        region.returns(list(found.values()), stop_at=outputs)  # the results are known already
        function = region.close([*inputs, *outputs, *(seed for _, seed in seeds)])
        flags = [*mapped, *[True] * (len(results) + len(given))]
        each = dict(
            zip(found, core(sd).batch(function, [*operands, *results, *given.values()], flags, size), strict=True)
        )
        return [
            None if n not in each else each[n] if is_mapped else each[n].sum(0) for n, is_mapped in enumerate(mapped)
        ]

    rule.__name__ = f"{forward.name}_bp"
    ports = dict.fromkeys(["operands", "results", "dresults"], "any*")
    return derivative(forward, inputs=ports, outputs={"doperands": "any*"})(rule)


batched_bp, batched_with_states_bp = map(_declare, (ops.batched, ops.batched_with_states))
