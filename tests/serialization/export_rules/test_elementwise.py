"""Exported elementwise ops on onnxruntime, against NumPy and SciPy, over the whole range of each dtype."""

import itertools
import operator

import mpmath
import numpy as np
import onnx
import pytest
import scipy.special

import anydiff as ad
from tests.serialization.models import on_onnxruntime

EDGES = [0, -0.0, 0.1, 0.5, 1, -1, 2, -2, 3, -7.5, 1e-30, 1e30, -1e30, np.inf, -np.inf, np.nan]
EVERYWHERE = np.concatenate(
    [
        np.arange(0, 2**32, 400_009).astype("uint32").view("float32"),
        np.linspace(-110, 110, 4401, dtype="float32"),
        np.linspace(-4, 4, 4001, dtype="float32"),
        np.float32([*EDGES, 1 + 2**-23, 2 - 2**-23, -1 + 2**-24]),
    ]
)


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def export(build, *arrays, opset=None, training=True):
    sd = ad.Graph(executor="numpy")
    feeds = {sd.placeholder(f"x{n}", (None,) * array.ndim, array.dtype): array for n, array in enumerate(arrays)}
    built = build(sd, *feeds)
    model = sd.to_onnx(outputs=built if isinstance(built, list) else [built], opset=opset, training=training)
    onnx.checker.check_model(model, full_check=True)
    return model, feeds


def exported(build, *arrays, opset=None):
    results = on_onnxruntime(*export(build, *arrays, opset=opset))
    return results[0] if len(results) == 1 else results


def op(name):
    return lambda sd, *operands: sd.apply(ad.registered_ops()[name], *operands)


def assert_within_ulps(got, exact, ulps, floor=0.0):
    limits = np.finfo(got.dtype)
    floor = max(floor, limits.tiny)  # runtimes' kernels are loose with subnormal numbers
    np.testing.assert_allclose(got, exact.astype(got.dtype), rtol=ulps * limits.eps, atol=floor)


def softplus(x):
    return np.logaddexp(x, 0)


def elu(x, alpha=1.0):
    return np.where(x > 0, x, alpha * np.expm1(x))


def erfc(x):
    """In the tail, SciPy's is up to 200 ulps off."""
    y, in_tail = scipy.special.erfc(x), (x > 3) & (x < 28)
    y[in_tail] = [float(mpmath.erfc(value)) for value in x[in_tail].tolist()]
    return y


def gated(gate):
    return lambda x: np.where(x == -np.inf, 0, x * gate(x))


FUNCTIONS = {
    **{name: getattr(np, name) for name in ["expm1", "log1p", "log2", "log10", "sign", "trunc", "rint", "reciprocal"]},
    "erfc": erfc,
    "lgamma": lambda x: np.where(np.isinf(x), np.inf, scipy.special.gammaln(x)),
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "leaky_relu": lambda x: np.where(x > 0, x, 0.01 * x),
    "elu": elu,
    "celu": elu,
    "selu": lambda x: 1.0507009873554805 * elu(x, 1.6732632423543772),
    "sigmoid": scipy.special.expit,
    "log_sigmoid": lambda x: -softplus(-x),
    "softplus": lambda x: np.where(x > 20, x, softplus(x)),
    "softsign": lambda x: np.where(np.isinf(x), np.sign(x), x / (1 + abs(x))),
}
# As (ulps, absolute error). These have no wider float to be computed in.
FLOAT64_ERRORS = {"erfc": (16, 0), "lgamma": (8, 2e-14)}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_keep_their_digits_everywhere(name, dtype):
    x = EVERYWHERE.astype(dtype)
    x = np.concatenate([x, x / 3])  # with all of float64's digits in use
    error = FLOAT64_ERRORS.get(name, (8, 0)) if dtype == "float64" else (5, 0)
    assert_within_ulps(exported(op(name), x), FUNCTIONS[name](x.astype("float64")), *error)


GATES = {
    "hard_sigmoid": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    "hard_swish": gated(lambda x: np.clip(x / 6 + 0.5, 0, 1)),
    "gelu": gated(scipy.special.ndtr),
    "mish": gated(lambda x: np.tanh(softplus(x))),
    "silu": gated(scipy.special.expit),
}


@pytest.mark.parametrize("name", GATES)
def test_gates_keep_infinities_for_training(name):
    assert_within_ulps(exported(op(name), EVERYWHERE), GATES[name](EVERYWHERE.astype("float64")), 5, 5e-7)


@pytest.mark.parametrize(
    ("name", "op_types"),
    [
        ("hard_sigmoid", "HardSigmoid"),
        ("hard_swish", "HardSwish"),
        ("gelu", "Gelu"),
        ("mish", "Mish"),
        ("sigmoid", "Sigmoid"),
        ("silu", "Sigmoid Mul"),
        ("elu", "Elu"),
        ("selu", "Selu"),
        ("celu", "Celu"),
        ("softsign", "Softsign"),
    ],
)
def test_activations_are_onnxs_own_ops_for_inference(name, op_types):
    x = EVERYWHERE[abs(EVERYWHERE) < 1e37]
    model, feeds = export(op(name), x, opset=20, training=False)
    assert [node.op_type for node in model.graph.node] == op_types.split()
    floor = 2e-6 if name == "silu" else 5e-7  # it multiplies the sigmoid's error by up to 18
    assert_within_ulps(on_onnxruntime(model, feeds)[0], (FUNCTIONS | GATES)[name](x.astype("float64")), 5, floor)


def test_a_sigmoid_keeps_its_digits_where_they_are_magnified():
    x = np.float32([[-30, -20, -18]])
    p = scipy.special.expit(x.astype("float64"))
    for build, expected in [
        (lambda sd, p: sd.math.log(p[0] * 2), np.log(p[0] * 2)),
        (lambda sd, p: p / p.sum(), p / p.sum()),
        (lambda sd, p: sd.loss.log_loss(p, sd.ones_like(p)), -np.log(p).mean()),
    ]:
        model, feeds = export(lambda sd, x, build=build: build(sd, sd.nn.sigmoid(x)), x, training=False)
        assert_within_ulps(on_onnxruntime(model, feeds)[0], np.asarray(expected), 8)


@pytest.mark.parametrize("opset", [13, 20])
def test_functions_of_awkward_float16(opset):
    x = np.array(EDGES).astype("float16")
    references = FUNCTIONS | {
        name: getattr(np, name) for name in ["isnan", "isinf", "isfinite", "abs", "floor", "tanh"]
    }
    results = exported(lambda sd, x: [op(name)(sd, x) for name in references], x, opset=opset)
    for (name, reference), got in zip(references.items(), results, strict=True):
        np.testing.assert_allclose(got, reference(x.astype("float64")).astype(got.dtype), rtol=1e-3, err_msg=name)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_logarithms_of_powers_are_whole(dtype):
    twos, tens = np.arange(-120, 120), np.arange(11)
    np.testing.assert_array_equal(exported(op("log2"), (2.0**twos).astype(dtype)), twos)
    np.testing.assert_array_equal(exported(op("log10"), (10**tens).astype(dtype)), tens)


COMPARISONS = ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "maximum", "minimum"]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_every_pair_of_awkward_floats(dtype):
    a = np.array(EDGES).astype(dtype)
    names = [*COMPARISONS, "mod", "floor_divide", "power", "hypot", *["atan2"] * (dtype != "float64")]
    results = exported(lambda sd, a, b: [op(name)(sd, a, b) for name in names], a[:, None], a)
    for name, got in zip(names, results, strict=True):
        expected = getattr(np, name)(*np.meshgrid(a, a, indexing="ij"))
        np.testing.assert_allclose(got, expected, rtol=2 * np.finfo(dtype).eps, err_msg=name)


def test_one_over_a_tenth_is_floored_to_nine():
    assert exported(op("floor_divide"), np.array(1.0), np.array(0.1)) == 9


@pytest.mark.parametrize("bounds", [(0, None), (None, 1), (-1, 1), (1, -1), (np.nan, 1), (-np.inf, np.inf), ([0], 1)])
def test_clip_keeps_nan_and_infinities(bounds):
    x = np.float32(EDGES)
    np.testing.assert_array_equal(exported(lambda sd, x: sd.math.clip(x, *bounds), x), np.clip(x, *bounds))


def awkward_integers(dtype):
    low, high, width = np.iinfo(dtype).min, np.iinfo(dtype).max, 8 * dtype.itemsize
    values = {low, low + 1, -8, -7, -2, -1, 0, 1, 2, 3, 7, width - 1, width, 2**31, 2**32 - 1, high // 2 + 1, high}
    return np.array(sorted(value for value in values if low <= value <= high), dtype)


def wrapped_power(x, b):
    def one(x, b):
        return 0 if b < 0 and abs(x) != 1 else pow(x, abs(b), 2**64)

    return np.array([[one(int(i), int(j)) for j in np.ravel(b)] for i in x.ravel()], "uint64").astype(x.dtype)


ON_INTEGERS = [*COMPARISONS, "add", "subtract", "multiply", "mod", "floor_divide", "left_shift", "right_shift", "power"]


@pytest.mark.parametrize("opset", [13, 18])
@pytest.mark.parametrize("dtype", ad.INTEGERS, ids=str)
def test_every_pair_of_awkward_integers(dtype, opset):
    a = awkward_integers(dtype)
    names = ON_INTEGERS + ["bitwise_and", "bitwise_or", "bitwise_xor"] * (opset >= 18)
    results = exported(lambda sd, a, b: [op(name)(sd, a, b) for name in names], a[:, None], a, opset=opset)
    for name, got in zip(names, results, strict=True):
        expected = (wrapped_power if name == "power" else getattr(np, name))(a[:, None], a)
        np.testing.assert_array_equal(got, expected, err_msg=name, strict=True)


@pytest.mark.parametrize("dtype", ad.INTEGERS, ids=str)
def test_integers_alone_and_with_constants(dtype):
    a = awkward_integers(dtype)[:, None]
    numbers = [0, 1, 5, 8 * dtype.itemsize, *[-1, -3] * (dtype.kind == "i")]
    binary = (operator.floordiv, operator.mod, operator.lshift, operator.rshift, operator.pow)
    pairs, unary = (
        list(itertools.product(binary, numbers)),
        ["negative", "abs", "sign", "trunc", "bitwise_not", "isinf"],
    )
    results = exported(lambda sd, a: [f(a, b) for f, b in pairs] + [op(name)(sd, a) for name in unary], a)
    expected = [(wrapped_power if f is operator.pow else f)(a, b) for f, b in pairs]
    for got, right in zip(results, expected + [getattr(np, name)(a) for name in unary], strict=True):
        np.testing.assert_array_equal(got, right, strict=True)


def test_threefry_gives_its_published_answers():
    keys = np.array([0, 2**64 - 1, 0x03707344_13198A2E], "uint64")
    counters = np.array([0, 2**64 - 1, 0x85A308D3_243F6A88], "uint64")
    expected = [0x99BA4EFE_6B200159, 0xBB002BE7_1CB996FC, 0x483DF7A0_C4923A9C]
    assert exported(op("random_bits"), keys, counters).tolist() == expected


def test_bitwise_ops_name_the_opset_that_they_need():
    with pytest.raises(ad.UnsupportedOpError, match=r"random_bits, in dropout \(it needs opset 18\)"):
        export(lambda sd, x: sd.nn.dropout(x, training=True), np.ones(3, "float32"), opset=17)


def test_the_derivative_of_a_square_is_a_product():
    model, feeds = export(lambda sd, x: sd.grad((x**2).sum(), x), np.float32([0, -3]))
    assert on_onnxruntime(model, feeds)[0].tolist() == [0, -6]
    assert not {"Pow", "Where"} & {node.op_type for node in model.graph.node}
