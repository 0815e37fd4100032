"""`sd.fft`: NumPy's Fourier transforms, and PyTorch's short-time one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anydiff.ir import (
    ArgumentError,
    Axes,
    Builder,
    DTypeError,
    DTypeLike,
    Operand,
    ShapeError,
    Size,
    Variable,
    core,
    dims,
    dtypes,
    function,
    operands,
    shapes,
)
from anydiff.ir.complex import Complex, ComplexLike, as_complex, is_complex
from anydiff.ops.common.families import to_float
from anydiff.ops.conversion import with_shape
from anydiff.ops.patches import without_margins
from anydiff.ops.slicing import pad_with


def _floats(sd: Builder, a: ComplexLike) -> Any:
    if is_complex(a):
        return as_complex(sd, a)
    x = sd.as_variable(a)  # type: ignore[arg-type]
    return x if dtypes.is_float(x.dtype) else x.astype(to_float(x.dtype))


def _each_part(x: Any, change: Any) -> Any:
    return x.map(change) if isinstance(x, Complex) else change(x)


def _fitted(sd: Builder, x: Variable, length: Size) -> Variable:
    """The last axis cut, or padded with zeros, to `length`."""
    padded = pad_with(sd, x, [(0, 0)] * (x.ndim - 1) + [(0, dims.maximum(length - x.shape[-1], 0))])
    return without_margins(sd, padded, (length,), [(0, 0)])


def _along(sd: Builder, x: Any, kind: str, n: Size | None, axis: int, norm: str | None) -> Any:
    shapes.require_choice(norm, "norm", None, "backward", "ortho", "forward")
    if kind == "rfft" and isinstance(x, Complex):
        raise DTypeError("a must be real, but is complex; take its .real, or use the transform of complex arrays")
    axis = shapes.as_axis(axis, x.ndim)
    natural = 2 * (x.shape[axis] - 1) if kind == "irfft" else x.shape[axis]
    length = natural if n is None else shapes.as_size(n, "the length", least=1)
    if isinstance(length, int) and length < 1:
        raise ShapeError(f"axis {axis} has only {x.shape[axis]} elements, which leaves no point to transform")
    dtype = (x.real if isinstance(x, Complex) else x).dtype

    def ready(part: Variable) -> Variable:
        # A float16 could overflow before it is scaled.
        part = sd.as_variable(part, dtypes.float32) if dtypes.is_narrow(dtype) else part
        return _fitted(sd, sd.moveaxis(part, axis, -1), length // 2 + 1 if kind == "irfft" else length)

    x = _each_part(x if kind == "rfft" else as_complex(sd, x), ready)
    y = core(sd).ops.dft(x[..., None] if kind == "rfft" else sd.stack([x.real, x.imag], -1), length, kind)
    if norm == "ortho":
        y = y / length**0.5
    elif (norm == "forward") != kind.startswith("i"):
        y = y / length
    y = y.astype(dtype) if dtypes.is_narrow(dtype) else y
    return _each_part(
        y.squeeze(-1) if kind == "irfft" else Complex(*sd.unstack(y, -1)), lambda part: sd.moveaxis(part, -1, axis)
    )


def _over(sd: Builder, a: ComplexLike, kind: str, s: Any, axes: Axes, norm: str | None) -> Any:
    """A real transform is of the last of `axes`, and the others are complex."""
    x, lengths = _floats(sd, a), None if s is None else shapes.as_shape(s, least=-1)
    chosen = shapes.as_axes(range(-len(lengths), 0) if axes is None and lengths is not None else axes, x.ndim, "axes")
    if lengths is not None and len(lengths) != len(chosen):
        raise ArgumentError(f"s has {len(lengths)} lengths, but there are {len(chosen)} axes")
    if not chosen and "r" in kind:
        raise ShapeError("there is no axis to transform")
    kinds = [kind.replace("r", "")] * (len(chosen) - 1) + [kind]
    steps = list(zip(kinds, lengths or [None] * len(chosen), chosen, strict=False))
    for each, n, axis in steps if kind == "irfft" else reversed(steps):
        x = _along(sd, x, each, x.shape[axis] if n == -1 else n, axis, norm)
    return x if chosen else as_complex(sd, x)


@function("fft")
def fft(sd: Builder, a: ComplexLike, n: Size | None = None, axis: int = -1, norm: str | None = None) -> Complex:
    """The discrete Fourier transform along `axis`, which is first cut or padded with zeros to `n` points.

    `norm` says which direction is divided by the length: "backward", the default, or "forward". With "ortho" both are
    divided by its square root.
    """
    return _along(sd, _floats(sd, a), "fft", n, axis, norm)  # type: ignore[no-any-return]


@function("fft")
def ifft(sd: Builder, a: ComplexLike, n: Size | None = None, axis: int = -1, norm: str | None = None) -> Complex:
    """The inverse of `fft`."""
    return _along(sd, _floats(sd, a), "ifft", n, axis, norm)  # type: ignore[no-any-return]


@function("fft")
def rfft(sd: Builder, a: Operand, n: Size | None = None, axis: int = -1, norm: str | None = None) -> Complex:
    """`fft` of a real array: the `n // 2 + 1` frequencies that are not negative. The others are their conjugates."""
    return _along(sd, _floats(sd, a), "rfft", n, axis, norm)  # type: ignore[no-any-return]


@function("fft")
def irfft(sd: Builder, a: ComplexLike, n: Size | None = None, axis: int = -1, norm: str | None = None) -> Variable:
    """The inverse of `rfft`: `n` real points, by default `2 * (m - 1)` for `m` frequencies. Missing ones are 0."""
    return _along(sd, _floats(sd, a), "irfft", n, axis, norm)  # type: ignore[no-any-return]


def _declare_over_axes(kind: str, suffix: str, default: Axes, which: str) -> None:
    def build(
        sd: Builder, a: ComplexLike, s: Sequence[Size] | None = None, axes: Axes = default, norm: str | None = None
    ) -> Complex:
        return _over(sd, a, kind, s, axes, norm)  # type: ignore[no-any-return]

    build.__name__ = kind + suffix
    build.__doc__ = f"`{kind}` over {which}, with the lengths `s`."
    build.__doc__ += " The last of the axes is the one that holds half of the frequencies." * ("r" in kind)
    build.__annotations__ |= {"return": "Variable"} if kind == "irfft" else {}
    function("fft")(build)


for _kind in ("fft", "ifft", "rfft", "irfft"):
    _declare_over_axes(_kind, "n", None, "`axes`, by default all or the last `len(s)`")
    _declare_over_axes(_kind, "2", (-2, -1), "two `axes`")


def _frequencies(sd: Builder, cycles: Variable, n: Size, d: Operand, dtype: DTypeLike | None) -> Variable:
    if dtype is not None and not dtypes.is_float(dtypes.as_dtype(dtype)):
        raise DTypeError(f"dtype must be a float, not {dtypes.as_dtype(dtype)}")
    spacing = sd.as_variable(d) * 1.0
    shapes.require_rank(spacing.shape, "d", 0)
    return sd.as_variable(cycles / (spacing * n), dtype)


@function("fft")
def fftfreq(sd: Builder, n: Size, d: Operand = 1.0, dtype: DTypeLike | None = None) -> Variable:
    """The frequency of each element of `fft`'s result, in cycles per unit, for `n` samples that lie `d` apart."""
    n = shapes.as_size(n, "n", least=1)
    place = core(sd).ops.iota((n,))
    return _frequencies(sd, sd.where(2 * place < n, place, place - n), n, d, dtype)


@function("fft")
def rfftfreq(sd: Builder, n: Size, d: Operand = 1.0, dtype: DTypeLike | None = None) -> Variable:
    """`fftfreq` for `rfft`."""
    n = shapes.as_size(n, "n", least=1)
    return _frequencies(sd, core(sd).ops.iota((n // 2 + 1,)), n, d, dtype)


def _shifted(sd: Builder, x: ComplexLike, axes: Axes, sign: int) -> Any:
    array: Any = as_complex(sd, x) if is_complex(x) else sd.as_variable(x)  # type: ignore[arg-type]
    chosen = shapes.as_axes(axes, array.ndim, "axes")
    return _each_part(array, lambda part: sd.roll(part, [sign * (part.shape[axis] // 2) for axis in chosen], chosen))


@function("fft")
def fftshift(sd: Builder, x: ComplexLike, axes: Axes = None) -> Any:
    """`x`, real or complex, rolled so that frequency 0 is in the middle of each of `axes`, by default all."""
    return _shifted(sd, x, axes, 1)


@function("fft")
def ifftshift(sd: Builder, x: ComplexLike, axes: Axes = None) -> Any:
    """The inverse of `fftshift`, which differs from it at an odd length."""
    return _shifted(sd, x, axes, -1)


def frames_of(sd: Builder, x: Variable, length: Size, hop: Size) -> Variable:
    """The last axis as (frames, `length`), with one frame beginning every `hop` elements."""
    if isinstance(hop, int):
        return core(sd).ops.sliding_windows(x, (length,), (hop,), (1,))
    starts = core(sd).ops.iota(((x.shape[-1] - length) // hop + 1, 1)) * hop
    return sd.take(x, starts + core(sd).ops.iota((length,)), -1)


@function("fft")
def stft(
    sd: Builder,
    x: ComplexLike,
    n_fft: Size,
    hop_length: Size | None = None,
    win_length: Size | None = None,
    window: Operand | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
) -> Complex:
    """The spectra of frames of `n_fft` samples along the last axis, shaped (..., frequencies, frames), as in PyTorch.

    A frame begins every `hop_length` samples, by default `n_fft // 4`. It is multiplied by `window`, which is ones by
    default, has `win_length` elements, and is centred in the frame. With `center`, the signal first gets `n_fft // 2`
    samples at each end, in `sd.pad`'s `pad_mode`. `normalized` divides by the square root of `n_fft`. `onesided` keeps
    the frequencies of `rfft`, and is the default for a real signal.
    """
    signal, n_fft = _floats(sd, x), shapes.as_size(n_fft, "n_fft", least=1)
    shapes.require_rank(signal.shape, "x", 1, or_more=True)
    hop = shapes.as_size(n_fft // 4 if hop_length is None else hop_length, "hop_length", least=1)
    onesided = not isinstance(signal, Complex) if onesided is None else shapes.as_flag(onesided, "onesided")
    if onesided and isinstance(signal, Complex):
        raise ArgumentError("a complex signal has no one-sided spectrum")
    if shapes.as_flag(center, "center"):
        widths = [(0, 0)] * (signal.ndim - 1) + [(n_fft // 2, n_fft // 2)]
        signal = _each_part(signal, lambda part: sd.pad(part, widths, pad_mode))
    frames = _each_part(signal, lambda part: frames_of(sd, part, n_fft, hop))
    if window is not None or win_length is not None:
        frames = _each_part(frames, lambda part: part * _centred(sd, part, window, win_length, n_fft))
    norm = "ortho" if shapes.as_flag(normalized, "normalized") else None
    spectra: Complex = _along(sd, frames, "rfft" if onesided else "fft", None, -1, norm)
    return spectra.mT


def _centred(sd: Builder, like: Variable, window: Operand | None, length: Size | None, n_fft: Size) -> Variable:
    length = n_fft if length is None else shapes.as_size(length, "win_length", least=1)
    spare = n_fft - length
    if isinstance(spare, int) and spare < 0:
        raise ShapeError(f"win_length is {length}, which is more than n_fft, {n_fft}")
    weights = sd.ones(length, like.dtype) if window is None else operands.unify(sd, [like, window])[1]
    weights = with_shape(sd, weights, (length,), "window, whose length is win_length or else n_fft,")
    return pad_with(sd, weights, [(spare // 2, spare - spare // 2)])
