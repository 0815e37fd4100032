import sys

import numpy as np
import pytest

from benchmarks import __main__ as command
from benchmarks.agreement import disagreements
from benchmarks.measuring import Measurement, measure
from benchmarks.problems import Problem, first_gradients
from benchmarks.with_anydiff import AnydiffTrainer

GRADIENTS = {"large": np.full(3, 10.0), "small": np.full(3, 0.01), "zero": np.full(3, 1e-7)}


def test_rounding_is_not_a_disagreement():
    assert disagreements("gon", {**GRADIENTS, "large": np.full(3, 10.001), "zero": np.full(3, -3e-7)}, GRADIENTS) == []


@pytest.mark.parametrize("wrong", [np.full(3, 0.0102), np.full(3, np.nan), np.full(3, np.inf), np.full(1, 0.01), None])
def test_one_wrong_gradient_is_named(wrong):
    changed = {name: array for name, array in {**GRADIENTS, "small": wrong}.items() if array is not None}
    for pair in [(changed, GRADIENTS), (GRADIENTS, changed)]:
        assert [line.split(":")[0] for line in disagreements("gon", *pair)] == ["small"]


def fake_measurements(monkeypatch, **gradients):
    seconds = {"anydiff": iter([0.003, 0.002]), "torch": iter([0.009, 0.008]), "jax": iter([0.005, 0.006])}
    monkeypatch.setattr(command, "peak_flops", lambda: 1e11)
    monkeypatch.setattr(command, "step_flops", lambda *_: 5e7)
    monkeypatch.setattr(
        command, "measure", lambda name, *_: Measurement(next(seconds[name]), 1, 10**8, gradients.get(name, GRADIENTS))
    )


def test_the_speed_up_is_over_the_fastest_rival(monkeypatch, capsys, tmp_path):
    fake_measurements(monkeypatch)
    assert command.main(["mlp", "--rounds=2", "--rivals=torch,jax", f"--chart={tmp_path / 'chart.svg'}"]) == 0
    row = capsys.readouterr().out.splitlines()[2].split()
    assert row == ["mlp", "anydiff", "2.00", "2.50", "25%", "1.00", "1.00", "100"]
    assert "2.5\N{MULTIPLICATION SIGN}" in (tmp_path / "chart.svg").read_text("utf-8")


def test_without_a_gpu_its_benchmarks_say_so_and_fail(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert command.main(["--device=gpu"]) == 1 and "need a GPU" in capsys.readouterr().err


def test_no_time_is_shown_if_any_rival_disagrees(monkeypatch, capsys):
    fake_measurements(monkeypatch, jax={**GRADIENTS, "small": np.zeros(3)})
    assert command.main(["mlp", "--rounds=2", "--rivals=torch,jax"]) == 1
    printed = capsys.readouterr()
    assert "mlp" not in printed.out and "jax disagree\n  small" in printed.err


@pytest.mark.parametrize("bad", ["vgg", "--rivals=anydiff", "--rounds=0", "--size=heads=2", "--size=batch"])
def test_bad_arguments_are_refused(bad):
    with pytest.raises(SystemExit, match="2"):
        command.main(["mlp", bad])


def test_a_measurement_returns_the_gradients_of_the_first_step(tmp_path):
    sizes = {"batch": 3, "features": 5, "first": 7, "second": 5}
    found = measure("anydiff", "mlp", sizes, 0.01, tmp_path)
    trainer = AnydiffTrainer(Problem("mlp", **sizes), "numpy")
    trainer.step()
    assert disagreements("mlp", found.gradients, first_gradients(trainer)) == []
    assert 0 < found.step_seconds < found.first_result_seconds and found.peak_bytes > 10**7
