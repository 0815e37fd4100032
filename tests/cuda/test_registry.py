"""Every op to second order, and the seven models, against NumPy."""

import re
from pathlib import Path

import numpy as np
import pytest

from anydiff.api.op_checking import check_executors_agree
from benchmarks.models import CORE
from benchmarks.problems import SMALL_SIZES, Problem, first_gradients
from benchmarks.with_anydiff import AnydiffTrainer
from tests.ops.test_registry import TABLES, graph
from tests.sampling import outputs_to_compare


@pytest.mark.filterwarnings("ignore:CuPy has no function for (lu|the derivatives of det)")
@pytest.mark.parametrize("name", TABLES)
def test_cupy_agrees_with_numpy(name):
    sd = graph()
    check_executors_agree(sd, *outputs_to_compare(sd, TABLES[name]), other="cupy")


@pytest.mark.parametrize("model", CORE)
def test_a_models_step_agrees_with_numpy(model):
    problem = Problem(model, **SMALL_SIZES[model])
    ours, theirs = AnydiffTrainer(problem, "cupy"), AnydiffTrainer(problem, "numpy")
    assert ours.step() == pytest.approx(theirs.step(), rel=1e-5)
    for read in (first_gradients, AnydiffTrainer.running_moments):
        got, expected = read(ours), read(theirs)
        largest = max((abs(array).max() for array in expected.values()), default=0)
        for name, array in expected.items():
            np.testing.assert_allclose(got[name], array, rtol=0, atol=2e-5 * largest, err_msg=name)
    assert ours.step() == pytest.approx(theirs.step(), rel=1e-3)


@pytest.mark.double_only
@pytest.mark.parametrize("model", CORE)
def test_the_manual_has_each_models_launches(model, device):
    trainer = AnydiffTrainer(Problem(model), "cupy")
    with device.only_counting():
        trainer.step()
        device.counts.clear()
        trainer.step()
    counted = [device.counts[key] for key in ("launches", "products")]
    page = (Path(__file__).parents[2] / "docs/gpu.md").read_text("utf-8")
    row = re.search(rf"^\| {model} \| (\d+) \| (\d+) \|", page, re.MULTILINE)
    assert row and list(map(int, row.groups())) == counted, counted
