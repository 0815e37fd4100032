"""Ops that move blocks of pixels."""

from __future__ import annotations

from anydiff.ir import Builder, Variable, dims, dtypes, shapes
from anydiff.ops.conversion import with_shape
from anydiff.ops.patches import as_sizes
from anydiff.serialization.onnx_import.rules.convolution import windows_of
from anydiff.serialization.onnx_import.table import OnnxNode, rule


@rule("DepthToSpace", "SpaceToDepth")
def move_blocks(sd: Builder, node: OnnxNode, x: Variable) -> Variable:
    shapes.require_rank(x.shape, "the input", 4)
    ours = sd.cnn.depth_to_space if node.op_type == "DepthToSpace" else sd.cnn.space_to_depth
    return ours(x, node["blocksize"], node.choice("mode", "DCR", "CRD"))


@rule("Col2Im")
def col2im(sd: Builder, node: OnnxNode, x: Variable, image_shape: Variable, block_shape: Variable) -> Variable:
    shapes.require_rank(x.shape, "the input", 3)
    size = node.sizes(image_shape)
    rank = len(size)
    windows = windows_of(node, size, as_sizes(node.sizes(block_shape), rank, "block_shape"))
    batch, area = x.shape[0], dims.product(windows.kernel)
    channels = x.shape[1] // area
    expected = (batch, channels * area, dims.product(windows.counts))
    columns = with_shape(sd, x, expected, "the input, for this image_shape and block_shape,")
    columns = columns.astype("int64") if x.dtype == dtypes.bool_ else columns
    patches = columns.reshape((batch, channels, *windows.kernel, *windows.counts))
    return sd.as_variable(windows.add_back(sd, sd.moveaxis(patches, tuple(range(2, 2 + rank)), windows.taps)), x.dtype)
