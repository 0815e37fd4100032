"""The messages of `graph.proto`.

They are made from its compiled descriptor, which `make generate` writes. Generated Python would tie the
package to recent versions of protobuf.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

VERSION = 2
KINDS = ("array", "placeholder", "variable", "state", "constant")
BUILT_IN, DERIVED, BODY, KERNEL = range(4)
ABSENT, TRAINING, FIRST_LITERAL = 0, -1, -2

_pool: Any = descriptor_pool.DescriptorPool()
_pool.Add(descriptor_pb2.FileDescriptorSet.FromString(Path(__file__).with_name("graph.binpb").read_bytes()).file[0])

Graph: Any = message_factory.GetMessageClass(_pool.FindMessageTypeByName("anydiff.Graph"))
File: Any = message_factory.GetMessageClass(_pool.FindMessageTypeByName("anydiff.File"))


def encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def decoded(data: bytes) -> str:
    return data.decode(errors="surrogatepass")
