"""A file's tensors as arrays. Sizes are checked against the bytes at hand before anything is allocated."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from anydiff.executors.interpreter import NDArray
from anydiff.ir import shapes
from anydiff.serialization.onnx_common import NIBBLE_TYPES, dtype_of
from anydiff.support.errors import FormatError

MAX_RANK = 32
_MAX_SPARSE_ELEMENTS = 2**28  # once made dense


def checked_shape(sizes: Any, what: str) -> tuple[int, ...]:
    if len(sizes) > MAX_RANK or any(size < 0 for size in sizes) or math.prod(filter(None, sizes)) >= 2**60:
        raise FormatError(f"{what} has the impossible shape {shapes.show(sizes):.80}")
    return tuple(sizes)


def _own_folders(model: Path) -> list[Path]:
    """Where a link to external data may lead. Elsewhere, an unpacked archive could have any private file read.

    A download cache links a model from one of its folders into another, so the folder that holds both counts.
    Hugging Face's also keeps large files in `blobs`, beside each repository's folder.
    """
    named, real = model.parent.resolve(), model.resolve().parent
    both = next((folder for folder in (real, *real.parents) if named.is_relative_to(folder)), real)
    return [named, both, both.parent / "blobs"]


class Tensors:
    """`path` is the model's file, beside which its external data lies."""

    def __init__(self, path: Path | None) -> None:
        self._path = path

    def array(self, tensor: TensorProto | SparseTensorProto) -> NDArray:
        if isinstance(tensor, SparseTensorProto):
            return self._dense(tensor)
        what = f'the tensor "{tensor.name}"'
        dtype, shape = dtype_of(tensor.data_type), checked_shape(tensor.dims, what)
        count = math.prod(shape)
        if tensor.data_location == TensorProto.EXTERNAL or tensor.HasField("raw_data"):
            size = count * dtype.itemsize
            raw = self._external(tensor, size) if tensor.data_location else np.frombuffer(tensor.raw_data, np.uint8)
            if raw.size != size:
                raise FormatError(f"{what} claims {size:,} bytes, for shape {shapes.show(shape)}, but has {raw.size:,}")
            return (raw != 0 if dtype.kind == "b" else raw.view(dtype)).reshape(shape)
        held = len(getattr(tensor, helper.tensor_dtype_to_field(tensor.data_type)))
        if held != count or tensor.HasField("segment"):
            raise FormatError(f"{what} claims {count:,} values, for shape {shapes.show(shape)}, but has {held:,}")
        array: NDArray = numpy_helper.to_array(tensor)
        return array.view(np.uint8) != 0 if dtype.kind == "b" else array

    def nibbles(self, tensor: TensorProto) -> NDArray:
        """A tensor of 4-bit integers, with a byte for each."""
        shape, packed = checked_shape(tensor.dims, f'the tensor "{tensor.name}"'), TensorProto()
        packed.CopyFrom(tensor)
        packed.data_type, packed.dims[:] = TensorProto.UINT8, [(math.prod(shape) + 1) // 2]
        pairs = self.array(packed)
        high = np.stack([pairs << 4, pairs], 1).view(NIBBLE_TYPES[tensor.data_type])
        return (high >> 4).reshape(-1)[: math.prod(shape)].reshape(shape)

    def _external(self, tensor: TensorProto, size: int) -> NDArray:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        what = f'the external data of "{tensor.name}", {location!r:.200},'
        if self._path is None:
            raise FormatError(f"{what} cannot be found from a ModelProto; give from_onnx the file's path")
        try:
            offset, length = int(entries.get("offset", 0)), int(entries.get("length", size))
            outside, written = FormatError(f"{what} is outside the model's folder"), Path(os.path.normpath(location))
            if written.anchor or written.parts[:1] == ("..",):
                raise outside  # before it is looked up, since on Windows it may name another computer
            path = Path(os.path.realpath(self._path.parent / written))
            if not any(map(path.is_relative_to, _own_folders(self._path))):
                raise outside
            if not path.is_file():
                raise FormatError(f"{what} is missing")
            held = min(length, max(path.stat().st_size - offset, 0))
            if offset < 0 or length != size or held != size:
                raise FormatError(f"{what} has {held:,} bytes at offset {offset}, but the tensor claims {size:,}")
            return np.fromfile(path, np.uint8, size, offset=offset)
        except (OSError, ValueError, TypeError, OverflowError) as error:
            raise FormatError(f"{what} cannot be read: {error}") from None

    def _dense(self, sparse: SparseTensorProto) -> NDArray:
        what = f'the sparse tensor "{sparse.values.name}"'
        shape, values, places = checked_shape(sparse.dims, what), self.array(sparse.values), self.array(sparse.indices)
        if math.prod(shape) > _MAX_SPARSE_ELEMENTS:
            raise FormatError(f"{what} has over {_MAX_SPARSE_ELEMENTS:,} elements")
        dense = np.zeros(shape, values.dtype)
        try:
            flat = places if places.ndim == 1 else np.ravel_multi_index(tuple(places.T), shape)
            dense.reshape(-1)[flat] = values
        except (IndexError, ValueError, TypeError) as error:
            raise FormatError(f"{what} has indices that do not fit it: {error}") from None
        return dense
