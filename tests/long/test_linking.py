"""That Arm's kernels and the runtime link for systems which cannot be run here. `make test-long` runs it."""

import platform
import struct

import pytest

import anydiff as ad
from anydiff.cli.selftest import selftest
from anydiff.executors.native import library, probe
from anydiff.executors.native.kernels import NAME, Source

MACH_O_ARM64_LIBRARY = struct.pack("<4I", 0xFEEDFACF, 0x0100000C, 0, 6)


def test_for_macos(monkeypatch, tmp_path):
    assert platform.machine() == "aarch64"
    sources, original = set(), library.addresses
    monkeypatch.setattr(library, "addresses", lambda tools, new: original(tools, sources.update(new) or new))
    assert selftest("native") == 0
    apple = probe._described(probe._zig(), ("-target", "aarch64-macos", "-mcpu=apple_m1", *probe._FLAGS))
    digests = library._compile(apple, tmp_path, list(sources))
    assert any("ad_start_thread" in source.text for source in digests)
    for source in sources:
        assert (tmp_path / f"{digests[source]}.so").read_bytes().startswith(MACH_O_ARM64_LIBRARY)
    # So linking does show that macOS has each function that they call.
    only_in_glibc = Source(f"int sched_getcpu(void);\nint {NAME}(void) {{ return sched_getcpu(); }}\n")
    with pytest.raises(ad.DeviceError, match="undefined symbol: _sched_getcpu"):
        library._compile(apple, tmp_path, [only_in_glibc])
