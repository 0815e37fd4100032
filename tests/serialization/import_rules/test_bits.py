import ml_dtypes
import numpy as np
import pytest
from onnx import helper

import anydiff as ad
from tests.serialization.one_node import result_of


def bit_cast(x, dtype, executor="numpy"):
    return result_of("BitCast", x, opset=26, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), executor=executor)


def patterns(dtype):
    """All of them for 16 bits. Otherwise random ones, and those around each power of two."""
    info, unsigned = ml_dtypes.finfo(dtype), f"uint{8 * np.dtype(dtype).itemsize}"
    if info.bits == 16:
        return np.arange(2**16, dtype=unsigned)
    powers = np.arange(2 ** (info.nexp + 1), dtype=unsigned) << info.nmant
    drawn = np.random.default_rng(0).integers(0, 2**info.bits, 2000, unsigned)
    return np.concatenate([powers, powers + 1, powers - 1, drawn])


@pytest.mark.parametrize("executor", ["numpy", "native"])
@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16, "float32", "float64"])
def test_floats_and_their_bits(dtype, executor):
    bits = patterns(dtype)
    with np.errstate(invalid="ignore"):
        is_nan = np.isnan(bits.view(dtype))
    values = bit_cast(bits, dtype, executor)
    np.testing.assert_array_equal(np.isnan(values), is_nan)
    np.testing.assert_array_equal(values.view(bits.dtype)[~is_nan], bits[~is_nan])
    np.testing.assert_array_equal(bit_cast(bits[~is_nan].view(dtype), bits.dtype, executor), bits[~is_nan])


def test_what_cannot_be_exact_is_an_error():
    with pytest.raises(ad.Error, match="bits of a NaN"):
        bit_cast(np.float32([1, np.nan]), "int32")
    with pytest.raises(ad.FormatError, match="differ in width"):
        bit_cast(np.float32([1]), "int64")
