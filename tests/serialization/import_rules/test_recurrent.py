import numpy as np
import pytest

import anydiff as ad
from tests.serialization.one_node import check, floats, ints, on_reference, result_of

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
BOTH = {"direction": "bidirectional"}


def operands_of(op_type, options, given):
    count, rows = 2 if options.get("direction") == "bidirectional" else 1, GATES[op_type] * 2
    x, state = (
        (floats(3, 4, 2), floats(3, count, 2)) if options.get("layout") else (floats(4, 3, 2), floats(count, 3, 2))
    )
    optional = {"b": floats(count, 2 * rows), "l": ints(4, 1, 3, dtype="int32"), "h": state}
    if op_type == "LSTM":
        optional |= {"c": state[..., ::-1], "p": floats(count, 6)}
    weights = floats(2, count, rows, 2) / 2
    return x, *weights, *(array if letter in given else None for letter, array in optional.items())


@pytest.mark.parametrize(
    ("op_type", "given", "options"),
    [
        ("RNN", "", {"opset": 7}),
        ("RNN", "blh", {**BOTH, "activations": ["Relu", "Tanh"]}),
        ("RNN", "bl", {"direction": "reverse", "activations": ["Softplus"], "clip": 0.8}),
        ("RNN", "b", {**BOTH, "activations": ["Elu", "ThresholdedRelu"], "activation_alpha": [0.5, 0.2]}),
        ("GRU", "blh", {**BOTH, "linear_before_reset": 1}),
        ("GRU", "blh", {"direction": "reverse"}),
        ("GRU", "b", {"linear_before_reset": 1, "clip": 0.7}),
        (
            "GRU",
            "",
            {
                "activations": ["HardSigmoid", "ScaledTanh"],
                "activation_alpha": [0.3, 2.0],
                "activation_beta": [0.4, 0.6],
            },
        ),
        ("GRU", "b", {"layout": 1, "oracle": on_reference}),
        ("LSTM", "blhc", BOTH),
        ("LSTM", "blhcp", {"direction": "reverse", "clip": 0.6}),
        ("LSTM", "bc", {"input_forget": 1}),
        (
            "LSTM",
            "b",
            {
                "activations": ["Softsign", "LeakyRelu", "Affine"],
                "activation_alpha": [0.1, 0.5],
                "activation_beta": [0.2],
            },
        ),
    ],
)
def test_matches_the_oracle(op_type, given, options):
    outputs = 3 if op_type == "LSTM" else 2
    check(op_type, operands_of(op_type, options, given), {"hidden_size": 2, "outputs": outputs, **options})


def test_batch_first_is_the_other_layout_transposed():
    x, w, r, b, lengths, h, c, p = operands_of("LSTM", BOTH, "blhc")
    y = result_of("LSTM", x.swapaxes(0, 1), w, r, b, lengths, h.swapaxes(0, 1), c.swapaxes(0, 1), p, layout=1, **BOTH)
    np.testing.assert_allclose(y, result_of("LSTM", x, w, r, b, lengths, h, c, **BOTH).transpose(2, 0, 1, 3), 1e-6)


def test_the_order_of_the_gates():
    y = result_of("LSTM", np.array([[[1.0]], [[2.0]]]), np.array([[[0.1], [0.2], [0.3], [0.4]]]), np.zeros((1, 4, 1)))
    np.testing.assert_allclose(y.ravel(), [0.1082411, 0.2737818], 1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activations": ["Sigmoid", "Swish"]}, "the activation 'swish'"),
        ({"activations": ["Sigmoid"]}, "1 activations, but takes 2"),
        ({"activations": ["Sigmoid", "ScaledTanh"]}, "needs an alpha and a beta"),
        ({"direction": "sideways"}, "sideways"),
        ({"hidden_size": 3}, "W"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ad.Error, match=message):
        result_of("GRU", *operands_of("GRU", {}, ""), **options)
