"""Both readers, on files that are broken by accident or by design."""

import os
import struct
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx.helper import make_node

import anydiff as ad
from anydiff.serialization.saving import schema
from tests.serialization.fuzzing import rich_graph, with_checksum
from tests.serialization.models import make_model

X = {"x": np.ones(2, "float32")}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "graph"
    rich_graph().save(path)
    return path.read_bytes()


def assert_refused(reader, data, tmp_path, message):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(ad.FormatError, match=message) as caught:
        reader(tmp_path / "file")
    assert str(caught.value).startswith(str(tmp_path / "file"))


def test_our_file_cut_anywhere_is_truncated(saved, tmp_path):
    for length in [*range(24), *range(24, len(saved), 97), *range(len(saved) - 40, len(saved))]:
        assert_refused(ad.load, saved[:length], tmp_path, "truncated")


def test_any_changed_byte_of_our_file_is_found(saved, tmp_path):
    for place in [*range(24), *range(24, len(saved), 89), *range(len(saved) - 60, len(saved))]:
        changed = saved[:place] + bytes([saved[place] ^ 4]) + saved[place + 1 :]
        assert_refused(ad.load, changed, tmp_path, "corrupt|too new|not an anydiff file")
    assert_refused(ad.load, saved + b"\0", tmp_path, "bytes after")
    assert_refused(ad.load, saved[:10] + struct.pack("<I", 3) + saved[14:], tmp_path, "too new.*version is 3")


def nest_values(graph):
    for _ in range(200):
        graph.values.add(tuple={"items": [len(graph.values) - 1]})


def double_values(graph):
    for _ in range(40):
        graph.values.add(tuple={"items": [len(graph.values) - 1] * 2})


def nest_bodies(graph):
    user = next(n for f in (*graph.functions, graph.main) for n in f.nodes if graph.ops[n.op].name == b"relu")
    for _ in range(200):
        wrapper = graph.functions.add(parameters=graph.functions[user.body].parameters, results=[2])
        wrapper.nodes.append(user)
        wrapper.nodes[0].inputs[0].variables[0] = 1
        user.body = len(graph.functions) - 1


def backward_stride(graph):
    node = next(n for f in graph.functions for n in f.nodes if graph.ops[n.op].name == b"convolve")
    graph.values.add(integer=-1)
    graph.values.add(tuple={"items": [len(graph.values) - 1]})
    next(a for a in node.attributes if a.name == b"dilation").value = len(graph.values) - 1


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda g: g.main.nodes[0].inputs[0].variables.__setitem__(0, len(g.names)), "cyclic"),
        (lambda g: setattr(g.functions[0].nodes[0], "body", 0), "cyclic"),
        (lambda g: g.tensors[0].shape.append(2**40), "claims .* bytes"),
        (lambda g: setattr(g.ops[0], "name", b"teleport"), "too new.*teleport"),
        (nest_values, "nested too deeply"),
        (double_values, "too large"),
        (nest_bodies, "nested too deeply"),
        (backward_stride, "corrupt.*dilations"),
    ],
)
def test_a_graph_that_matches_its_checksum_is_still_checked(saved, tmp_path, damage, message):
    file = schema.File.FromString(saved)
    damage(file.graph)
    assert_refused(ad.load, with_checksum(file), tmp_path, message)


def test_each_reader_knows_the_others_files(saved, tmp_path):
    assert_refused(ad.from_onnx, saved, tmp_path, "ad.load")
    assert_refused(ad.load, make_model([], X, ["x"]).SerializeToString(), tmp_path, "ad.from_onnx")


def test_an_onnx_file_cut_anywhere_is_truncated(tmp_path):
    data = make_model([make_node("Add", ["x", "w"], ["y"])], X, stored={"w": X["x"]}).SerializeToString()
    for length in range(len(data)):
        assert_refused(ad.from_onnx, data[:length], tmp_path, "truncated")


def nested_branches(depth):
    model = make_model([], {"x": np.array(True)})
    graph = model.graph
    for _ in range(depth):
        node = graph.node.add(op_type="If", input=["x"], output=["y"])
        graph = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.name = "branch"
    return model


def with_functions(calls):
    """Function n calls those in calls[n], one after the other."""

    def body(callees):
        steps = [make_node(f"f{n}", [f"v{i}"], [f"v{i + 1}"], domain="own") for i, n in enumerate(callees)]
        return [*steps, make_node("Neg", [f"v{len(callees)}"], ["out"])]

    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("own", 1)]
    functions = [helper.make_function("own", f"f{n}", ["v0"], ["out"], body(c), opsets) for n, c in enumerate(calls)]
    model = make_model([make_node("f0", ["x"], ["y"], domain="own")], X, functions=functions)
    model.opset_import.append(opsets[1])
    return model


def with_tensor(**fields):
    model = make_model([make_node("Add", ["x", "w"], ["y"])], X)
    model.graph.initializer.add(name="w", data_type=TensorProto.FLOAT, **fields)
    return model


def external(location, dims=(2,), **more):
    entries = [{"key": key, "value": str(value)} for key, value in {"location": location, **more}.items()]
    return with_tensor(dims=dims, data_location=TensorProto.EXTERNAL, external_data=entries)


def changed(model, **fields):
    for name, value in fields.items():
        setattr(model, name, value)
    return model


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (make_model([make_node("Neg", ["z"], ["y"]), make_node("Neg", ["y"], ["z"])], X), "cyclic"),
        (make_model([make_node("Neg", ["z"], ["y"])], X), 'reads "z", which nothing makes'),
        (make_model([make_node("Neg", ["x"], ["y"])] * 2, X), "made by two nodes"),
        (make_model([make_node("Neg", ["x"], ["x"])], X, ["x"]), "cyclic"),
        (make_model([], X), 'nothing makes the output "y"'),
        (make_model([make_node("Neg", ["x", "x"], ["y"])], X), "has 2 inputs"),
        (make_model([make_node("Concat", ["x"], ["y"])], X), "axis is missing"),
        (make_model([make_node("Concat", ["x"], ["y"], axis=3)], X), 'Concat "y" cannot be built.*axis 3'),
        (make_model([], X, ["x"], opset=99), "too new.*99"),
        (changed(make_model([], X, ["x"]), ir_version=99), "too new.*99"),
        (nested_branches(30), "nested too deeply"),
        (nested_branches(200), "nested too deeply"),
        (with_functions([[1], [0]]), "cyclic"),
        (with_functions([[n + 1] for n in range(40)] + [[]]), "nested too deeply"),
        (with_functions([[n + 1] * 10 for n in range(12)] + [[]]), "expand too far"),
        (with_tensor(dims=[2**40], raw_data=bytes(8)), "claims 4,398,046,511,104 bytes.*has 8"),
        (with_tensor(dims=[2**40], float_data=[1]), "claims .* values.*has 1"),
        (with_tensor(dims=[-2], float_data=[1]), "impossible shape"),
        (external("absent"), "'absent', is missing"),
        (external("../outside"), "outside the model's folder"),
        (external("link"), "outside the model's folder"),
        (external("data", dims=[2**40]), "has 8 bytes"),
        (external("data", offset=4), "has 4 bytes"),
        (external("data", offset="x"), "cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_onnx_file_is_refused_with_its_cause(model, message, tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    for path in (tmp_path / "outside", folder / "data"):
        path.write_bytes(bytes(8))
    (folder / "link").symlink_to(tmp_path / "outside")
    assert_refused(ad.from_onnx, model.SerializeToString(), folder, message)


def test_external_data_by_an_absolute_path_is_not_even_looked_up(tmp_path, monkeypatch):
    """On Windows it may name another computer."""
    seen, realpath = [], os.path.realpath
    monkeypatch.setattr(os.path, "realpath", lambda path, **more: seen.append(str(path)) or realpath(path, **more))
    assert_refused(ad.from_onnx, external(tmp_path / "elsewhere").SerializeToString(), tmp_path, "outside")
    assert str(tmp_path / "elsewhere") not in seen


def test_external_data_by_an_absolute_path_or_without_a_folder_is_refused(tmp_path):
    (tmp_path / "data").write_bytes(bytes(8))
    assert_refused(ad.from_onnx, external(tmp_path / "data").SerializeToString(), tmp_path, "outside")
    with pytest.raises(ad.FormatError, match="give from_onnx the file's path"):
        ad.from_onnx(external("data"))


def test_an_input_without_a_rank_says_how_to_give_one():
    model = make_model([make_node("Neg", ["x"], ["y"])], X)
    model.graph.input[0].type.tensor_type.ClearField("shape")
    with pytest.raises(ad.FormatError, match="shapes="):
        ad.from_onnx(model)
    assert ad.from_onnx(model, shapes={"x": ("batch", 3)})["y"].shape == ("batch", 3)


@pytest.mark.parametrize("reader", ["load", "from_onnx"])
def test_fuzzing_under_a_memory_cap(reader):
    rounds = os.environ.get("ANYDIFF_EXAMPLES", "250")
    command = [sys.executable, "-m", "tests.serialization.fuzzing", reader, rounds]
    done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=60 + int(rounds))
    assert done.returncode == 0, done.stdout + done.stderr
    opened, refused = map(int, done.stdout.split())
    assert opened > 10 and refused > 10
