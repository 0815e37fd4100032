import numpy as np
import pytest

import anydiff as ad
from tests.serialization.import_rules.varying_sizes import check, imported
from tests.serialization.one_node import floats, ints

X = floats(2, 2, 6, 7)
ROIS = np.float32([[0.7, 1.3, 9.4, 8.2], [-5.1, -3.3, 4.2, 19.1], [3.1, 3.3, 3.6, 3.9], [21, 21, 25, 25]])
IMAGES = ints(1, 0, 1, 0)


@pytest.mark.parametrize("opset", [10, 16])
@pytest.mark.parametrize("sampling_ratio", [0, 2])
@pytest.mark.parametrize("mode", ["avg", "max"])
def test_roi_align(mode, sampling_ratio, opset):
    options = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5, "sampling_ratio": sampling_ratio}
    check(
        "RoiAlign",
        X + 3,
        ROIS,
        IMAGES,
        mode=mode,
        opset=opset,
        fed=3,
        named=(0, 2, 3),
        gradients=opset == 16,
        **options,
    )
    assert imported("RoiAlign", X, ROIS[:0], IMAGES[:0], mode=mode, fed=3, **options).shape == (0, 2, 2, 3)


def test_max_roi_pool():
    rois = np.column_stack([np.float32([1, 0, 1, 0, 0]), np.vstack([ROIS, np.float32([-1, 1, 5, 9])])])
    check("MaxRoiPool", X, rois, pooled_shape=[2, 3], spatial_scale=0.5, opset=13, named=(0, 2, 3), gradients=True)


def test_a_box_must_name_an_image():
    with pytest.raises(ad.Error, match="out of range for a box's image"):
        imported("RoiAlign", X, ROIS, IMAGES - 1)


@pytest.mark.parametrize("executor", ["numpy", "native"])
@pytest.mark.parametrize("center_point_box", [0, 1])
def test_suppression(center_point_box, executor):
    operands = abs(floats(2, 30, 4)), floats(2, 3, 30), ints(5), np.float32([0.2]), np.float32([0.6])
    check("NonMaxSuppression", *operands, center_point_box=center_point_box, fed=2, opset=10, executor=executor)


@pytest.mark.parametrize("settings", [(), (ints(2**62),), (ints(-1),), (ints(3), np.float32([1]))], ids=str)
def test_suppression_defaults(settings):
    check("NonMaxSuppression", floats(1, 9, 4), floats(1, 2, 9), *settings, fed=2)


def test_suppression_of_nothing():
    assert imported("NonMaxSuppression", floats(1, 0, 4), floats(1, 2, 0), ints(3), fed=2).shape == (0, 3)


def test_an_overlap_that_equals_the_threshold_is_kept():
    boxes = np.float32([[[0, 0, 1, 10], [0, 0, 1, 7]]])
    check("NonMaxSuppression", boxes, np.float32([[[2, 1]]]), ints(2), np.float32([0.7]), fed=2)
