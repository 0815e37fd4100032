import itertools
import math

import numpy as np
import pytest

import anydiff as ad
from tests.serialization.one_node import case, check, floats, ints, on_reference, one_node, result_of

X, Y = floats(2, 3), floats(3)
SPECIAL = np.array([np.inf, -np.inf, np.nan, 0, 1], "float32")

CASES = [
    *(case(op_type, X, Y, opset=7) for op_type in ("Add", "Sub", "Mul", "Div", "Less", "Greater")),
    *(case(op_type, X, Y, floats(2, 1), opset=8) for op_type in ("Min", "Max", "Sum", "Mean")),
    *(case("IsInf", SPECIAL, detect_negative=n, detect_positive=p) for n in (0, 1) for p in (0, 1)),
    case("Mean", *[np.full(2, 60000, "float16")] * 2, oracle=lambda model, feeds: [feeds["in0"]]),
    case("Erf", ints(-9, 0, 1, dtype="int32"), opset=9, oracle=lambda *_: [ints(-1, 0, 0, dtype="int32")]),
    case("Mod", 5 * X, Y, fmod=1),
    case("Mod", 5 * X, Y, opset=28, oracle=on_reference),
    *(case("Pow", abs(X), np.float32(exponent), opset=7) for exponent in (2, 0.5, -1, 0.3, 0)),
    case("Pow", abs(Y), np.full((1, 1), 2, "float32")),
    case("Pow", X, ints(2, 3, -1)),
    case("Pow", abs(X), np.float64(0.1)),
    case("Pow", ints(4, 10, dtype="int32"), np.float32(0.5), smooth=False),
    case("Pow", ints(-4, 10, dtype="int32"), np.int64(3)),
    case("Pow", np.float16([-1, 1]), np.int64(2049), smooth=False, oracle=lambda *_: [np.float16([-1, 1])]),
    case("Clip", X, opset=7, min=-0.5, max=0.25),
    case("Clip", X.astype("float16"), opset=7, min=0.0, max=3.4e38, oracle=on_reference),
    case("Clip", X, None, np.float32(0.25), opset=11),
    case("Clip", X, np.float32(1), np.float32(-1)),
    case("Clip", ints(-5, 0, 7), np.int64(-1), np.int64(3)),
]


@pytest.mark.parametrize(("op_type", "operands", "options"), CASES)
def test_against_the_oracle(op_type, operands, options):
    check(op_type, operands, options)


@pytest.mark.parametrize("fed", [1, 2])
@pytest.mark.parametrize("divisors", [(1, 2, 3, 127), (-128, -3, -2, 5)])
def test_integer_division_rounds_toward_zero(divisors, fed):
    a, b = np.arange(-128, 128, dtype="int8").reshape(-1, 1), np.array(divisors, "int8")
    np.testing.assert_array_equal(result_of("Div", a, b, fed=fed), np.trunc(a / b))
    np.testing.assert_array_equal(result_of("Mod", a, b, fed=fed, fmod=1), np.fmod(a, b))
    np.testing.assert_array_equal(result_of("Mod", a, b, fed=fed), np.mod(a, b))


def test_fmod_at_special_values():
    a, b = np.array(list(itertools.product([0, 5.5, -5.5, math.inf, math.nan], [2, -2, 0, math.inf, -math.inf]))).T
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(result_of("Mod", a, b, fmod=1), np.fmod(a, b))


def test_a_square_has_its_derivatives_at_zero_and_below():
    model, feeds = one_node("Pow", np.float32([0, -3]), np.float32(2), fed=1)
    sd = ad.from_onnx(model, "numpy")
    slope = sd.grad(sd.outputs[0].sum(), sd.inputs[0])
    assert slope.eval(feeds).tolist() == [0, -6]
    assert sd.grad(slope.sum(), sd.inputs[0]).eval(feeds).tolist() == [2, 2]
