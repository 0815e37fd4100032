"""Fourier transforms. They are computed in float64, so that a bin that should be 0 holds no float32 noise."""

from __future__ import annotations

from anydiff.ir import Builder, Size, Variable, shapes
from anydiff.ir.complex import Complex
from anydiff.ops.conversion import with_shape
from anydiff.ops.fourier import frames_of
from anydiff.serialization.onnx_import.table import OnnxNode, rule, same_rank
from anydiff.support.errors import FormatError


def _parts(sd: Builder, node: OnnxNode, x: Variable) -> list[Variable]:
    """ONNX keeps a real number, or a complex one's two parts, on the last axis."""
    (count,) = node.ints(sd.size(x, -1))
    if count not in (1, 2):
        raise FormatError(f"the signal's last axis must have size 1 or 2, not {count}")
    return sd.unstack(sd.as_variable(with_shape(sd, x, (*x.shape[:-1], count), "x"), "float64"), -1)


def _transformed(
    sd: Builder, node: OnnxNode, parts: list[Variable], length: Size | None, axis: int, *, inverse: bool
) -> Variable:
    if node["onesided"] and inverse:
        return sd.fft.irfft(Complex(*parts), length, axis)[..., None]
    if node["onesided"] and len(parts) == 2:
        node.refuse("a complex signal and onesided=1")
    if node["onesided"]:
        y = sd.fft.rfft(parts[0], length, axis)
    else:
        y = (sd.fft.ifft if inverse else sd.fft.fft)(Complex(*parts), length, axis)
    return sd.stack([y.real, y.imag], -1)


def _positive_size(node: OnnxNode, operand: Variable, what: str) -> Size:
    return shapes.as_size(node.sizes(operand.reshape(()))[0], what, least=1)


@rule("DFT", rank=same_rank)
def dft(sd: Builder, node: OnnxNode, x: Variable, dft_length: Variable | None, axis: Variable | None) -> Variable:
    at = shapes.as_axis(node.get("axis", -2) if axis is None else node.ints(axis.reshape(()))[0], x.ndim)
    if at == x.ndim - 1:
        raise FormatError("axis cannot be the last one, which holds the parts of a complex number")
    length = None if dft_length is None else _positive_size(node, dft_length, "dft_length")
    y = _transformed(sd, node, _parts(sd, node, x), length, at, inverse=bool(node["inverse"]))
    return sd.as_variable(y, x.dtype)


@rule("STFT", rank=lambda *_: 4)
def stft(
    sd: Builder,
    node: OnnxNode,
    x: Variable,
    frame_step: Variable,
    window: Variable | None,
    frame_length: Variable | None,
) -> Variable:
    x = x.expand_dims(2) if x.ndim == 2 else x  # as PyTorch writes a real signal
    shapes.require_rank(x.shape, "the signal", 3)
    step, length = _positive_size(node, frame_step, "frame_step"), x.shape[1] if window is None else window.shape[0]
    if frame_length is not None:
        given = _positive_size(node, frame_length, "frame_length")
        length = given if window is None else shapes.same_size(given, length, "frame_length and the window's length")
    frames = [frames_of(sd, part, length, step) for part in _parts(sd, node, x)]
    if window is not None:
        frames = [part * with_shape(sd, window, (length,), "the window") for part in frames]
    return sd.as_variable(_transformed(sd, node, frames, None, -1, inverse=False), x.dtype)
