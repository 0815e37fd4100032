"""Random draws. They follow the graph's seed, and not a node's own, whose numbers ONNX leaves to each runtime."""

from __future__ import annotations

from anydiff.ir import Builder, Variable, dtypes, shapes
from anydiff.ops.gathering import zeros_if_all
from anydiff.ops.random import unit_uniform
from anydiff.serialization.onnx_import.table import OnnxNode, rule


@rule("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
def draw(sd: Builder, node: OnnxNode, like: Variable | None = None) -> Variable:
    shape, dtype = (
        (node["shape"], node.dtype("dtype")) if like is None else (like.shape, node.dtype("dtype", like.dtype))
    )
    if node.op_type.startswith("RandomNormal"):
        return sd.random.normal(shape, node["mean"], node["scale"], dtype)
    return sd.random.uniform(shape, node["low"], node["high"], dtype)


@rule("Bernoulli")
def bernoulli(sd: Builder, node: OnnxNode, p: Variable) -> Variable:
    return sd.random.bernoulli(p.shape, p, node.dtype("dtype", p.dtype))


@rule("Multinomial")
def multinomial(sd: Builder, node: OnnxNode, logits: Variable) -> Variable:
    shapes.require_rank(logits.shape, "the input", 2)
    count = shapes.as_size(node["sample_size"], "sample_size")
    scores = sd.stop_gradient(logits).astype("float64")
    running = sd.cumsum(sd.math.exp(scores - scores.max(1, keepdims=True)), 1)
    total = running[:, -1:]
    checked = zeros_if_all(sd, total > 0, "each row of log-probabilities must have a finite largest value, and no NaN")
    level = unit_uniform(sd, (logits.shape[0], count, 1), dtypes.float64)
    return sd.as_variable(((running / total).expand_dims(1) <= level).sum(2) + checked, node.dtype("dtype"))
