"""Arithmetic, comparisons, activations and casts. PyTorch's rules of promotion are not ours, so operands are cast."""

from __future__ import annotations

from typing import Any

import torch

from anydiff.ir import Builder, DType, Variable, dtypes
from anydiff.serialization.torch_import.sizes import SYMBOLIC
from anydiff.serialization.torch_import.table import Call, dtype_of, rule


def cast(sd: Builder, dtype: DType, *operands: Any) -> list[Any]:
    """A number is rounded as PyTorch rounds it, so that -1e9 is -inf in float16."""

    def converted(x: Any) -> Variable:
        if isinstance(x, int | float) and not (dtypes.is_float(dtype) and not dtypes.is_narrow(dtype)):
            x = sd.as_variable(x, "float64" if isinstance(x, float) else "int64")
        return sd.as_variable(x, dtype)

    return [None if x is None else converted(x) for x in operands]


_UNARY = "abs acos acosh asin asinh atan atanh ceil cos cosh digamma erf erfc exp expm1 floor lgamma log log10 log1p"
_UNARY += " log2 reciprocal rsqrt sign sin sinh sqrt tan tanh trunc"
_BINARY = "atan2 hypot logaddexp maximum minimum"
_RENAMED = {"neg": "negative", "round": "rint", "remainder": "mod", "sgn": "sign"}


@rule(f"{_UNARY} {_BINARY} neg round sgn remainder.Tensor remainder.Scalar floor_divide")
def same_as_ours(sd: Builder, call: Call, *operands: Any) -> Any:
    return getattr(sd.math, _RENAMED.get(call.name, call.name))(*cast(sd, call.dtype, *operands))


def _exact(call: Call) -> DType:
    """Arithmetic on flags is that of numbers, and a narrow float is rounded once."""
    return dtypes.int64 if call.dtype == dtypes.bool_ else dtypes.widened(call.dtype)


@rule("add.Tensor add.Scalar sub.Tensor sub.Scalar")
def add(sd: Builder, call: Call, a: Any, b: Any, alpha: Any = 1) -> Any:
    alpha = call.keywords.get("alpha", alpha)
    a, b = cast(sd, _exact(call), a, b)
    b = b if isinstance(alpha, int) and alpha == 1 else b * cast(sd, b.dtype, alpha)[0]
    return a + b if call.name == "add" else a - b


@rule("mul.Tensor mul.Scalar")
def multiply(sd: Builder, call: Call, a: Any, b: Any) -> Variable:
    return sd.math.multiply(*cast(sd, _exact(call), a, b))


@rule("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode")
def divide(sd: Builder, call: Call, a: Any, b: Any) -> Any:
    (a, b), rounding = cast(sd, _exact(call), a, b), call.keywords.get("rounding_mode")
    if rounding != "trunc":
        return a // b if rounding == "floor" else a / b
    return sd.math.trunc(a / b) if dtypes.is_float(a.dtype) else abs(a) // abs(b) * sd.math.sign(a) * sd.math.sign(b)


@rule("fmod.Tensor fmod.Scalar")
def fmod(sd: Builder, call: Call, a: Any, b: Any) -> Any:
    a, b = cast(sd, call.dtype, a, b)
    return sd.where(a < 0, -(-a % abs(b)), a % abs(b))


@rule("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def power(sd: Builder, call: Call, x: Any, exponent: Any) -> Any:
    (base,) = cast(sd, call.dtype, x)
    return base ** (exponent if isinstance(exponent, int | float) else cast(sd, call.dtype, exponent)[0])


@rule("exp2")
def exp2(sd: Builder, call: Call, x: Variable) -> Any:
    return power(sd, call, 2.0, x)


@rule("clamp clamp.Tensor")
def clamp(sd: Builder, call: Call, x: Variable, low: Any, high: Any) -> Variable:
    return sd.math.clip(*cast(sd, call.dtype, x, low, high))


@rule("where.self")
def where(sd: Builder, call: Call, condition: Variable, a: Variable, b: Variable) -> Variable:
    return sd.where(condition, *cast(sd, call.dtype, a, b))


_COMPARISONS = {"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal"}
_COMPARISONS |= {"gt": "greater", "ge": "greater_equal"}


@rule(" ".join(f"{name}.Tensor {name}.Scalar" for name in _COMPARISONS))
def compare(sd: Builder, call: Call, a: Any, b: Any) -> Any:
    values = (x.meta["val"] if isinstance(x, torch.fx.Node) else x for x in call.node.args)
    like: list[Any] = [(0.0 if isinstance(x, torch.SymFloat) else 0) if isinstance(x, SYMBOLIC) else x for x in values]
    dtype = dtype_of(torch.result_type(*like))
    return getattr(sd.math, _COMPARISONS[call.name])(*cast(sd, dtype if dtypes.is_float(dtype) else dtypes.int64, a, b))


@rule("isnan isinf isfinite")
def classify(sd: Builder, call: Call, x: Variable) -> Any:
    return getattr(sd.math, call.name)(x if dtypes.is_float(x.dtype) else x.astype("float64"))


_BITWISE = " ".join(f"bitwise_{name}.Tensor bitwise_{name}.Scalar" for name in ("and", "or", "xor"))


@rule(f"{_BITWISE} bitwise_not logical_and logical_or logical_xor logical_not")
def bitwise(sd: Builder, call: Call, *operands: Any) -> Any:
    is_logical = call.dtype == dtypes.bool_
    function = (
        getattr(sd.math, call.name.replace("bitwise", "logical")) if is_logical else getattr(sd.bitwise, call.name)
    )
    return function(*cast(sd, call.dtype, *operands))


@rule("__lshift__.Tensor __lshift__.Scalar __rshift__.Tensor __rshift__.Scalar")
def shift(sd: Builder, call: Call, a: Any, b: Any) -> Any:
    a, b = cast(sd, call.dtype, a, b)
    return a << b if call.name == "__lshift__" else a >> b


_ACTIVATIONS = {"hardswish": "hard_swish", "hardsigmoid": "hard_sigmoid", "hardtanh": "hard_tanh"}


@rule("relu sigmoid silu mish gelu leaky_relu softplus celu glu log_sigmoid hardswish hardsigmoid hardtanh")
def activation(sd: Builder, call: Call, x: Variable, *settings: Any) -> Any:
    data = sd.as_variable(x, call.dtype if dtypes.is_float(call.dtype) else "float64")
    return getattr(sd.nn, _ACTIVATIONS.get(call.name, call.name))(data, *settings, **call.keywords)


@rule("log_sigmoid_forward")
def log_sigmoid(sd: Builder, call: Call, x: Variable) -> tuple[Variable, None]:
    return sd.nn.log_sigmoid(x), None


@rule("elu")
def elu(sd: Builder, call: Call, x: Variable, alpha: float, scale: float, input_scale: float) -> Variable:
    y = sd.nn.elu(x if input_scale == 1 else sd.where(x > 0, x, x * input_scale), alpha)
    return y if scale == 1 else y * scale


@rule("clone alias _to_copy lift_fresh_copy")
def unchanged(sd: Builder, call: Call, x: Variable) -> Variable:
    return x


@rule("detach")
def detach(sd: Builder, call: Call, x: Variable) -> Variable:
    return sd.stop_gradient(x)


@rule("_local_scalar_dense")
def item(sd: Builder, call: Call, x: Variable) -> Variable:
    wide = "float64" if dtypes.is_float(x.dtype) else "bool" if x.dtype == dtypes.bool_ else "int64"
    return sd.as_variable(sd.stop_gradient(x).reshape(()), wide)
