"""A model's stored values by name, in a safetensors file."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from anydiff.executors.interpreter import NDArray
from anydiff.ir import ArgumentError, Variable, core
from anydiff.ir.variable import has_value, producer
from anydiff.runtime.graph import BaseGraph
from anydiff.runtime.storage import Mismatches, checked_values, require_stored
from anydiff.support.errors import FormatError
from anydiff.support.files import PathLike, naming, open_to_read, replacing
from anydiff.training.freezing import is_learned, model_values, selected
from anydiff.training.lora import with_scales

_HEADER_KEY = "__metadata__"
_METADATA = {"format": "pt"}  # Hugging Face's libraries look for it


def save_weights(sd: BaseGraph, path: PathLike, match: Any) -> None:
    stored = model_values(sd)
    chosen = stored if match is None else with_scales(sd, selected(sd, match, "stored value", stored))
    for name in (variable.name for variable in chosen):
        if name == _HEADER_KEY or name.encode(errors="replace").decode() != name:
            raise ArgumentError(f"safetensors cannot hold the name {name!r}; rename that variable")
    with replacing(path) as file:
        file.write(safetensors.numpy.save({v.name: require_stored(v) for v in chosen}, _METADATA))


def load_weights(sd: BaseGraph, path: PathLike, strict: bool) -> Mismatches:
    tensors, metadata = _read(path)
    # Of tied weights, `safetensors.torch.save_model` keeps one, and notes that one's name under the others'.
    aliases = {dropped: kept for dropped, kept in metadata.items() if kept in tensors and dropped not in tensors}
    values: dict[Variable, NDArray] = {}
    for name, array in (tensors | {dropped: tensors[kept] for dropped, kept in aliases.items()}).items():
        variable = _stored_as(sd, name)
        if variable is not None and not _are_same(values.setdefault(variable, array), array):
            raise ArgumentError(f'nothing was set; "{name}" is tied to another name here, but differs in the file')
    unknown = {
        name: array
        for name, array in tensors.items()
        if _stored_as(sd, name) is None and not _counts_batches(name) and not _is_tied(array, values.values())
    }
    required = list(filter(is_learned, model_values(sd)))
    arrays, mismatches = checked_values(sd, {**values, **unknown}, required, strict)
    core(sd).values.store(arrays)
    return mismatches


def _read(path: PathLike) -> tuple[dict[str, NDArray], Mapping[str, str]]:
    with naming(path), open_to_read(path):
        try:
            with safetensors.safe_open(os.fspath(path), "numpy") as file:
                return {name: _tensor(file, name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
        except safetensors.SafetensorError as error:
            raise FormatError(f"it is not a whole safetensors file: {error}") from None


def _tensor(file: Any, name: str) -> NDArray:
    try:
        array: NDArray = file.get_tensor(name)
    except (AttributeError, TypeError):  # NumPy has no dtype of that name
        raise FormatError(f'"{name}" holds {file.get_slice(name).get_dtype()}, which is not supported') from None
    return array


def _stored_as(sd: BaseGraph, name: str) -> Variable | None:
    """The stored value that has the name, or that has it as a second name, through `identity`."""
    variable: Variable | None = core(sd).names.get(name)
    while variable is not None and (node := producer(variable)) is not None and node.op.name == "identity":
        variable = node.inputs[0]
    return variable if variable is not None and has_value(variable) else None


def _counts_batches(name: str) -> bool:
    """PyTorch's batch norm keeps this, and reads it only if it has no momentum."""
    return name.rpartition(".")[2] == "num_batches_tracked"


def _are_same(a: NDArray, b: NDArray) -> bool:
    return a is b or ((a.dtype, a.shape) == (b.dtype, b.shape) and np.array_equal(a, b, equal_nan=True))


def _is_tied(array: NDArray, loaded: Iterable[NDArray]) -> bool:
    """Whether it is a copy of one that is loaded. That of one number, as a fresh bias is, proves no tie."""
    alike = (other for other in loaded if other.shape == array.shape and array.size and other.flat[0] == array.flat[0])
    return any(other is array or (_are_same(other, array) and (array != array.flat[0]).any()) for other in alike)
