"""The tables of dtypes against onnxruntime's own registry, and what the writer does with them."""

import onnx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

import anydiff as ad
from anydiff.serialization.onnx_common import type_name
from anydiff.serialization.onnx_export import OLDEST_OPSET, runtimes
from anydiff.serialization.onnx_export.wires import Draft
from anydiff.serialization.onnx_export.writer import Writer
from tests.serialization.models import session

KERNELS = [
    kernel for kernel in get_all_opkernel_def() if (kernel.provider, kernel.domain) == ("CPUExecutionProvider", "")
]
# Their first input is not data, or is not a tensor, or they are of no use to an export rule.
LEFT_OUT = ("BitCast", "EyeLike", "OneHot", "Optional", "QuantizeLinear", "SplitToSequence")


def kernels_by_dtype():
    """Whether there is a kernel for the data of each op, in each dtype that ONNX allows."""
    found = {}
    for schema in onnx.defs.get_all_schemas_with_history():
        kernels = [k for k in KERNELS if k.op_name == schema.name and schema.domain == ""]
        kernels = [k for k in kernels if k.version_range[0] <= schema.since_version <= k.version_range[1]]
        if not kernels or not schema.inputs or schema.name.startswith(LEFT_OUT) or is_replaced_early(schema):
            continue
        data = schema.inputs[schema.name == "Where"]
        for dtype in (dtype for dtype in ad.ALL_DTYPES if type_name(dtype) in data.types):
            has = any(type_name(dtype) in k.type_constraints.get(data.type_str, data.types) for k in kernels)
            found[schema.name, dtype] = found.get((schema.name, dtype), True) and has
    return found


def is_replaced_early(schema):
    return (
        schema.since_version < OLDEST_OPSET
        and onnx.defs.get_schema(schema.name, OLDEST_OPSET).since_version != schema.since_version
    )


def test_the_tables_are_onnxruntimes():
    found = kernels_by_dtype()
    assert len(found) > 1000
    wrong = [
        (op_type, dtype.name)
        for (op_type, dtype), has in found.items()
        if dtype != "float16"
        and (op_type, dtype) not in runtimes._NOT_DATA
        and runtimes.is_lacking(op_type, dtype) == has
    ]
    assert wrong == []


def written(op_type, *dtypes, opset=18, **attributes):
    """The result's dtype, and the one that the node computes in."""
    draft = Draft(opset, False)
    writer = Writer(draft)
    y = writer.op(op_type, *(writer.constant([1], dtype) for dtype in dtypes), **attributes)
    return y.dtype.name, next(node for node in draft.nodes if node.op_type == op_type).inputs[-1].dtype.name


@pytest.mark.parametrize(
    ("op_type", "dtypes", "working"),
    [
        ("Add", ["bool", "bool"], "int32"),
        ("Add", ["float16", "float16"], "float16"),
        ("Max", ["uint16", "uint16"], "int32"),
        ("ReduceSum", ["uint8"], "int32"),
        ("Where", ["bool", "uint64", "uint64"], "int64"),
        ("ReduceMax", ["uint64"], "uint64"),  # int64 would order them otherwise
        ("Sin", ["bfloat16"], "float32"),
        ("Erf", ["float64"], "float64"),
    ],
)
def test_a_node_is_widened_only_where_its_result_is_the_same(op_type, dtypes, working):
    assert written(op_type, *dtypes) == (dtypes[-1], working)


@pytest.mark.parametrize(
    ("arguments", "settings", "error", "message"),
    [
        (("Sqrt", "int32"), {}, ad.UnsupportedOpError, "Sqrt does not take int32"),
        (("BitwiseNot", "bool"), {}, ad.UnsupportedOpError, "BitwiseNot does not take bool"),
        (("Relu", "int32"), {"opset": 13}, ad.UnsupportedOpError, "it needs opset 14"),
        (("Gelu", "float32"), {}, ad.UnsupportedOpError, "it needs opset 20"),
        (("Reshape", "float32", "int64"), {"opset": 13, "allowzero": 1}, ad.UnsupportedOpError, "it needs opset 14"),
        (("Add", "float32", "int64"), {}, ad.DTypeError, "Add takes one dtype, not float32 and int64"),
    ],
)
def test_what_onnx_forbids_is_refused(arguments, settings, error, message):
    with pytest.raises(error, match=message):
        written(*arguments, **settings)


@pytest.mark.parametrize(("dtype", "lacking"), [("float64", "Erf in float64"), ("bfloat16", "Add, Erf in bfloat16")])
def test_a_valid_file_that_onnxruntime_cannot_load_is_warned_of(dtype, lacking):
    sd = ad.Graph()
    x = sd.placeholder("x", (2,), dtype)
    with pytest.warns(UserWarning, match=f"kernels lack {lacking}$"):
        model = sd.to_onnx(outputs=[sd.math.erf(x) + x])
    onnx.checker.check_model(model, full_check=True)
    with pytest.raises(Exception, match="NOT_IMPLEMENTED"):
        session(model)
