import numpy as np
import pytest
from onnx import helper

import anydiff as ad
import anydiff.backend
from tests.serialization.models import make_model
from tests.serialization.one_node import case, check, floats, on_reference, one_node, result_of, run

X = floats(2, 4, 3)


def statistics(*shape):
    gamma, beta, mean, deviation = floats(4, *shape)
    return gamma, beta, mean, deviation**2 + 0.5


@pytest.mark.parametrize(
    ("op_type", "operands", "options"),
    [
        case("BatchNormalization", X, *statistics(4), opset=9, epsilon=0.1),
        case("BatchNormalization", X, *statistics(4, 3), opset=7, spatial=0),
        case("BatchNormalization", floats(5), *statistics(1)),
        case("BatchNormalization", X, *statistics(4), training_mode=1, momentum=0.7, outputs=3, oracle=on_reference),
        case("InstanceNormalization", X, *statistics(4)[:2], opset=7),
        case("GroupNormalization", X, *statistics(2)[:2], opset=18, num_groups=2),
        case("GroupNormalization", X, *statistics(4)[:2], opset=21, num_groups=2, epsilon=0.1),
        case("LayerNormalization", X, *statistics(4, 3)[:2], axis=1, outputs=3),
        case("LayerNormalization", X, floats(3), floats(4, 1), axis=-2, oracle=on_reference),
        case("LayerNormalization", X.astype("float16"), floats(3, dtype="float16"), outputs=3, smooth=False),
        case("RMSNormalization", X, floats(3), opset=23, axis=1, oracle=on_reference),
        case("MeanVarianceNormalization", X, opset=9, axes=[0, 2]),
        case("LpNormalization", X, p=1, axis=1),
        case("LpNormalization", np.array([[0, 0], [3, 4]], "float32"), smooth=False),
        case("LRN", floats(1, 4, 2, 2), size=3, alpha=0.5, bias=2.0),
        case("Dropout", X, opset=7, ratio=0.3),
        case("Dropout", X, np.float32(0.3), np.False_, outputs=2),
    ],
)
def test_matches_the_oracle(op_type, operands, options):
    check(op_type, operands, options)


def test_an_even_window_reaches_further_forward():
    y = result_of("LRN", np.array([[1, 2, 3.0]]), size=2, alpha=2.0, beta=1.0, bias=0.0)
    np.testing.assert_allclose(y, [[1 / 5, 2 / 13, 3 / 9]])


@pytest.mark.parametrize("op_type", ["LpNormalization", "MeanVarianceNormalization"])
def test_gradients_are_finite_where_there_is_nothing_to_divide_by(op_type):
    model, feeds = one_node(op_type, np.zeros((2, 1, 1, 2)))
    sd = ad.from_onnx(model, "numpy")
    assert np.isfinite(sd.grad(sd["out0"].sum(), "in0").eval(feeds)).all()


def test_layer_norm_keeps_its_precision_far_from_zero():
    y = result_of("LayerNormalization", np.array([10000, 10002], "float32"), np.ones(2, "float32"), epsilon=0.0)
    np.testing.assert_allclose(y, [-1, 1], 1e-6)


@pytest.mark.parametrize(
    ("options", "outside_a_step"),
    [({}, [1, 3]), ({"training_mode": 1, "outputs": 3}, [-1, 1]), ({"opset": 9, "outputs": 5}, [-1, 1])],
)
def test_a_step_follows_the_biased_variance_and_keeps_the_momentum(options, outside_a_step):
    operands = np.array([[1.0], [3.0]]), [1.0], [0.0], [0.0], [1.0]
    model, feeds = one_node("BatchNormalization", *operands, fed=1, epsilon=0.0, momentum=0.9, **options)
    sd = ad.from_onnx(model, "numpy")
    np.testing.assert_allclose(run(sd, feeds)[0].ravel(), outside_a_step)
    assert sd.train_step((sd["out0"] ** 2).sum(), ad.Sgd(0.1))(feeds).loss == pytest.approx(2)
    np.testing.assert_allclose([sd["in3"].value, sd["in4"].value], [[0.2], [1.0]], 1e-6)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("where", "mode"), [(None, None), ("stored", False), ("stored", True), ("fed", False), ("fed", True)]
)
def test_when_dropout_drops(where, mode, training):
    feeds, stored = {"x": np.full(4000, 3, "float32")}, {"ratio": np.float32(0.25)}
    if where:
        (feeds if where == "fed" else stored)["mode"] = np.array(mode)
    node = helper.make_node("Dropout", ["x", "ratio", "mode" if where else ""], ["y", "mask"])
    sd = ad.from_onnx(make_model([node], feeds, node.output, stored), "numpy", seed=0)
    y, mask, slope = sd.output(feeds, ["y", "mask", sd.grad(sd["y"].sum(), "x")], training=training).values()
    drops = mode or (training and where != "fed")  # the file uses the mask, so it is obeyed
    assert mask.mean() == (pytest.approx(0.75, abs=0.03) if drops else 1)
    np.testing.assert_allclose([y, slope * 3], [mask * (4 if drops else 3)] * 2, 1e-6)


def test_old_dropout_has_a_mask_of_floats():
    model, feeds = one_node("Dropout", X, opset=7, outputs=2, ratio=0.5)
    y, mask = ad.from_onnx(model, "numpy", seed=0).output(feeds, ["out0", "out1"], training=True).values()
    np.testing.assert_array_equal(y, 2 * X * mask)
    assert mask.dtype == "float32"
    assert 0 < mask.mean() < 1


@pytest.mark.parametrize("fed", [1, 5], ids=["stored statistics", "fed statistics"])
@pytest.mark.parametrize("options", [{"training_mode": 1, "outputs": 3}, {"opset": 9, "outputs": 5}])
def test_a_batch_norm_in_training_mode_follows_the_graph_unless_its_other_outputs_are_used(options, fed):
    operands = np.array([[1.0], [3.0]]), [1.0], [0.0], [0.0], [1.0]
    model, feeds = one_node("BatchNormalization", *operands, fed=fed, epsilon=0.0, **options)
    del model.graph.output[1:]
    sd = ad.from_onnx(model, "numpy")
    for training, expected in ((False, [1, 3]), (True, [-1, 1])):
        np.testing.assert_allclose(sd.output(feeds, "out0", training=training)["out0"].ravel(), expected)
    np.testing.assert_allclose(anydiff.backend.run_model(model, feeds)[0].ravel(), [-1, 1])


def test_a_dropout_in_training_mode_follows_the_graph_if_its_mask_is_unused():
    model, feeds = one_node("Dropout", np.ones(100, "float32"), np.float32(0.5), np.True_, fed=1, outputs=2)
    del model.graph.output[1]
    sd = ad.from_onnx(model, "numpy", seed=0)
    assert set(run(sd, feeds)[0]) == {1}
    assert (
        set(sd.output(feeds, "out0", training=True)["out0"])
        == set(anydiff.backend.run_model(model, feeds)[0])
        == {0, 2}
    )
