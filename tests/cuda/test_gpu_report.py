"""The command itself, with the stand-in in each of its processes."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.double_only

ROOT = Path(__file__).parents[2]
STARTUP = """
import sys
from pathlib import Path

if "resource_tracker" not in str(sys.orig_argv):
    import pytest
    from tests.cuda.double import install

    device = install(Path(__file__).parent, pytest.MonkeyPatch())
    device.edit_source = lambda code: code.replace({!r}, {!r})
"""


def report(folder, *options, fault=("", "")):
    (folder / "sitecustomize.py").write_text(STARTUP.format(*fault))
    command = [sys.executable, "-m", "benchmarks.gpu_report", "--output", folder / "report.md", "--sizes", "small"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [folder, ROOT]))}
    done = subprocess.run([*command, *options], cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600)
    assert "Failures: " in done.stdout, done.stderr
    return done.returncode, (folder / "report.md").read_text("utf-8")


def test_it_checks_ops_and_gradients_and_times_a_step(tmp_path):
    status, text = report(tmp_path, "--families", "bitwise", "--models", "mlp", "--rivals")
    assert status == 0 and "A stand-in" in text and "- bitwise: ok" in text and "- mlp: ok (6 weights)" in text
    assert re.search(r"^\| mlp \| \d+\.\d+ \| - \|$", text, re.MULTILINE)


def test_a_failure_is_recorded_and_the_rest_goes_on(tmp_path):
    """One op is miscompiled, and the rival has no GPU, if it is installed at all."""
    options = "--families", "bitwise", "trigonometry", "--models", "mlp", "--rivals", "torch"
    status, text = report(tmp_path, *options, fault=("ad_sin_float32(", "ad_cos_float32("))
    assert re.findall(r"\*\*(.*) FAILED", text) == ["trigonometry", "mlp in torch"]
    assert (
        status == 1 and "- bitwise: ok" in text and re.search(r"^\| mlp \| \d+\.\d+ \| - \| - \|$", text, re.MULTILINE)
    )


def test_it_stops_when_its_time_is_up(tmp_path):
    status, text = report(tmp_path, "--families", "bitwise", "--models", "mlp", "--rivals", "--minutes", "0.001")
    assert status == 1 and text.count("it ran out of time") == 3
