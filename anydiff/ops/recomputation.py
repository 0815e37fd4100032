"""Functions whose inner values are not kept for derivatives, but computed again."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from anydiff.ir import ALL_DTYPES, Array, Builder, Variable, core, forms, function, kernel_op, op, trees, weak
from anydiff.ir.callbacks import require_function
from anydiff.ir.cloning import call
from anydiff.ir.node import Function
from anydiff.ir.tracing import Region
from anydiff.ir.variable import twins_of
from anydiff.ops.control import closed


@kernel_op(
    inputs={"x": "T", "after": "any*"},
    outputs={"y": "T"},
    dtypes={"T": ALL_DTYPES},
    shapes=lambda x, after: [x],
    no_gradient="after",
    namespace="internal",
    form=forms.Barrier(),
)
def barrier(xp: Any, x: Array, after: list[Array]) -> Array:
    """`x`, once `after` have been computed. No executor merges work on the result with equal work on `x`."""
    return x


@op(inputs={"operands": "any*"}, outputs={"results": "any*"})
def recomputed(sd: Builder, operands: list[Variable], *, body: Function) -> list[Variable]:
    """`body` of the operands. Its derivative runs `body` again."""
    return call(sd, body, operands)


@function("sd")
def checkpoint(sd: Builder, fn: Callable[..., Any]) -> Any:
    """`fn`, as a function that keeps only its inputs for derivatives of any order. They compute the rest again.

    It takes and returns what `fn` does: variables, or tuples, lists and dicts of them. `fn` may use outer variables,
    and draws the same random numbers each time that it is computed.
    """
    require_function(fn, "fn")

    @functools.wraps(fn, updated=())
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        with core(sd).transaction():
            region = Region(sd)
            with region.open():
                returned = fn(*args, **kwargs)
                given = [sd.as_variable(value) for value in trees.leaves(returned)]
                results = [weak.widened(sd, value) if twins_of(value) else value for value in given]
            captured = region.returns(results)
            key = [] if region.key is None else [region.key]
            body = closed(region, captured + key)
            results = sd.apply(recomputed, captured + [core(sd).fresh_key() for _ in key], body=body) if given else []
            pairs = zip(given, results, strict=True)
            return trees.rebuild(returned, [weak.rounded(new) if twins_of(old) else new for old, new in pairs])

    return checkpointed
