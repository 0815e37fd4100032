"""Opening files. The work is in `serialization`, which is slow to import and so is imported when first used."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from anydiff._graph import Graph
from anydiff.ir.shapes import require_mapping


def from_onnx(
    path_or_model: Any, executor: str = "auto", *, seed: int | None = None, shapes: Mapping[str, Any] | None = None
) -> Graph:
    """A graph from an ONNX file, its bytes or a `ModelProto`, with `sd.inputs` and `sd.outputs` set.

    Variables have the file's names. Weights are trainable, and running statistics are states. `shapes`
    replaces the declared shapes of some inputs, as in `{"x": ("batch", 3, 224, 224)}`.
    """
    from anydiff.serialization.onnx_import import import_model

    require_mapping(shapes or {}, "shapes")
    return import_model(path_or_model, executor, seed, shapes or {})
