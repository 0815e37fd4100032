"""Functions of a square matrix."""

from __future__ import annotations

import math

import numpy as np

from anydiff.ir import FLOATS, Builder, Variable, dtypes, op
from anydiff.ops.common.families import composite, to_float
from anydiff.ops.common.lapack import square_shape
from anydiff.ops.conversion import with_shape
from anydiff.ops.diagonals import on_diagonal
from anydiff.ops.gathering import zeros_if_all

_TAYLOR_TERMS = 20  # at a norm of 1, the rest and its first derivatives are below float64's rounding
_MAX_ASYMMETRY = 1e-3  # of the norm: more than float32's rounding leaves in a product that should be symmetric


def _per_matrix(x: Variable) -> Variable:
    return x.sum((-2, -1), keepdims=True)


def _halvings(sd: Builder, a: Variable) -> Variable:
    """How often to halve `a`. The norms of its powers may be far below its own (Al-Mohy and Higham, 2009)."""
    square = a @ a
    third, fourth = (_per_matrix(sd.math.square(square @ x)) for x in (a, square))
    reach = sd.math.maximum(third ** (1 / 6), fourth ** (1 / 8))
    reach = sd.where(sd.math.isfinite(reach), reach, _per_matrix(abs(a)))
    return sd.math.ceil(sd.math.log2(sd.math.maximum(reach, 1)))


def _taylor_series(sd: Builder, x: Variable) -> Variable:
    """Horner's rule in the fourth power, which takes 7 products (Paterson and Stockmeyer)."""
    square = x @ x
    powers, fourth = (on_diagonal(sd, x).astype(x.dtype), x, square, square @ x), square @ square

    def block(first: int) -> Variable:
        terms = [power * (1 / math.factorial(first + n)) for n, power in enumerate(powers)]
        return terms[3] + terms[2] + terms[1] + terms[0]

    y = block(_TAYLOR_TERMS - 4)
    for first in reversed(range(0, _TAYLOR_TERMS - 4, 4)):
        y = y @ fourth + block(first)
    return y


@composite("linalg", promote=to_float)
def expm(sd: Builder, a: Variable) -> Variable:
    """The exponential of each square matrix, computed in float64. A matrix that is not finite gives NaN."""
    matrix = sd.as_variable(with_shape(sd, a, square_shape(a.shape), "a"), dtypes.float64)
    halvings = _halvings(sd, matrix)
    is_finite = sd.math.isfinite(halvings)
    halvings = sd.where(is_finite, halvings, 0)
    _, y = sd.while_loop(
        lambda done, _: (done < halvings).any(),
        lambda done, y: (done + 1, sd.where(done < halvings, y @ y, y)),
        (0, _taylor_series(sd, matrix * sd.where(is_finite, 0.5**halvings, math.nan))),
    )
    return sd.as_variable(y, a.dtype)


def root_spectrum(sd: Builder, a: Variable) -> tuple[Variable, Variable]:
    """The eigenvalues and eigenvectors of `sqrtm(a)`."""
    size, skew = (sd.linalg.norm(x, axis=(-2, -1), keepdims=True) for x in (a, a - a.mT))
    zero = zeros_if_all(sd, ~(skew > _MAX_ASYMMETRY * size), "a must be symmetric")
    w, v = sd.linalg.eigh(a / 2 + a.mT / 2 + zero)
    rounding = size[..., 0] * (a.shape[-1] + 8) * float(np.finfo(a.dtype).eps)
    zeros = zeros_if_all(sd, ~(w < -rounding), "a must be positive semi-definite, but has a negative eigenvalue")
    return sd.math.sqrt(sd.math.maximum(w, zeros)), v


@composite("linalg", promote=to_float)
def sqrtm(sd: Builder, a: Variable) -> Variable:
    """The positive square root of each symmetric matrix. A matrix that is not finite gives NaN.

    Running it on one that is not symmetric, or has a negative eigenvalue, beyond rounding, is an `IndexRangeError`.
    It has derivatives of every order, also where eigenvalues repeat, unless one is 0. The gradient is symmetric.
    """
    roots, v = root_spectrum(sd, with_shape(sd, a, square_shape(a.shape), "a"))
    return (v * roots[..., None, :]) @ v.mT


@op(
    inputs={"a": "T", "w": "T", "v": "T", "b": "T"},
    outputs={"y": "T"},
    dtypes={"T": FLOATS},
    no_gradient=("w", "v"),
    namespace="internal",
)
def lyapunov_solve(sd: Builder, a: Variable, w: Variable, v: Variable, b: Variable) -> Variable:
    """The `y` for which `a @ y + y @ a` is `b`.

    `w` and `v` must be `eigh` of the symmetric `a`. The result is smooth in `a` even where the vectors are not, so the
    whole gradient goes to `a`.
    """
    return v @ ((v.mT @ b @ v) / (w[..., None] + w[..., None, :])) @ v.mT
