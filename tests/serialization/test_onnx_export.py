"""What export does with a graph, or a training step, as a whole."""

import numpy as np
import onnx
import pytest

import anydiff as ad
from benchmarks.models import CORE
from benchmarks.problems import SMALL_SIZES, Problem
from benchmarks.with_anydiff import Network
from tests.serialization.models import assert_close, on_onnxruntime, session
from tests.training.test_fit import DATA, classifier


def checked(model):
    onnx.checker.check_model(model, full_check=True)
    return model


def without_graph(model):
    """As if another tool had changed it."""
    model.graph.node[0].doc_string = "edited"
    return model


def test_only_what_is_needed_is_written_under_its_names():
    sd = classifier(ad.Graph(0))
    with pytest.raises(ad.ArgumentError, match="outputs="):
        sd.to_onnx()
    graph = checked(sd.to_onnx(outputs=["logits"])).graph
    shown = [onnx.helper.printable_value_info(value) for value in (*graph.input, *graph.output)]
    assert shown == ["%x[FLOAT, batchx4]", "%logits[FLOAT, batchx3]"]
    assert [tensor.name for tensor in graph.initializer] == ["first", "second", "mean", "variance"]


def test_outputs_that_are_inputs_constants_twins_or_oddly_named():
    sd = ad.Graph(0, "numpy")
    x, sized = sd.placeholder('x "\n é', (None,)), sd.placeholder("sized", ("n", 0))
    outputs = [
        x,
        sd.var("w", 2.0),
        x * 2,
        x * 2,
        sd.identity(x, name="Mul_3"),
        sd.ones((sized.shape[0] + 1,)),
        sd.training,
    ]
    feeds = {x: np.float32([1, 2]), sized: np.zeros((3, 0), "float32")}
    model = checked(sd.to_onnx(outputs=outputs))
    assert [value.name for value in model.graph.output] == [output.name for output in outputs]
    assert_close(on_onnxruntime(model, feeds), list(sd.output(feeds, outputs).values()))


def test_a_round_trip_is_the_same_graph_and_trains_alike(tmp_path):
    sd = classifier(ad.Graph(0, "numpy"))
    sd.convert_to_constant("second")
    sd.to_onnx(tmp_path / "model.onnx", ["logits", "loss"])
    back = ad.from_onnx(tmp_path / "model.onnx", "numpy")
    assert back.summary() == sd.summary()
    assert back.fit(DATA, ad.Adam(0.1), epochs=2).loss == sd.fit(DATA, ad.Adam(0.1), epochs=2).loss
    np.testing.assert_array_equal(back["variance"].value, sd["variance"].value)


def test_an_edited_file_is_imported_as_it_now_is():
    sd = classifier(ad.Graph(0, "numpy"))
    sd.convert_to_constant("second")
    model, logits = sd.to_onnx(outputs=["logits"]), sd["logits"].eval(DATA)
    model.graph.initializer[1].raw_data = (2 * sd["second"].value).tobytes()
    np.testing.assert_array_equal(ad.from_onnx(model)["logits"].eval({"x": DATA["x"]}), 2 * logits)
    next(node for node in model.graph.node if node.op_type == "Relu").op_type = "Abs"
    back = ad.from_onnx(model)
    assert_close([back["logits"].eval({"x": DATA["x"]})], on_onnxruntime(model, DATA))
    assert [back[name].kind for name in ("first", "second", "mean")] == ["variable", "constant", "state"]
    assert (back["logits"].eval({"x": DATA["x"]}, training=True) != back["logits"].eval({"x": DATA["x"]})).any()


def test_stop_gradient_and_replaced_derivatives_are_restored_or_warned_of():
    @ad.derivative("floor", inputs={"dy": "T"}, outputs={"dx": "T"})
    def exported_straight_through(sd, dy):
        return dy

    sd = ad.Graph(0)
    w = sd.var("w", 2.5)
    sd.set_derivative("floor", exported_straight_through)
    sd.outputs = [sd.math.add(sd.stop_gradient(w) * w, 10 * sd.math.floor(w), name="y")]
    assert ad.from_onnx(sd.to_onnx()).grad("y", "w").eval() == 12.5
    with pytest.warns(UserWarning, match="exported_straight_through"):
        assert ad.from_onnx(without_graph(sd.to_onnx())).grad("y", "w").eval() == 2.5


def test_loops_and_branches_with_gradients_also_after_a_plain_import():
    sd = ad.Graph(0, "numpy")
    x, w = sd.placeholder("x", ("time", "batch")), sd.var("w", 0.5)
    last, ys = sd.scan(lambda c, row: (c * w + row, c * c), sd.zeros((x.shape[1],)), x, reverse=True)
    (grown,) = sd.while_loop(lambda a: a < x.sum(), lambda a: (a * (1 + w),), (w,))
    chosen = sd.if_cond(x[0, 0] > 0, lambda: x * w, lambda: -x)
    counted = sd.scan(lambda c, item: (c * w + item, None), w, np.float32([1, 2, 3]))[0]
    ends = [last, ys, grown, chosen, counted]
    sd.outputs = [*ends, *sd.grad(ends, [x, w])]
    model = checked(sd.to_onnx())
    assert {"Loop", "If"} <= {node.op_type for node in model.graph.node}
    back = ad.from_onnx(without_graph(sd.to_onnx()))
    for feeds in ({"x": DATA["x"][:3] ** 2}, {"x": -np.ones((1, 2), "float32")}):
        expected = list(sd.output(feeds, sd.outputs).values())
        assert_close(on_onnxruntime(model, feeds), expected)
        assert_close(list(back.output(feeds, back.outputs).values()), expected)


def test_what_onnx_lacks_is_refused_in_one_message_and_users_can_add_a_rule():
    @ad.kernel_op(inputs={"x": "T"}, outputs={"y": "T"}, dtypes={"T": ad.FLOATS}, shapes=lambda x: [x])
    def exported_power(xp, x, *, by=3):
        return x**by

    sd = ad.Graph(0)
    x = sd.placeholder("x", (2, 2))
    cubed = exported_power(x)
    with pytest.raises(ad.UnsupportedOpError, match=r"(?s)exported_power.*onnx_rule.*cofactors, in det_bp"):
        sd.to_onnx(outputs=[cubed, sd.grad(sd.linalg.det(x), x)])
    with pytest.raises(ad.SignatureError, match=r"\(onnx, x, by\)"):
        ad.onnx_rule(exported_power)(lambda onnx, x: x)
    ad.onnx_rule(exported_power)(lambda onnx, x, by: onnx.op("Pow", x, onnx.constant(by, x.dtype)))
    assert on_onnxruntime(checked(sd.to_onnx(outputs=cubed)), {"x": np.full((2, 2), 2, "float32")})[0].max() == 8


def test_external_data(tmp_path):
    sd = ad.Graph(0)
    sd.outputs = [sd.var("large", np.arange(1000, dtype="float32")) * sd.var("small", 2.0)]
    sd.to_onnx(tmp_path / "model.onnx", external_data=True)
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    assert (tmp_path / "model.onnx.data").stat().st_size == 4000
    for got in (
        on_onnxruntime(tmp_path / "model.onnx", {})[0],
        ad.from_onnx(tmp_path / "model.onnx").outputs[0].eval(),
    ):
        np.testing.assert_array_equal(got, 2 * np.arange(1000))


@pytest.mark.parametrize("external_data", [None, True])
def test_a_steps_first_values_can_go_to_a_model_of_their_own(external_data, tmp_path):
    sd, path, start = ad.Graph(0, "numpy"), tmp_path / "step.onnx", tmp_path / "start.onnx"
    step = sd.train_step((sd.nn.dropout(sd.var("w", np.ones(400, "float32"))) ** 2).sum(), ad.Adam(0.1))
    step()
    step.to_onnx(path, start=start, external_data=external_data)
    onnx.checker.check_model(start, full_check=True)
    running, first = session(path), session(start)
    stored = dict(zip((y.name for y in first.get_outputs()), first.run(None, {}), strict=True))
    assert not running.get_overridable_initializers() and set(stored) == {x.name for x in running.get_inputs()}
    step()
    assert_close(running.run(["w.next"], stored), [sd["w"].value])
    with pytest.raises(ad.ArgumentError, match="another file"):
        step.to_onnx(path, start=path)


def train_on_onnxruntime(step, feeds, count):
    """The losses, and the stored values afterward."""
    running, stored, losses = session(checked(step.to_onnx())), {}, []
    for _ in range(count):
        results = dict(
            zip((output.name for output in running.get_outputs()), running.run(None, feeds | stored), strict=True)
        )
        stored = {name.removesuffix(".next"): value for name, value in results.items() if name.endswith(".next")}
        losses.append(float(next(iter(results.values()))))
    return losses, stored


@pytest.mark.parametrize("updater", [ad.Sgd(1e-3), ad.Adam(1e-3)], ids=["sgd", "adam"])
@pytest.mark.parametrize("model", CORE)
def test_the_benchmark_steps_train_on_onnxruntime(model, updater):
    problem = Problem(model, **SMALL_SIZES[model])
    network = Network(problem, "numpy")
    step = network.sd.train_step(network.loss, updater)
    losses, stored = train_on_onnxruntime(step, problem.data, 3)
    np.testing.assert_allclose(losses, [step(problem.data).loss for _ in range(3)], rtol=1e-4)
    for name, start in (problem.weights | problem.moments).items() if isinstance(updater, ad.Sgd) else ():
        ours = network.sd[name].value
        rounding = 1e-6 * max(abs(start).max(), 1e-2)
        np.testing.assert_allclose(
            stored[name], ours, rtol=0, atol=1e-3 * abs(ours - start).max() + rounding, err_msg=name
        )


@pytest.mark.parametrize("name", ad.training.updaters.__all__)
def test_every_updater_exports_with_a_schedule_clipping_accumulation_and_our_draws(name):
    sd = classifier(ad.Graph(0, "numpy"))
    rate = ad.schedules.WarmUp(ad.schedules.Cosine(0.01, 6), 2, 0.1)
    step = sd.train_step("loss", getattr(ad, name)(rate, clip_norm=0.5, weight_decay=0.01, accumulate=2))
    step(DATA)
    losses, stored = train_on_onnxruntime(step, DATA, 5)
    np.testing.assert_allclose(losses, [step(DATA).loss for _ in range(5)], rtol=1e-5)
    assert {"first", "variance", "step/count"} <= stored.keys()
    ours = (sd[name].value for name in stored)
    assert_close(list(stored.values()), [a.astype("float32") if a.dtype == "float64" else a for a in ours], 1e-4)


def test_a_sigmoid_keeps_its_derivatives_after_a_plain_import():
    sd, points = ad.Graph(), np.array([-1000, -100, -20, -1, 0, 1, 100, 1000])
    sd.nn.sigmoid(sd.placeholder("x", (8,)), name="y")
    back = ad.from_onnx(without_graph(sd.to_onnx(outputs=["y"])), "numpy")
    y, sigmoid = back["y"], np.exp(-np.logaddexp(0, -points))
    for expected in sigmoid, sigmoid * (1 - sigmoid), sigmoid * (1 - sigmoid) * (1 - 2 * sigmoid):
        np.testing.assert_allclose(y.eval({"x": points}), expected, rtol=1e-5, atol=1e-30)
        y = back.grad(y, "x")
