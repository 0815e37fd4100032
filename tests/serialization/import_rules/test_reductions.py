import numpy as np
import pytest

from tests.serialization.models import on_onnxruntime
from tests.serialization.one_node import case, check, floats, ints, on_reference, result_of

X = floats(2, 3, 2)
WHOLE = np.array([[3, -8, 1], [-2, -2, 9]], "int32")
KINDS = ["Sum", "Prod", "Mean", "Max", "Min", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"]

CASES = [
    *(case(f"Reduce{kind}", abs(X), opset=11, axes=[-1, 0], keepdims=0) for kind in KINDS),
    *(case(f"Reduce{kind}", abs(X), ints(1)) for kind in KINDS),
    *(case(f"Reduce{kind}", abs(X), noop_with_empty_axes=1, oracle=on_reference, smooth=False) for kind in KINDS),
    *(case(f"Reduce{kind}", WHOLE, ints(1), keepdims=0) for kind in KINDS[:8]),
    *(
        case(f"Reduce{kind}", np.zeros((2, 0), dtype), ints(1), opset=20, smooth=False, oracle=oracle)
        for kind in ("Max", "Min")
        for dtype, oracle in (("float32", on_onnxruntime), ("int8", on_reference), ("bool", on_reference))
    ),
    case("ReduceMax", np.uint64([[2**64 - 1, 2]]), oracle=on_reference),
    case("ReduceMin", WHOLE > -5, ints(1), opset=20),
    case("ReduceSum", X, ints(1, -2)),
    case("ReduceMean", np.float32(3)),
    *(
        case(op_type, WHOLE, axis=-1, keepdims=last, select_last_index=last)
        for op_type in ("ArgMax", "ArgMin")
        for last in (0, 1)
    ),
    case("ArgMax", X, opset=7),
    case("CumSum", WHOLE, ints(-1), opset=11, reverse=1, exclusive=1),
    case("CumSum", X, np.int32(1)),
    case("CumProd", X, np.int64(1), opset=26, reverse=1, oracle=on_reference),
    case("LogCumSumExp", X, opset=29, axis=-2, oracle=lambda *_: [np.logaddexp.accumulate(X, 1)]),
]


@pytest.mark.parametrize(("op_type", "operands", "options"), CASES)
def test_against_the_oracle(op_type, operands, options):
    check(op_type, operands, options)


def test_nothing_overflows_on_the_way():
    assert result_of("ReduceL2", np.float32([3e30, 4e30])) == pytest.approx(5e30)
    assert result_of("ReduceL2", np.float16([300, 400])) == 500
    assert result_of("ReduceMean", np.float16([60000, 60000])) == 60000
    assert result_of("ReduceLogSumExp", np.float32([1000, 1000])) == pytest.approx(1000 + np.log(2))
    assert result_of("LogCumSumExp", np.float32([-1000, 1000]), opset=29).tolist() == [-1000, 1000]
