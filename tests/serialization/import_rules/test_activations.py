import numpy as np
import pytest

from tests.serialization.one_node import case, check, floats, ints, on_reference, result_of

X = floats(2, 3, 4) * 2


@pytest.mark.parametrize(
    ("op_type", "operands", "options"),
    [
        *(case(op, X, opset=7) for op in ("Relu", "Sigmoid", "Softplus", "Softsign", "Selu", "HardSigmoid")),
        *(case(op, X, alpha=0.7) for op in ("Elu", "Celu", "LeakyRelu", "ThresholdedRelu")),
        *(case(op, X, opset=11, axis=axis) for op in ("Softmax", "LogSoftmax", "Hardmax") for axis in (0, -2)),
        *(case(op, X, opset=opset) for op in ("Softmax", "LogSoftmax", "Hardmax") for opset in (7, 13)),
        *(case(op, floats(0, 3)) for op in ("Softmax", "LogSoftmax", "Hardmax")),
        case("Relu", ints(-1, 2, dtype="int32")),
        case("Hardmax", np.ones((2, 3), "float32"), smooth=False),
        case("Selu", X, alpha=2.0, gamma=3.0),
        case("HardSigmoid", X.astype("float16"), alpha=0.3, beta=0.6, smooth=False),
        case("HardSwish", X),
        case("Mish", X),
        case("Gelu", X, opset=20, approximate="tanh"),
        case("PRelu", X, floats(3, 1), opset=7),
        case("PRelu", ints(-2, 3), ints(4), oracle=on_reference),
        case("Shrink", X, bias=0.3, lambd=1.0),
        case("Shrink", ints(-4, 1, 5, dtype="int8"), bias=1.5, lambd=1.5),
        case("Swish", X, opset=24, alpha=0.5, oracle=on_reference),
        case("SwiGLU", X, X[::-1], opset=28, alpha=2.0, oracle=on_reference),
        case("GeGLU", X, X[::-1], opset=29, oracle=on_reference),
    ],
)
def test_matches_the_oracle(op_type, operands, options):
    check(op_type, operands, options)


def test_softmax_took_all_the_later_axes_before_opset_13():
    np.testing.assert_allclose(result_of("Softmax", np.zeros((1, 2, 3)), opset=11), np.full((1, 2, 3), 1 / 6))


def test_far_from_zero():
    np.testing.assert_allclose(
        result_of("Softplus", np.array([-700, 21, 1000.0])), np.logaddexp(0, [-700, 21, 1000]), 1e-14
    )
    np.testing.assert_allclose(
        result_of("LogSoftmax", np.array([0, -50, -np.inf])), [-np.exp(-50), -50, -np.inf], 1e-14
    )
