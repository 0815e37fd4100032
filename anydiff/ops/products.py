"""Matrix products."""

from __future__ import annotations

from typing import Any

from anydiff.ir import NUMBERS, Array, Builder, Shape, Variable, forms, kernel_op, shapes
from anydiff.ops.common.families import composite
from anydiff.ops.conversion import with_shape


def _product_shape(a: Shape, b: Shape, trans_a: bool, trans_b: bool) -> list[Shape]:
    shapes.as_flag(trans_a, "trans_a")
    shapes.as_flag(trans_b, "trans_b")
    shapes.require_rank(a, "a", 1, or_more=True)
    shapes.require_rank(b, "b", 1, or_more=True)
    *rows, inner_a = a[-2:][:: -1 if trans_a else 1]
    inner_b, *columns = b[-2:][:: -1 if trans_b else 1]
    shapes.same_size(inner_a, inner_b, "the inner dims")
    return [(*shapes.broadcast_shapes(a[:-2], b[:-2]), *rows, *columns)]


@kernel_op(
    inputs={"a": "T", "b": "T"},
    outputs={"y": "T"},
    dtypes={"T": NUMBERS},
    shapes=_product_shape,
    namespace="sd",
    form=forms.MatMul(),
)
def matmul(xp: Any, a: Array, b: Array, trans_a: bool = False, trans_b: bool = False) -> Array:
    """`a @ b` as in NumPy. `trans_a` and `trans_b` first swap that operand's last two axes."""
    a = a.swapaxes(-1, -2) if trans_a and a.ndim > 1 else a
    b = b.swapaxes(-1, -2) if trans_b and b.ndim > 1 else b
    return xp.matmul(a, b)


@composite("nn")
def linear(sd: Builder, x: Variable, weight: Variable, bias: Variable | None = None) -> Variable:
    """`x @ weight.T + bias`. As in PyTorch, `weight` is (out, in)."""
    shapes.require_rank(weight.shape, "weight", 2)
    y = sd.matmul(x, weight, trans_b=True)
    return y if bias is None else y + with_shape(sd, bias, weight.shape[:1], "bias")
