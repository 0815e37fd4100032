"""The kernel cache: its size, and a disk that is full."""

import errno
import os
import secrets
from pathlib import Path

import numpy as np
import pytest

import anydiff as ad
from anydiff.executors.compiler import cache
from anydiff.executors.native import library, probe


@pytest.fixture
def root(tmp_path, monkeypatch):
    probe.find_toolchain()
    monkeypatch.setenv("ANYDIFF_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(library, "_addresses", {})
    return tmp_path


def doubled(executor):
    sd = ad.Graph(executor=executor)
    w = sd.var("w", [1, 2])
    sd.train_step(-(w**2).sum(), ad.Sgd(0.5))()
    return w.value.tolist()


def fill(monkeypatch, folder):
    write = Path.write_text

    def refuse(path, *arguments, **options):
        if path.is_relative_to(folder):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(path, *arguments, **options)

    monkeypatch.setattr(Path, "write_text", refuse)


def test_with_the_caches_disk_full_kernels_are_built_elsewhere(root, monkeypatch):
    fill(monkeypatch, root)
    assert doubled("native") == [2, 4]


def test_with_every_disk_full_auto_goes_on_and_native_says_why(root, monkeypatch):
    fill(monkeypatch, root.anchor)
    with pytest.warns(UserWarning, match="running on NumPy.*No space"):
        assert doubled("auto") == [2, 4]
    with pytest.raises(ad.DeviceError, match="No space"):
        doubled("native")


def test_the_least_recently_used_go_and_others_files_stay(root, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 2**21)
    old = [root / secrets.token_hex(12) / f"{secrets.token_hex(16)}.so" for _ in range(30)]
    foreign = [root / "notes" / old[0].name, old[0].with_name("thesis.so")]
    for age, file in enumerate(old + foreign):
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(bytes(2**17))
        os.utime(file, (10**6 - age,) * 2)
    cache.mark_used(old[-1])
    assert doubled("native") == [2, 4]
    left = np.array([file.exists() for file in old])
    assert left[-1] and left[:5].all() and not left[16:-1].any() and all(file.exists() for file in foreign)
    assert sum(file.stat().st_size for file in root.glob("*/*") if file not in foreign) <= 2**21
