import sys

import numpy as np
import pytest

from benchmarks import comparing, turns
from benchmarks.agreement import disagreements
from benchmarks.measuring import Measurement, measure
from benchmarks.models import CATALOG, CORE
from benchmarks.problems import SMALL_SIZES, Problem, first_gradients
from benchmarks.products import __main__ as sweep
from benchmarks.products import measuring as products
from benchmarks.products.shapes import Product, families
from benchmarks.with_anydiff import AnydiffTrainer, job
from benchmarks.workers import Failure

GRADIENTS = {"large": np.full(3, 10.0), "small": np.full(3, 0.01), "zero": np.full(3, 1e-7)}


def test_rounding_is_not_a_disagreement():
    assert disagreements("gon", {**GRADIENTS, "large": np.full(3, 10.001), "zero": np.full(3, -3e-7)}, GRADIENTS) == []


@pytest.mark.parametrize("wrong", [np.full(3, 0.0102), np.full(3, np.nan), np.full(3, np.inf), np.full(1, 0.01), None])
def test_one_wrong_gradient_is_named(wrong):
    changed = {name: array for name, array in {**GRADIENTS, "small": wrong}.items() if array is not None}
    for pair in [(changed, GRADIENTS), (GRADIENTS, changed)]:
        assert [line.split(":")[0] for line in disagreements("gon", *pair)] == ["small"]


def run(*arguments):
    return comparing.main("benchmarks", "", ["mlp", *arguments])


def fake_measurements(monkeypatch, **gradients):
    """Returns each framework's folders of caches, as they are used."""
    seconds = {"anydiff": iter([0.003, 0.002]), "torch": iter([0.009, 0.008]), "jax": iter([0.005, 0.006])}
    used = {}

    def measured(function, name, *arguments, caches, device):
        used.setdefault(name, []).append(caches)
        if name not in seconds:
            raise Failure("it has no such op")
        return Measurement(next(seconds[name]), 1, 10**8, gradients.get(name, GRADIENTS))

    monkeypatch.setattr(comparing, "peak_flops", lambda: 1e11)
    monkeypatch.setattr(comparing, "step_flops", lambda *_: 5e7)
    monkeypatch.setattr(turns, "in_new_process", measured)
    return used


def test_the_speed_up_is_over_the_fastest_rival_that_ran(monkeypatch, capsys, tmp_path):
    fake_measurements(monkeypatch)
    assert run("--rounds=2", f"--chart={tmp_path / 'chart.svg'}") == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[2].split() == ["mlp", "anydiff", "2.000", "2.50", "25%", "1.00", "1.00", "100"]
    assert lines[5].split(maxsplit=2) == ["mlp", "compile", "cannot run it: it has no such op"]
    assert "2.5\N{MULTIPLICATION SIGN}" in (tmp_path / "chart.svg").read_text("utf-8")


def test_alone_it_has_a_time_and_no_speed_up(monkeypatch, capsys):
    used = fake_measurements(monkeypatch)
    assert run("--rounds=1", "--frameworks=anydiff") == 0 and list(used) == ["anydiff"]
    assert capsys.readouterr().out.splitlines()[-1].split() == [
        "mlp",
        "anydiff",
        "3.000",
        "-",
        "17%",
        "1.00",
        "-",
        "100",
    ]


def test_kept_caches_are_only_the_rivals_and_give_no_cold_time(monkeypatch, capsys, tmp_path):
    used = fake_measurements(monkeypatch)
    assert run("--rounds=2", "--rivals=jax", f"--keep={tmp_path}", f"--chart={tmp_path / 'chart.svg'}") == 0
    assert used["jax"] == [tmp_path, tmp_path] and used["anydiff"][0] == used["anydiff"][1] != tmp_path
    assert [line.split()[5] for line in capsys.readouterr().out.splitlines()[2:4]] == ["1.00", "-"]


def test_without_a_gpu_its_benchmarks_say_so_and_fail(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert run("--device=gpu") == 1 and "need a GPU" in capsys.readouterr().err


@pytest.mark.parametrize(("rivals", "why"), [("torch,jax", "jax disagree\n  small"), ("compile", "no rival ran it")])
def test_no_time_is_shown_unless_checked_against_the_rivals(monkeypatch, capsys, rivals, why):
    fake_measurements(monkeypatch, jax={**GRADIENTS, "small": np.zeros(3)})
    assert run("--rounds=2", f"--rivals={rivals}") == 1
    printed = capsys.readouterr()
    assert "mlp" not in printed.out and why in printed.err


@pytest.mark.parametrize(
    "bad", ["vgg", "--rivals=anydiff", "--frameworks=flax", "--rounds=0", "--size=heads=2", "--size=batch"]
)
def test_bad_arguments_are_refused(bad):
    with pytest.raises(SystemExit, match="2"):
        run(bad)


def test_a_measurement_returns_the_gradients_of_the_first_step(tmp_path):
    sizes = {"batch": 3, "features": 5, "first": 7, "second": 5}
    found = turns.in_new_process(measure, "anydiff", "mlp", sizes, 0.01, caches=tmp_path)
    trainer = AnydiffTrainer(Problem("mlp", **sizes), "numpy")
    trainer.step()
    assert disagreements("mlp", found.results, first_gradients(trainer)) == []
    assert 0 < found.step_seconds < found.first_result_seconds and found.peak_bytes > 10**7


def test_an_error_in_a_new_process_gives_its_cause(tmp_path):
    with pytest.raises(Failure, match=r"ValueError: invalid literal"):
        turns.in_new_process(int, "many", caches=tmp_path)


def test_a_rival_is_as_fast_as_its_best_form_and_a_tangent_is_set_against_its_forward_pass(capsys):
    times = {"scan_forward": {"anydiff": 1, "jax:forward": 8, "jax:reverse": 2}, "scan_jvp": {"anydiff": 3, "jax": 24}}
    comparing.summarize(times, list(times))
    assert capsys.readouterr().out.splitlines() == [
        "tangents, 2 of 4 models: the geometric mean of the speed-ups is 4.00, and the lowest is scan_forward's, 2.00",
        "scan_jvp over scan_forward, in time: 3.00 in anydiff",
    ]


@pytest.mark.long
@pytest.mark.parametrize("model", [model for model in CATALOG if model not in CORE])
def test_the_other_models_agree_on_both_executors(model):
    jobs = [job(Problem(model, **SMALL_SIZES[model]), "anydiff", "", executor) for executor in ("native", "numpy")]
    for each in jobs:
        each.step()
    native, expected = (each.first_results() for each in jobs)
    assert any(array.any() for array in expected.values()) and disagreements(model, native, expected) == []


@pytest.mark.parametrize("is_wrong", [False, True])
def test_the_sweep_of_products_reports_only_right_results(monkeypatch, capsys, is_wrong):
    def one_wrong_element(product, *operands):
        result = multiply(product, *operands)()
        result.flat[-1] += is_wrong and product.batch > 1
        return lambda: result

    multiply, few = products.FRAMEWORKS["numpy"], [Product(9, 5, 11, layout="TN"), Product(3, 4, 5, 7, "NT", "float64")]
    monkeypatch.setitem(products.FRAMEWORKS, "numpy", one_wrong_element)
    monkeypatch.setattr(sweep, "families", lambda: {"few": few})
    monkeypatch.setattr(turns, "in_new_process", lambda function, *arguments, **_: function(*arguments))
    assert sweep.main(["--rivals=numpy", "--rounds=1", "--seconds=0"]) == is_wrong
    printed = capsys.readouterr()
    assert [str(product) in printed.out for product in few] == [not is_wrong] * 2
    assert [str(product) in printed.err for product in few] == [False, is_wrong]


def test_no_product_is_counted_twice():
    every = [product for family in families().values() for product in family]
    assert len(set(every)) == len(every)
