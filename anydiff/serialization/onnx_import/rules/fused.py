"""The layers that onnxruntime's optimisers fuse, other than attention."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from anydiff.ir import Builder, Variable, core, shapes
from anydiff.serialization.onnx_common import MICROSOFT
from anydiff.serialization.onnx_import.rules.activations import SOFTPLUS_IS_LINEAR, hard_sigmoid_of, widened
from anydiff.serialization.onnx_import.rules.convolution import conv
from anydiff.serialization.onnx_import.rules.matrices import gemm
from anydiff.serialization.onnx_import.table import OnnxNode, foreign_rule


def _total(*terms: Variable | None) -> Variable:
    first, *others = (widened(term) for term in terms if term is not None)
    return sum(others, first)


@foreign_rule(MICROSOFT, "Gelu", "BiasGelu", "FastGelu")
def gelu(sd: Builder, node: OnnxNode, x: Variable, bias: Variable | None = None) -> Variable:
    return sd.as_variable(sd.nn.gelu(_total(x, bias), "tanh" if node.op_type == "FastGelu" else "none"), x.dtype)


@foreign_rule(MICROSOFT, "QuickGelu", alpha=1.702)
def quick_gelu(sd: Builder, node: OnnxNode, x: Variable) -> Variable:
    return sd.as_variable(widened(x) * sd.nn.sigmoid(widened(x) * node["alpha"]), x.dtype)


@foreign_rule(MICROSOFT, "FusedMatMul", "TransposeMatMul", alpha=1.0, transA=0, transB=0, transBatchA=0, transBatchB=0)
def fused_matmul(sd: Builder, node: OnnxNode, a: Variable, b: Variable) -> Variable:
    a, b = (sd.moveaxis(x, 0, -2) if node[f"transBatch{side}"] else x for x, side in ((a, "A"), (b, "B")))
    y = sd.matmul(a, b, bool(node["transA"] and a.ndim > 1), bool(node["transB"] and b.ndim > 1))
    return sd.as_variable(y if node["alpha"] == 1 else y * node["alpha"], a.dtype)


def _activated(sd: Builder, node: OnnxNode, y: Variable, settings: Sequence[Any]) -> Variable:
    """`settings` are the activation's alpha and beta, or its bounds."""
    functions: dict[str, Callable[[], Variable]] = {
        "": lambda: y,
        "Relu": lambda: sd.nn.relu(y),
        "Tanh": lambda: sd.math.tanh(y),
        "Sigmoid": lambda: sd.nn.sigmoid(y),
        "Softsign": lambda: sd.nn.softsign(y),
        "HardSwish": lambda: sd.nn.hard_swish(y),
        "Softplus": lambda: sd.nn.softplus(y, threshold=SOFTPLUS_IS_LINEAR),
        "LeakyRelu": lambda: sd.nn.leaky_relu(y, settings[0]),
        "Elu": lambda: sd.nn.elu(y, settings[0]),
        "Selu": lambda: sd.nn.elu(y, settings[0]) * node["activation_gamma"],
        "ThresholdedRelu": lambda: sd.where(y > settings[0], y, 0),
        "HardSigmoid": lambda: hard_sigmoid_of(y, *settings),
        "Clip": lambda: sd.math.clip(y, *settings),
    }
    return functions[node.choice("activation", *functions)]()


_WINDOWS: dict[str, Any] = dict.fromkeys(["auto_pad", "dilations", "kernel_shape", "pads", "strides"])


@foreign_rule(MICROSOFT, "FusedConv", activation=None, activation_params=(), group=1, **_WINDOWS)
def fused_conv(
    sd: Builder, node: OnnxNode, x: Variable, weight: Variable, bias: Variable | None = None, z: Variable | None = None
) -> Variable:
    y = conv(sd, node, x, weight, bias)
    return _activated(sd, node, y if z is None else y + z, node["activation_params"])


_ACTIVATION: dict[str, Any] = dict.fromkeys(["activation", "activation_alpha", "activation_beta", "activation_gamma"])


@foreign_rule(MICROSOFT, "FusedGemm", alpha=1.0, beta=1.0, transA=0, transB=0, **_ACTIVATION)
def fused_gemm(sd: Builder, node: OnnxNode, a: Variable, b: Variable, c: Variable | None = None) -> Variable:
    return _activated(sd, node, gemm(sd, node, a, b, c), (node["activation_alpha"], node["activation_beta"]))


def _normalized_sum(node: OnnxNode, y: Variable, total: Variable, like: Variable) -> tuple[Variable | None, ...]:
    if node.wants(1) or node.wants(2):
        node.refuse("its statistics as outputs")
    return y.graph.as_variable(y, like.dtype), None, None, y.graph.as_variable(total, like.dtype)


@foreign_rule(MICROSOFT, "SkipLayerNormalization", epsilon=1e-12)
def skip_layer_normalization(
    sd: Builder,
    node: OnnxNode,
    x: Variable,
    skip: Variable,
    gamma: Variable,
    beta: Variable | None = None,
    bias: Variable | None = None,
) -> tuple[Variable | None, ...]:
    total = _total(x, skip, bias)
    return _normalized_sum(node, sd.nn.layer_norm(total, gamma, beta, node["epsilon"]), total, x)


@foreign_rule(MICROSOFT, "SkipSimplifiedLayerNormalization", epsilon=1e-12)
def skip_rms_normalization(
    sd: Builder, node: OnnxNode, x: Variable, skip: Variable, gamma: Variable, bias: Variable | None = None
) -> tuple[Variable | None, ...]:
    total = _total(x, skip, bias)
    return _normalized_sum(node, sd.nn.rms_norm(total, gamma, node["epsilon"]), total, x)


@foreign_rule(MICROSOFT, "EmbedLayerNormalization", epsilon=1e-12, mask_index_type=None)
def embed_layer_normalization(
    sd: Builder,
    node: OnnxNode,
    ids: Variable,
    segment_ids: Variable | None,
    words: Variable,
    positions: Variable,
    segments: Variable | None,
    gamma: Variable,
    beta: Variable,
    mask: Variable | None = None,
    position_ids: Variable | None = None,
) -> tuple[Variable, ...]:
    shapes.require_rank(ids.shape, "input_ids", 2)
    places = core(sd).ops.iota(ids.shape[1:]) if position_ids is None else position_ids
    pairs = (ids, words), (places, positions), (segment_ids, segments)
    total = _total(*(sd.nn.embedding(at, table) for at, table in pairs if at is not None and table is not None))
    y = sd.nn.layer_norm(total, gamma, beta, node["epsilon"])
    lengths = sd.zeros(ids.shape[:1], "int32") if mask is None else (mask == 1).sum(1).astype("int32")
    return sd.as_variable(y, words.dtype), lengths, sd.as_variable(total, words.dtype)
