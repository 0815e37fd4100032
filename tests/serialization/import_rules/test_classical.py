"""The ops of `ai.onnx.ml`."""

import numpy as np
import pytest
from onnx import helper
from skl2onnx import to_onnx
from sklearn import decomposition, linear_model, preprocessing
from sklearn.pipeline import make_pipeline

import anydiff as ad
from tests.serialization.import_rules.foreign import case, check, foreign_node
from tests.serialization.import_rules.foreign import numbers as n

ML = "ai.onnx.ml"
X = n(0, 4, 3)
WITH_ZEROS = np.float32([[0, 0, 0], [-1, -4, -2], [3, -5, 1]])
LINEAR = {"coefficients": n(1, 6).tolist(), "intercepts": [0.5, -0.2]}


@pytest.mark.parametrize(
    ("op_type", "operands", "options"),
    [
        case("Scaler", X, offset=[1.0, 2.0, 3.0], scale=[0.5, 2.0, 4.0]),
        case("Scaler", np.int64([[1, 2]]), offset=[1.5], scale=[2.0]),
        *(case("Normalizer", WITH_ZEROS, norm=norm, smooth=False) for norm in ("MAX", "L1", "L2")),
        case("Normalizer", X[0], norm="L2"),
        case("Binarizer", X, threshold=0.2),
        case(
            "Imputer",
            np.float32([[1, np.nan]]),
            imputed_value_floats=[5.0, 6.0],
            replaced_value_float=np.nan,
            smooth=False,
        ),
        case("Imputer", np.int64([[1, 2]]), imputed_value_int64s=[7], replaced_value_int64=2),
        case("ArrayFeatureExtractor", X, np.int64([2, 0])),
        case("ArrayFeatureExtractor", np.int64([5, 6, 7]), np.int64([[2], [0]])),
        case("OneHotEncoder", np.int64([[3], [9], [4]]), cats_int64s=[4, 3]),
        case("LinearRegressor", X, targets=2, **LINEAR),
        case("LinearRegressor", X, coefficients=[1.0, 2.0, 3.0]),
        *(
            case("LinearClassifier", X, classlabels_ints=[7, 3], post_transform=transform, outputs=2, **LINEAR)
            for transform in ("NONE", "LOGISTIC", "SOFTMAX")
        ),
    ],
)
def test_matches_onnxruntime(op_type, operands, options):
    check(ML, op_type, operands, options)


def test_a_classifier_trains_through_its_map_of_probabilities():
    options = {"classlabels_ints": [7, 3], "post_transform": "SOFTMAX", "outputs": 2, "name": "classifier"}
    model, feeds = foreign_node(ML, "LinearClassifier", X, **options, **LINEAR)
    model.graph.node.append(helper.make_node("ZipMap", ["out1"], ["map"], domain=ML, classlabels_int64s=[7, 3]))
    model.graph.output[1].name = "map"
    sd = ad.from_onnx(model, "numpy")
    assert [v.name for v in sd.variables("variable")] == ["classifier.coefficients", "classifier.intercepts"]
    step = sd.train_step(-sd.math.log(sd["map"][:, 1]).mean(), ad.Sgd(1.0))
    for _ in range(20):
        step(feeds)
    assert sd["out0"].eval(feeds).tolist() == [3] * 4


@pytest.mark.parametrize(
    ("steps", "classes"),
    [
        ((preprocessing.StandardScaler(), linear_model.LogisticRegression()), 3),
        ((preprocessing.MinMaxScaler(), linear_model.LogisticRegression()), 2),
        ((preprocessing.Normalizer(), linear_model.Ridge()), None),
        ((preprocessing.RobustScaler(), decomposition.PCA(2), linear_model.LinearRegression()), None),
    ],
)
def test_a_pipeline_predicts_as_scikit_learn_does(steps, classes):
    x = n(2, 40, 3)
    pipeline = make_pipeline(*steps).fit(x, x[:, :classes].argmax(1) if classes else x.sum(1))
    sd = ad.from_onnx(to_onnx(pipeline, x[:1]), "numpy")
    predicted, *probabilities = sd.output({"X": X}, sd.outputs).values()
    np.testing.assert_allclose(predicted.ravel(), pipeline.predict(X), atol=1e-5)
    if classes:
        np.testing.assert_allclose(probabilities[0], pipeline.predict_proba(X), atol=1e-5)


def test_labels_that_are_strings_are_refused():
    with pytest.raises(ad.UnsupportedOpError, match="labels that are strings"):
        ad.from_onnx(foreign_node(ML, "LinearClassifier", X, classlabels_strings=["a", "b"], outputs=2, **LINEAR)[0])
