"""What an installed copy holds, and how it finds a compiler and somewhere to write."""

import importlib.machinery
import os
import re
import sys
import tomllib
import types
from pathlib import Path

import platformdirs
import pytest

import anydiff as ad
from anydiff.executors.native import toolchain

ROOT = Path(__file__).parent.parent
SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
FILES = [path for path in (ROOT / "anydiff").rglob("[!.]*.*") if "__pycache__" not in path.parts]

# Like zig, it fails unless it can write to both of its caches.
ZIG = """#!/bin/sh
[ "$1" = cc ] && : > "${ZIG_GLOBAL_CACHE_DIR:?}/global" && : > "${ZIG_LOCAL_CACHE_DIR:?}/local" || exit 1
echo "#define __GNUC__ 4"
"""


def test_every_file_of_the_package_is_shipped():
    patterns = SETTINGS["tool"]["setuptools"]["package-data"]["*"]
    assert [path for path in FILES if not any(map(path.match, ["*.py", *patterns]))] == []


def test_the_manual_lists_every_extra():
    page = (ROOT / "docs/installing.md").read_text("utf-8")
    first_cells = "".join(re.findall(r"^\| (`.*?) \|", page, re.MULTILINE))
    assert set(re.findall("`(.*?)`", first_cells)) == set(SETTINGS["project"]["optional-dependencies"])


def write_program(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture
def no_compiler(tmp_path, monkeypatch):
    """`tmp_path / "bin"` is all of PATH. The real toolchain stays cached for other tests."""
    monkeypatch.setattr(toolchain, "_probe", toolchain._probe.__wrapped__)
    monkeypatch.setattr(toolchain, "cache_folder", toolchain.cache_folder.__wrapped__)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("ANYDIFF_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("ANYDIFF_CC", "")
    monkeypatch.setenv("ANYDIFF_CFLAGS", "")
    monkeypatch.setitem(sys.modules, "ziglang", None)


@pytest.fixture
def zig(no_compiler, tmp_path, monkeypatch):
    write_program(path := tmp_path / "site packages" / "zig", ZIG)
    package = types.ModuleType("ziglang")
    package.__spec__ = importlib.machinery.ModuleSpec("ziglang", None, origin=str(path.with_name("__init__.py")))
    monkeypatch.setitem(sys.modules, "ziglang", package)
    return str(path)


def test_without_a_compiler_the_error_names_the_extra(no_compiler):
    with pytest.raises(ad.DeviceError, match=r"none of cc, gcc and clang is on PATH.*extra `compiler`"):
        toolchain.find_toolchain()


def test_ziglang_is_the_last_resort_unless_it_is_chosen(zig, tmp_path, monkeypatch):
    assert zig in toolchain.find_toolchain().command
    assert {path.name for path in (tmp_path / "cache/zig").iterdir()} == {"global", "local"}
    write_program(tmp_path / "bin/cc", "#!/bin/sh\necho 'pthread.h: No such file' >&2; exit 1")
    assert zig in toolchain.find_toolchain().command
    write_program(tmp_path / "bin/clang", "#!/bin/sh\necho '#define __GNUC__ 4'")
    assert toolchain.find_toolchain().command[0] == "clang"
    monkeypatch.setenv("ANYDIFF_CC", "ziglang")
    assert zig in toolchain.find_toolchain().command


def test_ziglang_needs_no_writable_cache(zig, tmp_path, monkeypatch):
    usual = toolchain.find_toolchain()
    (tmp_path / "file").touch()
    monkeypatch.setenv("ANYDIFF_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert toolchain.find_toolchain().identity == usual.identity


@pytest.mark.parametrize(("cpu", "spelled"), [("x86-64", "x86_64"), ("x86-64-v3", "x86_64_v3")])
def test_ziglang_takes_the_usual_names_of_cpus(zig, monkeypatch, cpu, spelled):
    monkeypatch.setenv("ANYDIFF_CFLAGS", f"-march={cpu} -I/x86-64")
    assert toolchain.find_toolchain().command[-2:] == (f"-march={spelled}", "-I/x86-64")


@pytest.mark.parametrize(
    ("chosen", "reason"),
    [("'gcc", "no closing quotation"), ("junk", "junk failed: .*Exec format"), ("silent", "not like gcc or clang")],
)
def test_a_bad_choice_of_compiler_is_named(no_compiler, tmp_path, monkeypatch, chosen, reason):
    write_program(tmp_path / "bin/junk", "not a program")
    write_program(tmp_path / "bin/silent", "#!/bin/sh\n")
    monkeypatch.setenv("ANYDIFF_CC", chosen)
    with pytest.raises(ad.DeviceError, match=reason):
        toolchain.find_toolchain()


@pytest.mark.parametrize("answer", [lambda app: f"~no-such-user/{app}", lambda app: Path("~no-such-user").expanduser()])
def test_a_user_with_no_home_gets_a_temporary_cache(no_compiler, tmp_path, monkeypatch, answer):
    monkeypatch.setattr(platformdirs, "user_cache_dir", answer)
    monkeypatch.chdir(tmp_path)
    assert os.access(toolchain.cache_folder("", "kernels"), os.W_OK) and not any(tmp_path.iterdir())
