"""DequantizePacked: GGUF's blocks of bytes, decoded by integer ops.

A block holds a small integer for each element, and scales that runs of neighbouring elements share.
The formats that need GGML's trained codebooks are refused.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from anydiff.ir import Builder, Variable, dtypes, shapes
from anydiff.ops.conversion import with_shape
from anydiff.serialization.onnx_import.table import OnnxNode, rule
from anydiff.support.errors import FormatError

_UNEVEN_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

# In what follows, a variable has one row for each block, and bytes are held as int32.


def _join(*parts: Variable) -> Variable:
    return parts[0].graph.concat(list(parts), 1)


def _look_up(table: object, codes: Variable, dtype: str = "float32") -> Variable:
    return codes.graph.take(codes.graph.as_variable(np.asarray(table, dtype)), codes, 0)


def _fields(data: Variable, bits: int, run: int = 1) -> Variable:
    """The numbers of so many `bits`. Each `run` of bytes gives all its lowest fields, then the next, and so on."""
    runs = data.reshape((data.shape[0], data.shape[1] // run, 1, run))
    return (runs >> np.arange(0, 8, bits, dtype="int32")[:, None]).flatten(1) & ((1 << bits) - 1)


def _signed(data: Variable) -> Variable:
    return (data ^ 128) - 128


def _magnitude(exponent: Variable, fraction: Variable, exponent_bits: int, fraction_bits: int) -> Variable:
    """The finite value of a binary float's fields, in float64."""
    powers = np.maximum(np.arange(2**exponent_bits), 1) - (2 ** (exponent_bits - 1) - 1) - fraction_bits
    digits = exponent.graph.where(exponent > 0, fraction + 2**fraction_bits, fraction)
    return digits * _look_up(2.0**powers, exponent, "float64")


def _float(block: Variable, at: int, width: int = 2) -> Variable:
    """The little-endian float16 or float32 of `width` bytes."""
    sd, layout = block.graph, np.finfo(f"float{8 * width}")
    word = (block[:, at : at + width].astype("int64") << np.arange(0, 8 * width, 8)).sum(1, keepdims=True)
    top = 2**layout.nexp - 1
    exponent, fraction = (word >> layout.nmant) & top, word & (2**layout.nmant - 1)
    size = _magnitude(exponent, fraction, layout.nexp, layout.nmant)
    size = sd.where(exponent < top, size, sd.where(fraction == 0, math.inf, math.nan)).astype("float32")
    return sd.where(word >> (8 * width - 1) == 1, -size, size)


def _scaled(scales: Variable, levels: Variable, offsets: Variable | None = None) -> Variable:
    """`levels`, in as many equal runs as there are `scales`."""
    runs = levels.reshape((levels.shape[0], scales.shape[1], levels.shape[1] // scales.shape[1]))
    values = scales.expand_dims(2) * runs
    return (values if offsets is None else values + offsets.expand_dims(2)).flatten(1)


def _five_bits(data: Variable) -> Variable:
    return _fields(data[:, 4:], 4, 16) + 16 * _fields(data[:, :4], 1)


def _q2_k(b: Variable) -> Variable:
    return _scaled(_float(b, 80) * (b[:, :16] & 15), _fields(b[:, 16:80], 2, 32), -_float(b, 82) * (b[:, :16] >> 4))


def _q3_k(b: Variable) -> Variable:
    scales = _fields(b[:, 96:104], 4, 8) + 16 * _fields(b[:, 104:108], 2, 4) - 32
    return _scaled(_float(b, 108) * scales, _fields(b[:, 32:96], 2, 32) + 4 * _fields(b[:, :32], 1, 32) - 4)


def _with_six_bit_scales(b: Variable, levels: Variable) -> Variable:
    """Eight scales and eight offsets in twelve bytes. The last four of each borrow the top bits of the first."""
    scales, offsets = (
        _join(first & 63, nibbles + 16 * (first >> 6))
        for first, nibbles in ((b[:, 4:8], b[:, 12:16] & 15), (b[:, 8:12], b[:, 12:16] >> 4))
    )
    return _scaled(_float(b, 0) * scales, levels, -_float(b, 2) * offsets)


def _q6_k(b: Variable) -> Variable:
    levels = _fields(b[:, :128], 4, 64) + 16 * _fields(b[:, 128:192], 2, 32) - 32
    return _scaled(_float(b, 208) * _signed(b[:, 192:208]), levels)


def _iq4_xs(b: Variable) -> Variable:
    scales = _fields(b[:, 4:8], 4) + 16 * _fields(b[:, 2:4], 2) - 32
    return _scaled(_float(b, 0) * scales, _look_up(_UNEVEN_LEVELS, _fields(b[:, 8:], 4, 16)))


def _ternary_digits(data: Variable, count: int) -> Variable:
    """Each byte is a fraction of 256, whose first `count` digits in base 3 are wanted."""
    shifted = data.expand_dims(1) * 3 ** np.arange(count, dtype="int32")[:, None]
    return (shifted % 256 * 3 >> 8).flatten(1)


def _tq1_0(b: Variable) -> Variable:
    digits = _join(_ternary_digits(b[:, :32], 5), _ternary_digits(b[:, 32:48], 5), _ternary_digits(b[:, 48:52], 4))
    return _float(b, 52) * (digits - 1)


def _mxfp4(b: Variable) -> Variable:
    return _look_up(2.0 ** np.arange(-128, 128), b[:, :1]) * _look_up(_TWICE_FLOAT4, _fields(b[:, 1:], 4, 16))


def _nvfp4(b: Variable) -> Variable:
    codes = b[:, :4]
    scales = b.graph.where(codes == 127, 0, _magnitude(codes >> 3 & 15, codes & 7, 4, 3) / 2).astype("float32")
    return _scaled(scales, _look_up(_TWICE_FLOAT4, _fields(b[:, 4:], 4, 8)))


# A block's elements, its bytes, and how to decode it.
_FORMATS: dict[str, tuple[int, int, Callable[[Variable], Variable]]] = {
    "gguf:q1_0": (128, 18, lambda b: _float(b, 0) * (2 * _fields(b[:, 2:], 1) - 1)),
    "gguf:q2_0": (64, 18, lambda b: _float(b, 0) * (_fields(b[:, 2:], 2) - 1)),
    "gguf:q4_0": (32, 18, lambda b: _float(b, 0) * (_fields(b[:, 2:], 4, 16) - 8)),
    "gguf:q4_1": (32, 20, lambda b: _float(b, 0) * _fields(b[:, 4:], 4, 16) + _float(b, 2)),
    "gguf:q5_0": (32, 22, lambda b: _float(b, 0) * (_five_bits(b[:, 2:]) - 16)),
    "gguf:q5_1": (32, 24, lambda b: _float(b, 0) * _five_bits(b[:, 4:]) + _float(b, 2)),
    "gguf:q8_0": (32, 34, lambda b: _float(b, 0) * _signed(b[:, 2:])),
    "gguf:q8_1": (32, 36, lambda b: _float(b, 0) * _signed(b[:, 4:])),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q3_k": (256, 110, _q3_k),
    "gguf:q4_k": (256, 144, lambda b: _with_six_bit_scales(b, _fields(b[:, 16:], 4, 32))),
    "gguf:q5_k": (
        256,
        176,
        lambda b: _with_six_bit_scales(b, _fields(b[:, 48:], 4, 32) + 16 * _fields(b[:, 16:48], 1, 32)),
    ),
    "gguf:q6_k": (256, 210, _q6_k),
    "gguf:q8_k": (256, 292, lambda b: _float(b, 0, 4) * _signed(b[:, 4:260])),
    "gguf:iq4_nl": (32, 18, lambda b: _float(b, 0) * _look_up(_UNEVEN_LEVELS, _fields(b[:, 2:], 4, 16))),
    "gguf:iq4_xs": (256, 136, _iq4_xs),
    "gguf:tq1_0": (256, 54, _tq1_0),
    "gguf:tq2_0": (256, 66, lambda b: _float(b, 64) * (_fields(b[:, :64], 2, 32) - 1)),
    "gguf:mxfp4": (32, 17, _mxfp4),
    "gguf:nvfp4": (64, 36, _nvfp4),
}


@rule("DequantizePacked")
def dequantize_packed(sd: Builder, node: OnnxNode, x: Variable) -> Variable:
    elements, width, decode = _FORMATS[node.choice("format", *_FORMATS)]
    shape, dtype = shapes.as_shape(node["shape"]), node.dtype("output_dtype")
    if x.dtype != np.uint8 or not dtypes.is_float(dtype):
        raise FormatError(f"it turns uint8 into floats, not {x.dtype} into {dtype}")
    if not shape or shape[-1] % elements:
        raise FormatError(f"the last size in shape must be a multiple of {elements}, the elements in a block")
    count = math.prod(node["shape"]) // elements
    blocks = with_shape(sd, x, (count * width,), "x, for this format and shape,").reshape((count, width))
    return sd.as_variable(decode(blocks.astype("int32")).reshape(shape), dtype)
