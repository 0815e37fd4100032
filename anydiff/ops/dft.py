"""The discrete Fourier transform of one axis, without any scale. `ops.fourier` has what users call.

As in ONNX, a complex array has a last axis for its two parts. The transform is of the axis before that, or of a real
array's last. The other axes are a batch.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from anydiff.ir import FLOATS, Array, Builder, Shape, ShapeError, Size, Variable, core, kernel_op, shapes
from anydiff.ops.common.families import composite

KINDS = ("fft", "ifft", "rfft", "irfft")
_LONGEST_PRODUCT = 128  # up to this length, a product with a matrix is as quick, and it stays in compiled code


def _spectrum_shapes(x: Shape, length: Size, kind: str) -> list[Shape]:
    shapes.require_choice(kind, "kind", *KINDS)
    if isinstance(length, int) and length < 1:
        raise ShapeError(f"a Fourier transform needs at least one point, not {length}")
    whole, half = (length, 2), (length // 2 + 1, 2)
    given, result = {"rfft": ((length,), half), "irfft": (half, (length,))}.get(kind, (whole, whole))
    if shapes.shapes_differ(x[-len(given) :], given):
        raise ShapeError(f"the shape of x must end in {shapes.show(given)}, but is {shapes.show(x)}")
    return [(*x[: -len(given)], *result)]


def _transformed(xp: Any, x: Array, length: Size, kind: str) -> Array:
    import scipy.fft  # NumPy's is slower on a batch

    signal = x if kind == "rfft" else xp.ascontiguousarray(x).view(f"c{2 * x.itemsize}")[..., 0]
    transform = getattr(scipy.fft if xp is np else xp.fft, kind)
    y = transform(signal, length, norm="forward" if kind.startswith("i") else "backward")
    return y if kind == "irfft" else xp.ascontiguousarray(y)[..., None].view(x.dtype)


@kernel_op(inputs={"x": "T"}, outputs={"y": "T"}, dtypes={"T": FLOATS}, shapes=_spectrum_shapes, namespace="internal")
def fast_dft(xp: Any, x: Array, length: Size, kind: str) -> Array:
    """`dft`, in time `length * log(length)`."""
    return _transformed(xp, x, length, kind)


def copies(sd: Builder, length: Size) -> Variable:
    """For each part of a real signal's spectrum, how often it counts in the whole one, which has its mirror image."""
    twice = 2 * core(sd).ops.iota((length // 2 + 1, 1))
    return sd.where((twice == 0) | (twice == length), 1, 2)


def _matrix(length: int, kind: str) -> Array:
    """Each row is the transform of one part of one element."""
    if kind == "rfft":
        return _transformed(np, np.eye(length), length, kind).reshape(length, -1)
    parts = 2 * (length // 2 + 1 if kind == "irfft" else length)
    return _transformed(np, np.eye(parts).reshape(parts, -1, 2), length, kind).reshape(parts, -1)


@composite("internal")
def dft(sd: Builder, x: Variable, length: Size, kind: str) -> Variable:
    """NumPy's function `kind` of the `length` points, but with no division by their number."""
    (shape,) = _spectrum_shapes(x.shape, length, kind)
    if not isinstance(length, int) or length > _LONGEST_PRODUCT:
        return core(sd).ops.fast_dft(x, length, kind)
    matrix = _matrix(length, kind)
    batch = x.shape[: -1 if kind == "rfft" else -2]
    return (x.reshape((*batch, len(matrix))) @ matrix).reshape(shape)
