import numpy as np
import pytest

from benchmarks.models import CORE
from benchmarks.problems import SMALL_SIZES, Problem, first_gradients
from benchmarks.with_anydiff import AnydiffTrainer
from benchmarks.with_torch import EagerTrainer


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        np.testing.assert_allclose(ours[name], expected, rtol=1e-8, atol=1e-11, err_msg=name, strict=True)


@pytest.mark.parametrize("executor", ["numpy", "auto"])
@pytest.mark.parametrize("model", CORE)
def test_a_training_step_matches_pytorch(model, executor):
    problem = Problem(model, "float64", **SMALL_SIZES[model])
    ours, theirs = AnydiffTrainer(problem, executor), EagerTrainer(problem)
    assert ours.step() == pytest.approx(theirs.step(), rel=1e-10)
    assert_same(first_gradients(ours), first_gradients(theirs))
    assert_same(ours.running_moments(), theirs.running_moments())
    for _ in range(2):  # these losses are of updated weights
        assert ours.step() == pytest.approx(theirs.step(), rel=1e-8)
