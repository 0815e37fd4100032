"""The generated files, the examples and the manual."""

import gzip
import re
import runpy
import struct
from pathlib import Path

import numpy as np
import pytest

from examples.mnist_digits import load_digits
from tools.generate import GENERATED

ROOT = Path(__file__).parent.parent


def test_ops_their_derivatives_and_their_samples_share_file_names():
    ops, rules, samples = (
        {p.name for p in (ROOT / f).glob("[!_]*.py")} for f in ("anydiff/ops", "anydiff/ops_bp", "tests/samples")
    )
    assert rules == samples and rules <= ops


@pytest.mark.parametrize("path", GENERATED, ids=lambda path: path.name)
def test_generated_files_are_current(path):
    assert path.read_bytes() == GENERATED[path](), "run make generate"


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("batch_norm_gradients", "dbeta [4.]"),
        ("gradient_through_gradient", "agree with finite differences"),
        ("custom_derivative", "With the right rule: [[10.0, 14.0, 18.0], [10.0, 14.0, 18.0]]"),
        ("padding_by_assignment", "leaves it float32"),
    ],
)
def test_short_examples(name, shown, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    assert shown in capsys.readouterr().out


PAGES = [
    path
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if "```python" in path.read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_the_manuals_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": "manual"}
    for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(compile(block, page.name, "exec"), scope)
    assert "ad" in scope


def test_the_demo_reads_idx_files(tmp_path):
    data = struct.pack(">4I", 0x803, 2, 28, 28) + bytes([51]) * 2 * 784
    with pytest.raises(ValueError, match="holds no train-images"):
        load_digits(tmp_path)
    path = tmp_path / "train-images-idx3-ubyte.gz"
    for content, message in [
        (gzip.compress(data)[:-9], "cannot be read"),
        (data[:-1], "should hold 2"),
        (b"", "not an IDX"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            load_digits(tmp_path)
    path.write_bytes(gzip.compress(data))
    np.testing.assert_allclose(load_digits(tmp_path), np.full((2, 28, 28), 0.2), rtol=1e-6)
