"""What an installed copy holds."""

import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent
SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
FILES = [path for path in (ROOT / "anydiff").rglob("[!.]*.*") if "__pycache__" not in path.parts]


def test_every_file_of_the_package_is_shipped():
    patterns = SETTINGS["tool"]["setuptools"]["package-data"]["*"]
    assert [path for path in FILES if not any(map(path.match, ["*.py", *patterns]))] == []


def test_the_manual_lists_every_extra():
    page = (ROOT / "docs/installing.md").read_text("utf-8")
    first_cells = "".join(re.findall(r"^\| (`.*?) \|", page, re.MULTILINE))
    assert set(re.findall("`(.*?)`", first_cells)) == set(SETTINGS["project"]["optional-dependencies"])
