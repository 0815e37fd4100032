"""Branches, loops and sequences."""

import numpy as np
import onnx.parser
import pytest

import anydiff as ad
from tests.serialization.models import assert_close, assert_imports_as_onnxruntime_runs
from tests.serialization.one_node import floats, run

STORED = """int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64[1] first = {0}, int64[1] ones = {1},
    int64[2] sizes = {1, 2}, bool yes = {1}, float limit = {2}, float half = {0.5}, float[3] h = {0.3, -0.4, 0.8}"""
LENGTH = "shape = Shape(x) length = Gather(shape, zero)"


def parsed(nodes, outputs="float[?] y", opset=18):
    return onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": {opset}]>
        test (float[time, 3] x, int64 n, bool flag) => ({outputs}) <{STORED}> {{ {nodes} }}
    """)


def loop(inputs, body, outputs="y", carry="float[3] a", results="float[3] b"):
    signature = f"(int64 i, bool c, {carry}) => (bool d, {results})"
    return f"{outputs} = Loop<body = body {signature} {{ {body} }}>({inputs})"


def branch(then, otherwise, type_="float[?, ?]"):
    first, second = f"t () => ({type_} a) {{ {then} }}", f"e () => ({type_} b) {{ {otherwise} }}"
    return f"y = If<then_branch = {first}, else_branch = {second}>(flag)"


FEEDS = [
    {"x": floats(time, 3), "n": np.array(n), "flag": np.array(flag)}
    for time, n, flag in ((4, 3, True), (2, 1, False), (5, 0, True))
]
STAYS = "d = Identity(c)"
STEP = "r = Gather(x, i) p = Mul(a, r) b = Sin(p)"
GROWS = "s = ReduceSum<keepdims = 0>(a) d = Less(s, limit) t = Sigmoid(a) b = Add(a, t)"
STACKS = {"outputs": "y, z", "results": "float[3] b, float[3] o"}
Y_AND_Z = "float[?] y, float[?, ?] z"
SCAN_BODY = "body = b (float[?] a, float[?] r) => (float[?] b, float[?] o) { p = Mul(a, r) b = Sin(p) o = Cos(p) }"
NO_SEQUENCE = "e = SequenceEmpty()"
APPENDS = {"outputs": "s", "carry": "seq(float) a", "results": "seq(float) b"}

# These become scans, while loops and branches of our own.
WHOLE = {
    "a dim's trips": (LENGTH + loop('length, "", h', f"{STAYS} {STEP} o = Cos(p)", **STACKS), Y_AND_Z),
    "fed trips": (loop("n, yes, h", f"{STAYS} {STEP} o = Cos(p)", **STACKS), Y_AND_Z),
    "fed first condition": (loop("two, flag, h", f"{STAYS} {STEP}"),),
    "while": (loop('"", flag, h', GROWS),),
    "break": (loop('n, "", h', f"{GROWS} o = Sin(b)", **STACKS), Y_AND_Z),
    "declared slice": (
        loop(
            "n, yes, h",
            f"{STAYS} u = Unsqueeze(i, first) v = Add(u, ones) o = Slice(x, u, v) b = Sin(a)",
            "y, z",
            results="float[3] b, float[1, 3] o",
        ),
        "float[?] y, float[?, ?, ?] z",
    ),
    "nested": (
        loop(
            "n, yes, h",
            f"{STAYS} b = Loop<body = inner (int64 j, bool e, float[3] f) => (bool g, float[3] k) "
            "{ g = Identity(e) r = Gather(x, j) p = Add(f, r) k = Sin(p) }>(i, yes, a)",
        ),
    ),
    "branch": (branch("a = Sin(x)", "b = Mul(x, h)"), "float[?, ?] y"),
    "scan": (
        f"y, z = Scan<num_scan_inputs = 1, scan_input_directions = [1], scan_output_axes = [-1], {SCAN_BODY}>(h, x)",
        Y_AND_Z,
    ),
    "scan of columns": (
        "s = ReduceMean<keepdims = 0>(x, ones) "
        f"y, z = Scan<num_scan_inputs = 1, scan_input_axes = [1], scan_output_directions = [1], {SCAN_BODY}>(s, x)",
        Y_AND_Z,
    ),
    "unrolled": (
        loop(
            "two, yes, x",
            f"{STAYS} s = Sin(a) b = Concat<axis = 0>(a, s)",
            carry="float[?, 3] a",
            results="float[?, 3] b",
        ),
        "float[?, ?] y",
    ),
    "edited sequence": (
        "s = SplitToSequence<axis = 1, keepdims = 0>(x) t = SequenceErase(s, one) u = SequenceAt(s, two) "
        "v = SequenceInsert(t, u, zero) w = SequenceErase(v) y = ConcatFromSequence<axis = -1, new_axis = 1>(w) "
        "z = SequenceLength(v)",
        "float[?, ?] y, int64 z",
    ),
    "fed position": ("m = Neg(n) s = SplitToSequence<axis = 1>(x) y = SequenceAt(s, m)", "float[?, ?] y"),
    "mapped pieces": (
        "s = SplitToSequence<axis = -1>(x, sizes) "
        "t = SequenceMap<body = b (float[?, ?] a, float k) => (float[?, ?] o) { p = Add(a, k) o = Sin(p) }>(s, half) "
        "y = ConcatFromSequence<axis = 1>(t)",
        "float[?, ?] y",
    ),
    "optionals": (
        "o = Optional(x) y = OptionalGetElement(o) z = OptionalHasElement(o) w = OptionalHasElement()",
        "float[?, ?] y, bool z, bool w",
    ),
}

# These are built when the graph runs.
PUT_OFF = {
    "branches of two shapes": (branch("a = Sin(x)", "b = Concat<axis = 0>(x, x)"), "float[?, ?] y"),
    "sequences of two lengths": (
        branch("a = SequenceConstruct(x)", "b = SequenceConstruct(x, x)", "seq(float)").replace("y =", "s =")
        + " y = ConcatFromSequence<axis = 0>(s)",
        "float[?, ?] y",
    ),
    "growing carry": (
        loop(
            "n, yes, h",
            f"{STAYS} r = Gather(x, i) s = Sin(r) b = Concat<axis = 0>(a, s)",
            carry="float[?] a",
            results="float[?] b",
        ),
    ),
    "growing while": (
        loop(
            '"", flag, h',
            "b = Concat<axis = 0>(a, h) s = ReduceSum<keepdims = 0>(a) t = Mul(s, half) d = Less(t, half)",
            carry="float[?] a",
            results="float[?] b",
        ),
    ),
    "appending": (
        LENGTH
        + NO_SEQUENCE
        + loop("length, yes, e", f"{STAYS} r = Gather(x, i) p = Sin(r) b = SequenceInsert(a, p)", **APPENDS)
        + " y = ConcatFromSequence<axis = 0>(s)",
    ),
    "axis from the trip": (
        loop(
            "two, yes, half",
            f"{STAYS} u = Unsqueeze(i, first) m = ReduceMean(x, u) p = Mul(m, m) "
            "s = ReduceSum<keepdims = 0>(p) b = Add(a, s)",
            carry="float a",
            results="float b",
        )
        + " z = Mul(y, x)",
        "float y, float[?, ?] z",
    ),
    "uneven pieces of a dim": ("s = SplitToSequence(x, two) m = Neg(one) y = SequenceAt(s, m)", "float[?, ?] y"),
}


@pytest.mark.parametrize("name", [*WHOLE, *PUT_OFF])
def test_matches_onnxruntime_and_differentiates_twice(name, sd):
    imported = assert_imports_as_onnxruntime_runs(parsed(*(WHOLE | PUT_OFF)[name]), *FEEDS, executor=sd.executor)
    if sd.executor == "numpy":
        ad.check_gradients(
            [y for y in imported.outputs if y.dtype.kind == "f"], [imported["x"], "h"], FEEDS[0], order=2
        )
    assert name not in WHOLE or "onnx_part" not in imported.summary()


def test_a_branch_that_fits_only_when_it_is_taken(sd):
    nodes = (
        LENGTH
        + " is_two = Equal(length, two) "
        + branch(
            "k = Constant<value_ints = [6]>() r = Reshape(x, k) a = ReduceMax<keepdims = 0>(r)",
            "b = ReduceSum<keepdims = 0>(x)",
            "float",
        ).replace("(flag)", "(is_two)")
    )
    assert_imports_as_onnxruntime_runs(parsed(nodes, "float y"), *FEEDS, executor=sd.executor)


def test_a_loop_s_outputs_and_condition_see_the_same_draws():
    body = "o = RandomUniform<shape = [1]>() b = Add(a, o) d = Less(o, bar)"
    nodes = "bar = Constant<value_float = 0.8>() " + loop(
        '"", yes, first_sum', body, "y, z", "float[1] a", "float[1] b, float[1] o"
    )
    sd = ad.from_onnx(parsed("first_sum = Constant<value_floats = [0.0]>() " + nodes, Y_AND_Z), "numpy", seed=0)
    lengths = set()
    for _ in range(10):
        total, draws = run(sd, {})
        assert (draws[:-1] < 0.8).all()
        assert draws[-1] >= 0.8
        assert total == pytest.approx(draws.sum())
        lengths.add(len(draws))
    assert len(lengths) > 2


@pytest.mark.parametrize("backward", [0, 1])
def test_scan_at_opset_8_stops_at_each_length(backward):
    model = onnx.parser.parse_model(f"""
        <ir_version: 3, opset_import: ["": 8]>
        test (int64[batch] lengths, float[batch, 2] h, float[batch, time, 2] x) => (float[?, ?] y, float[?, ?, ?] z) {{
            y, z = Scan<num_scan_inputs = 1, directions = [{backward}], {SCAN_BODY.replace("?", "2")}>(lengths, h, x)
        }}
    """)
    feeds = {"lengths": np.array([3, 1, 4]), "h": floats(3, 2), "x": floats(3, 4, 2)}
    sd = assert_imports_as_onnxruntime_runs(model, feeds)
    ad.check_gradients(sd.outputs, sd.inputs[1:], feeds, order=2)


def test_a_scan_whose_body_needs_a_value_is_unrolled():
    body = "b (float[?, ?] a, int64[1] k) => (float[?, ?] b) { m = ReduceMean(a, k) b = Mul(a, m) }"
    nodes = f"axes = Constant<value = int64[2, 1] {{0, 1}}>() y = Scan<num_scan_inputs = 1, body = {body}>(x, axes)"
    x = FEEDS[0]["x"] * FEEDS[0]["x"].mean(0)
    assert_close(run(ad.from_onnx(parsed(nodes), "numpy"), FEEDS[0]), [x * x.mean(1, keepdims=True)])


MANY = "many = Constant<value_int = 1000000000>() "


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        (loop('"", yes, h', f"{STAYS} b = Sin(a)"), "a condition that stays true"),
        (MANY + loop("many, yes, h", f"{STAYS} b = Concat<axis = 0>(a, h)"), "for over 1,024 trips"),
        (
            NO_SEQUENCE + loop('"", yes, e', "l = SequenceLength(a) d = Less(l, one) b = SequenceErase(a)", **APPENDS),
            "position -1 is outside",
        ),
        ("s = SequenceConstruct(x) y = SequenceAt(s, one)", "position 1 is outside a sequence of 1"),
        ("k = Constant<value_ints = [5000]>() b = Expand(half, k) s = SplitToSequence(b)", "5,000 pieces"),
        ("s = SplitToSequence<axis = 1>(x, ones)", "split adds up to"),
        ("y = SequenceLength(x)", "not a sequence"),
        ("o = Optional() y = OptionalGetElement(o)", "its input is empty"),
    ],
)
def test_refusals(nodes, message):
    with pytest.raises(ad.Error, match=message):
        ad.from_onnx(parsed(nodes), "numpy")
