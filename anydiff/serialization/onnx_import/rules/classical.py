"""The numeric ops of `ai.onnx.ml`, which scikit-learn's pipelines are converted to. Their results are float32."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from anydiff.ir import Builder, Variable, shapes
from anydiff.ops.gathering import in_range, zeros_if_all
from anydiff.serialization.onnx_import.table import OnnxNode, foreign_rule
from anydiff.support.errors import FormatError

_ML = "ai.onnx.ml"


def _floats(values: Any) -> Any:
    return np.array(values, "float32")


def _rows(x: Variable) -> Variable:
    shapes.require_range(x.ndim, "the input's rank", 1, 2)
    return x.graph.as_variable(x if x.ndim == 2 else x.expand_dims(0), "float32")


@foreign_rule(_ML, "Scaler", offset=(0.0,), scale=(1.0,))
def scaler(sd: Builder, node: OnnxNode, x: Variable) -> Variable:
    data = sd.as_variable(x, "float64" if x.dtype == np.float64 else "float32")
    return sd.as_variable((data - _floats(node["offset"])) * _floats(node["scale"]), "float32")


@foreign_rule(_ML, "Normalizer", norm="MAX")
def normalizer(sd: Builder, node: OnnxNode, x: Variable) -> Variable:
    data, norm = sd.as_variable(x, "float32"), node.choice("norm", "MAX", "L1", "L2")
    size = data.max(-1, keepdims=True) if norm == "MAX" else sd.linalg.norm(data, int(norm[1]), -1, keepdims=True)
    return data / sd.where(size == 0, 1, size)


@foreign_rule(_ML, "Binarizer", threshold=0.0)
def binarizer(sd: Builder, node: OnnxNode, x: Variable) -> Variable:
    return sd.math.greater(x, node["threshold"]).astype(x.dtype)


@foreign_rule(
    _ML,
    "Imputer",
    imputed_value_floats=None,
    imputed_value_int64s=None,
    replaced_value_float=0.0,
    replaced_value_int64=0,
)
def imputer(sd: Builder, node: OnnxNode, x: Variable) -> Variable:
    kind = "float" if node["imputed_value_floats"] else "int64"
    replaced, imputed = node[f"replaced_value_{kind}"], np.array(node[f"imputed_value_{kind}s"], x.dtype)
    return sd.where(sd.math.isnan(x) if math.isnan(replaced) else x == replaced, imputed, x)


@foreign_rule(_ML, "ArrayFeatureExtractor")
def feature_extractor(sd: Builder, node: OnnxNode, x: Variable, indices: Variable) -> Variable:
    chosen = sd.take(x, in_range(sd, indices.flatten(), x.shape[-1], "the indices"), -1)
    return chosen.expand_dims(0) if x.ndim == 1 else chosen


@foreign_rule(_ML, "OneHotEncoder", cats_int64s=None, zeros=1)
def one_hot_encoder(sd: Builder, node: OnnxNode, x: Variable) -> Variable:
    hits = x.astype("int64").expand_dims(-1) == np.array(node["cats_int64s"], "int64")
    if not node["zeros"]:
        hits = hits + zeros_if_all(sd, hits.any(-1, keepdims=True), "a value is in none of the categories")
    return hits.astype("float32")


def _linear(sd: Builder, node: OnnxNode, x: Variable, count: int) -> Variable:
    weight = node.weight("coefficients", _floats(node["coefficients"]).reshape(count, -1))
    bias = node.weight("intercepts", _floats(node["intercepts"])) if node["intercepts"] else None
    return sd.nn.linear(_rows(x), weight, bias)


def _transformed(sd: Builder, node: OnnxNode, scores: Variable) -> Variable:
    transform = node.choice("post_transform", "NONE", "LOGISTIC", "SOFTMAX")
    return (
        scores if transform == "NONE" else sd.nn.sigmoid(scores) if transform == "LOGISTIC" else sd.nn.softmax(scores)
    )


_LINEAR: dict[str, Any] = dict.fromkeys(["coefficients", "intercepts", "post_transform"])


@foreign_rule(_ML, "LinearRegressor", targets=1, **_LINEAR)
def linear_regressor(sd: Builder, node: OnnxNode, x: Variable) -> Variable:
    if node["targets"] == 1:  # runtimes disagree on what to do with a single score
        node.choice("post_transform", "NONE")
    return _transformed(sd, node, _linear(sd, node, x, node["targets"]))


@foreign_rule(_ML, "LinearClassifier", classlabels_ints=None, classlabels_strings=None, multi_class=0, **_LINEAR)
def linear_classifier(sd: Builder, node: OnnxNode, x: Variable) -> tuple[Variable, Variable]:
    if not node["classlabels_ints"]:
        node.refuse("labels that are strings")
    labels = np.array(node["classlabels_ints"], "int64")
    scores = _linear(sd, node, x, len(node["intercepts"] or labels))
    if scores.shape[1] != len(labels):
        node.refuse(f"{scores.shape[1]} scores for {len(labels)} classes")
    return sd.take(labels, sd.argmax(scores, 1), 0), _transformed(sd, node, scores)


@foreign_rule(_ML, "ZipMap", classlabels_int64s=None, classlabels_strings=None)
def zip_map(sd: Builder, node: OnnxNode, scores: Variable) -> Variable:
    """We have no maps, so the result stays a matrix, with a column for each label."""
    labels = node["classlabels_int64s"] or node["classlabels_strings"]
    if shapes.differ(scores.shape[-1], len(labels)):
        raise FormatError(f"it has {len(labels)} labels for {scores.shape[-1]} scores")
    return _rows(scores)
