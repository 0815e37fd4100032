"""Fourier transforms, as ONNX's `DFT`."""

from __future__ import annotations

from anydiff.ir import Builder, Size, Variable, core, dims, dtypes
from anydiff.ops.dft import copies, dft_as_product
from anydiff.ops.slicing import pad_with
from anydiff.serialization.onnx_export.rules.structure import shaped
from anydiff.serialization.onnx_export.table import lowers, writes
from anydiff.serialization.onnx_export.wires import Wire, draft_of
from anydiff.serialization.onnx_export.writer import Writer

_FIRST_OPSET = 17
_LONGEST_PRODUCT = 128


def _must_be_product(onnx: Writer, x: Variable, length: Size, kind: str) -> bool:
    return onnx.opset < _FIRST_OPSET and isinstance(length, int) and length <= _LONGEST_PRODUCT


def _is_real_inverse(onnx: Writer, x: Variable, length: Size, kind: str) -> bool:
    return kind == "irfft" and onnx.opset >= _FIRST_OPSET


def real_inverse(sd: Builder, x: Variable, length: Size, kind: str) -> Variable:
    """By way of the complex one, since most runtimes have no one-sided inverse."""
    missing = length - (length // 2 + 1)
    whole = pad_with(sd, x * copies(sd, length), [(0, 0)] * (x.ndim - 2) + [(0, missing), (0, 0)])
    return core(sd).ops.fast_dft(whole, length, "ifft")[..., :1]


for _name in ("dft", "fast_dft"):
    lowers(_name, when=_must_be_product)(dft_as_product)
    lowers(_name, when=_is_real_inverse)(real_inverse)


@writes("fast_dft")
@writes("dft", since=_FIRST_OPSET)
def dft(onnx: Writer, x: Wire, length: Size, kind: str) -> Wire:
    batch, is_real = x.shape[:-2], kind == "rfft"
    # onnxruntime's float32 loses digits on long signals, unless the length is a power of 2.
    is_exact = isinstance(length, int) and length.bit_count() == 1
    draft_of(onnx).root.has_float64 |= not is_exact
    rows = onnx.cast(x, dtypes.widened(x.dtype) if is_exact else dtypes.float64)
    rows = onnx.reshape(rows, (dims.product(batch), length, 1 if is_real else 2))
    y = onnx.op("DFT", rows, inverse=int(kind == "ifft"), onesided=int(is_real))
    y = onnx.cast(onnx.op("Mul", y, length) if kind == "ifft" else y, x.dtype)
    count = length // 2 + 1 if is_real else length
    return onnx.reshape(shaped(y, (rows.shape[0], count, 2)), (*batch, count, 2))
