import itertools

import numpy as np
import onnx
import pytest

import anydiff as ad
from tests.serialization.models import assert_close, assert_imports_as_onnxruntime_runs, on_onnxruntime, session
from tests.serialization.one_node import case, check, floats, ints, on_reference, one_node, result_of, run

X = floats(3, 4)
LAST, FIRST = 2**63 - 1, -(2**63)

CASES = [
    case("Slice", X, opset=7, starts=[1, -3], ends=[LAST, -1]),
    case("Slice", X, opset=9, starts=[1], ends=[3], axes=[1]),
    case("Slice", X, *ints([-1, 0], [FIRST, 9], [-1, 0], [-2, 2])),
    case("Slice", X, ints(1, dtype="int32"), ints(2**31 - 1, dtype="int32"), None, ints(1, dtype="int32")),
    case("Slice", X, *ints([1], [LAST], [0], [LAST]), oracle=lambda *_: [X[1:2]]),
    case("Slice", floats(0, 2), *ints([-1], [FIRST], [0], [-1]), smooth=False),
    case("Split", X, opset=7, outputs=2, axis=1),
    case("Split", X, opset=11, outputs=3, axis=-1, split=[1, 0, 3]),
    case("Split", X, ints(2, 1), opset=13, outputs=2),
    case("Split", X, outputs=2, num_outputs=2),
    case("Pad", X, opset=7, pads=[1, 0, 0, 2], value=1.5),
    case("Pad", X, ints(1, -1, -2, 2), np.float32(3), opset=11),
    case("Pad", X, ints(-5, 4), None, ints(-1), oracle=on_reference),
    case("Pad", X > 0, ints(1, 0, 0, 1), np.True_),
    *(case("Pad", X, ints(1, -1, 2, 2), opset=19, mode=m, oracle=on_reference) for m in ("edge", "reflect", "wrap")),
    case("CenterCropPad", X, ints(6, 1)),
    case("CenterCropPad", X, ints(3), axes=[-1]),
    case("Tile", X, ints(2, 1), opset=7),
    case("Tile", X, ints(0, 2), smooth=False),
]


@pytest.mark.parametrize(("op_type", "operands", "options"), CASES)
def test_against_the_oracle(op_type, operands, options):
    check(op_type, operands, options)


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_every_kind_of_bound(step):
    x, axes, steps = np.arange(4.0), ints(0), ints(step)
    model, _ = one_node("Slice", x, ints(0), ints(0), axes, steps, fed=3, named=True)
    all_fed, oracle = ad.from_onnx(model, "numpy"), session(model)
    assert "onnx_part" not in all_fed.summary()
    for start, end in itertools.product([FIRST, -5, -4, -1, 0, 2, 4, LAST], [FIRST, -5, -1, 0, 3, 5]):
        stored = ad.from_onnx(one_node("Slice", x, ints(start), ints(end), axes, steps, fed=1, named=True)[0], "numpy")
        for size in (0, 1, 4):
            feeds = {"in0": x[:size], "in1": ints(start), "in2": ints(end)}
            expected = oracle.run(None, feeds)
            assert_close(run(all_fed, feeds), expected)
            assert_close(run(stored, {"in0": x[:size]}), expected)
        assert_close([result_of("Slice", x, ints(start), ints(end), axes, steps, fed=1)], expected)


@pytest.mark.parametrize(
    ("start", "end", "step"), [(0, LAST, 1), (0, 2**31 - 1, 1), (-1, -LAST, -1), (LAST, FIRST, -1)]
)
def test_a_whole_axis_keeps_its_dim(start, end, step):
    model, feeds = one_node("Slice", X, *ints([start], [end], [1], [step]), fed=1, named=True)
    sd = ad.from_onnx(model, "numpy")
    assert sd.outputs[0].shape == ("size0", "size1")
    assert_close(run(sd, feeds), on_onnxruntime(model, feeds))


@pytest.mark.parametrize("fed", [1, None])
@pytest.mark.parametrize(
    ("op_type", "operands", "options"),
    [
        case("Slice", X, *ints([0], [1], [0], [0])),
        case("Slice", X, ints(0, 0), ints(1)),
        case("Slice", X, *ints([0, 0], [1, 1], [1, -1])),
        case("Split", X, ints(1, 1), outputs=2),
        case("Split", X, ints(-1, 4), outputs=2),
        case("Split", X, opset=13, outputs=2),
        case("Split", X, outputs=2, num_outputs=3),
        case("Pad", X, ints(1, 1)),
        case("Pad", X, ints(-2, 0, -2, 0)),
        case("Tile", X, ints(2)),
        case("Tile", X, ints(-1, 1)),
    ],
)
def test_what_makes_no_sense_is_an_error(op_type, operands, options, fed):
    with pytest.raises(ad.Error):
        result_of(op_type, *operands, fed=fed, **options)


def test_a_slice_at_a_loops_counter():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 18]>
        test (float[rows, 4] x, int64 trips) => (y) <int64[1] zero = {0}, int64[1] two = {2}, float start = {0}> {
            y = Loop(trips, "", start) <body = b (int64 i, bool go, float old) => (bool on, float new) {
                on = Identity(go) first = Unsqueeze(i, zero) last = Add(first, two)
                part = Slice(x, first, last, zero) total = ReduceSumSquare<keepdims=0>(part) new = Add(old, total)
            }>
        }""")
    feeds = [{"x": X, "trips": np.int64(trips)} for trips in (-1, 0, 4)]
    sd = assert_imports_as_onnxruntime_runs(model, *feeds)
    assert "onnx_part" not in sd.summary()
    ad.check_gradients(sd.outputs, sd.inputs[0], feeds[-1], order=2)
