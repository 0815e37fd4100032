"""Which ONNX ops can be imported, and the function bodies of those that have no rule."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import onnx
from onnx import FunctionProto, ModelProto, NodeProto

from anydiff.ir import Variable
from anydiff.serialization.onnx_common import ELEMENT_TYPES, STANDARD_DOMAINS, all_nodes, qualified_name
from anydiff.serialization.onnx_import.reading import function_key, opset_of
from anydiff.serialization.onnx_import.rewrites.expanding import EXPANSIONS
from anydiff.serialization.onnx_import.table import FOREIGN_RULES, RULES
from anydiff.support.errors import UnsupportedOpError


@functools.lru_cache(maxsize=4096)
def schema_of(op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset)
    except onnx.defs.SchemaError:
        return None


def is_standard(node: NodeProto, opset: int) -> bool:
    """Whether the standard has the op at this opset, and it can be built."""
    schema = schema_of(node.op_type, opset) if node.domain in STANDARD_DOMAINS else None
    return schema is not None and (node.op_type in RULES or node.op_type == "Constant" or bool(_versions(schema)))


def _versions(schema: Any) -> list[int]:
    return [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]


def unsupported_ops(model: ModelProto) -> dict[str, int]:
    """How often the model uses each op that cannot be imported."""
    local = {function_key(function): function for function in model.functions}
    opset = opset_of(model.opset_import) or 0
    counts: dict[str, int] = {}
    pending: list[tuple[Any, int]] = [(model.graph, opset)]
    seen, known = set(), {*FOREIGN_RULES, *EXPANSIONS}
    for body, version in pending:
        for node in all_nodes(body.node):
            key, name = function_key(node), qualified_name(node)
            if key in local and key not in seen:
                seen.add(key)
                pending.append((local[key], opset_of(local[key].opset_import) or opset))
            elif key not in local and not is_standard(node, version) and name not in known:
                counts[name] = counts.get(name, 0) + 1
    return dict(sorted(counts.items()))


def _type_proto(value: Any) -> onnx.TypeProto:
    if not isinstance(value, Variable):
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else None for size in value.shape]
    return onnx.helper.make_tensor_type_proto(ELEMENT_TYPES[value.dtype], shape)


def body_of(node: NodeProto, opset: int, inputs: Sequence[Any]) -> FunctionProto:
    """ONNX's own definition of the node, with the defaults of its attributes."""
    schema: Any = schema_of(node.op_type, opset)
    versions = _versions(schema)
    version = max((v for v in versions if v <= opset), default=min(versions))
    if version in schema.function_opset_versions:
        data = schema.get_function_with_opset_version(version)
    else:
        types = [_type_proto(value).SerializeToString() for value in inputs[: len(node.input)]]
        try:
            data = schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), types)
        except Exception as error:  # the C++ side raises several kinds
            raise UnsupportedOpError(f"ONNX gives no definition for these attributes and types: {error}") from None
    function = FunctionProto.FromString(data)
    if not function.node:
        raise UnsupportedOpError("ONNX gives no definition for these attributes and types")
    function.attribute_proto.extend(a.default_value for a in schema.attributes.values() if a.default_value.name)
    return function


def instantiated(function: FunctionProto, call: NodeProto) -> Sequence[NodeProto]:
    """The function's nodes, with the attributes of `call` where they refer to them."""
    given = {attribute.name: attribute for attribute in (*function.attribute_proto, *call.attribute)}
    copy = FunctionProto(node=function.node)
    for node in list(all_nodes(copy.node)):
        for attribute in [attribute for attribute in node.attribute if attribute.ref_attr_name]:
            if attribute.ref_attr_name in given:
                name = attribute.name
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            else:
                node.attribute.remove(attribute)
    return copy.node
