"""Complex tensors, each as an `ad.Complex`, and Fourier transforms."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from anydiff.ir import Builder, Variable
from anydiff.ir.complex import Complex, as_complex
from anydiff.serialization.torch_import.table import RULES, Call, rule

_NATIVE: set[str] = set()  # the rules here, which take complex operands as they are
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{"mul": operator.mul, "div": operator.truediv, "pow": operator.pow},
    **dict.fromkeys(["mm", "bmm", "matmul"], operator.matmul),
    **{"abs": Complex.abs, "exp": Complex.exp, "log": Complex.log},
}
# For each linear op, the places of the arguments that it is linear in. It is applied to each part by itself.
_MOVES = "view _unsafe_view expand permute squeeze unsqueeze slice select index index_select cat repeat flip roll"
_LINEAR = {
    **dict.fromkeys(f"{_MOVES} clone alias _to_copy lift_fresh_copy detach neg sum mean cumsum".split(), (0,)),
    **dict.fromkeys(["add", "sub", "slice_scatter", "select_scatter", "copy", "full_like"], (0, 1)),
    **{"full": (1,), "where": (1, 2), "constant_pad_nd": (0, 2), "pad": (0, 3)},
}


def _complex_rule(names: str) -> Callable[[Any], Any]:
    _NATIVE.update(names.split())
    return rule(names)


def build_complex(sd: Builder, call: Call, name: str, arguments: list[Any]) -> Any:
    """Any call that has a complex operand or result."""
    if name in _NATIVE:
        return RULES[name].build(sd, call, *arguments)
    if call.name in _ARITHMETIC:
        return _ARITHMETIC[call.name](*arguments)
    if call.name == "einsum":
        return sd.einsum(arguments[0].replace(" ", ""), *arguments[1])
    if call.name not in _LINEAR or not call.node.meta["val"].is_complex():
        call.refuse("a complex operand")

    def part_of(x: Any, part: str) -> Any:
        if isinstance(x, list):
            return [part_of(item, part) for item in x]
        return getattr(as_complex(sd, x) if isinstance(x, Variable) else 0 if x is None else x, part)

    real, imag = (
        [part_of(x, part) if place in _LINEAR[call.name] else x for place, x in enumerate(arguments)]
        for part in ("real", "imag")
    )
    return Complex(RULES[name].build(sd, call, *real), RULES[name].build(sd, call, *imag))


@_complex_rule("complex")
def from_parts(sd: Builder, call: Call, real: Variable, imag: Variable) -> Complex:
    return Complex(real, imag)


@_complex_rule("polar")
def from_polar(sd: Builder, call: Call, length: Variable, angle: Variable) -> Complex:
    return Complex(length * sd.math.cos(angle), length * sd.math.sin(angle))


@_complex_rule("view_as_complex")
def from_pairs(sd: Builder, call: Call, x: Variable) -> Complex:
    return Complex(x[..., 0], x[..., 1])


@_complex_rule("view_as_real")
def to_pairs(sd: Builder, call: Call, z: Complex) -> Variable:
    return sd.stack([z.real, z.imag], -1)


@_complex_rule("_conj _conj_physical")
def conjugate(sd: Builder, call: Call, z: Complex) -> Complex:
    return z.conj()


@_complex_rule("angle")
def angle(sd: Builder, call: Call, z: Any) -> Variable:
    return as_complex(sd, z).angle()


# By how much PyTorch divides: not at all, by the root of the length, or by the length.
_FORWARD_NORMS = ("backward", "ortho", "forward")


@_complex_rule("_fft_r2c")
def real_transform(sd: Builder, call: Call, x: Variable, axes: list[int], norm: int, is_one_sided: bool) -> Complex:
    return (sd.fft.rfftn if is_one_sided else sd.fft.fftn)(x, None, tuple(axes), _FORWARD_NORMS[norm])


@_complex_rule("_fft_c2c")
def transform(sd: Builder, call: Call, z: Complex, axes: list[int], norm: int, is_forward: bool) -> Complex:
    if is_forward:
        return sd.fft.fftn(z, None, tuple(axes), _FORWARD_NORMS[norm])
    return sd.fft.ifftn(z, None, tuple(axes), _FORWARD_NORMS[2 - norm])


@_complex_rule("_fft_c2r")
def real_inverse(sd: Builder, call: Call, z: Complex, axes: list[int], norm: int, length: Any) -> Variable:
    return sd.fft.irfftn(z, [*(z.shape[axis] for axis in axes[:-1]), length], tuple(axes), _FORWARD_NORMS[2 - norm])
