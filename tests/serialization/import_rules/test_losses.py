import numpy as np
import pytest

import anydiff as ad
from tests.serialization.one_node import check, floats, ints, result_of

LOSSES = pytest.mark.parametrize("op_type", ["SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"])


@LOSSES
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("weights", [None, np.array([0.5, 1, 2], "float32")])
def test_matches_onnxruntime(op_type, reduction, weights):
    labels = np.array([[0, -7, 2], [2, 1, 1]])
    check(op_type, (floats(2, 3, 3), labels, weights), {"reduction": reduction, "ignore_index": -7, "opset": 13})


@LOSSES
@pytest.mark.parametrize("label", [-100, -1, 3])
def test_a_label_outside_the_classes_is_an_error(op_type, label):
    with pytest.raises(ad.Error, match="out of range for target"):
        result_of(op_type, floats(1, 3), ints(label))
