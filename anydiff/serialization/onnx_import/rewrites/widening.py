"""Narrow floats, replaced by a wider one throughout a model."""

from __future__ import annotations

from typing import Any

from onnx import TensorProto, numpy_helper

from anydiff.ir import DType, dtypes
from anydiff.serialization.onnx_common import ELEMENT_TYPES
from anydiff.serialization.onnx_import.draft import Draft

_NAMING_A_TYPE = ("to", "dtype", "output_dtype", "output_datatype", "precision")


def widen_floats(draft: Draft, dtype: DType) -> None:
    narrow, wide = {ELEMENT_TYPES[d] for d in dtypes.FLOATS if d.itemsize < dtype.itemsize}, ELEMENT_TYPES[dtype]

    def widen(tensor: TensorProto) -> None:
        if tensor.data_type in narrow:
            widened = numpy_helper.from_array(draft.tensors.array(tensor).astype(dtype), tensor.name)
            widened.metadata_props.extend(tensor.metadata_props)
            tensor.CopyFrom(widened)

    for name, stored in draft.stored.items():
        if stored.element_type in narrow:
            draft.stored[name] = stored.changed(lambda array: array.astype(dtype), element_type=wide)
    for graph in draft.graphs():
        values: list[Any] = [*graph.input, *graph.output, *graph.value_info]
        for value in (value for value in values if value.type.tensor_type.elem_type in narrow):
            value.type.tensor_type.elem_type = wide
        for tensor in graph.initializer:
            widen(tensor)
        for attribute in (attribute for node in graph.node for attribute in node.attribute):
            if attribute.HasField("t"):
                widen(attribute.t)
            elif attribute.name in _NAMING_A_TYPE and attribute.i in narrow:
                attribute.i = wide
