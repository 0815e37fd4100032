"""The discrete Fourier transform of one axis, without any scale. `ops.fourier` has what users call.

As in ONNX, an array's last axis holds a real number, or a complex one's two parts. The transform is of the axis before
that, and the others are a batch.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from anydiff.ir import FLOATS, Array, Builder, Shape, ShapeError, Size, Variable, core, dims, kernel_op, shapes
from anydiff.ops.common.families import composite

KINDS = ("fft", "ifft", "rfft", "irfft")
_MAX_PRODUCT = 48  # real numbers in a row, up to which a product with a matrix is as quick


def _spectrum_shapes(x: Shape, length: Size, kind: str) -> list[Shape]:
    shapes.require_choice(kind, "kind", *KINDS)
    if dims.is_number(length) and length < 1:
        raise ShapeError(f"a Fourier transform needs at least one point, not {length}")
    real, whole, half = (length, 1), (length, 2), (length // 2 + 1, 2)
    given, result = {"rfft": (real, half), "irfft": (half, real)}.get(kind, (whole, whole))
    if shapes.shapes_differ(x[-2:], given):
        raise ShapeError(f"the shape of x must end in {shapes.show(given)}, but is {shapes.show(x)}")
    return [(*x[:-2], *result)]


def _transformed(xp: Any, x: Array, length: Size, kind: str) -> Array:
    import scipy.fft  # NumPy's is slower on a batch

    signal = x if kind == "rfft" else xp.ascontiguousarray(x).view(f"c{2 * x.itemsize}")
    transform = getattr(scipy.fft if xp is np else xp.fft, kind)
    y = transform(signal[..., 0], length, norm="forward" if kind.startswith("i") else "backward")
    return xp.ascontiguousarray(y)[..., None].view(x.dtype)


@kernel_op(inputs={"x": "T"}, outputs={"y": "T"}, dtypes={"T": FLOATS}, shapes=_spectrum_shapes, namespace="internal")
def fast_dft(xp: Any, x: Array, length: Size, kind: str) -> Array:
    """`dft`, in time `length * log(length)`."""
    return _transformed(xp, x, length, kind)


def copies(sd: Builder, length: Size) -> Variable:
    """For each part of a real signal's spectrum, how often it counts in the whole one, which has its mirror image."""
    twice = 2 * core(sd).ops.iota((length // 2 + 1, 1))
    return sd.where((twice == 0) | (twice == length), 1, 2)


def dft_as_product(sd: Builder, x: Variable, length: int, kind: str) -> Variable:
    (shape,) = _spectrum_shapes(x.shape, length, kind)
    given = (length // 2 + 1 if kind == "irfft" else length), 1 if kind == "rfft" else 2
    count = given[0] * given[1]
    matrix = _transformed(np, np.eye(count).reshape(count, *given), length, kind).reshape(count, -1)
    return sd.matmul(x.reshape((*x.shape[:-2], count)), matrix).reshape(shape)


@composite("internal")
def dft(sd: Builder, x: Variable, length: Size, kind: str) -> Variable:
    """NumPy's function `kind` of the `length` points, but with no division by their number."""
    if isinstance(length, int) and length * (1 if "r" in kind else 2) <= _MAX_PRODUCT:
        return dft_as_product(sd, x, length, kind)
    return core(sd).ops.fast_dft(x, length, kind)
