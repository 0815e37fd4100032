"""safetensors files, written and read by that library on the other side."""

import json
import struct

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import anydiff as ad

VALUES = {
    "wte.weight": np.float32([[1, 2], [3, 4]]),
    "bn.bias": np.float32([7, 7]),
    "bn.running_mean": np.float32([5, 6]),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def model():
    sd = ad.Graph(0, "numpy")
    loss = sd.var("wte.weight", shape=(2, 2)).sum() + sd.var("bn.bias", shape=(2,)).sum()
    sd.state("bn.running_mean", shape=(2,))
    sd.constant("mask", [False, False])
    sd.train_step(loss, ad.Adam())
    sd.freeze("bn")
    return sd


def stored(sd):
    return {name: sd[name].value.tolist() for name in VALUES}


def test_a_file_holds_the_model_and_nothing_of_its_steps(path):
    sd = model()
    sd.set_values(VALUES)
    sd.save_weights(path)
    assert {name: array.tolist() for name, array in load_file(path).items()} == stored(sd) | {"mask": [False, False]}
    other = model()
    assert other.load_weights(path) == ([], []) and stored(other) == stored(sd)
    sd.save_weights(path, match="bn")
    assert other.load_weights(path, strict=False) == (["wte.weight"], [])


@pytest.mark.parametrize("dtype", ad.ALL_DTYPES, ids=str)
def test_every_dtype_and_odd_shapes(dtype, path):
    arrays = {"scalar": np.ones((), dtype), "empty": np.ones((0, 2), dtype), "重み\n": np.eye(2, 3).astype(dtype).T}
    sd, other = ad.Graph(), ad.Graph()
    for name, array in arrays.items():
        sd.state(name, array), other.state(name, np.zeros_like(array))
    sd.save_weights(path)
    other.load_weights(path)
    for name, array in arrays.items():
        np.testing.assert_array_equal(other[name].value, array, strict=True)


def test_compiled_functions_see_what_is_loaded_from_a_narrow_file(sd, path):
    f = sd.compile(sd.matmul(sd.placeholder("x", (1, 2)), sd.var("w", shape=(2, 2)), name="y"))
    f({"x": [[1, 1]]})
    save_file({"w": VALUES["wte.weight"].astype(ml_dtypes.bfloat16)}, path)
    sd.load_weights(path)
    assert f({"x": [[1, 1]]})["y"].tolist() == [[4, 6]]


def test_batch_counts_and_tied_weights_are_understood(path):
    expected, tied = {name: array.tolist() for name, array in VALUES.items()}, {"lm_head.weight": VALUES["wte.weight"]}
    others = {name: array for name, array in VALUES.items() if name != "wte.weight"}
    for tensors, metadata, has_second_name in [
        (VALUES | tied | {"bn.num_batches_tracked": np.array(9)}, None, False),
        (others | tied, {"wte.weight": "lm_head.weight"}, False),
        (VALUES, {"lm_head.weight": "wte.weight"}, False),
        (others | tied, None, True),
    ]:
        sd = model()
        if has_second_name:
            sd.identity("wte.weight", name="lm_head.weight")
        save_file(tensors, path, metadata)
        assert sd.load_weights(path) == ([], []) and stored(sd) == expected


@pytest.mark.parametrize(
    ("changes", "strict", "message"),
    [
        ({"bn.running_mean": None}, True, "missing: bn.running_mean"),
        ({"lm_head.weight": VALUES["wte.weight"] + 1}, True, "unknown: lm_head.weight"),
        ({"other.bias": VALUES["bn.bias"]}, True, "unknown: other.bias"),
        ({"twin": VALUES["wte.weight"] + 1}, False, "tied to another name"),
        ({"wte.weight": np.ones((2, 3), "float32")}, False, r"(?s)wte.weight.*\[2, 3\]|\(2, 3\)"),
        ({"wte.weight": np.full((2, 2), 1e300)}, False, "does not fit float32"),
        ({"wte.weight": np.ones((2, 2), "complex64")}, False, "complex"),
        ({"wte.weight": np.ones((2, 2), ml_dtypes.float8_e4m3fn)}, False, "F8_E4M3|float8"),
    ],
)
def test_after_an_error_nothing_is_loaded(changes, strict, message, path):
    sd = model()
    sd.identity("wte.weight", name="twin")
    save_file({name: array for name, array in (VALUES | changes).items() if array is not None}, path)
    with pytest.raises(ad.Error, match=message):
        sd.load_weights(path, strict)
    assert stored(sd) == stored(model())


def test_damaged_files_are_refused(path):
    save_file(VALUES, path)
    whole, header = path.read_bytes(), {"bn.bias": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 8]}}
    text = json.dumps(header).encode()
    for data in (b"", whole[:20], whole[:-1], b"PK\x03\x04" * 9, struct.pack("<Q", len(text)) + text + bytes(8)):
        path.write_bytes(data)
        with pytest.raises(ad.FormatError, match=r"(?s)model.safetensors.*not a whole safetensors file"):
            model().load_weights(path)
    for other, message in ((path.parent, "folder"), (path.with_name("other"), "no such file")):
        with pytest.raises(ad.FormatError, match=message):
            model().load_weights(other)


@pytest.mark.parametrize("name", ["__metadata__", "\ud800"], ids=["reserved", "surrogate"])
def test_a_failed_save_leaves_the_old_file(name, path):
    sd = model()
    path.write_bytes(b"old")
    sd.var(name, 1.0)
    with pytest.raises(ad.ArgumentError, match="cannot hold the name"):
        sd.save_weights(path)
    assert path.read_bytes() == b"old" and list(path.parent.iterdir()) == [path]


def test_adapters_are_saved_with_their_scale(path):
    def adapted(alpha):
        sd = ad.Graph(0, "numpy")
        y = sd.placeholder("x", (1, 2)) @ sd.var("w", [[1.0], [2.0]])
        return sd, ad.lora(sd, "w", rank=1, alpha=alpha), sd.compile(y), y

    sd, adapters, *_ = adapted(16)
    sd.set_values({"w.lora_A": [[1], [1]], "w.lora_B": [[0.5]]}, strict=False)
    sd.save_weights(path, match=adapters.variables)

    sd, adapters, function, y = adapted(None)
    assert function({"x": [[1, 1]]})[y] == 3
    assert sd.load_weights(path, strict=False) == (["w"], [])
    assert function({"x": [[1, 1]]})[y] == 3 + 16 * 2 * 0.5
    adapters.merge()
    assert sd["w"].value.tolist() == [[9], [10]]
