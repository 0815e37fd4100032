"""Adapters, against the same graph with the change added to its weight."""

import copy

import numpy as np
import onnx
import pytest
from onnx import helper

import anydiff as ad
from anydiff.ir import core, forms
from anydiff.ir.verifier import verify
from anydiff.runtime.running import program_for
from tests.serialization.models import assert_close, make_model, on_onnxruntime

ROWS, COLUMNS, RANK = 11, 7, 2


def floats(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("float32") / 2


FEEDS = {"x": floats(3, COLUMNS)}


def attention(sd, x, w):
    return sd.nn.multi_head_attention(x, x, x, 1, w[:3], w[3:6], w[6:9], sd.var("out", floats(2, 3)))


def in_loops(sd, x, w):
    def trip(carry, row):
        return sd.if_cond(row[0] > 0, lambda: sd.math.tanh(w @ (carry + row)) @ w, lambda: carry * row), carry

    return sd.scan(trip, x[0], x)[1]


USES = {
    "linear": lambda sd, x, w: sd.nn.linear(x, w, sd.var("bias", floats(ROWS))),
    "transposed": lambda sd, x, w: x[None] @ w.T,
    "on the left": lambda sd, x, w: sd.matmul(w, x, trans_b=True),
    "with a vector": lambda sd, x, w: w @ x[0] @ w,
    "scaled and cast": lambda sd, x, w: (x.astype("float64") @ (0.5 * w / 3).astype("float64").T).astype("float32"),
    "einsum": lambda sd, x, w: sd.einsum("bi,oi->bo", x, w),
    "slices in attention": attention,
    "split": lambda sd, x, w: sum(x @ part.T for part in sd.split(w[1:], 2)),
    "tied": lambda sd, x, w: sd.nn.linear(x + sd.nn.embedding([1, 0, 1], w) + w[[2, 2, 4]] + sd.take(w, 3, 0), w),
    "looked up": lambda sd, x, w: x * sd.nn.embedding([1, 0, 1], w),
    "under a gradient": lambda sd, x, w: sd.grad(sd.math.tanh(sd.nn.linear(x, w)).sum(), x),
    "in loops": in_loops,
    "in a while loop": lambda sd, x, w: sd.while_loop(lambda n, h: n < 2, lambda n, h: (n + 1, h @ w.T @ w), (0, x))[1],
    "rnn": lambda sd, x, w: sd.rnn.rnn(x[:, None], w, sd.var("hidden", floats(ROWS, ROWS)[:ROWS]))[0],
}
DENSE_USES = {
    "penalty": lambda sd, x, w: x @ w.T + (w**2).mean(),
    "masked too": lambda sd, x, w: x @ w.T + x @ (w * (floats(ROWS, COLUMNS) > 0)).T,
    "with itself": lambda sd, x, w: x @ (w.T @ w),
    "as a sequence": lambda sd, x, w: sd.scan(lambda c, row: (c + row @ w.T, None), x @ w.T, w)[0],
}


def model(use, executor="numpy"):
    sd = ad.Graph(0, executor)
    y = use(sd, sd.placeholder("x", ("batch", COLUMNS)), sd.var("layer.weight", floats(ROWS, COLUMNS)))
    sd.outputs = [sd.math.sin(y, name="y")]
    sd.set_loss_variables((sd["y"] ** 2).sum(name="loss"))
    return sd


def adapted(sd, pattern="layer"):
    """With factors that are not zero. Returns them too."""
    adapters = ad.lora(sd, pattern, rank=RANK, alpha=3)
    for factor in adapters.variables:
        factor.value = floats(*factor.shape)
    return adapters, *(factor.value for factor in adapters.variables)


def instructions(program):
    for instruction in program.instructions:
        yield instruction
        for body in instruction.bodies:
            yield from instructions(body)


def op_types(model):
    return [node.op_type for node in model.graph.node if node.op_type != "Constant"]


@pytest.mark.parametrize("use", USES | DENSE_USES)
def test_values_gradients_and_merging(use):
    sd, dense = (model((USES | DENSE_USES)[use]) for _ in range(2))
    y, compiled = sd["y"], sd.compile("y")
    compiled(FEEDS)
    adapters, left, right = adapted(sd)
    verify([y], core(sd).nodes, [v for v in core(sd).names if v.kind != "array"] + [core(sd).run_key])
    dense["layer.weight"].value += 1.5 * left @ right
    expected, whole = dense["y"].eval(FEEDS), dense.calculate_gradients(FEEDS)["layer.weight"]
    assert_close([y.eval(FEEDS), compiled(FEEDS)[y]], [expected] * 2, 1e-4)
    assert_close(list(sd.calculate_gradients(FEEDS).values()), [1.5 * whole @ right.T, 1.5 * left.T @ whole], 1e-4)
    if use in USES:
        made = instructions(program_for(sd.copy().grad("loss", [v.name for v in adapters.variables]), True)[0])
        sums = [i for i in made if isinstance(i.form, forms.MatMul | forms.Scatter | forms.Place | forms.Reduce)]
        assert sums and not [i for i in sums if set(i.outputs[0].type.shape[-2:]) == {ROWS, COLUMNS}]
    adapters.merge()
    adapters.merge()
    assert_close([y.eval(FEEDS), sd["layer.weight"].value], [expected, dense["layer.weight"].value], 1e-4)
    assert not [name for name in sd if "lora" in name]
    exported = sd.to_onnx()
    assert_close(on_onnxruntime(exported, FEEDS), [expected], 1e-4)
    assert use == "rnn" or op_types(exported) == op_types(dense.to_onnx())


def test_it_starts_as_the_model_and_trains_only_the_adapters(sd):
    x, statistics = sd.placeholder("x", ("batch", COLUMNS)), [sd.state(n, np.ones(ROWS, "float32")) for n in "mv"]
    first, second = sd.var("a.weight", floats(ROWS, COLUMNS)), sd.var("b", floats(ROWS, 4))
    loss = (
        (sd.nn.batch_norm(sd.nn.linear(x, first, sd.var("a.bias", floats(ROWS))), *statistics) @ second) ** 2
    ).mean()
    before, early = {v: v.value for v in sd.variables("variable") + statistics}, sd.train_step(loss, ad.Sgd(1))
    start = loss.eval(FEEDS)
    with sd.name_scope("elsewhere"):
        adapters = ad.lora(sd, "*", rank=RANK)
    shapes = {v.name: v.shape for v in sd.variables("variable")}
    assert shapes == {"a.weight.lora_B": (11, 2), "a.weight.lora_A": (2, 7), "b.lora_A": (11, 2), "b.lora_B": (2, 4)}
    step = sd.train_step(loss, ad.Adam(0.05))
    losses = [step(FEEDS).loss for _ in range(30)]
    assert losses[0] == pytest.approx(start) and losses[-1] < start / 4
    assert all((variable.value == value).all() for variable, value in before.items())
    trained = loss.eval(FEEDS)
    adapters.merge()
    assert loss.eval(FEEDS) == pytest.approx(trained, rel=1e-3) == copy.deepcopy(loss).eval(FEEDS)
    for idle in (early, step):
        with pytest.raises(ad.ArgumentError, match="nothing to train"):
            idle(FEEDS)


@pytest.mark.parametrize("use", ["linear", "in loops"])
def test_adapters_survive_files_and_copies(use, tmp_path):
    sd = model(USES[use])
    adapted(sd)
    step = sd.train_step("loss", ad.Adam(0.01))
    step(FEEDS)
    expected = sd["y"].eval(FEEDS)
    sd.save(tmp_path / "graph")
    sd.save_weights(tmp_path / "adapters", match="*.lora_*")
    fresh = model(USES[use])
    ad.lora(fresh, "layer", rank=RANK)
    assert fresh.load_weights(tmp_path / "adapters", strict=False).unknown == []
    assert_close(on_onnxruntime(sd.to_onnx(), FEEDS), [expected])
    others = [ad.load(tmp_path / "graph", "numpy"), sd.copy(), ad.from_onnx(sd.to_onnx(), "numpy"), fresh]
    assert ad.load(tmp_path / "graph", "numpy").steps["step"](FEEDS).loss == step(FEEDS).loss
    for other in others:
        assert_close([other["y"].eval(FEEDS)], [expected])
        ad.Lora(other).merge()
        other.save(tmp_path / "merged")
        assert not [name for name in other if "lora" in name]
        assert_close([ad.load(tmp_path / "merged", "numpy")["y"].eval(FEEDS)], [expected], 1e-4)


def test_a_gradient_that_was_built_on_the_adapters_outlives_them():
    sd = model(USES["linear"])
    adapters = adapted(sd)[0]
    slope = sd.grad("loss", "x")
    expected = slope.eval(FEEDS)
    adapters.merge()
    assert_close([slope.eval(FEEDS)], [expected], 1e-4)


def test_several_calls_and_merging_one():
    sd = model(USES["slices in attention"])
    first, second = adapted(sd)[0], adapted(sd, "out")[0]
    expected = sd["y"].eval(FEEDS)
    assert sd.variables("variable") == first.variables + second.variables
    first.merge()
    assert sd.variables("variable") == second.variables
    assert_close([sd["y"].eval(FEEDS)], [expected], 1e-4)
    again = ad.lora(sd, "layer", rank=1)
    assert_close([sd["y"].eval(FEEDS)], [expected], 1e-4)
    assert repr(again) == "<LoRA of 1 matrices, with 18 values to train>"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_narrow_weight_has_float32_adapters(dtype):
    sd = ad.Graph(0, "numpy", dtype=dtype)
    y = sd.nn.linear(sd.placeholder("x", (3, COLUMNS)), sd.var("layer", floats(ROWS, COLUMNS), dtype=dtype))
    adapters, left, right = adapted(sd)
    expected = FEEDS["x"] @ (floats(ROWS, COLUMNS) + 1.5 * left @ right).T
    assert (left.dtype, y.dtype) == ("float32", dtype)
    for _ in range(2):
        np.testing.assert_allclose(y.eval(FEEDS).astype("float32"), expected, atol=0.03)
        adapters.merge()


def test_a_users_derivative_is_kept():
    gradients = {"dx": "float32", "dw": "float32"}

    @ad.op(inputs={"x": "float32", "w": "float32"}, outputs={"y": "float32"})
    def adapted_product(sd, x, w):
        return x @ w.T

    @ad.derivative(adapted_product, inputs=dict.fromkeys(["w", "dy"], "float32"), outputs=gradients)
    def adapted_product_bp(sd, w, dy):
        return dy @ w, w * 0

    sd = model(lambda sd, x, w: adapted_product(x, w) + sd.stop_gradient(x @ w.T))
    adapted(sd)
    assert not sd.grad("loss", "layer.weight.lora_A", allow_unused=True).eval(FEEDS).any()


def quantised_models():
    levels = (floats(COLUMNS, ROWS) * 80).astype("int8")
    stored = {"w_quantized": levels, "scale": np.float32(0.01) + abs(floats(ROWS)) / 99, "zero": np.ones(ROWS, "int8")}
    nodes = [
        helper.make_node("DequantizeLinear", list(stored), ["w"], axis=1),
        helper.make_node("MatMul", ["x", "w"], ["y"]),
    ]
    yield make_model(nodes, FEEDS, stored=stored), (levels - np.float32(1)) * stored["scale"]


@pytest.mark.parametrize(("file", "weight"), list(quantised_models()))
def test_over_a_quantised_weight(file, weight, tmp_path):
    sd = ad.from_onnx(file, "numpy")
    _, left, right = adapted(sd, "w*")
    expected = FEEDS["x"] @ (weight + 1.5 * left @ right)
    assert sd["w_quantized"].dtype == "int8"
    gradient = sd.grad("y", "w_quantized.lora_B").eval(FEEDS)
    assert_close([sd["y"].eval(FEEDS), gradient], [expected, 1.5 * (FEEDS["x"] @ left).T @ np.ones_like(expected)])
    merged = ad.from_onnx(sd.to_onnx(), "numpy")
    ad.Lora(merged).merge()
    exported = merged.to_onnx()
    onnx.checker.check_model(exported, full_check=True)
    assert [tensor.name for tensor in exported.graph.initializer] == ["w_quantized.merged"]
    assert op_types(exported) == ["MatMul"] and "scale" not in merged
    assert_close(on_onnxruntime(exported, FEEDS), [expected])


@pytest.mark.parametrize(
    ("pattern", "settings", "message"),
    [
        ("layr", {}, 'matches no matrix; did you mean "layer"'),
        ("bias", {}, "matches no matrix"),
        (["layer", "table"], {}, "no matrix that the graph multiplies by"),
        ("layer", {"rank": 0}, "rank must be"),
        ("layer", {"rank": 1.5}, "rank must be"),
        ("layer", {"alpha": np.nan}, "alpha"),
        ("other", {}, "has an adapter already"),
        (["layer", "taken"], {}, "is taken"),
        ([], {}, "at least one"),
    ],
)
def test_a_refusal_changes_nothing(pattern, settings, message):
    sd = model(USES["linear"])
    x = sd["x"] + sd.var("table", floats(1, COLUMNS))
    x @ sd.var("other", floats(COLUMNS, COLUMNS)) @ sd.var("taken", floats(COLUMNS, 2)) + sd.var("taken.lora_B", 1.0)
    ad.lora(sd, "other", rank=1)
    sd.unfreeze("*")
    before = sd.summary()
    with pytest.raises(ad.Error, match=message):
        ad.lora(sd, pattern, **{"rank": 2} | settings)
    assert sd.summary() == before
