"""Which of a file's tensors become weights, states and constants."""

import numpy as np
import onnx.parser
import pytest
from onnx import helper

import anydiff as ad

MATRIX = "float[2, 2] {0.3, -0.2, 0.5, 0.9}"


def parsed(nodes, stored="", producer="other", functions=""):
    return onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 18, "local": 1], producer_name: "{producer}">
        test (float[batch, 2] x, bool flag) => (y) <{stored}> {{ {nodes} }} {functions}
    """)


def kinds_in(model):
    """The names of the weights, and those of the states."""
    sd = ad.from_onnx(model, "numpy")
    return tuple(" ".join(sorted(v.name for v in sd.variables(kind))) for kind in ("variable", "state"))


W = "float[2, 2] w = {0.3, -0.2, 0.5, 0.9}"
PRODUCT = "y = MatMul(x, w)"


@pytest.mark.parametrize(
    ("nodes", "stored", "weights"),
    [
        (PRODUCT, W, "w"),
        (f"w = Constant<value = {MATRIX}>() {PRODUCT}", "", "w"),
        ("w = Constant<value = float[2] {3, 3}>() y = Mul(x, w)", "", ""),
        ("w = Constant<value = float[2] {1, 1}>() y = LayerNormalization(x, w)", "", "w"),
        ("t = Transpose(w) c = Cast<to = 1>(t) y = Gemm(x, c)", "double[2, 2] w = {1, 0, 0, 1}", "w"),
        ("y = Add(x, bias)", "float[2] bias = {0, 0}", "bias"),
        ("y = Add(x, val_head)", "float[1] val_head = {0.5}", "val_head"),
        ("y = Add(x, val_3)", "float[1] val_3 = {0.5}", ""),
        ("y = Mul(x, scale)", "float scale = {0.5}", ""),
        ("y = Mul(x, w)", "float[2] w = {1, 0}", ""),
        ("y = Add(x, w)", "float[2] w = {0, -10000}", ""),
        ("y = Add(x, w)", "float[2, 2] w = {0, 1, 0.84, 0.54}", ""),
        ("y = Mul(x, inv_freq)", "float[2] inv_freq = {1, 0.01}", ""),
        ("y = Less(x, w)", "float[2] w = {0.2, 0.4}", ""),
        ("n = Neg(w) y = Clip(x, n, w)", "float[1] w = {6}", ""),
        ("c = Sub(x, m) y = Div(c, s)", "float[2] m = {0.4, 0.5}, float[2] s = {0.2, 0.3}", ""),
        ("r = Relu(x) y = Sub(r, m)", "float[2] m = {0.4, 0.5}", "m"),
        (
            "y, z = Scan<num_scan_inputs = 1, body = b (s, i) => (t, o) { t = Add(s, i) o = MatMul(t, w) }>(h, x)",
            f"{W}, float[2] h = {{0, 0}}",
            "w",
        ),
    ],
)
def test_weights_are_told_from_constants(nodes, stored, weights):
    assert kinds_in(parsed(nodes, stored)) == (weights, "")


def test_pytorch_keeps_its_parameters_in_initializers():
    nodes = f"c = Constant<value = {MATRIX}>() p = MatMul(x, c) y = Mul(p, scale)"
    assert kinds_in(parsed(nodes, "float scale = {0.5}", "pytorch")) == ("scale", "")


@pytest.mark.parametrize(
    ("nodes", "functions"),
    [
        (
            f"y = If<then_branch = t () => (a) <{W}> {{ a = MatMul(x, w) }}, "
            "else_branch = e () => (b) { b = Neg(x) }>(flag)",
            "",
        ),
        (
            "n = Constant<value = int64 {1}>() y = Loop<body = b (i, c, h) => (c, g) "
            f"{{ w = Constant<value = {MATRIX}>() g = MatMul(h, w) }}>(n, flag, x)",
            "",
        ),
        (
            "y = local.dense(x)",
            '<domain: "local", opset_import: ["": 18]> '
            f"dense (a) => (b) {{ w = Constant<value = {MATRIX}>() b = MatMul(a, w) }}",
        ),
    ],
    ids=["branch", "loop", "function"],
)
def test_an_inner_weight_has_a_gradient(nodes, functions):
    sd = ad.from_onnx(parsed(nodes, functions=functions), "numpy")
    (w,) = sd.variables("variable")
    gradient = sd.grad(sd["y"].sum(), w).eval({"x": [[1, 2], [3, 4]], "flag": True})
    np.testing.assert_array_equal(gradient, [[4, 4], [6, 6]])


ONES_AND_ZEROS = "float[2] ones = {1, 1}, float[2] zeros = {0, 0}"


def test_statistics_that_were_merged_with_weights_get_states_of_their_own():
    nodes = "a = BatchNormalization(x, ones, zeros, zeros, ones) y = BatchNormalization(a, ones, zeros, zeros, ones)"
    assert kinds_in(parsed(nodes, ONES_AND_ZEROS)) == ("ones zeros", "a/mean a/variance y/mean y/variance")


def test_pytorch_s_identities_stand_for_parameters_that_were_equal():
    nodes = """gain = Identity(ones) mean = Identity(zeros) variance = Identity(ones)
        a = BatchNormalization(x, ones, zeros, mean, variance) y = BatchNormalization(a, gain, zeros, mean, variance)"""
    assert kinds_in(parsed(nodes, ONES_AND_ZEROS, "pytorch")) == ("gain ones zeros", "mean variance")


@pytest.mark.parametrize(
    ("second", "weights"), [("/fc_1/MatMul", "fc.weight"), ("/other/MatMul", "fc.weight other.weight")]
)
def test_a_folded_weight_is_shared_only_by_calls_of_one_module(second, weights):
    nodes = "val_2 = Identity(val_1) a = MatMul(x, val_1) y = MatMul(a, val_2)"
    model = parsed(nodes, W.replace(" w ", " val_1 "), "pytorch")
    model.graph.node[1].name, model.graph.node[2].name = "/fc/MatMul", second
    assert kinds_in(model) == (weights, "")


def test_the_calls_in_pytorch_s_metadata_say_which_parameter_was_read():
    nodes = "a = Mul(x, first) b = Mul(a, first) c = Mul(b, first) d = Add(c, first) y = Mul(d, table)"
    model = parsed(nodes, "float first = {2}, float[2] table = {0.3, 0.8}", "pytorch")
    signature = "p_1: PARAMETER target='first'\np_2: PARAMETER target='second'\nb_1: BUFFER target='table'"
    helper.set_metadata_props(model.graph, {"pkg.torch.export.ExportedProgram.graph_signature": signature})
    helper.set_metadata_props(
        model.graph.value_info.add(name="first"), {"pkg.torch.export.graph_signature.InputSpec.kind": "PARAMETER"}
    )
    for node, operand in zip(model.graph.node, ["%p_1", "%p_2", "%p_2", "2", "%b_1"], strict=True):
        target = f"torch.ops.aten.{node.op_type.lower()}.Tensor"
        call = f"%r = call_function[target={target}](args = (%h, {operand}), kwargs = {{}})"
        helper.set_metadata_props(node, {"pkg.torch.onnx.fx_node": call})
    assert kinds_in(model) == ("first second", "")
    sd = ad.from_onnx(model, "numpy")
    gradients = sd.output({"x": [[1, 0]]}, sd.grad(sd["d"].sum(), ["first", "second"]))
    assert list(gradients.values()) == [4, 8]
