import os
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

import anydiff as ad
from anydiff.cli import main
from tests.serialization.models import make_model, on_onnxruntime

X, W = np.float32([[1, 2], [3, 4], [5, 6]]), np.float32([[1, -1], [0.5, 2]])


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nodes = [onnx.helper.make_node("MatMul", ["x", "w"], ["h"]), onnx.helper.make_node("Mul", ["h", "h"], ["file"])]
    onnx.save(make_model(nodes, {"x": X}, ["file"], {"w": W}, shapes={"x": ["batch", 2]}), "model.onnx")
    onnx.save(make_model([onnx.helper.make_node("Warp", ["x"], ["y"])], {"x": X}), "odd.onnx")
    np.save("x.npy", X)
    np.savez("x.npz", x=X)
    np.save("pickled.npy", np.array([{}]))
    (tmp_path / "cut.npz").write_bytes((tmp_path / "x.npz").read_bytes()[:-30])


def test_inspect(capsys):
    assert main(["inspect", "model.onnx", "--svg", "model.svg"]) == 0
    shown = capsys.readouterr().out
    assert all(part in shown for part in ("opset 18", "float32[batch, 2]", "weights: 1, of 4", "unsupported ops: none"))
    assert ElementTree.parse("model.svg").getroot().tag.endswith("svg")
    assert main(["inspect", "model.onnx", "--dot", "-"]) == 0 and capsys.readouterr().out.startswith("digraph")
    assert main(["inspect", "odd.onnx"]) == 1 and "unsupported ops: Warp 1" in capsys.readouterr().out


@pytest.mark.parametrize("inputs", ["x.npy", "x=x.npy", "x.npz"])
def test_convert_there_and_back_and_run(inputs):
    assert (
        main(["convert", "model.onnx", "model.anydiff"])
        == main(["convert", "model.anydiff", "back.onnx", "--opset", "13"])
        == 0
    )
    assert ad.load("model.anydiff")["w"].kind == "variable" and onnx.load("back.onnx").opset_import[0].version == 13
    for model in ("model.anydiff", "back.onnx"):
        assert main(["run", model, inputs, "-o", "out.npz"]) == 0
        with np.load("out.npz") as results:
            np.testing.assert_array_equal(results["file"], (X @ W) ** 2)


def test_grad_of_its_own_file():
    assert main(["grad", "model.onnx", "once.onnx"]) == 0
    assert main(["grad", "once.onnx", "twice.onnx", "--loss", "w.grad"]) == 0
    assert onnx.load("twice.onnx").graph.output[-1].name == "w.grad.grad"
    np.testing.assert_array_equal(on_onnxruntime("twice.onnx", {"x": X})[-1], 2 * X.T @ X @ np.ones((2, 2)))


def test_grad_and_check(capsys):
    assert (
        main(["grad", "model.onnx", "grad.onnx"])
        == main(["grad", "model.onnx", "dx.onnx", "--wrt", "x", "--loss", "h"])
        == 0
    )
    assert [value.name for value in onnx.load("grad.onnx").graph.output] == ["file", "w.grad"]
    np.testing.assert_array_equal(on_onnxruntime("grad.onnx", {"x": X})[1], 2 * X.T @ X @ W)
    np.testing.assert_array_equal(on_onnxruntime("dx.onnx", {"x": X})[2], [[0, 2.5]] * 3)
    assert main(["check", "model.onnx", "x.npz", "--order", "2"]) == 0 and "to order 2" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run absent.onnx", "absent.onnx: there is no such file"),
        ("run x.npy", "not an ONNX file"),
        ("run model.onnx", 'placeholder "x": it is needed'),
        ("run model.onnx z=x.npy", 'fed for "z"'),
        ("run model.onnx x.npy x.npz", "1 .npy files for 0 inputs"),
        ("run model.onnx pickled.npy", "pickled.npy: it cannot be read"),
        ("run model.onnx cut.npz", "cut.npz: it cannot be read"),
        ("run model.onnx x.npy --outputs h file -o out.npy", "holds one array"),
        ("grad model.onnx out.onnx --wrt v", 'no variable is named "v"'),
        ("convert model.onnx nowhere/out.onnx", "no folder"),
    ],
)
def test_errors_are_one_message(arguments, message, capsys):
    assert main(arguments.split()) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run model.onnx x.npz -o model.onnx", "would overwrite model.onnx"),
        ("run model.onnx x.npz -o ./x.npz", "would overwrite x.npz"),
        ("run model.onnx x=x.npy -o x.npy", "would overwrite x.npy"),
        ("run model.onnx x.npz -o soft.npz", "would overwrite model.onnx"),
        ("run soft.npz x.npz -o hard.npz", "would overwrite soft.npz"),
        ("run folder/split.onnx x.npz -o folder/weights", "would overwrite folder/weights"),
        ("inspect folder/split.onnx --dot folder/../folder/weights", "would overwrite folder/weights"),
        ("inspect folder/nested.onnx --svg folder/new.onnx.data", "would overwrite folder/new.onnx.data"),
        ("convert folder/nested.onnx folder/new.onnx", "would overwrite folder/new.onnx.data"),
        ("inspect ours --svg ours", "would overwrite ours"),
        ("inspect ours --svg new.svg --dot ours", "would overwrite ours"),
        ("convert model.onnx model.onnx --opset 13", "would overwrite model.onnx"),
        ("grad ours ours", "would overwrite ours"),
        ("inspect ours --svg picture --dot ./picture", "would both write picture"),
        ("run model.onnx x.npz -o out.csv", "must end in .npz or .npy"),
        ("run model.onnx x.npz -o -", "must end in .npz or .npy"),
        ("inspect model.onnx --svg out.png", "must end in .svg"),
        ("inspect model.onnx --dot out.svg", "must end in .dot or .gv"),
        ("convert model.onnx out.pt", "must end in .onnx or .anydiff"),
        ("grad model.onnx out.npz", "must end in .onnx or .anydiff"),
    ],
)
def test_a_refused_target_leaves_every_file_as_it_was(arguments, message, tmp_path, capsys):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    (tmp_path / "folder").mkdir()
    (tmp_path / "soft.npz").symlink_to("model.onnx")
    (tmp_path / "hard.npz").hardlink_to("model.onnx")
    ad.from_onnx("model.onnx").save("ours")
    external = {"save_as_external_data": True, "size_threshold": 0, "convert_attribute": True}
    onnx.save(onnx.load("model.onnx"), "folder/split.onnx", location="weights", **external)
    constant = onnx.helper.make_node("Constant", [], ["y"], value=onnx.numpy_helper.from_array(W))
    onnx.save(make_model([constant], {}), "folder/nested.onnx", location="new.onnx.data", **external)
    before = contents()
    assert main(arguments.split()) == 1
    assert message in capsys.readouterr().err and contents() == before


def test_a_suffix_counts_in_any_case_and_old_results_are_replaced():
    for _ in range(2):
        assert main(["run", "model.onnx", "x.npz", "-o", "OUT.NPY"]) == main(["convert", "model.onnx", "M.ONNX"]) == 0
    np.testing.assert_array_equal(np.load("OUT.NPY"), (X @ W) ** 2)
    np.testing.assert_array_equal(on_onnxruntime("M.ONNX", {"x": X})[0], (X @ W) ** 2)


def test_it_runs_as_a_module(monkeypatch):
    monkeypatch.undo()
    done = subprocess.run([sys.executable, "-m", "anydiff", "--version"], capture_output=True, text=True, check=True)
    assert done.stdout == f"anydiff {ad.__version__}\n"


def test_a_redirected_picture_is_utf8_whatever_the_code_page():
    sd = ad.Graph()
    sd.math.exp(sd.placeholder("größe", (2,)))
    sd.save("model.anydiff")
    command = [sys.executable, "-m", "anydiff", "inspect", "model.anydiff", "--svg", "-"]
    done = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, capture_output=True, check=True)
    assert "größe" in "".join(ElementTree.fromstring(done.stdout).itertext())
