"""What a command may write: the format that a file's name says, and never over a file that it reads."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from anydiff.support.errors import ArgumentError
from anydiff.support.files import MAGIC, naming, open_to_read, writable_path


def is_ours(path: str) -> bool:
    with naming(path), open_to_read(path) as file:
        head = file.read(len(MAGIC))
    return bool(head) and MAGIC.startswith(head)


def suffix(path: str) -> str:
    name = Path(path).name.lower()
    return name[name.rindex(".") :] if "." in name else ""


def check_target(path: str, suffixes: Sequence[str], model: str, inputs: Iterable[str] = ()) -> None:
    """Refuse `path` before any work is done. A name without a suffix promises no format, so it will do."""
    target = writable_path(path)
    written = [target, Path(f"{path}.data")] if suffix(path) == ".onnx" else [target]  # where large weights go
    if existing := [file for file in written if file.exists()]:
        for source in (model, *inputs, *_external_data(model)):
            if os.path.exists(source) and any(file.samefile(source) for file in existing):
                raise ArgumentError(f"writing {path} would overwrite {source}, which is an input; choose another name")
    if path == "-" or suffix(path) not in ("", *suffixes):
        raise ArgumentError(f"cannot write {path}: the name must end in {' or '.join(suffixes)}")


def _external_data(model: str) -> set[str]:
    if is_ours(model):
        return set()
    from anydiff.serialization.onnx_import.reading import read_model

    with naming(model):
        locations = _locations(read_model(model)[0])
    return {os.path.join(os.path.dirname(model), os.fsdecode(location)) for location in locations}


def _locations(message: Any) -> Iterator[str]:
    """Tensors lie in initializers, attributes, subgraphs and functions, so every field is searched."""
    if message.DESCRIPTOR.name == "TensorProto":
        yield from (entry.value for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _locations(child)
