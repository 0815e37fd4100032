import numpy as np
import pytest

from tests.serialization.one_node import case, check, floats, on_reference

A, B = floats(2, 3), floats(3, 4)
WHOLE = np.arange(6, dtype="int32").reshape(2, 3) - 2

CASES = [
    case("MatMul", floats(3), floats(2, 3, 4), opset=7),
    case("MatMul", floats(2, 1, 2, 3), floats(3)),
    case("MatMul", floats(2, 0), floats(0, 3), smooth=False),
    case("MatMul", WHOLE, WHOLE.T),
    case("MatMul", abs(WHOLE).astype("uint32"), abs(WHOLE).T.astype("uint32")),
    case("Gemm", A.T, B.T, floats(2, 1), opset=7, transA=1, transB=1, alpha=0.5, beta=-2.0),
    case("Gemm", A, B, opset=11),
    case("Gemm", A, B, np.float32(np.nan), beta=0.0, smooth=False),
    case("Gemm", WHOLE, WHOLE, WHOLE[0, :2], transB=1, alpha=2.0, beta=0.5, oracle=on_reference),
    case("Einsum", floats(2, 2, 3), floats(1, 3, 4), equation="...ij, ...jk -> ...ik"),
    case("Einsum", A, B, equation="aj,jB", oracle=lambda *_: [(A @ B).T]),
    case("Einsum", floats(2, 3, 3), equation="...ii"),
    case("Einsum", WHOLE, equation="ij->j"),
    case("Det", floats(2, 3, 3)),
    case(
        "Det",
        floats(2, 2, dtype="float16"),
        oracle=lambda _, feeds: [np.float16(np.linalg.det(feeds["in0"] * np.float32(1)))],
    ),
]


@pytest.mark.parametrize(("op_type", "operands", "options"), CASES)
def test_against_the_oracle(op_type, operands, options):
    check(op_type, operands, options)
