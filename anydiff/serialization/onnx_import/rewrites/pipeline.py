"""The rewrites, in their order."""

from __future__ import annotations

from anydiff.ir import DType
from anydiff.serialization.onnx_import.draft import Draft
from anydiff.serialization.onnx_import.reading import NONSENSE, in_order
from anydiff.serialization.onnx_import.rewrites import dequantizing, dynamo, expanding, modes, traced, widening
from anydiff.support.errors import Error, FormatError


def rewrite(draft: Draft, dtype: DType | None, as_written: bool) -> None:
    """With `as_written`, the model is only to be run, exactly as ONNX defines it."""
    in_order(draft.graph.node, {*draft.stored, *(value.name for value in draft.graph.input)})  # refuses a cycle
    try:
        expanding.expand(draft, expanding.EXPANSIONS)
        if dtype is not None:
            dequantizing.dequantize(draft)
            widening.widen_floats(draft, dtype)
        modes.mark_fixed_modes(draft, as_written)
        if not as_written:
            (dynamo if dynamo.has_calls(draft) else traced).restore_parameters(draft)
        draft.prune()
    except Error:
        raise
    except NONSENSE as error:
        raise FormatError(f"its nodes and tensors do not fit together: {type(error).__name__}: {error}") from error
