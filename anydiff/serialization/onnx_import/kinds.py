"""Which of a file's tensors are weights, which are running statistics, and which are constants.

ONNX does not say. It is judged from what reads each tensor, from its values, and from what exporters leave behind.
"""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any, get_args

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from anydiff.executors.interpreter import NDArray
from anydiff.ir import Variable, dtypes
from anydiff.ir.variable import Kind
from anydiff.serialization.onnx_common import KIND_KEY, all_nodes, metadata_of

_STATISTICS = {"BatchNormalization": {3: "mean", 4: "variance"}}

# The inputs that hold a layer's parameters, whatever their values.
_WEIGHTS = {
    **dict.fromkeys(["Conv", "ConvTranspose", "BatchNormalization", "InstanceNormalization"], (1, 2)),
    **dict.fromkeys(["LayerNormalization", "GroupNormalization", "RMSNormalization", "PRelu"], (1, 2)),
    **dict.fromkeys(["RNN", "GRU", "LSTM"], (1, 2, 3, 7)),
    "DeformConv": (1, 3),
    "Gemm": (0, 1, 2),
}

# The inputs that are settings, not data.
_REST = tuple(range(1, 9))
_SETTINGS = {
    **dict.fromkeys(["Resize", "Upsample", "Clip", "Pad", "Dropout", "OneHot", "CastLike", "STFT"], _REST),
    **dict.fromkeys(["QuantizeLinear", "DequantizeLinear", "Reshape", "Expand", "Slice", "Tile"], _REST),
    **dict.fromkeys(["Range", "ConstantOfShape", "MelWeightMatrix", "QLinearConv", "QLinearMatMul"], (0, *_REST)),
    **dict.fromkeys(["Shape", "Size", "EyeLike", "RandomNormalLike", "RandomUniformLike"], (0,)),
    **dict.fromkeys(["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", "RotaryEmbedding"], (1, 2)),
    "NonMaxSuppression": (2, 3, 4),
}

# These only move their first input's values around, so it is put to the same uses as their output.
_MOVES = {"Identity", "Cast", "CastLike", "Transpose", "Reshape", "Squeeze", "Unsqueeze", "Slice", "Split", "Flatten"}

_GENERATED_NAME = re.compile(r"onnx::|val_|scalar_tensor|_?const|/|\d+$|.*Constant", re.IGNORECASE)
_TORCH_KIND_KEY = "pkg.torch.export.graph_signature.InputSpec.kind"
_MASKED_OUT = -1e4


class Kinds:
    def __init__(self, model: ModelProto) -> None:
        self._from_torch = model.producer_name == "pytorch"
        described = (*model.graph.value_info, *model.graph.input)
        self._torch_kinds = {value.name: metadata_of(value).get(_TORCH_KIND_KEY) for value in described}
        self._declared = {tensor.name for tensor in model.graph.initializer if KIND_KEY in metadata_of(tensor)}
        self._uses: dict[str, set[str]] = defaultdict(set)
        self._readers: dict[str, int] = defaultdict(int)
        for value in model.graph.output:
            self._uses[value.name].add("data")
        for node in reversed(list(all_nodes(model.graph.node))):
            for place, name in enumerate(node.input):
                self._uses[name] |= self._uses_at(node, place)
                self._readers[name] += not self._splits(node)

    def _splits(self, node: NodeProto) -> bool:
        """PyTorch writes a parameter that equals another as an Identity of that one, under its own name."""
        return self._from_torch and node.op_type == "Identity" and not _GENERATED_NAME.match(node.output[0])

    def _uses_at(self, node: NodeProto, place: int) -> set[str]:
        for use, places in (("statistic", _STATISTICS), ("weight", _WEIGHTS), ("setting", _SETTINGS)):
            if place in places.get(node.op_type, ()):
                return {use}
        if not node.output or self._splits(node):
            return set()
        later = set().union(*(self._uses[name] for name in node.output if name))
        if later == {"setting"}:
            return later
        if node.op_type in _MOVES or node.op_type == "Concat":
            return (later - {"statistic"}) or {"setting" if later else "data"}
        return {"data"}

    def of(self, name: str, array: NDArray, message: Any) -> Kind:
        declared: Any = metadata_of(message).get(KIND_KEY) if isinstance(message, TensorProto) else None
        if declared in get_args(Kind)[1:4] and (declared != "variable" or dtypes.is_float(array.dtype)):
            return declared  # type: ignore[no-any-return]
        uses = self._uses[name]
        if not dtypes.is_float(array.dtype):
            return "constant"
        if uses == {"statistic"}:
            return "state"
        if self._torch_kinds.get(name) is not None:
            return "variable" if self._torch_kinds[name] == "PARAMETER" else "constant"
        if "weight" in uses:
            return "variable"
        if uses == {"setting"} or not array.size or _is_mask(array):
            return "constant"
        is_inline = isinstance(message, NodeProto)
        if array.size == 1:
            is_named = not is_inline and not _GENERATED_NAME.match(name)
            return "variable" if is_named and (array.ndim or self._from_torch) else "constant"
        return "constant" if is_inline and (array == array.flat[0]).all() else "variable"

    def own_copy(self, node: NodeProto, place: int, stored: Variable) -> tuple[str, Kind] | None:
        """The name and kind of a copy that the node must read in place of `stored`, if it needs one."""
        if stored.name in self._declared or not dtypes.is_float(stored.dtype):
            return None
        if self._splits(node):
            assert stored._array is not None
            return node.output[0], self.of(node.output[0], stored._array, None)
        statistic = _STATISTICS.get(node.op_type, {}).get(place)
        if statistic and (stored.kind != "state" or self._readers[node.input[place]] > 1):
            return f"{node.output[0]}/{statistic}", "state"
        return None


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
