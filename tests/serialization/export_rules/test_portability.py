"""That float32 files hold only what all runtimes have, and that inference is the nodes which they fuse."""

import numpy as np
import onnx
import onnxruntime
import pytest
import scipy.special
from onnx.shape_inference import infer_shapes

import anydiff as ad
from anydiff.serialization.onnx_common import all_nodes
from tests.serialization.export_rules.exporting import INF, Exported, check, floats
from tests.serialization.models import assert_close, on_onnxruntime
from tests.serialization.test_onnx_export import train_on_onnxruntime

PORTABLE = {"FLOAT", "BOOL", "INT32", "INT64"}
X = floats(2, 4, 5, 6)


def element_types(model):
    """Every other wire has the type of one of these."""
    attributes = [attribute for node in all_nodes(model.graph.node) for attribute in node.attribute]
    codes = [a.i for a in attributes if a.name == "to"] + [a.t.data_type for a in attributes if a.name == "value"]
    codes += [tensor.data_type for tensor in model.graph.initializer]
    codes += [value.type.tensor_type.elem_type for value in (*model.graph.input, *model.graph.output)]
    return set(map(onnx.TensorProto.DataType.Name, codes))


USES = {
    "ranking": lambda sd, x: [x.argmax(1), x.argmin(), *sd.top_k(x, 2), sd.sort(x)],
    "reducing": lambda sd, x: [x.mean(0), x.std(), x.max(1), (x > 0).any(2), x.cumsum(2), x.cumprod(3)],
    "attention": lambda sd, x: sd.nn.dot_product_attention(x, x, x, x[..., :5] > 0, is_causal=True),
    "pooling": lambda sd, x: sd.grad(sd.cnn.max_pool2d(x, 2).sum(), x),
    "resizing": lambda sd, x: sd.image.resize(x, (7, 4), mode="bicubic", antialias=True),
    "functions": lambda sd, x: [sd.math.erfc(x), sd.math.log2(abs(x)), sd.math.logsumexp(x)],
    "a loop's gradient": lambda sd, x: sd.grad(sd.scan(lambda c, row: (c * x[0] + row, None), x[0], x)[0], x),
    "scattering": lambda sd, x: x.at[[0, 0]].max(x),
}


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("use", USES)
def test_a_float32_export_holds_only_common_types(use, training):
    assert element_types(Exported(USES[use], X, named=9, training=training).check().model) <= PORTABLE


def test_what_is_computed_from_literals_keeps_its_digits():
    def build(sd, x):
        return x + sd.math.floor(sd.arange(0, 10, 0.1, "float64") * 10 - 1e-12).astype("float32")

    exported = Exported(build, np.zeros(100, "float32"))
    exported.check(np.floor(np.arange(0, 10, 0.1) * 10 - 1e-12).astype("float32"))
    assert exported.op_types == ["Add"] and element_types(exported.model) == {"FLOAT"}


@pytest.mark.parametrize(
    "build",
    [
        lambda sd, x: (x.astype("float64") + 1e9 - 1e9).astype("float32"),
        lambda sd, x: sd.scan(lambda c, _: ((c.astype("float64") + 1e9 - 1e9).astype("float32"), None), x, length=1)[0],
        lambda sd, x: (x + sd.var("offset", 1e9, dtype="float64") - 1e9).astype("float32"),
    ],
)
def test_float64_that_the_graph_asks_for_is_kept(build):
    check(build, X, expected=X)


def step_that_draws():
    sd = ad.Graph(0, "numpy")
    x, w = sd.placeholder("x", ("batch", 1, 6, 6)), sd.var("w", floats(4, 4))
    h = sd.nn.dropout(sd.image.random_crop(x, 4, per_image=True)[:, 0] @ w)
    h = h * sd.random.bernoulli(h.shape, 0.9) + sd.random.normal(h.shape) / 9 + sd.random.exponential(h.shape) / 9
    h = sd.scan(lambda c, _: (sd.nn.dropout(sd.math.tanh(c @ w), 0.2), None), h, length=2)[0]
    h = sd.if_cond(h.sum() > -99, lambda: sd.nn.dropout(h, 0.1), lambda: h)
    updater = ad.AdamW(ad.schedules.Cosine(0.05, 9), betas=(0.9, 1 - 1e-9), clip_norm=1)
    return sd.train_step(((h - 1) ** 2).mean(), updater), {"x": floats(3, 1, 6, 6)}


def test_a_step_makes_our_draws_without_wide_or_unsigned_numbers():
    step, feeds = step_that_draws()
    model = step.to_onnx()
    assert element_types(model) <= PORTABLE
    values = (a.t for node in all_nodes(model.graph.node) for a in node.attribute if a.name == "value")
    wide = np.concatenate([onnx.numpy_helper.to_array(t).ravel() for t in values if t.data_type == t.INT64])
    assert set(wide[abs(wide.astype(float)) >= 2**31].tolist()) <= {2**63 - 1, -(2**63)}  # the open ends of slices
    losses, _ = train_on_onnxruntime(step, feeds, 4)
    np.testing.assert_allclose(losses, [step(feeds).loss for _ in range(4)], rtol=1e-5)


def test_the_draws_hold_where_integers_are_divided_in_float32():
    """As on OpenVINO."""
    sd = ad.Graph(0, "numpy")
    w = sd.var("w", floats(3, 9, 9))
    step = sd.train_step(sd.nn.dropout(sd.image.random_crop(w, 5, per_image=True)).sum(), ad.Sgd(0))
    model, nodes = step.to_onnx(), []
    types = {value.name: value.type.tensor_type.elem_type for value in infer_shapes(model).graph.value_info}
    for node in model.graph.node:
        if node.op_type not in ("Div", "Mod", "BitShift") or types.get(node.output[0]) != onnx.TensorProto.INT32:
            nodes.append(node)
            continue
        rounded = [f"{node.name}/float", f"{node.name}/rounded"]
        nodes.append(onnx.helper.make_node("Cast", node.input[:1], rounded[:1], to=onnx.TensorProto.FLOAT))
        nodes.append(onnx.helper.make_node("Cast", rounded[:1], rounded[1:], to=onnx.TensorProto.INT32))
        nodes.append(onnx.helper.make_node(node.op_type, [rounded[1], node.input[1]], node.output))
    assert len(nodes) > len(model.graph.node)
    model.graph.CopyFrom(
        onnx.helper.make_graph(nodes, "rounding", model.graph.input, model.graph.output, model.graph.initializer)
    )
    assert on_onnxruntime(model, {})[0] == pytest.approx(step().loss, rel=1e-5)


def test_a_steps_key_carries_into_its_high_word(monkeypatch):
    monkeypatch.setattr(ad.training.step_state.StepState, "key_base", 2**64 - 2)
    sd = ad.Graph(0, "numpy")
    step = sd.train_step(sd.nn.dropout(sd.var("w", floats(40))).sum(), ad.Sgd(0))
    assert train_on_onnxruntime(step, {}, 4)[0] == pytest.approx([step().loss for _ in range(4)], rel=1e-5)


@pytest.mark.parametrize(
    ("build", "op_types"),
    [
        (lambda sd, x: sd.cnn.max_pool2d(x, 2), "MaxPool"),
        (lambda sd, x: x.max(1), "ReduceMax"),
        (lambda sd, x: x.argmax(1), "ArgMax"),
        (lambda sd, x: sd.top_k(x, 2), "TopK"),
        (lambda sd, x: sd.image.resize(x, scale_factor=3, mode="bilinear"), "Resize"),
        (lambda sd, x: sd.image.resize(x, (3, 9), mode="bicubic", align_corners=True), "Resize"),
        (lambda sd, x: sd.nn.dot_product_attention(x, x, x), "Transpose MatMul Mul Softmax MatMul"),
    ],
)
def test_inference_has_no_guards(build, op_types):
    assert Exported(build, X).check().op_types == op_types.split()


@pytest.mark.parametrize(
    ("build", "fused"),
    [
        (lambda sd, x: sd.nn.gelu(x), "Gelu"),
        (lambda sd, x: sd.nn.gelu(x, "tanh"), "FastGelu"),
        (lambda sd, x: sd.nn.silu(x), "QuickGelu"),
        (lambda sd, x: sd.nn.rms_norm(x, sd.var("gamma", floats(6))), "SimplifiedLayerNormalization"),
    ],
)
def test_onnxruntime_fuses_what_is_written_as_several_nodes(build, fused, tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    model = Exported(lambda sd, x: sd.math.sin(build(sd, sd.math.tan(x / 4))), X).check().model
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    assert [node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node][2:] == [fused, "Sin"]


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("kind", ["bool", "float32"])
def test_a_query_that_sees_no_key_gives_zeros(kind, is_causal):
    q, visible = floats(2, 3, 4), np.array([[[0, 1, 1]], [[0, 0, 0]]], bool)
    mask = visible if kind == "bool" else np.where(visible, 0, -INF).astype(kind)
    visible = visible & np.tri(3, dtype=bool) if is_causal else visible
    weights = scipy.special.softmax(np.where(visible, q @ q.mT / 2, -1e30), -1) * visible
    for named in (0, 2):
        exported = Exported(
            lambda sd, q, mask: sd.nn.dot_product_attention(q, q, q, mask, is_causal=is_causal), q, mask, named=named
        )
        exported.check((weights @ q).astype("float32"))


def test_a_long_sum_over_several_axes_does_not_drift():
    sd, x = ad.Graph(), np.full((700, 3, 500, 2), 0.1, "float32")
    for shape in (x.shape, ("n", 3, "m", 2)):
        fed = sd.placeholder(str(shape), shape)
        model = sd.to_onnx(outputs=[fed.mean((0, 1, 2))])
        assert_close(on_onnxruntime(model, {fed: x}), [np.float32([0.1, 0.1])])
