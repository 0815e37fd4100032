"""Giving a state a new value from inside a model, as a PyTorch module does to a buffer."""

from __future__ import annotations

from anydiff.ir import ALL_DTYPES, Builder, Variable, op
from anydiff.ops.conversion import with_shape


@op(
    inputs={"x": "T", "state": "S", "value": "S"},
    outputs={"y": "T"},
    dtypes={"T": ALL_DTYPES, "S": ALL_DTYPES},
    namespace="internal",
    no_gradient=("state", "value"),
    updates=lambda sd, x, state, value: {"state": with_shape(sd, value, state.shape, "value")},
)
def with_update(sd: Builder, x: Variable, state: Variable, value: Variable) -> Variable:
    """`x`. A training step that uses it also stores `value` in `state`."""
    return x
