"""Which of a file's tensors are weights, which are running statistics, and which are constants.

ONNX does not say. It is judged from what reads each tensor, from its values, and from what exporters leave behind.
"""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any

import numpy as np
from onnx import NodeProto

from anydiff.executors.interpreter import NDArray
from anydiff.ir import Variable, dtypes
from anydiff.ir.variable import Kind
from anydiff.serialization.onnx_common import MICROSOFT, all_nodes, qualified_name
from anydiff.serialization.onnx_import.draft import Draft, Stored, declared_kind

GENERATED_NAME = re.compile(r"onnx::|val_\d+$|scalar_tensor|_?const(?![a-z])|/|\d+$|.*Constant", re.IGNORECASE)

_STATISTICS = {"BatchNormalization": {3: "mean", 4: "variance"}}

# The inputs that hold a layer's parameters, whatever their values.
_WEIGHTS = {
    **dict.fromkeys(["Conv", "ConvTranspose", "BatchNormalization", "InstanceNormalization"], (1, 2)),
    **dict.fromkeys(["LayerNormalization", "GroupNormalization", "RMSNormalization", "PRelu"], (1, 2)),
    **dict.fromkeys(["RNN", "GRU", "LSTM"], (1, 2, 3, 7)),
    "CausalConvWithState": (1, 2),
    **dict.fromkeys(["DeformConv", "GroupedMatMul"], (1, 3)),
    "Gemm": (0, 1, 2),
    "SimplifiedLayerNormalization": (1,),
    **{f"{MICROSOFT}.{op}": (1, 2) for op in ("FusedConv", "FusedGemm", "Attention", "BiasGelu", "FastGelu")},
    **{f"{MICROSOFT}.Skip{op}LayerNormalization": (2, 3, 4) for op in ("", "Simplified")},
    f"{MICROSOFT}.EmbedLayerNormalization": (2, 3, 4, 5, 6),
    f"{MICROSOFT}.MultiHeadAttention": (3,),
    f"{MICROSOFT}.MatMulNBits": (5,),
}

# The inputs that are settings, not data.
_REST = tuple(range(1, 9))
_SETTINGS = {
    **dict.fromkeys(["Resize", "Upsample", "Clip", "Pad", "Dropout", "OneHot", "CastLike", "STFT"], _REST),
    **dict.fromkeys(["QuantizeLinear", "DequantizeLinear", "Reshape", "Expand", "Slice", "Tile"], _REST),
    **dict.fromkeys(["Range", "ConstantOfShape", "MelWeightMatrix", "QLinearConv", "QLinearMatMul"], (0, *_REST)),
    **dict.fromkeys(["Shape", "Size", "EyeLike", "RandomNormalLike", "RandomUniformLike"], (0,)),
    **dict.fromkeys(["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", "RotaryEmbedding"], (1, 2)),
    **dict.fromkeys(["Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"], (0, 1)),
    **dict.fromkeys(["RoiAlign", "MaxRoiPool"], (1,)),
    **dict.fromkeys(["Bernoulli", "Multinomial"], (0,)),
    "NonMaxSuppression": (2, 3, 4),
    **{f"{MICROSOFT}.{op}": _REST for op in ("QuantizeLinear", "DequantizeLinear", "RotaryEmbedding")},
    f"{MICROSOFT}.GroupQueryAttention": (7, 8),
    f"{MICROSOFT}.MatMulNBits": (2, 3),
}

# These only move their first input's values around, so it is put to the same uses as their output.
_MOVES = {"Identity", "Cast", "CastLike", "Transpose", "Reshape", "Squeeze", "Unsqueeze", "Slice", "Split", "Flatten"}

# The inputs that a recurrence starts from.
_STARTS = {**dict.fromkeys(["RNN", "GRU", "LSTM"], (5, 6)), **dict.fromkeys(["Loop", "Scan"], range(2**31))}

_BUFFER_NAME = re.compile(r"(running_mean|running_var|inv_freq|cos_cached|sin_cached|(^|[._])(mean|std|mask|pe))$")
_MASKED_OUT = -1e4


class Kinds:
    def __init__(self, draft: Draft) -> None:
        self._draft, self._is_torch = draft, draft.producer == "pytorch"
        self._fed = _fed_data(draft)
        self._uses: dict[str, set[str]] = defaultdict(set)
        self._readers: dict[str, int] = defaultdict(int)
        nodes = list(all_nodes(draft.graph.node))
        self._scales = {name for node in nodes if node.op_type == "DynamicQuantizeLinear" for name in node.output[1:]}
        for value in (value for graph in draft.graphs() for value in graph.output):
            self._uses[value.name].add("data")
        for node in reversed(nodes):
            for place, name in enumerate(node.input):
                self._uses[name] |= self._uses_at(node, place)
                self._readers[name] += 1

    def _uses_at(self, node: NodeProto, place: int) -> set[str]:
        tables: dict[str, Any] = {"statistic": _STATISTICS, "weight": _WEIGHTS, "setting": _SETTINGS, "start": _STARTS}
        for use, places in tables.items():
            if place in places.get(qualified_name(node), ()):
                return {use}
        if (place == 1 and _normalizes(node, self._fed)) or not self._scales.isdisjoint(node.input):
            return {"setting"}
        later: set[str] = set().union(*(self._uses[name] for name in node.output if name))
        if later == {"setting"}:
            return later
        if node.op_type in _MOVES or node.op_type == "Concat":
            return (later - {"statistic"}) or {"setting" if later else "data"}
        return {"data"}

    def of(self, name: str, array: NDArray, message: Any) -> Kind:
        declared = message.kind if isinstance(message, Stored) else declared_kind(message)
        is_statistic = self._uses[name] == {"statistic"} and dtypes.is_float(array.dtype)
        if is_statistic and not _is_ours(message):
            return "state"
        if declared is not None or not dtypes.is_float(array.dtype):
            return declared or "constant"
        return "variable" if self._seems_learned(name, array, isinstance(message, NodeProto)) else "constant"

    def _seems_learned(self, name: str, array: NDArray, is_inline: bool) -> bool:
        uses, is_torch = self._uses[name], self._is_torch
        if is_inline and is_torch and self._draft.stored:  # which is where its parameters are
            return False
        if "weight" in uses:
            return True
        if uses == {"setting"} or not array.size or _is_mask(array) or _holds_sines(array) or _BUFFER_NAME.search(name):
            return False
        is_named = not is_inline and not GENERATED_NAME.match(name)
        if array.size == 1:
            return is_named and (array.ndim > 0 or is_torch)
        if (array == array.flat[0]).all():
            return not is_inline and (uses != {"start"} or (is_named and is_torch))
        return True

    def own_statistic(self, node: NodeProto, place: int, stored: Variable) -> str | None:
        """The name of a state that the node must read in place of `stored`, if it needs one."""
        statistic = _STATISTICS.get(node.op_type, {}).get(place)
        if not statistic or _is_ours(self._draft.stored.get(stored.name)) or not dtypes.is_float(stored.dtype):
            return None
        # PyTorch's files tell merged statistics from those of one layer that is applied twice. Others do not.
        may_be_merged = self._readers[node.input[place]] > 1 and not self._is_torch
        return f"{node.output[0]}/{statistic}" if stored.kind != "state" or may_be_merged else None


def _is_ours(message: Any) -> bool:
    """Whether our own exporter noted its kind."""
    return message.is_ours if isinstance(message, Stored) else declared_kind(message) is not None


def _normalizes(node: NodeProto, fed: set[str]) -> bool:
    return node.op_type in ("Sub", "Div") and len(node.input) == 2 and node.input[0] in fed


def _fed_data(draft: Draft) -> set[str]:
    """The model's inputs, and each stage of `(input - mean) / deviation`."""
    fed = {value.name for value in draft.graph.input} - draft.stored.keys()
    for node in draft.graph.node:
        if _normalizes(node, fed):
            fed.update(node.output)
    return fed


def _holds_sines(array: NDArray) -> bool:
    """A table of positions' sines and cosines, which are 0 and 1 for the first position."""
    return array.ndim > 1 and _is_mask(array.reshape(-1, array.shape[-1])[0]) and bool((abs(array) <= 1).all())


def _is_mask(array: NDArray) -> bool:
    """Both ones and zeros and nothing else, or zeros and what a softmax ignores."""
    values = array.astype(np.float32) if dtypes.is_narrow(array.dtype) else array
    zeros = values == 0
    return bool(
        not np.isfinite(values).all()
        or (
            zeros.any()
            and not zeros.all()
            and ((zeros | (values == 1)).all() or (zeros | (values <= _MASKED_OUT)).all())
        )
    )
