"""ONNX import."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from anydiff.ir import core
from anydiff.runtime.graph import BaseGraph
from anydiff.serialization import embedding
from anydiff.serialization.onnx_common import all_nodes
from anydiff.serialization.onnx_import.functions import unsupported_ops
from anydiff.serialization.onnx_import.importer import Importer
from anydiff.serialization.onnx_import.reading import check_structure, opset_of, read_model, with_functions_inlined
from anydiff.serialization.onnx_import.tensors import Tensors
from anydiff.serialization.onnx_import.top_level import build_graph
from anydiff.support.errors import UnsupportedOpError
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
    new_graph: Callable[[], AnyGraph], source: Any, is_seeded: bool, shapes: Mapping[str, Any]
) -> AnyGraph:
    """Unless `is_seeded`, a graph that is embedded in the file keeps its own seed."""
    sd, exact = new_graph(), new_graph()
    with naming(source):
        model, path = read_model(source)
        check_structure(model)
        if not shapes and embedding.restore(exact, model, Tensors(path).array):
            core(exact).seed = sd.seed if is_seeded else exact.seed
            return exact
        embedding.warn_of_lost_derivatives(model)
        model = with_functions_inlined(model)
        missing = unsupported_ops(model)
        if missing:
            listed = ", ".join(name + f" ({count} nodes)" * (count > 1) for name, count in missing.items())
            raise UnsupportedOpError(f"these ONNX ops cannot be imported: {listed}")
        with core(sd).setting(source=user_line()):
            build_graph(Importer(sd, model, Tensors(path)), shapes)
    return sd
