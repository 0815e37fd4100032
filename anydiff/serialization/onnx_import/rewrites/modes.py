"""Which dropouts and batch norms keep the mode that the file gives them. The others follow `sd.training`."""

from __future__ import annotations

from anydiff.serialization.onnx_common import FIXED_MODE_KEY, all_nodes
from anydiff.serialization.onnx_import.draft import Draft


def mark_fixed_modes(draft: Draft, as_written: bool) -> None:
    read = draft.names_read()
    for node in all_nodes(draft.graph.node):
        is_used = not read.isdisjoint(filter(None, node.output[1:]))  # a mask, or new running statistics
        if node.op_type in ("Dropout", "BatchNormalization") and (as_written or is_used):
            node.metadata_props.add(key=FIXED_MODE_KEY, value="1")
