import dataclasses
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, softmax
from sklearn import metrics as oracle

import anydiff as ad
from anydiff.training.metrics import auroc, kind_of, scorer

RANDOM = np.random.default_rng(0)
LABELS = RANDOM.integers(0, 4, 200)
LOGITS = RANDOM.standard_normal((200, 4)) + np.eye(4)[LABELS]
BITS = LABELS % 2
SCORES = np.round(RANDOM.standard_normal(200) + BITS - 0.5, 1)  # with ties, some at the threshold


def score(kind, predictions, labels, batch=37, **options):
    accumulator = scorer(kind, **options)
    for start in range(0, len(labels), batch):
        accumulator.add(predictions[start : start + batch], labels[start : start + batch])
    return accumulator.result()


def classify(*arguments, natural_threshold=0, **options):
    return score("classification", *arguments, natural_threshold=natural_threshold, **options)


def regress(*arguments, **options):
    return score("regression", *arguments, **options)


def check_classes(result, labels, chosen, classes):
    average, every = "binary" if classes == 2 else "macro", range(classes)
    assert (result.count, result.accuracy) == (len(labels), oracle.accuracy_score(labels, chosen))
    overall = oracle.precision_recall_fscore_support(labels, chosen, average=average, zero_division=0)
    assert_allclose([result.precision, result.recall, result.f1], overall[:3], rtol=1e-14)
    each = oracle.precision_recall_fscore_support(labels, chosen, labels=every, zero_division=0)
    assert_allclose([result.class_precision, result.class_recall, result.class_f1, result.support], each, rtol=1e-14)
    assert_array_equal(result.confusion_matrix, oracle.confusion_matrix(labels, chosen, labels=every))


@pytest.mark.parametrize("predictions", [LOGITS, softmax(LOGITS, 1), LOGITS + 50 * RANDOM.standard_normal((200, 1))])
@pytest.mark.parametrize("labels", [LABELS, LABELS[:, None], LABELS * 1.0, np.eye(4)[LABELS], np.eye(4)[LABELS] > 0])
def test_scores_for_each_class(predictions, labels):
    result = classify(predictions, labels)
    check_classes(result, LABELS, LOGITS.argmax(1), 4)
    areas = oracle.roc_auc_score(LABELS, softmax(LOGITS, 1), multi_class="ovr", average=None)
    assert_allclose([result.auroc, *result.class_auroc], [areas.mean(), *areas], rtol=1e-14)


@pytest.mark.parametrize(
    "predictions", [SCORES, SCORES[:, None], expit(SCORES), np.c_[-SCORES, SCORES], expit(np.c_[-SCORES, SCORES])]
)
@pytest.mark.parametrize("labels", [BITS, BITS[:, None] * 1.0, BITS > 0, np.eye(2)[BITS]])
def test_two_classes(predictions, labels):
    result = classify(predictions, labels, natural_threshold=0.5 * (predictions.min() > 0))
    check_classes(result, BITS, SCORES > 0, 2)
    assert_allclose(result.auroc, oracle.roc_auc_score(BITS, SCORES), rtol=1e-14)


@pytest.mark.parametrize("shape", [(200,), (200, 1), (50, 4)])
def test_predicted_classes(shape):
    result = classify(LOGITS.argmax(1).astype("uint8").reshape(shape), LABELS.reshape(shape).squeeze())
    check_classes(result, LABELS, LOGITS.argmax(1), 4)
    assert np.isnan(result.auroc)


@pytest.mark.parametrize(
    ("predictions", "loss", "threshold"),
    [
        (lambda sd, x: x * 1, lambda sd, y: sd.loss.sigmoid_cross_entropy(y.flatten(), y.flatten()), 0),
        (lambda sd, x: x * 1, lambda sd, y: sd.loss.log_loss(sd.nn.sigmoid(y), y), 0),
        (lambda sd, x: x * 1, lambda sd, y: sd.loss.log_loss(y, y), 0.5),
        (lambda sd, x: sd.nn.sigmoid(sd.math.log(x / (1 - x))).reshape(-1, 1), lambda sd, y: y.sum(), 0.5),
        (lambda sd, x: sd.nn.softmax(sd.math.log(sd.stack([1 - x, x], 1)))[:, 1], lambda sd, y: y.sum(), 0.5),
        (lambda sd, x: x * 1, lambda sd, y: sd.loss.mean_squared_error(y, y), None),
    ],
)
def test_the_graph_settles_the_threshold(predictions, loss, threshold):
    sd, data = ad.Graph(0, "numpy"), {"x": [0.2, 0.3, 0.4, 0.9], "labels": [1, 1, 1, 1]}
    sd.outputs = [predictions(sd, sd.placeholder("x", ("batch",)))]
    loss(sd, sd.outputs[0])
    assert sd.evaluate(data, threshold=0.35).accuracy == 0.5
    if threshold is None:
        with pytest.raises(ad.ArgumentError, match="probabilities or logits; pass threshold="):
            sd.evaluate(data)
    else:
        assert (sd.evaluate(data).threshold, sd.evaluate(data).accuracy) == (threshold, 0.25 if threshold else 1)


def test_a_threshold_that_is_given_wins():
    check_classes(classify(SCORES, BITS, threshold=0.5), BITS, SCORES > 0.5, 2)


def test_axes_and_ignored_examples():
    labels, logits = LABELS.copy(), LOGITS.copy()
    labels[:50], logits[:50] = -100, np.nan
    result = classify(logits.reshape(40, 5, 4).swapaxes(1, 2), labels.reshape(40, 5), 7, axis=1, ignore_index=-100)
    check_classes(result, LABELS[50:], LOGITS[50:].argmax(1), 4)
    assert_allclose(result.auroc, oracle.roc_auc_score(LABELS[50:], softmax(LOGITS[50:], 1), multi_class="ovr"))
    check_classes(classify(SCORES.reshape(20, 10), BITS.reshape(20, 10), axis=None), BITS, SCORES > 0, 2)


def test_classes_that_never_come_stay_out_of_the_means():
    kept = LABELS != 3  # class 3 is only predicted, and class 4 is not even that
    labels, logits = LABELS[kept], np.c_[LOGITS, np.full(200, -np.inf)][kept]
    result = classify(logits, labels)
    check_classes(result, labels, logits.argmax(1), 5)
    areas = [oracle.roc_auc_score(labels == label, softmax(logits, 1)[:, label]) for label in range(3)]
    assert_allclose([result.auroc, *result.class_auroc], [np.mean(areas), *areas, np.nan, np.nan], rtol=1e-14)
    assert np.isnan(classify([0.2, 0.7], [1, 1]).auroc)


def test_auroc_keeps_true_ties_and_makes_no_false_ones():
    logits = np.random.default_rng(1).integers(0, 3, (200, 4))
    powers = np.exp(logits - logits.max(1, keepdims=True))
    exact = np.round(powers / powers.sum(1, keepdims=True), 10)
    expected = oracle.roc_auc_score(LABELS, exact, multi_class="ovr")
    assert_allclose(classify(logits + 8.0 * np.arange(200)[:, None], LABELS).auroc, expected, rtol=1e-14)
    sure = np.array([[0, 0, 900], [0, 0, 1000], [0, 0, np.inf], [0, 0, -np.inf]])
    assert classify(sure, [0, 2, 2, 1]).class_auroc[2] == 1


@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16])
def test_narrow_probabilities_are_still_probabilities(dtype):
    rounded = softmax(LOGITS, 1).astype(dtype)
    areas = [oracle.roc_auc_score(label == LABELS, rounded[:, label].astype(float)) for label in range(4)]
    assert_allclose(classify(rounded, LABELS).class_auroc, areas, rtol=1e-14)


def test_a_buffer_may_be_used_again():
    accumulator, scores, labels = scorer("classification", threshold=0.5), np.array([0.1]), np.array([0])
    accumulator.add(scores, labels)
    scores[0], labels[0] = 0.9, 1
    accumulator.add(scores, labels)
    assert accumulator.result().auroc == 1


def test_auroc_is_nan_past_its_limit(monkeypatch):
    monkeypatch.setattr(auroc, "MAX_SCORES", 199)
    assert classify(SCORES[:199], BITS[:199]).auroc > 0.5
    result = classify(SCORES, BITS)
    assert np.isnan(result.auroc)
    check_classes(result, BITS, SCORES > 0, 2)


def test_a_large_vocabulary_takes_little_memory():
    logits, accumulator = np.eye(20, 50_000, 7, "float32"), scorer("classification")
    tracemalloc.start()
    for batch in range(100):
        accumulator.add(logits, np.arange(20) + 7 + 400 * batch)
    result = accumulator.result()
    report, peak = str(result), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 80e6 and result.accuracy == 0.01 and report.endswith("and 1,980 more")
    with pytest.raises(ad.ShapeError, match="up to 10,000 classes, not 50,000"):
        _ = result.confusion_matrix


@pytest.mark.parametrize("offset", [0, 1e9])
@pytest.mark.parametrize("shape", [(800,), (200, 4), (50, 4, 4)])
def test_regression(shape, offset):
    labels = LOGITS.reshape(shape) + offset
    predictions = labels + np.random.default_rng(1).standard_normal(shape)
    result = regress(predictions, labels)
    true, predicted = (array.reshape(-1, 4 if shape[1:] else 1) for array in (labels, predictions))
    for name, metric in (
        ("mse", oracle.mean_squared_error),
        ("mae", oracle.mean_absolute_error),
        ("r2", oracle.r2_score),
    ):
        assert_allclose(getattr(result, name), metric(true, predicted), rtol=1e-9)
        assert_allclose(getattr(result, f"column_{name}"), metric(true, predicted, multioutput="raw_values"), rtol=1e-9)
    assert_allclose(result.column_rmse, oracle.root_mean_squared_error(true, predicted, multioutput="raw_values"))
    assert_allclose(result.rmse, oracle.root_mean_squared_error(true.ravel(), predicted.ravel()))
    assert_array_equal(result.column_max_error, list(map(oracle.max_error, true.T, predicted.T)))
    assert (result.count, result.max_error) == (len(true), oracle.max_error(true.ravel(), predicted.ravel()))


def test_regression_at_its_edges():
    assert regress(SCORES[:, None], SCORES).mse == regress(SCORES, SCORES[:, None]).mse == 0
    assert regress(np.uint8([1, 200]), np.uint8([3, 0])).mse == 20002
    assert_array_equal(regress(np.tile([0.1, 0.2], (99, 1)), np.full((99, 2), 0.1)).column_r2, [1, 0])
    assert np.isnan(regress([1.0], [2.0]).r2) and regress([1e200, 0], [0, 1]).mse == np.inf
    assert regress([[1.0], [1.0, 4.0]], [[0.0], [0.0, 0.0]], batch=1, axis=None).mse == 6
    assert_array_equal(regress(np.ones((1, 2, 3)) * [[1], [2]], np.zeros((1, 2, 3)), axis=1).column_mae, [1, 2])


def test_reports():
    result = dataclasses.replace(classify([0.1, 0.7, 0.6, 0.9], [0, 0, 1, 1], threshold=0.5), loss=0.25)
    expected = {"loss": 0.25, "accuracy": 0.75, "precision": 2 / 3, "recall": 1, "f1": 0.8, "auroc": 0.75}
    assert result.scalars() == expected
    assert str(result).splitlines() == [
        "Classification of 4 examples into 2 classes, threshold 0.5",
        "",
        "  loss  accuracy  precision  recall      f1   auroc",
        "0.2500    0.7500     0.6667   1.000  0.8000  0.7500",
        "",
        "class  precision  recall      f1   auroc  support",
        "    0      1.000  0.5000  0.6667  0.7500        2",
        "    1     0.6667   1.000  0.8000  0.7500        2",
        "",
        "true \\ predicted  0  1",
        "               0  1  1",
        "               1  0  2",
    ]
    result = regress([[0, 2], [2, 4]], [[0, 0], [2, 2]])
    assert repr(result) == "Regression(count=2, mse=2, rmse=1.414, mae=1, r2=-1, max_error=2)"
    assert str(result).splitlines()[-1].split() == ["1", "4.000", "2.000", "2.000", "-3.000", "2.000"]


@pytest.mark.parametrize(
    ("predictions", "labels", "kind"),
    [
        (LOGITS, LABELS, "classification"),
        (LOGITS, LABELS[:, None] * 1.0, "classification"),
        (LOGITS, np.eye(4)[LABELS], "classification"),
        (LABELS, LABELS, "classification"),
        (SCORES[:, None], BITS * 1.0, "classification"),
        (SCORES, BITS > 0, "classification"),
        (SCORES, np.where(BITS, 1, -100), "classification"),
        (SCORES, LABELS, "regression"),
        (SCORES[:, None], SCORES, "regression"),
        (LOGITS, LOGITS, "regression"),
        (LOGITS, (LOGITS > 0) * 1.0, "regression"),
    ],
)
def test_the_kind_that_a_batch_suggests(predictions, labels, kind):
    assert kind_of(predictions, labels, ignore_index=-100) == kind


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda: classify([[0.1, np.nan]], [0]), "predictions hold NaN"),
        (lambda: classify([[0.1, 0.2, 0.3]], [3]), "label 3 is not a class from 0 to 2"),
        (lambda: classify([[0.1, 0.2]], [-1]), "label -1 is not"),
        (lambda: classify([0.1], [2]), "label 2 .* one score for each example"),
        (lambda: classify([0.1], [0.5]), "label 0.5 is not"),
        (lambda: classify([0.1], [np.nan]), "label nan is not"),
        (lambda: classify([10**12], [0]), "prediction 1000000000000 is not"),
        (lambda: classify([[0.1, 0.2]], [[0.3, 0.7]]), "one-hot"),
        (lambda: classify([[0.1, 0.2]], [[1, 1]]), "axis=None"),
        (lambda: classify([[0, 0, 1]], [[0, 1, 0]]), "scores or classes"),
        (lambda: classify([[0.1]], [[0, 1, 0]]), "number of classes"),
        (lambda: classify([[0.1, 0.2]], [[0, 1, 0]]), "do not pair up"),
        (lambda: classify([0.1, 0.2], [1]), "do not pair up"),
        (lambda: classify(LOGITS, LABELS, axis=None), "do not pair up"),
        (lambda: classify(LOGITS, LABELS, axis=2), "axis 2 is out of range"),
        (lambda: classify([[0.1, 0.2], [0.1, 0.2, 0.3]], [0, 0], batch=1), "an earlier one had 2 scores"),
        (lambda: classify([[0.1, 0.2], [0.1]], [0, 0]), "differ in length"),
        (lambda: classify([0.1], ["cat"]), "labels must be real numbers"),
        (lambda: classify(LOGITS, LABELS, threshold=0.5), "threshold applies"),
        (lambda: classify(SCORES, BITS, threshold=np.nan), "threshold must be"),
        (lambda: classify(SCORES, BITS, ignore_index="pad"), "ignore_index"),
        (lambda: classify([0.1], [1], ignore_index=1), "no examples"),
        (lambda: regress([], []), "no examples"),
        (lambda: regress([np.nan], [0]), "predictions hold NaN"),
        (lambda: regress([0], [np.inf]), "labels hold an infinity"),
        (lambda: regress(LOGITS, SCORES), "one prediction for each label"),
        (lambda: regress([[1, 2], [1]], [[1, 2], [1]], batch=1), "an earlier one had 2"),
        (lambda: regress(SCORES, SCORES, ignore_index=0), "not to regression"),
        (lambda: scorer("ranking"), "kind must be one of"),
    ],
)
def test_bad_input_is_named(run, message):
    with pytest.raises(ad.Error, match=message):
        run()
