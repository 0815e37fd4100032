import numpy as np
import pytest
from onnx import helper

import anydiff as ad
from tests.serialization.models import make_model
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


@pytest.mark.parametrize("is_one_node", [True, False])
@pytest.mark.parametrize("label", [-7, 2], ids=["ignore_index", "weight of 0"])
def test_an_ignored_target_counts_for_nothing(executor_name, is_one_node, label):
    op_type, first = ("SoftmaxCrossEntropyLoss", "x") if is_one_node else ("NegativeLogLikelihoodLoss", "logs")
    loss = helper.make_node(op_type, [first, "labels", "weights"], ["y"], ignore_index=-7)
    stored = {"labels": np.array([0, label]), "weights": np.array([2.0, 1, 0])}
    model = make_model([helper.make_node("LogSoftmax", ["x"], ["logs"]), loss], {"x": np.zeros((2, 3))}, ["y"], stored)
    sd = ad.from_onnx(model, executor_name)
    slope = sd.grad("y", "x")
    curvature = sd.grad(slope[:, 0], "x")
    for junk in ([np.nan, 0, 0], [np.inf, 0, 0], [0, 0, -np.inf], [-np.inf] * 3):
        results = sd.output({"x": [[0, 0, 0], junk]}, "y", slope, curvature)
        np.testing.assert_allclose(results["y"], np.log(3))
        np.testing.assert_allclose(results[slope], np.array([[-2, 1, 1], [0, 0, 0]]) / 3)
        np.testing.assert_allclose(results[curvature], np.array([[2, -1, -1], [0, 0, 0]]) / 9)
