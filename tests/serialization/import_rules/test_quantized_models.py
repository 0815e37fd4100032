"""A small network, as each of onnxruntime's quantisers writes it."""

import functools
import logging
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx.helper import make_node
from onnxruntime import GraphOptimizationLevel, InferenceSession, SessionOptions, quantization
from onnxruntime.transformers.float16 import convert_float_to_float16

import anydiff as ad
from tests.serialization.import_rules.foreign import numbers as n
from tests.serialization.models import assert_close, make_model, on_onnxruntime, value_info
from tests.serialization.one_node import one_node, run

FEEDS = {"x": n(0, 16, 2, 6, 6), "ids": np.arange(16) % 7}
WEIGHTS = {
    **{"filters": n(1, 4, 2, 3, 3) / 4, "shift": n(2, 4) / 4, "dense": n(3, 32, 16) / 4, "bias": n(4, 32) / 4},
    **{"table": n(5, 7, 32), "head": n(6, 64, 5) / 8},
}


def float_model():
    nodes = [
        make_node("Conv", ["x", "filters", "shift"], ["conv"]),
        make_node("Relu", ["conv"], ["relu"]),
        make_node("MaxPool", ["relu"], ["pool"], kernel_shape=[2, 2], strides=[2, 2]),
        make_node("Reshape", ["pool", "shape"], ["flat"]),
        make_node("Gemm", ["flat", "dense", "bias"], ["hidden"], transB=1),
        make_node("Gather", ["table", "ids"], ["rows"]),
        make_node("Sigmoid", ["hidden"], ["gate"]),
        make_node("Mul", ["gate", "rows"], ["gated"]),
        make_node("Add", ["gated", "hidden"], ["sum"]),
        make_node("Concat", ["sum", "gate"], ["both"], axis=1),
        make_node("MatMul", ["both", "head"], ["y"]),
    ]
    for node in nodes:
        node.name = node.output[0]
    return make_model(nodes, FEEDS, [value_info("y", n(0, 16, 5))], WEIGHTS | {"shape": [0, -1]}, opset=21)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([FEEDS])

    def get_next(self):
        return next(self.batches, None)


def statically(form, **options):
    options = {"activation_type": quantization.QuantType.QUInt8, "per_channel": True, **options}
    return lambda *paths: quantization.quantize_static(*paths, Calibration(), quantization.QuantFormat[form], **options)


def dynamically(source, target):
    quantization.quantize_dynamic(source, target, weight_type=quantization.QuantType.QUInt8)


def dynamically_and_fused(source, target):
    dynamically(source, source)
    options = SessionOptions()
    options.graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    InferenceSession(source, options)


QUANTISERS = {
    "dynamic": dynamically,
    "fused": dynamically_and_fused,
    "qdq": statically("QDQ"),
    "operators": statically("QOperator", weight_type=quantization.QuantType.QUInt8, per_channel=False),
}
EACH = pytest.mark.parametrize("name", QUANTISERS)


@functools.cache
def quantised(name):
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "source.onnx"), Path(folder, "target.onnx")
        onnx.save(float_model(), source)
        try:
            QUANTISERS[name](source, target)
        finally:
            logging.disable(logging.NOTSET)
        return onnx.load(target)


def gradient(sd, wrt):
    return sd.grad(sd["y"], wrt, n(9, 16, 5)).eval(FEEDS)


def cosine(a, b):
    return np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b)


@EACH
def test_values_are_onnxruntime_s_and_gradients_pass_straight_through(name):
    sd = ad.from_onnx(quantised(name), "numpy")
    options = SessionOptions()  # its fused kernels saturate on some processors
    options.graph_optimization_level = GraphOptimizationLevel.ORT_DISABLE_ALL
    assert_close(run(sd, FEEDS), InferenceSession(quantised(name).SerializeToString(), options).run(None, FEEDS))
    assert cosine(gradient(sd, "x"), gradient(ad.from_onnx(float_model(), "numpy"), "x")) > 0.97
    assert not [weight.name for weight in sd.variables("variable") if "scale" in weight.name]


@EACH
def test_with_a_dtype_every_weight_is_a_float_that_trains(name):
    sd, exact = ad.from_onnx(quantised(name), "numpy", dtype="float32"), ad.from_onnx(float_model(), "numpy")
    assert_close(run(sd, FEEDS), run(exact, FEEDS), 0.05)
    assert not [v for v in sd.variables("constant") if v.dtype.itemsize == 1 and v.ndim > 1]
    renamed = {"dense_Transposed": "dense", "conv_bias_reshape_output": "shift"}  # by onnxruntime
    weights = {renamed.get(weight.name, weight.name): weight for weight in sd.variables("variable")}
    assert weights.keys() == WEIGHTS.keys()
    for original, weight in weights.items():
        arrays = weight.value, gradient(sd, weight)
        value, slope = (np.squeeze(array.T if "Transposed" in weight.name else array) for array in arrays)
        np.testing.assert_allclose(value, WEIGHTS[original], atol=abs(value).max() / 100)
        assert cosine(slope, gradient(exact, original)) > 0.97


def test_a_saturated_value_has_no_gradient():
    model, feeds = one_node("QuantizeLinear", np.float32([-0.3, -0.04, 1.02, 25.54, 30]), np.float32(0.1), fed=1)
    model.graph.node.append(make_node("DequantizeLinear", ["out0", "in1"], ["y"]))
    sd = ad.from_onnx(model, "numpy")
    np.testing.assert_allclose(sd.grad(sd["y"].sum(), "in0").eval(feeds), [0, 1, 1, 1, 0], rtol=1e-6)


@pytest.mark.parametrize("code", [TensorProto.INT4, TensorProto.UINT4])
@pytest.mark.parametrize("dtype", [None, "float32"])
def test_weights_of_four_bits(code, dtype):
    values = np.arange(15).reshape(5, 3) - 7 * (code == TensorProto.INT4)
    nodes = [make_node("DequantizeLinear", ["w_Q4", "scale"], ["w"], axis=0, block_size=4)]
    feeds = {"x": n(0, 2, 5)}
    model = make_model([*nodes, make_node("MatMul", ["x", "w"], ["y"])], feeds, stored={"scale": n(1, 2, 3)}, opset=21)
    model.graph.initializer.append(helper.make_tensor("w_Q4", code, values.shape, values.ravel().tolist()))
    sd = ad.from_onnx(model, "numpy", dtype=dtype)
    assert_close(run(sd, feeds), [feeds["x"] @ (values * n(1, 2, 3).repeat(4, 0)[:5]).astype("float32")])
    assert len(sd.variables("variable")) == (dtype is not None)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("keeps_inputs", [False, True])
def test_narrow_floats_are_widened(keeps_inputs, dtype):
    model = convert_float_to_float16(float_model(), keep_io_types=keeps_inputs)
    before, sd = model.SerializeToString(), ad.from_onnx(model, "numpy", dtype=dtype)
    assert {v.dtype.name for v in sd.variables() if v.dtype.kind == "f"} == {dtype}
    assert {weight.name for weight in sd.variables("variable")} == set(WEIGHTS)
    assert_close([run(sd, FEEDS)[0].astype("float32")], on_onnxruntime(float_model(), FEEDS), 3e-3)
    assert model.SerializeToString() == before


def test_our_own_narrow_export_is_widened_too():
    sd = ad.Graph(dtype="float16")
    model = sd.to_onnx(outputs=[sd.placeholder("x", (2,)) * sd.var("w", [0.5, 2])])
    assert [(w.name, w.dtype) for w in ad.from_onnx(model, dtype="float32").variables("variable")] == [("w", "float32")]
    with pytest.raises(ad.ArgumentError, match="only widens"):
        ad.from_onnx(model, dtype="float16")
