"""What import does with a model as a whole."""

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import helper, numpy_helper
from onnx.helper import make_node

import anydiff as ad
import anydiff.backend
from anydiff.serialization.onnx_import.table import FOREIGN_RULES
from tests.serialization.models import assert_imports_as_onnxruntime_runs, make_model, value_info

X = np.arange(24, dtype="float32").reshape(2, 3, 4) / 10


def test_unsupported_ops_are_all_listed_up_front():
    branch = helper.make_graph([make_node("StringSplit", ["x"], ["z"])], "branch", [], [])
    nodes = [make_node("Warp", ["x"], [name], domain="acme") for name in "ab"]
    nodes += [make_node("If", ["x"], ["y"], then_branch=branch, else_branch=branch), make_node("Gelu", ["x"], ["c"])]
    with pytest.raises(
        ad.UnsupportedOpError, match=r"Gelu, StringSplit \(2 nodes\), acme.Warp \(2 nodes\).*ad.onnx_import"
    ):
        ad.from_onnx(make_model(nodes, {"x": X}))


def test_names_are_the_files_even_if_they_look_like_ours_and_nodes_are_out_of_order():
    nodes = [make_node("Gemm", ["exp:1", "x", "x"], ["matmul:2"], alpha=2.0), make_node("Exp", ["x"], ["exp:1"])]
    model = make_model([*nodes, make_node("Identity", ["matmul:2"], ["y"])], {"x": X[0, :, :3]}, ["y", "x", "exp:1"])
    sd = assert_imports_as_onnxruntime_runs(model, {"x": X[0, :, :3]})
    assert [v.name for v in sd.inputs + sd.outputs] == ["x", "y", "x", "exp:1"]
    np.testing.assert_array_equal(*sd.output({"x": X[0, :, :3]}, "y", "matmul:2").values())


def test_a_constant_that_became_a_shape_cannot_be_changed(tmp_path):
    nodes = [make_node("Reshape", ["x", "shape"], ["flat"]), make_node("Mul", ["flat", "two"], ["y"])]
    imported = ad.from_onnx(make_model(nodes, {"x": X}, stored={"shape": [0, -1], "two": np.float32(2)}))
    imported.save(tmp_path / "graph")
    for sd in (imported, imported.copy(), ad.load(tmp_path / "graph")):
        sd.set_values({"shape": [0, -1], "two": 3})
        with pytest.raises(ad.ArgumentError, match="built into the graph"):
            sd["shape"].value = [-1, 4]
        np.testing.assert_array_equal(sd["y"].eval({"x": X}), 3 * X.reshape(2, 12))


def test_fed_axes_are_built_for_each_value_and_differentiate_and_save(sd, tmp_path):
    nodes = [make_node("ReduceL2", ["x", "axes"], ["norm"], keepdims=0), make_node("Exp", ["norm"], ["y"])]
    all_feeds = [{"x": X, "axes": np.array(axes)} for axes in ([0, 1], [2, 0], [0, 1])]
    imported = assert_imports_as_onnxruntime_runs(make_model(nodes, all_feeds[0]), *all_feeds, executor=sd.executor)
    ad.check_gradients(imported["y"], "x", all_feeds[1], order=2)
    imported.grad("norm", "x", name="slope")
    imported.save(tmp_path / "graph")
    slope = ad.load(tmp_path / "graph", sd.executor)["slope"].eval(all_feeds[1])
    np.testing.assert_allclose(slope, X / np.sqrt((X**2).sum((0, 2), keepdims=True)), rtol=1e-6)
    with pytest.raises(ad.ShapeError, match=r"with the values fed.*out of range"):
        imported["y"].eval({"x": X, "axes": [0, 7]})
    with pytest.raises(ad.UnsupportedOpError, match="fed operand"):
        imported.to_onnx()


def test_a_weight_in_a_branch_that_is_put_off_still_trains():
    def branch(nodes, stored=()):
        return helper.make_graph(nodes, "branch", [], [onnx.ValueInfoProto(name="z")], stored)

    weighed = branch([make_node("Mul", ["x", "w"], ["z"])], [numpy_helper.from_array(X[0, 1], "w")])
    node = make_node(
        "If", ["flag"], ["y"], then_branch=weighed, else_branch=branch([make_node("Concat", ["x", "x"], ["z"], axis=0)])
    )
    feeds = {"x": X, "flag": np.array(True)}
    sd = ad.from_onnx(make_model([node], feeds, [value_info("y", X, [None, 3, 4])]))
    sd.set_loss_variables("y")
    np.testing.assert_allclose(sd.calculate_gradients(feeds)["w"], X.sum((0, 1)), rtol=1e-6)
    assert sd["y"].eval(feeds | {"flag": False}).shape == (4, 3, 4)


@pytest.mark.parametrize(
    "folders", [("repository/blobs", "repository/blobs"), ("blobs/ab", "blobs/cd"), ("repository/blobs", "blobs/cd")]
)
def test_local_functions_with_defaults_and_external_data_through_a_caches_links(folders, tmp_path):
    leaky = make_node("LeakyRelu", ["product"], ["out"])
    leaky.attribute.add(name="alpha", ref_attr_name="slope", type=onnx.AttributeProto.FLOAT)
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("own", 1)]
    body, default = [make_node("MatMul", ["a", "b"], ["product"]), leaky], [helper.make_attribute("slope", 0.5)]
    layer = helper.make_function("own", "Layer", ["a", "b"], ["out"], body, opsets, attribute_protos=default)
    nodes = [
        make_node("Layer", ["x", "w"], ["h"], domain="own"),
        make_node("Layer", ["h", "w"], ["y"], domain="own", slope=0.25),
    ]
    w = np.diag(np.float32([-1, 2, 3, 4]))
    model = make_model(nodes, {"x": X}, stored={"w": w}, functions=[layer])
    model.opset_import.append(opsets[1])
    onnx.save(model, tmp_path / "model", "protobuf", save_as_external_data=True, location="data", size_threshold=0)
    snapshot = tmp_path / "repository/snapshots/main"
    snapshot.mkdir(parents=True)
    for name, folder in zip(("model", "data"), folders, strict=True):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        (snapshot / name).symlink_to((tmp_path / name).rename(tmp_path / folder / name))
    sd = ad.from_onnx(snapshot / "model")
    np.testing.assert_allclose(sd["y"].eval({"x": X}), X * [0.5, 4, 9, 16], rtol=1e-6)
    assert sd["w"].kind == "variable"


def test_the_backend_interface():
    node = make_node("Sub", ["a", "b"], ["y"])
    model = make_model([node], {"a": X, "b": X})
    prepared = anydiff.backend.prepare(model, executor="native")
    for outputs in (
        prepared.run([3 * X, X]),
        prepared.run({"b": X, "a": 3 * X}),
        anydiff.backend.run_node(node, [3 * X, X]),
    ):
        np.testing.assert_allclose(outputs["y"], 2 * X, rtol=1e-6)
    assert anydiff.backend.supports_device("CPU") and anydiff.backend.is_compatible(model)
    assert not anydiff.backend.is_compatible(make_model([make_node("Warp", ["x"], ["y"])], {"x": X}))
    with pytest.raises(ad.FeedError, match=r"2 inputs \(a, b\)"):
        prepared.run(X)


def test_an_initializer_that_is_also_an_input_may_be_fed(sd):
    nodes = [make_node("Mul", ["x", "w"], ["scaled"]), make_node("Reshape", ["scaled", "shape"], ["y"])]
    defaults = {"w": X[0, 0], "shape": np.array([6, 4])}
    model, w = make_model(nodes, {"x": X, **defaults}, stored=defaults), {"w": X[1, 1]}
    imported = assert_imports_as_onnxruntime_runs(model, {"x": X}, {"x": X} | w, {"x": X}, executor=sd.executor)
    assert [(v.name, v.kind) for v in (*imported.inputs, imported["w"])] == [("x", "placeholder"), ("w", "variable")]
    np.testing.assert_array_equal(imported.grad(imported["y"].sum(), "x").eval({"x": X} | w)[0, 0], X[1, 1])
    with pytest.raises(ad.FeedError, match="the step changes it"):
        imported.train_step(imported["y"].sum(), ad.Sgd(0.1))({"x": X} | w)
    feeds = {"x": X, "shape": np.array([3, 8])}
    with pytest.raises(ad.FeedError, match="name it in shapes="):
        imported["y"].eval(feeds)
    for y in (ad.from_onnx(model, shapes={"shape": (2,)})["y"].eval(feeds), anydiff.backend.run_model(model, feeds)[0]):
        np.testing.assert_array_equal(y, (X * X[0, 0]).reshape(3, 8))


@pytest.fixture
def own_rules():
    before = dict(FOREIGN_RULES)
    yield
    FOREIGN_RULES.clear()
    FOREIGN_RULES.update(before)


def test_a_user_s_rule_builds_an_op_that_we_lack(own_rules):
    @ad.onnx_import("acme", "Warp")
    def warp(sd, x, absent, gain, *, mode, offsets=(0.0,)):
        assert (absent, mode) == (None, "sine")
        return sd.math.sin(x) * gain + offsets[-1], None

    node = make_node("Warp", ["x", "", "gain"], ["y"], domain="acme", mode="sine", offsets=[1.0, 2.0])
    sd = ad.from_onnx(make_model([node], {"x": X}, stored={"gain": X[0, 1]}))
    np.testing.assert_allclose(sd["y"].eval({"x": X}), np.sin(X) * X[0, 1] + 2, rtol=1e-6)
    sd.set_loss_variables("y")
    np.testing.assert_allclose(sd.calculate_gradients({"x": X})["gain"], np.sin(X).sum((0, 1)), rtol=1e-5)


def test_a_user_s_rule_that_does_not_fit_is_an_error_that_names_the_node(own_rules):
    model = make_model([make_node("Warp", ["x"], ["y"], domain="acme", mode="sine")], {"x": X})
    for rule, message in ((lambda sd, x: x, "argument 'mode'"), (lambda sd, x, mode: 3, "must return variables")):
        ad.onnx_import("acme", "Warp")(rule)
        with pytest.raises(ad.FormatError, match=f'Warp "y".*{message}'):
            ad.from_onnx(model)
    with pytest.raises(ad.SignatureError, match="Relu is imported already"):
        ad.onnx_import("", "Relu")(lambda sd, x: x)


@pytest.mark.parametrize("declared", ["y", "float[2, 3, 4] y", "float y"])
@pytest.mark.parametrize("last", ["Identity(z)", "Add(z, x)"])
def test_the_branches_of_an_if_may_differ_in_rank(sd, declared, last):
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 18]>
        test (float[2, 3, 4] x, bool flag) => ({declared}) {{
            z = If<then_branch = t () => (a) {{ a = Neg(x) }},
                   else_branch = e () => (b) {{ b = ReduceSum<keepdims = 0>(x) }}>(flag)
            y = {last}
        }}""")
    imported, is_sum = ad.from_onnx(model, sd.executor), "Add" in last
    for flag, z in ((True, -X), (False, X.sum())):
        y = imported["y"].eval({"x": X, "flag": flag})
        np.testing.assert_allclose(y, z + X if is_sum else z, rtol=1e-6, strict=True)
    if "2" in declared:
        slope = imported.grad(imported["y"].sum(), "x")
        np.testing.assert_array_equal(slope.eval({"x": X, "flag": True}), np.full_like(X, is_sum - 1))
    if not is_sum:
        with pytest.raises(ad.Error, match='"y" can be an operand only if its rank is'):
            (imported["y"] * 2).eval({"x": X, "flag": "2" not in declared})
