import numpy as np
import onnx
import pytest
from onnx import TensorProto

import anydiff as ad
from tests.serialization.import_rules.varying_sizes import check, imported
from tests.serialization.one_node import floats, on_reference

X = 60 * floats(2, 3, 5)


def codes(dtype, *shape):
    return np.random.default_rng(shape).integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16"])
@pytest.mark.parametrize(
    ("shape", "options"),
    [((), {}), ((1,), {}), ((3,), {}), ((5,), {"axis": -1}), ((2, 3, 3), {"axis": 2, "block_size": 2})],
    ids=str,
)
def test_granularities(shape, options, dtype):
    scale, zero_point = abs(floats(*shape)) + np.float32(0.1), codes(dtype, *shape)
    named = () if "block_size" in options else (0,)
    check("QuantizeLinear", X, scale, zero_point, named=named, **options)
    check("DequantizeLinear", codes(dtype, *X.shape), scale, zero_point, fed=2, gradients=True, tolerance=0, **options)


def test_ties_infinities_and_defaults():
    x = np.float32([0.5, 1.5, 2.5, -0.5, 254.5, 1e30, np.inf, -np.inf])
    check("QuantizeLinear", x, np.float32(1), opset=10)
    check("QuantizeLinear", x, np.float32(1), np.int8(3), opset=13)
    check("QuantizeLinear", x, np.float32(1), output_dtype=TensorProto.INT16)
    check("DequantizeLinear", np.int32([2**31 - 1, -(2**31), 5]), np.float32(0.3), opset=10, tolerance=0)


def test_precision():
    x, scale = np.float32([2.5005]), np.float32(1)
    assert imported("QuantizeLinear", x, scale, opset=23) == 3
    assert imported("QuantizeLinear", x, scale, opset=23, precision=TensorProto.FLOAT16) == 2
    assert imported("DequantizeLinear", np.uint16([65535]), np.float16(0.5)) == np.float16(32768)


@pytest.mark.parametrize("x", [X, abs(X), -abs(X), 0 * X])
def test_dynamic(x):
    check("DynamicQuantizeLinear", x, outputs=3, named=(0,), tolerance=0)


@pytest.mark.parametrize("executor", ["numpy", "native"])
@pytest.mark.parametrize("terms", [258, 259, 1001, 40001])
def test_long_sums_are_exact_and_wrap_around(terms, executor):
    a, expected = np.full((1, terms), 255, "uint8"), np.array([[255 * 255 * terms]]).astype("int32")
    check("MatMulInteger", a, a.T, fed=2, oracle=lambda *_: [expected], executor=executor)
    check("ConvInteger", a[None], a[None], fed=2, oracle=lambda *_: [expected[None]], executor=executor)


def test_zero_points_for_rows_columns_and_filters():
    a, b, rows, columns = codes("uint8", 3, 3), codes("int8", 2, 3, 3), codes("uint8", 3), codes("int8", 2, 1, 3)
    expected = (a.astype("int32") - rows[:, None]) @ (b.astype("int32") - columns)
    check("MatMulInteger", a, b, rows, columns, oracle=lambda *_: [expected])
    x, weight = codes("uint8", 2, 4, 5, 5), codes("uint8", 4, 2, 2, 3)
    check("ConvInteger", x, weight, np.uint8(9), codes("uint8", 4), pads=[1, 0, 0, 2], group=2, oracle=on_reference)


def test_quantised_products():
    given, scales, wanted = (np.float32(0.02), np.uint8(120)), abs(floats(4)) / 50, (np.float32(0.1), np.uint8(99))
    zeros = np.full(4, 130, "uint8")
    check("QLinearMatMul", codes("uint8", 2, 3, 9), *given, codes("uint8", 9, 4), scales, zeros, *wanted, named=(0, 1))
    operands = codes("uint8", 2, 4, 5, 5), *given, codes("uint8", 4, 2, 2, 3), scales, zeros, *wanted
    check("QLinearConv", *operands, np.int32([900, -70, 0, 4000]), group=2, auto_pad="SAME_LOWER", named=(0, 2, 3))


def test_a_scale_of_the_wrong_length():
    with pytest.raises(ad.Error, match="broadcast"):
        imported("QuantizeLinear", X, np.float32([1, 2]))


needs_opset_29 = pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="DequantizePacked is new in opset 29")
BLOCKS = {
    **{"q4_0": (32, 18), "q4_1": (32, 20), "q5_0": (32, 22), "q5_1": (32, 24), "q8_0": (32, 34), "q8_1": (32, 36)},
    **{"q2_k": (256, 84), "q3_k": (256, 110), "q4_k": (256, 144), "q5_k": (256, 176), "q6_k": (256, 210)},
    **{"q8_k": (256, 292), "iq4_nl": (32, 18), "iq4_xs": (256, 136), "tq1_0": (256, 54), "tq2_0": (256, 66)},
    **{"mxfp4": (32, 17), "nvfp4": (64, 36), "q1_0": (128, 18), "q2_0": (64, 18)},
}


@needs_opset_29
@pytest.mark.parametrize("name", BLOCKS)
def test_packed_formats(name):
    elements, width = BLOCKS[name]
    options = {"format": f"gguf:{name}", "shape": [100, 2 * elements], "opset": 29}
    with np.errstate(all="ignore"):  # random bytes hold infinite and NaN scales
        check("DequantizePacked", codes("uint8", 200 * width), oracle=on_reference, tolerance=0, **options)


@needs_opset_29
@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("iq2_xs", [256], "iq2_xs.* not supported"),
        ("q4_0", [2, 16], "multiple of 32"),
        ("q4_0", [64], "must have shape"),
    ],
)
def test_packed_refusals(name, shape, message):
    with pytest.raises(ad.Error, match=message):
        imported("DequantizePacked", codes("uint8", 18), format=f"gguf:{name}", shape=shape, opset=29)
