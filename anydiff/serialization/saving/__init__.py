"""Our own file format. The outer message is written and read a field at a time, so that it may pass 2 GB."""

from __future__ import annotations

import math
import os
import struct
import zlib
from typing import Any, BinaryIO

import numpy as np
from google.protobuf.message import DecodeError

from anydiff.executors.interpreter import NDArray
from anydiff.ir import dtypes, shapes
from anydiff.runtime.graph import BaseGraph
from anydiff.serialization.saving import schema
from anydiff.serialization.saving.reading import read_graph
from anydiff.serialization.saving.writing import GraphWriter
from anydiff.support.alignment import aligned_empty
from anydiff.support.errors import FormatError
from anydiff.support.files import MAGIC, PathLike, naming, open_to_read, raw_bytes, replacing

# The tags of File's fields, and its two fixed32s.
_VERSION_TAG, _CHECKSUM_TAG, _GRAPH_TAG, _DATA_TAG = 2 << 3 | 5, 3 << 3 | 5, 4 << 3 | 2, 5 << 3 | 2
_HEADER = struct.Struct("<BIBI")
_MAX_RANK = 64


def save(sd: BaseGraph, path: PathLike) -> None:
    with replacing(path) as file:
        write(sd, file)


def write(sd: BaseGraph, file: BinaryIO) -> None:
    writer = GraphWriter(sd)
    for tensor, array in zip(writer.message.tensors, writer.arrays, strict=True):
        tensor.checksum = zlib.crc32(raw_bytes(array))
    graph = writer.message.SerializeToString(deterministic=True)
    file.write(MAGIC + _HEADER.pack(_VERSION_TAG, schema.VERSION, _CHECKSUM_TAG, _checksum(graph, schema.VERSION)))
    _write_field(file, _GRAPH_TAG, memoryview(graph))
    for array in writer.arrays:
        _write_field(file, _DATA_TAG, raw_bytes(array))


def _checksum(graph: bytes, version: int) -> int:
    """It covers the version, or a damaged one could pass for an older one."""
    return zlib.crc32(graph, version - 1)


def _write_field(file: BinaryIO, tag: int, data: memoryview) -> None:
    head, size = [tag], data.nbytes
    while size >= 128:
        head.append(size & 127 | 128)
        size >>= 7
    file.write(bytes([*head, size]))
    file.write(data)


def load(sd: BaseGraph, path: PathLike) -> None:
    """Fill the empty graph."""
    with naming(path), open_to_read(path) as file:
        read(sd, file)


def read(sd: BaseGraph, file: BinaryIO) -> None:
    version, checksum = _read_header(file)
    data = file.read(_field_size(file, _GRAPH_TAG, "its graph"))
    if _checksum(data, version) != checksum:
        raise FormatError("it is corrupt: its graph does not match its checksum")
    message = parse_graph(data)
    arrays = [_read_tensor(file, tensor, _TensorName(message, place)) for place, tensor in enumerate(message.tensors)]
    if file.read(1):
        raise FormatError("it is corrupt: there are bytes after its last tensor")
    read_graph(sd, message, arrays, version)


def parse_graph(data: bytes) -> Any:
    try:
        return schema.Graph.FromString(data)
    except DecodeError:
        raise FormatError("it is corrupt: its graph cannot be parsed") from None


def _read_header(file: BinaryIO) -> tuple[int, int]:
    head = file.read(len(MAGIC) + _HEADER.size)
    if not head.startswith(MAGIC) and not MAGIC.startswith(head):
        hint = "; it looks like ONNX, which ad.from_onnx opens" if head[:1] == b"\x08" else ""
        raise FormatError(f"it is not an anydiff file{hint}")
    if len(head) < len(MAGIC) + _HEADER.size:
        raise FormatError(f"it is truncated: it has only {len(head)} bytes")
    version_tag, version, checksum_tag, checksum = _HEADER.unpack_from(head, len(MAGIC))
    if version_tag == _VERSION_TAG and version > schema.VERSION:
        raise FormatError(f"it is too new: its format version is {version}, and this release reads {schema.VERSION}")
    if (version_tag, checksum_tag) != (_VERSION_TAG, _CHECKSUM_TAG) or not version:
        raise FormatError("it is corrupt: its header is damaged")
    return version, checksum


def _field_size(file: BinaryIO, tag: int, what: object) -> int:
    """Reads a field's tag and length. The file is seen to hold that many bytes."""
    size, found = 0, file.read(1)
    for shift in range(0, 70, 7):
        byte = file.read(1)
        if not byte:
            raise FormatError(f"it is truncated: it ends before {what}")
        size |= (byte[0] & 127) << shift
        if byte[0] < 128:
            break
    if found[0] != tag:
        raise FormatError(f"it is corrupt: {what} is not where it should be")
    here = file.tell()
    left = file.seek(0, os.SEEK_END) - file.seek(here)
    if size > left:
        raise FormatError(f"it is truncated or corrupt: {what} claims {size:,} bytes, but only {left:,} are left")
    return size


class _TensorName:
    """What to call a tensor in an error. It is only looked up if there is one."""

    def __init__(self, message: Any, place: int) -> None:
        self._message, self._place = message, place

    def __str__(self) -> str:
        owners = (p for p in self._message.main.parameters if p.HasField("tensor") and p.tensor == self._place)
        return next((f'the value of "{p.name.decode(errors="replace")}"' for p in owners), f"tensor {self._place}")


def empty_tensor(tensor: Any, size: int, what: object) -> NDArray:
    """An array for the tensor, if `size` bytes fill it exactly."""
    shape = tuple(tensor.shape)
    if not dtypes.is_dtype_name(tensor.dtype) or len(shape) > _MAX_RANK or math.prod(filter(None, shape)) >= 2**60:
        raise FormatError(f"it is corrupt: {what} has an impossible dtype or shape")
    dtype = dtypes.as_dtype(tensor.dtype)
    claimed = math.prod(shape) * dtype.itemsize
    if claimed != size:
        raise FormatError(f"it is corrupt: {what} claims {claimed:,} bytes, for {shapes.show(shape)}, but has {size:,}")
    return aligned_empty(shape, dtype)


def _read_tensor(file: BinaryIO, tensor: Any, what: object) -> NDArray:
    array = empty_tensor(tensor, _field_size(file, _DATA_TAG, what), what)
    data = raw_bytes(array)
    if file.readinto(data) != data.nbytes or zlib.crc32(data) != tensor.checksum:  # type: ignore[attr-defined]
        raise FormatError(f"it is corrupt: {what} does not match its checksum")
    if array.dtype == dtypes.bool_:
        array[...] = array.view(np.uint8) != 0  # generated code counts on 0 or 1
    return array
