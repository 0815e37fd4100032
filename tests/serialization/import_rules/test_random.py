import numpy as np
import pytest
from onnx import TensorProto, helper
from scipy import stats

import anydiff as ad
from tests.serialization.import_rules.varying_sizes import imported
from tests.serialization.models import make_model
from tests.serialization.one_node import run

COUNT = 20000


@pytest.mark.parametrize(
    ("op", "parameters", "law"),
    [
        ("RandomNormal", {}, stats.norm()),
        ("RandomNormal", {"mean": 3.0, "scale": 0.5}, stats.norm(3, 0.5)),
        ("RandomUniform", {}, stats.uniform()),
        ("RandomUniform", {"low": -2.0, "high": 5.0}, stats.uniform(-2, 7)),
    ],
)
def test_continuous_laws(op, parameters, law):
    draws = [
        (imported(op, shape=[2, COUNT], opset=7, **parameters), "float32"),
        (imported(op + "Like", np.zeros((2, COUNT)), named=(1,), **parameters), "float64"),
        (imported(op + "Like", np.zeros((2, COUNT), "int32"), dtype=TensorProto.FLOAT, **parameters), "float32"),
    ]
    for y, dtype in draws:
        assert (y.shape, y.dtype) == ((2, COUNT), dtype)
        assert stats.kstest(y.ravel(), law.cdf).pvalue > 0.001


def test_bernoulli():
    p = np.float32([0, 0.1, 0.75, 1])
    y = imported("Bernoulli", np.tile(p, (COUNT, 1)), named=(0,), dtype=TensorProto.BOOL)
    assert y.dtype == bool
    assert (abs(y.mean(0) - p) <= 4 * np.sqrt(p * (1 - p) / COUNT)).all()


def test_multinomial():
    logits = np.float32([[1000, 1001, -np.inf, 999], [-np.inf, 0, 2, -np.inf]])
    y = imported("Multinomial", logits, sample_size=COUNT, named=(0, 1))
    assert (y.shape, y.dtype) == ((2, COUNT), "int32")
    for row, weights in zip(y, np.exp(logits - logits.max(1, keepdims=True)), strict=True):
        p = weights / weights.sum()
        assert (abs(np.bincount(row, minlength=4) / COUNT - p) <= 4 * np.sqrt(p * (1 - p) / COUNT)).all()


@pytest.mark.parametrize("row", [[-np.inf, -np.inf], [0, np.nan], [0, np.inf]])
def test_multinomial_without_a_distribution(row):
    with pytest.raises(ad.Error, match="log-probabilities"):
        imported("Multinomial", np.float32([row]))


def test_draws_differ_between_nodes_and_runs_and_follow_the_seed():
    model = make_model([helper.make_node("RandomNormal", [], [name], shape=[4]) for name in "ab"], {}, ("a", "b"))
    sd = ad.from_onnx(model, "numpy", seed=1)
    first, second = run(sd, {}), run(sd, {})
    assert len(np.unique([first, second])) == 16
    np.testing.assert_array_equal(run(ad.from_onnx(model, "numpy", seed=1), {}), first)
