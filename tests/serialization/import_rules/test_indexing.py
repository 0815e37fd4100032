import numpy as np
import pytest

import anydiff as ad
from tests.serialization.one_node import case, check, floats, ints, on_reference, result_of

X, CUBE = floats(3, 4), floats(2, 3, 2)
REPEATS = np.array([[2, 1, 2], [0, 7, 0], [2, 1, 2], [-1, 7, -1]], "int64")
MODES = ("add", "mul", "min", "max")

CASES = [
    case("Gather", X, np.int32(-1), opset=7, axis=1),
    case("Gather", CUBE, ints([0, 2], [-1, 0]), axis=-2),
    case("Gather", X, ints(), smooth=False),
    case("GatherElements", X, ints([3, -1, 0, 1, 1]), axis=1),
    case("GatherND", CUBE, ints([1, -1], [0, 0]), opset=11),
    case("GatherND", CUBE, ints([[2], [0]], [[1], [1]]), batch_dims=1),
    case("Scatter", X, ints([1, 2]), floats(1, 2), opset=9),
    *(case("ScatterElements", X, ints([1, -3], [0, 3]), floats(2, 2), axis=1, reduction=mode) for mode in MODES),
    *(case("ScatterND", X, ints([1], [-2]), floats(2, 4), reduction=mode) for mode in MODES),
    case("ScatterND", X, ints([1], [1]), floats(2, 4), opset=29, reduction="mean", oracle=on_reference),
    case("ScatterND", X, ints([]), floats(1, 3, 4), opset=29, oracle=lambda *_: [floats(1, 3, 4)[0]]),
    case("TensorScatter", CUBE, floats(2, 2, 2), ints(2, 4), opset=24, mode="circular", oracle=on_reference),
    case("TensorScatter", CUBE, floats(2, 3, 1), opset=24, axis=-1, oracle=on_reference),
    case("ReverseSequence", CUBE, ints(0, 3), batch_axis=0, time_axis=1),
    case("NonZero", REPEATS),
    case("NonZero", np.float32(2), oracle=lambda *_: [np.zeros((0, 1), "int64")]),
    case("Compress", X, np.array([True, False, True]), axis=-1),
    case("Compress", X, np.array([False, True]), opset=9),
    case("TopK", X, opset=7, outputs=2, k=2),
    case("TopK", X, ints(2), opset=10, outputs=2, axis=0),
    case("TopK", REPEATS, ints(3), outputs=2, largest=0, axis=0),
    *(case("Unique", REPEATS, outputs=4, sorted=s, **a) for s in (0, 1) for a in ({}, {"axis": 0}, {"axis": -1})),
    case("Unique", X, sorted=0),
]


@pytest.mark.parametrize(("op_type", "operands", "options"), CASES)
def test_against_the_oracle(op_type, operands, options):
    check(op_type, operands, options)


def test_a_mean_of_large_integers_is_exact():
    large = 2**63 - 1
    operands = ints(large, -large), ints(0, 0, 1), ints(large - 1, large - 4, 1 - large)
    assert result_of("ScatterElements", *operands, opset=29, reduction="mean").tolist() == [large - 2, -large]


@pytest.mark.parametrize(
    ("op_type", "operands", "options"),
    [
        case("Gather", X, ints(3)),
        case("GatherElements", X, np.zeros((4, 1), "int64"), axis=1),
        case("ScatterND", X, ints([0, -5]), floats(1)),
        case("TensorScatter", CUBE, floats(2, 2, 2), ints(0, 2), opset=24),
        case("Compress", X, np.ones(4, bool), axis=0),
        case("TopK", X, ints(5), outputs=2),
        case("TopK", X, ints(-1), outputs=2),
    ],
)
def test_what_is_out_of_range_is_an_error(op_type, operands, options):
    with pytest.raises((ad.IndexRangeError, ad.ShapeError)):
        result_of(op_type, *operands, **options)
