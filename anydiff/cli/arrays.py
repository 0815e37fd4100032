"""Reading and writing .npy and .npz files. Nothing in them is unpickled."""

from __future__ import annotations

import os
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from anydiff.api.graph import Graph
from anydiff.cli.targets import suffix
from anydiff.executors.interpreter import NDArray
from anydiff.support.errors import ArgumentError, FeedError, FormatError
from anydiff.support.files import naming, open_to_read, replacing

_DAMAGE = (ValueError, EOFError, OSError, MemoryError, SyntaxError, zipfile.BadZipFile, zlib.error, tokenize.TokenError)


def _read(path: str) -> NDArray | dict[str, NDArray]:
    with naming(path), open_to_read(path) as file:
        if not file.read(6).startswith((b"\x93NUMPY", b"PK")):
            raise FormatError("it is not an .npy or .npz file")
        file.seek(0)
        try:
            loaded = np.load(file, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
        except _DAMAGE as error:
            raise FormatError(f"it cannot be read: {error}") from None


def input_files(sd: Graph, arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    """For each argument, the input that it names, which may be "", and its path."""
    for argument in arguments:
        prefixes = (x.name for x in sd.inputs if argument.startswith(f"{x.name}="))
        name = "" if os.path.exists(argument) else max(prefixes, key=len, default=argument.rpartition("=")[0])
        yield name, argument[len(name) + 1 :] if name else argument


def read_inputs(sd: Graph, arguments: Sequence[str]) -> dict[str, NDArray]:
    named: list[tuple[str, NDArray]] = []
    unnamed: list[NDArray] = []
    for name, path in input_files(sd, arguments):
        loaded = _read(path)
        if isinstance(loaded, dict) and name:
            raise ArgumentError(f"{name}={path}: an .npz file has its own names")
        if isinstance(loaded, dict):
            named += loaded.items()
        elif name:
            named.append((name, loaded))
        else:
            unnamed.append(loaded)
    feeds = dict(named)
    if len(feeds) < len(named):
        raise FeedError(f"an input is given twice, among: {', '.join(name for name, _ in named)}")
    free = [x.name for x in sd.inputs if x.name not in feeds]
    if len(unnamed) > len(free):
        raise FeedError(f"there are {len(unnamed)} .npy files for {len(free)} inputs ({', '.join(free)})")
    return feeds | dict(zip(free, unnamed, strict=False))


def write_results(path: str, results: Mapping[str, NDArray]) -> None:
    # NumPy's files have no bfloat16.
    arrays = {name: array.astype("float32") if array.dtype.kind == "V" else array for name, array in results.items()}
    if suffix(path) == ".npy" and len(arrays) > 1:
        raise ArgumentError(f"an .npy file holds one array, but there are {len(arrays)} results; write an .npz")
    with replacing(path) as file:
        if suffix(path) == ".npy":
            np.save(file, next(iter(arrays.values())))
            return
        with zipfile.ZipFile(file, "w") as archive:  # `np.savez` could not take a result named "file"
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
