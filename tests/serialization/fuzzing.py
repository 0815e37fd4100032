"""`python -m tests.serialization.fuzzing READER ROUNDS` feeds a reader mutated files, under a memory cap.

Fields are changed, not only bytes, and checksums are made right again, so that the damage gets past the parser.
"""

import os
import random
import resource
import sys
import tempfile
import warnings
import zlib
from pathlib import Path

import numpy as np

import anydiff as ad
from anydiff.serialization.saving import schema

NUMBERS = [0, 1, 2, 3, -1, -2, 7, 255, 2**20, 2**31 - 1, 2**40, 2**62, -(2**62)]


def rich_graph():
    @ad.op(inputs={"x": "T"}, outputs={"y": "T"}, dtypes={"T": ad.FLOATS})
    def fuzzed_square(sd, x):
        return x * x

    sd = ad.Graph(0, "numpy")
    x, w = sd.placeholder("x", ("batch", 2, "length")), sd.var("w", np.ones((2, 2, 3), "float32"))
    moments = sd.state("mean", shape=(2,)), sd.state("variance", [1.0, 1.0])
    h = sd.cnn.max_pool1d(sd.nn.relu(sd.nn.batch_norm(sd.cnn.conv1d(x, w, padding=1), *moments)), 2)
    total = sd.scan(lambda c, row: (c + fuzzed_square(row).sum(), None), 0.0, sd.nn.dropout(h)[:, ::-1])[0]
    loss = sd.if_cond(total > 1, lambda: total, lambda: sd.nn.softmax(x)[x > 0].sum() / x.shape[0])
    sd.outputs = [loss, sd.grad(h, w)]
    sd.train_step(loss, ad.Adam(ad.schedules.Cosine(0.1, 10), groups={"w": {"l1": 0.1}}))
    return sd


def with_checksum(file):
    file.graph_checksum = zlib.crc32(file.graph.SerializeToString(), (file.version - 1) % 2**32)
    return file.SerializeToString()


def places(message):
    """Each (message, field) that is set, at any depth."""
    for field, value in message.ListFields():
        if field.message_type is None or not field.message_type.GetOptions().map_entry:
            yield message, field
            if field.message_type is not None:
                for inner in value if hasattr(value, "add") else [value]:
                    yield from places(inner)


def mutate(message, chooser):
    found = list(places(message))
    owner, field = chooser.choice(found)
    value = getattr(owner, field.name)

    def other(old):
        if isinstance(old, int) and chooser.random() < 0.7:
            return chooser.choice([*NUMBERS, old + 1, old - 1])
        twin = getattr(chooser.choice([m for m, f in found if f is field]), field.name)
        return chooser.choice(twin) if hasattr(twin, "extend") else twin

    try:
        if hasattr(value, "extend") and (field.message_type is not None or chooser.random() < 0.3):
            item = value.pop(chooser.randrange(len(value)))
            value.extend([item] * chooser.randrange(3))
        elif hasattr(value, "extend"):
            value[chooser.randrange(len(value))] = other(value[0])
        elif field.message_type is not None or chooser.random() < 0.1:
            owner.ClearField(field.name)
        else:
            setattr(owner, field.name, other(value))
    except (ValueError, TypeError, IndexError):  # the number does not fit the field
        pass


def main(reader, rounds, path):
    sd, chooser, opened = rich_graph(), random.Random(int(os.environ.get("ANYDIFF_SEED", 0))), 0
    sd.save(path)
    model = sd.to_onnx()
    del model.metadata_props[:]
    original = schema.File.FromString(path.read_bytes()) if reader == "load" else model
    resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
    for _ in range(rounds):
        file = type(original)()
        file.CopyFrom(original)
        for _ in range(chooser.choice([0, 1, 1, 2])):
            mutate(file.graph, chooser)
        data = bytearray(with_checksum(file) if reader == "load" else file.SerializeToString())
        if file == original:
            data[chooser.randrange(len(data))] = chooser.randrange(256)
        path.write_bytes(data)
        try:
            getattr(ad, reader)(path).summary()
            opened += 1
        except (ad.FormatError, ad.UnsupportedOpError):
            pass
    print(opened, rounds - opened)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], int(sys.argv[2]), Path(folder, "file"))
