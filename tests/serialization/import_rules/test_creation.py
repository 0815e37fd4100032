import numpy as np
import pytest
from onnx import TensorProto

import anydiff as ad
from tests.serialization.one_node import case, check, floats, ints, result_of

OFF_ON = np.float32([-1, 2])

CASES = [
    *(case("Range", *ints(*bounds)) for bounds in ((0, 7, 2), (5, -2, -3), (3, 1, 1))),
    case("Range", *ints(-30000, 30000, 25000, dtype="int16")),
    case("Range", *np.float32([0.5, 2.2, 0.3])),
    case("Range", *np.float32([0, 1, 0.01]), smooth=False),
    case("OneHot", ints([0, -1], [5, -4]), np.int64(3), OFF_ON, axis=1),
    case("OneHot", np.float32([1.7, 0.2]), np.float32([2.5]), OFF_ON, opset=9),
    case("EyeLike", floats(2, 3), k=1),
    case("EyeLike", floats(3, 2), k=-1, dtype=TensorProto.INT64),
    case("Trilu", floats(2, 3, 4), np.int64(-1)),
    case("Trilu", floats(3, 2) > 0, upper=0),
]


@pytest.mark.parametrize(("op_type", "operands", "options"), CASES)
def test_against_the_oracle(op_type, operands, options):
    check(op_type, operands, options)


@pytest.mark.parametrize("fed", [1, 3])
@pytest.mark.parametrize("dtype", ["int64", "float32"])
def test_a_range_must_move(dtype, fed):
    with pytest.raises(ad.Error, match="delta must not be 0"):
        result_of("Range", *ints(0, 3, 0, dtype=dtype), fed=fed)
