"""A small BERT, as onnxruntime's own tools fuse and quantise it."""

import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.optimizer import optimize_model

import anydiff as ad
from tests.against_torch.test_onnx_import import assert_close
from tests.serialization.models import on_onnxruntime

FEEDS = {"input_ids": np.array([[1, 5, 7, 2, 0], [1, 9, 3, 8, 2]])}
FEEDS["attention_mask"] = np.sign(FEEDS["input_ids"])
TABLE = "embeddings.word_embeddings.weight"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    config = transformers.BertConfig(vocab_size=10, initializer_range=0.2, attn_implementation="eager", **sizes)
    model, path = transformers.BertModel(config, False).eval(), tmp_path_factory.mktemp("bert") / "model.onnx"
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 20
    forward = model.forward
    model.forward = lambda ids, mask: forward(ids, mask)[0]
    options = {"input_names": list(FEEDS), "dynamic_axes": {name: {0: "batch", 1: "length"} for name in FEEDS}}
    with warnings.catch_warnings(action="ignore"):
        inputs = tuple(map(torch.tensor, FEEDS.values()))
        torch.onnx.export(model, inputs, path, dynamo=False, opset_version=14, **options)
    return path


def by_a_session(source, target):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    onnxruntime.InferenceSession(source, options)
    return onnx.load(target)


def by_the_optimiser(source, target):
    return optimize_model(str(source), "bert", 2, 32, opt_level=0).model


def in_four_bits(source, target):
    quantiser = MatMulNBitsQuantizer(onnx.load(source), block_size=16)
    quantiser.process()
    return quantiser.model.model


def gradient(sd):
    return sd.grad(sd.math.sin(sd.outputs[0]), TABLE).eval(FEEDS).ravel()


@pytest.mark.parametrize(
    ("tool", "op_type", "least_cosine"),
    [
        (by_a_session, "BiasGelu", 0.99999),
        (by_the_optimiser, "SkipLayerNormalization", 0.99999),
        (in_four_bits, "MatMulNBits", 0.9),
    ],
)
def test_values_are_onnxruntime_s_and_gradients_the_original_s(source, tool, op_type, least_cosine, tmp_path):
    model = tool(source, tmp_path / "model.onnx")
    assert op_type in {node.op_type for node in model.graph.node}
    exact = gradient(ad.from_onnx(source, "numpy"))
    for dtype in (None, "float32"):
        sd = ad.from_onnx(model, "numpy", dtype=dtype)
        assert_close(sd.outputs[0].eval(FEEDS), on_onnxruntime(model, FEEDS)[0])
        ours = gradient(sd)
        assert ours @ exact > least_cosine * np.linalg.norm(ours) * np.linalg.norm(exact)
