"""Any text as a name. Pictures, CSV logs and generated C have tests beside their others."""

import itertools

import numpy as np
import onnx
import onnxruntime
import pytest

import anydiff as ad

NAMES = ['*/ "\\\n#error', "a\0b", "\x1b[2J", "../重み🙂", "<training>", " ", "\ud800"]


def named(sd, name):
    x = sd.placeholder(name, (name,))
    return sd.identity(x * sd.var(f"w{name}", np.ones(300, "float32")).sum(), name=f"y{name}")


@pytest.mark.parametrize("name", NAMES, ids=itertools.count())
def test_a_name_is_run_printed_and_saved(sd, name, tmp_path):
    y = named(sd, name)
    f = sd.compile(y)
    texts = [sd.summary(), f.explain(), sd.compile(y[y > 0]).explain(), str(f.profile({name: [1, 2]}, 1))]
    assert all(line.isprintable() for text in texts for line in text.split("\n"))
    sd.save(tmp_path / "model")
    loaded = ad.load(tmp_path / "model", sd.executor)
    assert list(loaded) == list(sd) and loaded[name].shape == y.shape
    assert loaded[y.name].eval({name: [1, 2]}).tolist() == [300, 600]


@pytest.mark.parametrize("name", NAMES, ids=itertools.count())
def test_a_name_is_exported(name, tmp_path):
    sd, path = ad.Graph(executor="numpy"), str(tmp_path / "model.onnx")
    sd.to_onnx(path, named(sd, name), external_data=True)
    onnx.checker.check_model(path, full_check=True)
    feeds = {name.replace("\ud800", r"\ud800"): np.float32([1, 2])}  # UTF-8 cannot hold a lone surrogate
    assert onnxruntime.InferenceSession(path).run(None, feeds)[0].tolist() == [300, 600]
    assert ad.from_onnx(path)[f"y{name}"].eval({name: [1, 2]}).tolist() == [300, 600]


@pytest.mark.parametrize("name", ["save", "grad", "seed", "training", "tf32", "nn", "_names"])
def test_an_op_that_the_graph_would_hide_is_refused(name):
    def double(sd, x):
        return x * 2

    with pytest.raises(ad.SignatureError, match="already has a built-in of this name"):
        ad.op(inputs={"x": "float32"}, outputs={"y": "float32"}, namespace=f"sd.{name}")(double)
    assert "double" not in ad.registered_ops()


def test_names_that_utf8_would_merge_are_refused():
    sd = ad.Graph(executor="numpy")
    with pytest.raises(ad.ArgumentError, match="one name in UTF-8"):
        sd.to_onnx(outputs=sd.var("\ud800", 1.0) - sd.var(r"\ud800", 2.0))
