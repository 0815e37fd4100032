"""Finding a compiler that works, and somewhere to write."""

import importlib.machinery
import os
import platform
import shutil
import sys
import types
from pathlib import Path

import platformdirs
import pytest

import anydiff as ad
from anydiff.executors import native
from anydiff.executors.compiler import cache
from anydiff.executors.native import library, probe

CC, PATH = shutil.which("cc"), os.environ["PATH"]
WORKS = f'PATH="{PATH}" exec "{CC}" "$@"'
# Like zig, it fails unless it can write to both of its caches. It has its own names for CPUs.
ZIG = f"""
[ "$1" = cc ] && : > "${{ZIG_GLOBAL_CACHE_DIR:?}}/global" && : > "${{ZIG_LOCAL_CACHE_DIR:?}}/local" || exit 1
shift
for word; do shift; case $word in -march=*) ;; *) set -- "$@" "$word";; esac; done
{WORKS}
"""


def write_program(path, text):
    """It notes each start in a file beside it."""
    path.parent.mkdir(exist_ok=True)
    path.write_text(f'#!/bin/sh\necho "$*" >> "$0.log"\n{text}\n')
    path.chmod(0o755)
    return str(path)


def starts(program):
    log = Path(f"{program}.log")
    return log.read_text().splitlines() if log.exists() else []


def preprocessing_as(macros):
    return f'case "$*" in *-dM*) echo "{macros}"; exit;; esac'


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """An empty folder that is all of PATH. The real toolchain stays cached for other tests."""
    for module, name in [(probe, "_probe"), (probe, "_has_xcode_tools"), (native, "warn_of_numpy")]:
        monkeypatch.setattr(module, name, getattr(module, name).__wrapped__)
    monkeypatch.setattr(library, "_addresses", {})
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("ANYDIFF_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("ANYDIFF_CC", "")
    monkeypatch.setenv("ANYDIFF_CFLAGS", "")
    monkeypatch.setitem(sys.modules, "ziglang", None)
    (tmp_path / "bin").mkdir()
    return tmp_path / "bin"


@pytest.fixture
def zig(programs, tmp_path, monkeypatch):
    path = write_program(tmp_path / "site packages" / "zig", ZIG)
    package = types.ModuleType("ziglang")
    package.__spec__ = importlib.machinery.ModuleSpec("ziglang", None, origin=str(Path(path).with_name("__init__.py")))
    monkeypatch.setitem(sys.modules, "ziglang", package)
    return path


def assert_auto_falls_back(reason):
    sd = ad.Graph()
    y = sd.placeholder("x", (2,)) * 3
    with pytest.warns(UserWarning, match=f"(?s)running on NumPy.*{reason}"):
        assert list(sd.compile(y)({"x": [1, 2]})[y]) == [3, 6]


def test_without_a_compiler_the_error_names_the_extra(programs):
    with pytest.raises(ad.DeviceError, match=r"none of cc, gcc and clang is on PATH.*extra `compiler`"):
        probe.find_toolchain()


def test_a_compiler_that_only_preprocesses_is_passed_over(programs):
    write_program(programs / "cc", f'case "$*" in *-dM*) {WORKS};; esac; echo "cannot execute as" >&2; exit 1')
    assert_auto_falls_back("cc failed.*cannot execute as")
    clang = write_program(programs / "clang", WORKS)
    assert probe.find_toolchain().command[0] == clang


def test_a_compiler_whose_libraries_cannot_be_loaded_is_passed_over(programs):
    junk = 'while [ "$1" != -o ]; do shift; done; echo "for another CPU" > "$2"'
    write_program(programs / "cc", f"{preprocessing_as('__GNUC__')}; {junk}")
    assert_auto_falls_back("cannot be built and loaded")


def test_a_warm_start_builds_nothing_until_the_assembler_goes(programs):
    cc = write_program(programs / "cc", f'case "$*" in *-dM*) ;; *) command -v as || exit 1;; esac; {WORKS}')
    write_program(programs / "as", "")
    cold = probe.find_toolchain()
    before = len(starts(cc))
    library._addresses.clear()
    assert probe.find_toolchain() == cold and len(starts(cc)) == before + 1 and "-dM" in starts(cc)[-1]
    (programs / "as").unlink()
    assert_auto_falls_back("cc failed")


def test_an_assembler_older_than_the_cpu_gets_plain_code(programs):
    write_program(programs / "cc", f'case "$*" in *=native*-shared*) exit 1;; esac; {WORKS}')
    assert not any(flag.endswith("=native") for flag in probe.find_toolchain().command)


def test_ziglang_is_the_last_resort_unless_it_is_chosen(zig, programs, tmp_path, monkeypatch):
    assert probe.find_toolchain().command[0] == zig
    assert {path.name for path in (tmp_path / "cache/zig").iterdir()} == {"global"}  # the other grows with every build
    write_program(programs / "cc", "echo 'stdint.h: No such file' >&2; exit 1")
    assert probe.find_toolchain().command[0] == zig
    clang = write_program(programs / "clang", WORKS)
    assert probe.find_toolchain().command[0] == clang
    monkeypatch.setenv("ANYDIFF_CC", "ziglang")
    assert probe.find_toolchain().command[0] == zig


def test_ziglang_needs_no_writable_cache(zig, tmp_path, monkeypatch):
    usual = probe.find_toolchain()
    (tmp_path / "file").touch()
    monkeypatch.setenv("ANYDIFF_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert probe.find_toolchain().identity == usual.identity


@pytest.mark.parametrize(("cpu", "spelled"), [("x86-64", "x86_64"), ("x86-64-v3", "x86_64_v3")])
def test_ziglang_takes_the_usual_names_of_cpus(zig, monkeypatch, cpu, spelled):
    monkeypatch.setenv("ANYDIFF_CFLAGS", f"-march={cpu} -I/x86-64")
    assert probe.find_toolchain().command[-2:] == (f"-march={spelled}", "-I/x86-64")


@pytest.mark.parametrize(
    ("chosen", "reason"),
    [("'gcc", "no closing quotation"), ("junk", "junk failed: .*Exec format"), ("silent", "not like gcc or clang")],
)
def test_a_bad_choice_of_compiler_is_named(programs, monkeypatch, chosen, reason):
    Path(write_program(programs / "junk", "")).write_text("not a program")
    write_program(programs / "silent", "")
    monkeypatch.setenv("ANYDIFF_CC", chosen)
    with pytest.raises(ad.DeviceError, match=reason):
        probe.find_toolchain()


@pytest.mark.parametrize("answer", [lambda app: f"~no-such-user/{app}", lambda app: Path("~no-such-user").expanduser()])
def test_a_user_with_no_home_gets_a_temporary_cache(tmp_path, monkeypatch, answer):
    monkeypatch.setattr(platformdirs, "user_cache_dir", answer)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ANYDIFF_CACHE_DIR", raising=False)
    assert os.access(cache.cache_folder("no home"), os.W_OK) and not any(tmp_path.iterdir())


@pytest.fixture
def mac(programs, monkeypatch):
    monkeypatch.setattr(probe, "sys", types.SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(probe, "_APPLES_FOLDER", programs)


def test_apples_stubs_are_never_started(mac, zig, programs, monkeypatch):
    stubs = [write_program(programs / name, "exit 1") for name in ("cc", "gcc", "clang")]
    write_program(programs / "xcode-select", "exit 2")
    assert probe.find_toolchain().command[0] == zig
    monkeypatch.setitem(sys.modules, "ziglang", None)
    assert_auto_falls_back("xcode-select --install")
    assert not any(map(starts, stubs))


def test_apples_clang_on_arm_is_tuned_with_mcpu(mac, programs, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    write_program(programs / "xcode-select", "")
    cc = write_program(programs / "cc", WORKS)
    assert probe.find_toolchain().command[0] == cc
    assert "-mcpu=native" in starts(cc)[0] and "-march" not in "".join(starts(cc))


def test_a_windows_path_keeps_its_separators(programs, monkeypatch):
    monkeypatch.setattr(probe, "sys", types.SimpleNamespace(platform="win32"))
    gcc = write_program(programs.with_name("Program Files") / "gcc", WORKS)
    monkeypatch.setenv("ANYDIFF_CC", '"{}" -I\\include'.format(gcc.replace("/", "\\")))
    assert probe.find_toolchain().command[:2] == (gcc, "-I/include")


@pytest.mark.parametrize(("macros", "is_unaligned"), [("", True), ("__clang__", False)])
def test_mingws_gcc_does_not_count_on_an_aligned_stack(programs, macros, is_unaligned):
    cc = write_program(programs / "cc", preprocessing_as(f"__GNUC__ __MINGW64__ __AVX__ {macros}") + "; exit 1")
    assert_auto_falls_back("cc failed")
    assert ("-Wa,-muse-unaligned-vector-move" in starts(cc)[1]) == is_unaligned


def test_files_that_are_in_use_need_not_be_replaced(programs, monkeypatch):
    """As on Windows, when another process has built the same kernel meanwhile."""

    def refuse(file, target):
        shutil.copy(file, target)
        raise PermissionError

    cc = write_program(programs / "cc", WORKS)
    monkeypatch.setattr(Path, "replace", refuse)
    assert probe.find_toolchain().command[0] == cc
