"""Normalisation, and dropout. A `stash_type` is the least precision that a formula runs in."""

from __future__ import annotations

from typing import Any

from anydiff.ir import Builder, Variable, dtypes, shapes
from anydiff.ir.variable import holds_state
from anydiff.ops.conversion import with_shape
from anydiff.ops.normalization import moments_over, other_axes, part_size
from anydiff.serialization.onnx_common import FIXED_MODE_KEY, OWN_DOMAIN, metadata_of
from anydiff.serialization.onnx_import.rules.activations import widened
from anydiff.serialization.onnx_import.table import OnnxNode, foreign_rule, rule


def _stashed(node: OnnxNode, x: Variable) -> Variable:
    least = node.dtype("stash_type", dtypes.float32)
    return x.graph.as_variable(x, dtypes.common_dtype([dtypes.widened(x.dtype), dtypes.widened(least)]))


def _has_fixed_mode(node: OnnxNode) -> bool:
    return FIXED_MODE_KEY in metadata_of(node.proto)


@rule("BatchNormalization")
def batch_normalization(
    sd: Builder, node: OnnxNode, x: Variable, gamma: Variable, beta: Variable, mean: Variable, variance: Variable
) -> tuple[Variable, ...]:
    data = x.expand_dims(1) if x.ndim == 1 else x
    channels = (1,) if node.get("spatial", 1) else tuple(range(1, data.ndim))
    is_training = bool(node["training_mode"]) if node.opset >= 14 else any(node.proto.output[1:])
    kept, are_states = node["momentum"], holds_state(mean) and holds_state(variance)

    def normalized(training: bool | None) -> Variable:
        center, spread = (None, None) if training and not are_states else (mean, variance)
        settings: dict[str, Any] = {"training": training, "momentum": 1 - kept, "unbiased": False}
        return sd.nn.batch_norm(data, center, spread, gamma, beta, node["epsilon"], channels, **settings)

    if is_training and _has_fixed_mode(node):
        y = normalized(True)
    else:
        y = (
            sd.where(sd.training, normalized(True), normalized(False))
            if is_training and not are_states
            else normalized(None)
        )
    y = sd.as_variable(y.reshape(x.shape) if x.ndim == 1 else y, x.dtype)
    if not is_training:
        return (y,)
    moments = [moment.reshape(mean.shape) for moment in moments_over(widened(data), other_axes(data, channels))]
    running = [widened(old) * kept + new * (1 - kept) for old, new in zip((mean, variance), moments, strict=True)]
    return y, *(sd.as_variable(statistic, mean.dtype) for statistic in running + moments)


@rule("InstanceNormalization")
def instance_normalization(sd: Builder, node: OnnxNode, x: Variable, gamma: Variable, beta: Variable) -> Variable:
    return sd.nn.instance_norm(x, gamma, beta, node["epsilon"])


@rule("GroupNormalization")
def group_normalization(sd: Builder, node: OnnxNode, x: Variable, gamma: Variable, beta: Variable) -> Variable:
    groups = node["num_groups"]
    if node.opset < 21 and gamma.shape != x.shape[1:2]:  # there was a value for each group
        shape = (groups, part_size(x.shape[1], "channels", groups, "num_groups"))
        gamma, beta = (
            sd.broadcast_to(with_shape(sd, parameter, (groups,), what).expand_dims(1), shape).reshape(x.shape[1:2])
            for parameter, what in ((gamma, "scale"), (beta, "bias"))
        )
    return sd.as_variable(sd.nn.group_norm(_stashed(node, x), groups, gamma, beta, node["epsilon"]), x.dtype)


def _trailing_axes(node: OnnxNode, x: Variable) -> tuple[int, ...]:
    return tuple(range(shapes.as_axis(node["axis"], x.ndim), x.ndim))


# onnxruntime had these before the standard did.
_TRAILING: dict[str, Any] = {"axis": -1, "epsilon": 1e-5, "stash_type": 1}


@rule("LayerNormalization")
@foreign_rule("", "LayerNormalization", **_TRAILING)
def layer_normalization(
    sd: Builder, node: OnnxNode, x: Variable, gamma: Variable, beta: Variable | None = None
) -> tuple[Variable, ...]:
    axes, data, epsilon = _trailing_axes(node, x), _stashed(node, x), node["epsilon"]
    if all(parameter is None or parameter.shape == x.shape[axes[0] :] for parameter in (gamma, beta)):
        y = sd.nn.layer_norm(data, gamma, beta, epsilon, axes)
    else:
        y = sd.nn.layer_norm(data, epsilon=epsilon, axis=axes) * sd.broadcast_to(gamma, x.shape)
        y = y if beta is None else y + sd.broadcast_to(beta, x.shape)
    y = sd.as_variable(y, x.dtype)
    if not any(node.proto.output[1:]):
        return (y,)
    mean, variance = moments_over(data, axes)
    return y, *(sd.as_variable(each, node.dtype("stash_type")) for each in (mean, sd.math.rsqrt(variance + epsilon)))


@rule("RMSNormalization")
@foreign_rule("", "SimplifiedLayerNormalization", **_TRAILING)
def rms_normalization(sd: Builder, node: OnnxNode, x: Variable, gamma: Variable) -> Variable:
    y = sd.nn.rms_norm(_stashed(node, x), epsilon=node["epsilon"], axis=_trailing_axes(node, x))
    return sd.as_variable(y * sd.broadcast_to(gamma, x.shape), gamma.dtype)


@rule("MeanVarianceNormalization")
def mean_variance_normalization(sd: Builder, node: OnnxNode, x: Variable) -> Variable:
    data, axes = widened(x), node["axes"] or None
    spread = sd.std(data, axes, keepdims=True) + node.get("epsilon", 1e-9)
    return sd.as_variable((data - data.mean(axes, keepdims=True)) / spread, x.dtype)


@rule("LpNormalization")
def lp_normalization(sd: Builder, node: OnnxNode, x: Variable) -> Variable:
    data = widened(x)
    norm = sd.linalg.norm(data, node.choice("p", 2, 1), node["axis"], keepdims=True)
    return sd.as_variable(sd.where(norm == 0, 0, data / norm), x.dtype)


@rule("LRN")
def local_response_normalization(sd: Builder, node: OnnxNode, x: Variable) -> Variable:
    settings = node["size"], node["alpha"], node["beta"], node["bias"]
    if node["size"] % 2:
        return sd.cnn.local_response_norm(x, *settings)
    # An even window reaches one further forward in ONNX, and one further back in our op.
    return sd.flip(sd.cnn.local_response_norm(sd.flip(x, 1), *settings), 1)


@rule("Dropout")
def dropout(
    sd: Builder, node: OnnxNode, x: Variable, ratio: Variable | None, mode: Variable | None
) -> tuple[Variable, Variable | None]:
    known = False if mode is None else node.peek(mode)
    # A stored mode is only the one that the model was exported in.
    is_on = (
        sd.training
        if mode is None or (known is not None and not (known and _has_fixed_mode(node)))
        else mode.reshape(())
    )
    data = widened(x)
    share = sd.as_variable(node.get("ratio", 0.5) if ratio is None else sd.stop_gradient(ratio), data.dtype).reshape(())
    survives = sd.random.uniform(x.shape, dtype="float32") >= share
    dropped = sd.where(survives, data * sd.where(share < 1, 1 / (1 - share), 0), 0)
    mask = sd.as_variable(survives | ~is_on, "bool" if node.opset >= 10 else x.dtype) if node.wants(1) else None
    return sd.where(is_on, sd.as_variable(dropped, x.dtype), x), mask


@foreign_rule(OWN_DOMAIN, "IfTraining")
def if_training(sd: Builder, node: OnnxNode, training: Variable, inference: Variable) -> Variable:
    return sd.where(sd.training, training, inference)
