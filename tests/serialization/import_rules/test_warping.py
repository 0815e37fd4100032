import numpy as np
import pytest

from tests.serialization.import_rules.varying_sizes import check, imported, with_dims
from tests.serialization.models import on_onnxruntime
from tests.serialization.one_node import floats, ints, on_reference


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_grid_sample(mode, padding_mode, align_corners):
    options = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    check("GridSample", floats(2, 2, 4, 5), floats(2, 3, 4, 2), fed=2, opset=16, named=(2, 3), **options)


def test_grid_sample_with_mixed_dtypes():
    grid = floats(1, 3, 3, 2)
    pixels = np.arange(12, dtype="int32").reshape(1, 1, 3, 4) * 7
    (blended,) = on_onnxruntime(*with_dims("GridSample", pixels.astype("float32"), grid))
    check("GridSample", pixels, grid, oracle=lambda *_: [blended.astype("int32")])
    check("GridSample", floats(1, 1, 3, 4), grid.astype("float64"), fed=2, oracle=on_reference, gradients=True)


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("size", [(3, 4), (2, 3, 4)])
def test_affine_grid(size, align_corners):
    theta = floats(2, len(size), len(size) + 1)
    check("AffineGrid", theta, ints(2, 1, *size), align_corners=align_corners, opset=20, gradients=True)


def test_a_lone_point_of_a_grid_is_at_the_centre():
    theta = np.float32([[[1, 0, 0], [0, 1, 0]]])
    assert imported("AffineGrid", theta, ints(1, 1, 1, 2), align_corners=1).tolist() == [[[[-1, 0], [1, 0]]]]


def test_deformed_convolution():
    operands = floats(2, 6, 4, 5), floats(4, 3, 2, 3), 2 * floats(2, 36, 2, 3), floats(4), floats(2, 18, 2, 3)
    geometry = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 0, 2], "group": 2, "offset_group": 3}
    check("DeformConv", *operands, fed=5, gradients=True, **geometry)


@pytest.mark.parametrize("rank", [1, 3])
def test_whole_offsets_shift_a_convolution(rank):
    x, weight = floats(2, 2, *[4] * rank), floats(3, 2, *[2] * rank)
    offset = np.zeros((2, 2**rank * rank, *[3] * rank), "float32")
    offset[:, ::rank] = 1
    shifted = np.concatenate([x[:, :, 1:], np.zeros_like(x[:, :, :1])], 2)
    np.testing.assert_allclose(imported("DeformConv", x, weight, offset), imported("Conv", shifted, weight), atol=1e-5)
