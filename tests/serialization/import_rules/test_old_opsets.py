"""Opsets below 7, which onnxruntime does not run. The expected values follow each op's text at that opset."""

import numpy as np
import pytest

from tests.serialization.one_node import floats, result_of

X, ROW, MATRIX = floats(2, 3, 4), floats(3), floats(3, 4)
POSITIVE = abs(ROW) + 1


@pytest.mark.parametrize(
    ("op_type", "operands", "options", "expected"),
    [
        ("Add", [X, ROW], {"broadcast": 1, "axis": 1}, X + ROW[:, None]),
        ("Sub", [X, MATRIX], {"broadcast": 1}, X - MATRIX),
        ("Mul", [MATRIX.T[:3], ROW], {"broadcast": 1, "axis": 0}, MATRIX.T[:3] * ROW[:, None]),
        ("Div", [X, ROW], {"broadcast": 1, "axis": 1, "opset": 1, "consumed_inputs": [0]}, X / ROW[:, None]),
        ("Pow", [abs(X), ROW], {"broadcast": 1, "axis": 1}, abs(X) ** ROW[:, None]),
        ("Less", [X, ROW], {"broadcast": 1, "axis": 1}, np.less(X, ROW[:, None])),
        ("Gemm", [MATRIX, MATRIX, ROW], {"broadcast": 1, "transB": 1}, MATRIX @ MATRIX.T + ROW),
        ("Cast", [X], {"opset": 1, "to": "DOUBLE"}, X.astype("float64")),
        ("Reshape", [X], {"opset": 1, "shape": [0, -1]}, X.reshape(2, 12)),
        ("Concat", [X, X], {"opset": 1}, np.concatenate([X, X], 1)),
        ("Tile", [X, np.float32(2), np.float32(1)], {"opset": 1, "fed": 1}, np.tile(X, (1, 2, 1))),
        ("Dropout", [X], {"is_test": 1}, X),
        ("PRelu", [X, ROW], {}, np.where(X > 0, X, X * ROW[:, None])),
        ("Clip", [X], {"opset": 1, "min": 0.0}, np.maximum(X, 0)),
        (
            "AveragePool",
            [np.ones((1, 1, 2), "float32")],
            {"kernel_shape": [2], "pads": [1, 1]},
            np.ones((1, 1, 3), "f"),
        ),
        (
            "BatchNormalization",
            [X, ROW, ROW, ROW, POSITIVE],
            {"is_test": 1, "epsilon": 0.0},
            ((X.mT - ROW) / np.sqrt(POSITIVE) * ROW + ROW).mT,
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_values(op_type, operands, options, expected):
    np.testing.assert_allclose(result_of(op_type, *operands, **{"opset": 6} | options), expected, 1e-5, strict=True)
