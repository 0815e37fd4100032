"""ONNX import."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from onnx import NodeProto

from anydiff.ir import DType, Variable, core, dtypes
from anydiff.ir.variable import has_value
from anydiff.runtime.graph import BaseGraph
from anydiff.serialization import embedding
from anydiff.serialization.onnx_common import NEWEST_OPSET, all_nodes, qualified_name
from anydiff.serialization.onnx_import.draft import Draft
from anydiff.serialization.onnx_import.functions import is_standard, unsupported_ops
from anydiff.serialization.onnx_import.importer import Importer
from anydiff.serialization.onnx_import.reading import check_structure, opset_of, read_model, with_functions_inlined
from anydiff.serialization.onnx_import.rewrites.expanding import EXPANSIONS
from anydiff.serialization.onnx_import.rewrites.pipeline import rewrite
from anydiff.serialization.onnx_import.table import FOREIGN_RULES, ForeignRule, OnnxNode
from anydiff.serialization.onnx_import.tensors import Tensors
from anydiff.serialization.onnx_import.top_level import build_graph
from anydiff.support.errors import ArgumentError, SignatureError, UnsupportedOpError
from anydiff.support.files import naming
from anydiff.support.source import user_line

AnyGraph = TypeVar("AnyGraph", bound=BaseGraph)


def survey(source: Any) -> tuple[int | None, Mapping[str, int], Mapping[str, int]]:
    """The model's opset, and how often it uses each op and each one that cannot be imported."""
    with naming(source):
        model = read_model(source)[0]
        check_structure(model)
        model = with_functions_inlined(model)
    counts = Counter(node.op_type for node in all_nodes(model.graph.node))
    return opset_of(model.opset_import), counts, unsupported_ops(model)


def import_model(
    new_graph: Callable[[], AnyGraph],
    source: Any,
    *,
    is_seeded: bool = False,
    shapes: Mapping[str, Any] | None = None,
    dtype: DType | None = None,
    as_written: bool = False,
) -> AnyGraph:
    """Unless `is_seeded`, a graph that is embedded in the file keeps its own seed. For `as_written`, see `rewrite`."""
    sd, exact = new_graph(), new_graph()
    with naming(source):
        model, path = read_model(source)
        check_structure(model)
        if not shapes and embedding.restore(exact, model, Tensors(path).array) and not _is_narrower(exact, dtype):
            core(exact).seed = sd.seed if is_seeded else exact.seed
            return exact
        embedding.warn_of_lost_derivatives(model)
        model = with_functions_inlined(model)
        missing = unsupported_ops(model)
        if missing:
            listed = ", ".join(name + f" ({count} nodes)" * (count > 1) for name, count in missing.items())
            raise UnsupportedOpError(
                f"these ONNX ops cannot be imported: {listed}; give each a rule with @ad.onnx_import(domain, op_type)"
            )
        draft = Draft(model, Tensors(path))
        rewrite(draft, dtype, as_written)
        with core(sd).setting(source=user_line()):
            build_graph(Importer(sd, draft), shapes or {})
    return sd


def _is_narrower(sd: BaseGraph, dtype: DType | None) -> bool:
    """Whether the graph has any weight to widen or to dequantise."""
    if dtype is None:
        return False
    stored = (v for v in sd.variables() if has_value(v) and v.ndim and v.dtype != dtypes.bool_)
    return any(v.dtype.itemsize < (dtype.itemsize if dtypes.is_float(v.dtype) else 2) for v in stored)


def add_rule(domain: str, op_type: str, build: Callable[..., Any]) -> None:
    """A user's `build(sd, *inputs, **attributes)`."""
    like = NodeProto(domain=domain, op_type=op_type)
    if is_standard(like, NEWEST_OPSET) or qualified_name(like) in EXPANSIONS:
        raise SignatureError(f"{qualified_name(like)} is imported already, and its rule cannot be replaced")

    def apply(sd: BaseGraph, node: OnnxNode, *inputs: Variable | None) -> tuple[Variable | None, ...]:
        returned = build(sd, *inputs, **{attribute.name: node[attribute.name] for attribute in node.proto.attribute})
        results = tuple(returned) if isinstance(returned, list | tuple) else (returned,)
        for place, result in enumerate(results):
            if not isinstance(result, Variable) and (result is not None or node.wants(place)):
                raise ArgumentError(f"its rule must return variables, not {result!r:.60}")
        return tuple(None if result is None else core(sd).resolve(result) for result in results)

    FOREIGN_RULES[qualified_name(like)] = ForeignRule(apply, None)
