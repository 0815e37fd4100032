"""The dtypes that ONNX allows each op, and those that onnxruntime's CPU kernels lack."""

from __future__ import annotations

from collections.abc import Container

import numpy as np

from anydiff.ir import DType, dtypes
from anydiff.serialization.onnx_common import type_name

# Of the dtypes that ONNX allows an op's data, those with no kernel. The runtime computes float16 in float32 itself.
_GAPS = {
    "float64": """Acos Acosh Asin Asinh Atan Atanh Attention AveragePool Col2Im Conv ConvTranspose Cosh Det Elu Erf Gelu
        GlobalAveragePool GlobalLpPool GlobalMaxPool GridSample HardSigmoid HardSwish Hardmax InstanceNormalization LRN
        LeakyRelu LpPool MaxRoiPool MaxUnpool Mean MeanVarianceNormalization Mish Multinomial NonZero PRelu RNN Resize
        Selu Sinh Softplus Softsign Tan ThresholdedRelu""",
    "uint32 uint64": """ArgMax ArgMin CumSum Einsum Gemm NonZero PRelu ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp
        ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Resize TopK Unique""",
    "int16 uint16": "ArgMax ArgMin Clip Einsum Max Min NonZero Pad Relu Resize Trilu Unique Where",
    "int8": "Einsum NonZero Trilu",
    "uint8": "Einsum Trilu Unique",
    "uint16": "TopK",
    "int32": "Gemm PRelu Unique",
    "uint32": "Trilu",
    "int64": "Gemm PRelu Relu Resize",
    "uint64": "Trilu Where",
    "bool": "Resize Unique Where",
    "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64": "Col2Im GridSample",
    "bool int16 uint16 int32 uint32 int64 uint64": "DepthToSpace SpaceToDepth",
}
_LACKING = {(op, np.dtype(name)) for names, ops in _GAPS.items() for name in names.split() for op in ops.split()}
_HAVE_BFLOAT16 = """Cast Celu Compress Concat Einsum Flatten Gather GatherElements GatherND Identity If IsInf
    LayerNormalization Loop RandomNormalLike RandomUniformLike Reshape ReverseSequence Scan ScatterElements ScatterND
    Shape Sign Slice Split Squeeze TensorScatter Transpose Unique Unsqueeze"""
# The narrow floats do have a kernel for Sign, but it gives 0 for NaN.
_AVOIDED = _LACKING | {("Sign", dtype) for dtype in dtypes.NARROW_FLOATS}
# These ops have a condition or sizes of this dtype, whatever their data is.
_NOT_DATA = {("Where", dtypes.bool_), ("Resize", dtypes.int64), ("Col2Im", dtypes.int64)}
# These move, add or multiply, which gives the same bits with a sign or without.
_SIGNLESS = "CumSum Einsum Neg NonZero ReduceProd ReduceSum Trilu Where"
# These would show the extra bits of a wider dtype.
_WIDTH_MATTERS = ("BitCast", "BitShift", "BitwiseNot")
_WIDE_INTEGERS = (np.dtype("int32"), dtypes.int64)  # TensorRT computes in no others


def working_dtype(op_type: str, allowed: Container[str], dtype: DType) -> DType | None:
    """The dtype to give a node in place of `dtype`, so that its result is the same once it is cast back.

    `allowed` are the types that the schema has for the operand. None means that no such dtype is among them.
    """
    choices = [choice for choice in (dtype, *_stand_ins(op_type, dtype)) if type_name(choice) in allowed]
    with_kernels = [choice for choice in choices if (op_type, choice) not in _AVOIDED]
    return next(iter(with_kernels + choices), None)


def _stand_ins(op_type: str, dtype: DType) -> list[DType]:
    if op_type in _WIDTH_MATTERS:
        return []
    if dtypes.is_float(dtype):
        return [dtypes.widened(dtype)]
    if dtype == dtypes.uint64:
        return [dtypes.int64] if op_type in _SIGNLESS.split() else []
    return [wider for wider in _WIDE_INTEGERS if np.can_cast(dtype, wider)]


def is_lacking(op_type: str, dtype: DType) -> bool:
    """Whether onnxruntime cannot load a node that has an input of `dtype`."""
    if dtype == dtypes.bfloat16:
        return op_type not in _HAVE_BFLOAT16.split()
    return (op_type, dtype) in _LACKING and (op_type, dtype) not in _NOT_DATA
